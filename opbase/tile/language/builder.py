"""The kernel that is being traced, and the place in it where statements go."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from hwmodel.program.instructions import Pipe
from hwmodel.spec.chip import Chip
from opbase.core.errors import OpbaseError
from opbase.core.source import Source
from opbase.tile.ir.errors import KernelError, here
from opbase.tile.ir.expr import Int
from opbase.tile.ir.memory import LoopHeader, Ref
from opbase.tile.ir.nodes import Instruction, Loop, ScalarInstruction, Statement, TracedKernel

active: ContextVar[Builder | None] = ContextVar("kernel being traced", default=None)


class Unroll(BaseException):
    """A loop has a barrier or a grid in it, so the kernel is traced again with that one unrolled.

    It is no Exception, so that a kernel's own `except` lets it through.
    """

    def __init__(self, call: Hashable) -> None:
        self.call = call


@dataclass
class Control:
    """The state of one open loop's body."""

    call: Hashable = None  # the place of its `tk.loop` call
    conditions: list[Int] = field(default_factory=list)  # of the open `tk.when` blocks
    left: Int = 0  # holds where `tk.continue_` or `tk.break_` has left this iteration


class Bookmark(NamedTuple):
    """A point in the trace. The loops around it must still be open when it is used."""

    bodies: list[list[Statement]]
    loops: list[Loop]
    controls: list[Control]
    after: Statement | None


class Builder:
    def __init__(self, kernel: TracedKernel, unrolled: frozenset[Hashable] = frozenset()) -> None:
        self.kernel, self.unrolled = kernel, unrolled
        self.loops: list[Loop] = []
        self.controls: list[Control] = []  # one for each of `loops`
        self.bodies: list[list[Statement]] = []
        self.suspended: list[Loop] = []  # stopped at a barrier, with their tiles still alive
        self.open_unrolled: list[int] = []  # the length of `loops` at each open unrolled loop
        self.vector_core: int | None = None  # named by an open `tk.vector_core`
        self.unentered: dict[object, Source] = {}  # each tk.when that no `with` has taken yet
        self.is_dead = False  # in a block that never runs
        self._inserted: set[Statement] = set()
        self.begin_stage()

    @property
    def chip(self) -> Chip:
        return self.kernel.chip

    @property
    def grid(self) -> Loop | None:
        return self.loops[1] if len(self.loops) > 1 and self.loops[1].is_grid else None

    @property
    def indices(self) -> list[Int]:
        return [loop.index for loop in self.loops[1:]]

    def begin_stage(self) -> None:
        for loop in self.loops + self.suspended:
            loop.is_open = False
        self.suspended = []
        self._open_stage()

    def resume_in_new_stage(self) -> None:
        """Goes on with the open grid after a barrier."""
        grid = self.loops[1]
        self.suspended += self.loops
        self._open_stage().resumes = True
        resumed = Loop(grid.source, 1, grid.index, grid.count, is_grid=True, cores=grid.cores)
        self.open_loop(resumed)

    def _open_stage(self) -> Loop:
        stage = Loop(here(), level=0)
        self.kernel.stages.append(stage)
        self.loops, self.controls, self.bodies = [stage], [Control()], [stage.body]
        return stage

    def open_loop(self, loop: Loop, call: Hashable = None) -> None:
        self.add(loop)
        self.loops.append(loop)
        self.controls.append(Control(call))
        self.bodies.append(loop.body)

    def close_loop(self) -> None:
        self.bodies.pop()
        self.controls.pop()
        loop = self.loops.pop()
        for phase in [loop, *self.suspended]:
            phase.is_open &= phase.level < loop.level

    def rewind(self, stages: int, operands: int) -> None:
        """Keeps only that many stages and operands, so that the rest can be traced another way."""
        del self.kernel.stages[stages:]
        self.drop_operands(operands)
        self.begin_stage()

    def drop_operands(self, kept: int) -> None:
        kernel = self.kernel
        dropped = set(range(kept, len(kernel.operands)))
        del kernel.operands[kept:]
        kernel.bypass -= dropped
        kernel.constants = {n: make for n, make in kernel.constants.items() if n not in dropped}

    def add(self, statement: Statement) -> None:
        if isinstance(statement, Instruction):
            self._check_scopes(statement)
            self._place(statement)
        self.bodies[-1].append(statement)

    def bookmark(self) -> Bookmark:
        body = self.bodies[-1]
        return Bookmark([*self.bodies], [*self.loops], [*self.controls], body[-1] if body else None)

    @contextmanager
    def back_at(self, mark: Bookmark) -> Iterator[None]:
        """Statements go where the bookmark was made, after others that were put there this way."""
        body, stacks = mark.bodies[-1], (self.bodies, self.loops, self.controls)
        start = 0 if mark.after is None else body.index(mark.after) + 1
        while start < len(body) and body[start] in self._inserted:
            start += 1
        later, body[start:] = body[start:], []
        self.bodies, self.loops, self.controls = [*mark.bodies], [*mark.loops], [*mark.controls]
        yield
        self._inserted.update(body[start:])
        body += later
        self.bodies, self.loops, self.controls = stacks

    @contextmanager
    def continuing(self, body: list[Statement]) -> Iterator[None]:
        """Statements go to the end of a branch that has been closed."""
        self.bodies.append(body)
        yield
        self.bodies.pop()

    def is_shared(self, owner: LoopHeader | None) -> bool:
        """Whether what the owner holds is common to all points of the open grid."""
        return self.grid is not None and owner is not None and owner.level == 0

    def _place(self, instruction: Instruction) -> None:
        core = self.vector_core
        if core is not None and isinstance(instruction, ScalarInstruction):
            instruction.pipe = Pipe.VECTOR_SCALAR
        if instruction.pipe.on_vector_side:
            instruction.vector_core = core
        for view in instruction.reads + instruction.writes:
            if view.space == "UB" and view.storage.vector_core != core:
                raise KernelError(
                    f"{view} lies with {_holder(view.storage.vector_core)}, so {_holder(core)} "
                    "cannot use it; pass it through a tk.Workspace"
                )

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
            if self.is_shared(view.storage.owner):
                raise KernelError(
                    f"the tile made at {view.storage.source} is shared by all points of the grid, "
                    "which run in any order; make it inside the grid, and accumulate in a tk.loop"
                )


def _holder(core: int | None) -> str:
    return "both vector cores together" if core is None else f"vector core {core} alone"


def _distinct_elements(view: Ref) -> int:
    return prod(size for size, stride in zip(view.dims, view.strides, strict=True) if stride)


def current() -> Builder:
    builder = active.get()
    if builder is None:
        raise OpbaseError("tile instructions work only inside a kernel that is being launched")
    return builder
