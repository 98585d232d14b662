"""Launches that wait for the scheduler, and what a device keeps from earlier ones."""

from collections import deque
from collections.abc import Hashable
from typing import Any

from opbase.runtime.memory.buffer import Buffer


class LaunchQueue:
    def __init__(self) -> None:
        self.pending: deque[Any] = deque()  # of launches, which are built on devices
        self.scratch: list[Buffer] = []  # from alloc_buffer, for the next launch
        self.compiled: dict[Hashable, Any] = {}  # for the quick look-up of a repeated call
        self.loaded_kernels: set[str] = set()
        # For a run whose time nobody sees: a tk.load needs neither data nor an assumption.
        self.may_guess = False

    def drop_orphans(self) -> None:
        """After a launch has failed, the others still run, unless they need what it would make."""
        coming: set[Buffer] = set()
        for _ in range(len(self.pending)):
            launch = self.pending.popleft()
            needed = [tensor.buffer for tensor in launch.inputs]
            if all(buffer.block or not buffer.size or buffer in coming for buffer in needed):
                coming.update(tensor.buffer for tensor in launch.outputs)
                self.pending.append(launch)
