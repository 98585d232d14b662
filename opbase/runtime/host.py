"""The host: its place in the happens-before order, and the time that its calls take."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hwmodel.system.machine import Machine
from opbase.runtime.hazards.timeline import HOST, Timeline


class Host(Timeline):
    def __init__(self, machine: Machine) -> None:
        super().__init__(HOST, "the host")
        self.spend: Callable[[str, float], None] = machine.host.spend

    @contextmanager
    def at_no_cost(self) -> Iterator[None]:
        """Calls in the block take none of its time, as when a graph issues its own tasks."""
        spend, self.spend = self.spend, lambda name, duration_us: None
        try:
            yield
        finally:
            self.spend = spend
