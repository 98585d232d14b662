"""The host: its place in the happens-before order, and the time that its calls take."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import numpy as np

from hwmodel.system.machine import Machine
from opbase.core.dtypes import Array
from opbase.runtime.hazards.timeline import HOST, Timeline


class Host(Timeline):
    def __init__(self, machine: Machine) -> None:
        super().__init__(HOST, "the host")
        self.spend: Callable[[str, float], None] = machine.host.spend
        self.launch_us = machine.chip.host.launch
        self._unknown: WeakValueDictionary[int, Array] = WeakValueDictionary()

    def forget(self, array: Array) -> None:
        """Notes that an array lacks the values that it would hold if the device computed them."""
        self._unknown[id(_base(array))] = _base(array)

    def knows(self, array: Array) -> bool:
        return id(_base(array)) not in self._unknown

    @contextmanager
    def at_no_cost(self) -> Iterator[None]:
        """Calls in the block take none of its time, as when a graph issues its own tasks."""
        spend, self.spend = self.spend, lambda name, duration_us: None
        try:
            yield
        finally:
            self.spend = spend


def _base(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
