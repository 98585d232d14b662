"""The kernel that is being traced, and the place in it where statements go."""

from __future__ import annotations

from contextvars import ContextVar
from math import prod

from hwmodel.spec.chip import Chip
from opbase.core.errors import OpbaseError
from opbase.tile.ir.errors import KernelError, here
from opbase.tile.ir.memory import Ref
from opbase.tile.ir.nodes import Instruction, Loop, Statement, TracedKernel

active: ContextVar[Builder | None] = ContextVar("kernel being traced", default=None)


class Builder:
    def __init__(self, kernel: TracedKernel) -> None:
        self.kernel = kernel
        self.loops: list[Loop] = []
        self.bodies: list[list[Statement]] = []
        self.begin_stage()

    @property
    def chip(self) -> Chip:
        return self.kernel.chip

    @property
    def grid(self) -> Loop | None:
        return self.loops[1] if len(self.loops) > 1 and self.loops[1].is_grid else None

    def begin_stage(self) -> None:
        if self.loops:
            self.loops[0].is_open = False
        stage = Loop(here(), level=0)
        self.kernel.stages.append(stage)
        self.loops, self.bodies = [stage], [stage.body]

    def rewind(self, stages: int, operands: int) -> None:
        """Keeps only that many stages and operands, so that the rest can be traced another way."""
        kernel = self.kernel
        dropped = set(range(operands, len(kernel.operands)))
        del kernel.stages[stages:], kernel.operands[operands:]
        kernel.bypass -= dropped
        kernel.in_fractals -= dropped
        kernel.constants = {n: make for n, make in kernel.constants.items() if n not in dropped}
        self.begin_stage()

    def add(self, statement: Statement) -> None:
        if isinstance(statement, Instruction):
            self._check_scopes(statement)
        self.bodies[-1].append(statement)

    def _check_scopes(self, instruction: Instruction) -> None:
        for view in instruction.reads + instruction.writes:
            owner = view.storage.owner
            if owner is not None and not owner.is_open:
                raise KernelError(
                    f"the tile made at {view.storage.source} ended with its loop or at a barrier; "
                    "to carry values out of a loop, tk.alloc a tile before it"
                )
        for view in instruction.writes:
            if 0 in view.strides and view.size > _distinct_elements(view):
                raise KernelError(f"{view} is broadcast, so it cannot be written")
            owner = view.storage.owner
            if self.grid is not None and owner is not None and owner.level == 0:
                raise KernelError(
                    f"the tile made at {view.storage.source} is shared by all points of the grid, "
                    "which run in any order; make it inside the grid, and accumulate in a tk.loop"
                )


def _distinct_elements(view: Ref) -> int:
    return prod(size for size, stride in zip(view.dims, view.strides, strict=True) if stride)


def current() -> Builder:
    builder = active.get()
    if builder is None:
        raise OpbaseError("tile instructions work only inside a kernel that is being launched")
    return builder
