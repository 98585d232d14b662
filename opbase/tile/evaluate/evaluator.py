"""Evaluates a traced kernel with NumPy, for values. Grid points that run alike go as one batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.errors import Status
from opbase.tile.evaluate.definedness import Definedness, GlobalMarks
from opbase.tile.evaluate.executor import Executor
from opbase.tile.evaluate.locks import LockOrder
from opbase.tile.evaluate.shared_writes import SharedWrites
from opbase.tile.ir import classes
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.expr import Expr, Int
from opbase.tile.ir.guards import check_guard
from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import (
    Assign,
    Compute,
    Guard,
    Instruction,
    Loop,
    Mmad,
    Print,
    Read,
    ScalarLoad,
    TracedKernel,
    Variable,
    instructions,
    phases,
    walk,
)
from opbase.tile.ir.scalar_ops import in_register
from opbase.tile.ir.scope import Data, Scope
from opbase.tile.ir.terms import outer_parts, sources_in
from opbase.tile.ir.walker import Walker

# A batch's largest tile. Vector work is quickest while it stays in the host's cache, and matmuls
# while BLAS sees many tiles at once. Plain copies touch each byte once, so the cache is no help.
_BATCH_BYTES = {"vector": 1 << 19, "mixed": 1 << 22, "cube": 1 << 26, "copies": 1 << 24}


def evaluate(
    kernel: TracedKernel,
    memory: Sequence[Array],
    scalars: Mapping[str, Any] | None = None,
    sanitize: bool = False,
) -> None:
    """`memory` has a flat array for each operand, starting at its first element.

    `sanitize` follows undefined values through the tiles, and fails if one reaches a result.
    """
    for operand, make in kernel.constants.items():
        memory[operand][...] = make().ravel()
    data: dict[Any, Any] = dict(enumerate(memory))
    data |= scalars or {}
    shared = {n: SharedWrites(memory[n], race) for n, race in (kernel.shared_writes or {}).items()}
    marks = GlobalMarks(kernel) if sanitize else None
    locks = LockOrder(kernel, data) if sanitize and kernel.waits_at_atomics else None
    run_kernel(kernel, partial(Evaluator, data=data, shared=shared, marks=marks, locks=locks))


def run_kernel(kernel: TracedKernel, evaluator: Callable[[Sequence[Loop]], Evaluator]) -> None:
    with np.errstate(all="ignore"):
        for stages in phases(kernel.stages):
            if len(stages) == 1:
                evaluator(stages).iterate(stages[0], 0)
                continue
            # The points of a grid with barriers keep their tiles, and take turns.
            grid = stages[0].body[-1]
            assert isinstance(grid, Loop)
            cores = [evaluator(stages) for _ in range(int(grid.count))]
            for stage in stages:
                for point, core in enumerate(cores):
                    core.run_phase(stage, point, stops=stage is not stages[-1])


class Evaluator(Walker):
    """With `marks` it follows undefined values, and with `locks` the order of programs."""

    def __init__(
        self,
        stages: Sequence[Loop],
        data: Data,
        shared: Mapping[int, SharedWrites] | None = None,
        marks: GlobalMarks | None = None,
        locks: LockOrder | None = None,
    ) -> None:
        super().__init__(Scope(data))
        inside = [each for stage in stages for each in instructions(stage.body)]
        targets = {ref.storage.operand for each in inside for ref in each.writes} & data.keys()
        changing = {
            operand
            for operand in {ref.storage.operand for each in inside for ref in each.reads}
            if operand in data and any(np.may_share_memory(data[operand], data[n]) for n in targets)
        }
        self.executor = Executor(self.scope, data, changing, shared or {})
        self._definedness = Definedness(self.executor, marks) if marks else None
        self._locks = locks
        self._variables: dict[Variable, Any] = {}
        # A scalar that the stage itself writes is not known ahead, so points cannot be batched.
        self._loads_own_writes = any(
            isinstance(each, ScalarLoad) and each.value.payload.operand in changing
            for each in inside
        )

    def run_phase(self, stage: Loop, point: int, stops: bool) -> None:
        """Runs one point of a grid to the barrier at which it `stops`, or to the stage's end."""
        self.on_next_slots(stage.buffers)
        for statement in stage.body:
            if not (isinstance(statement, Loop) and statement.is_grid):
                self.run([statement])
            elif stage.resumes and statement is stage.body[0]:
                self.on_next_slots(statement.buffers)
                self.run(statement.body)
            elif stops and statement is stage.body[-1]:
                self.iterate(statement, point)
            elif point == 0:
                self.run([statement])

    def on_next_slots(self, buffers: Sequence[Storage]) -> None:
        for storage in buffers:
            self.executor.slots.advance(storage)
            if self._definedness is not None:
                self._definedness.slots.advance(storage)

    def on_guard(self, guard: Guard) -> None:
        if isinstance(guard, Print):
            self._print(guard)
        elif guard.tile is None:
            check_guard(guard, self.scope)
        elif min(self.executor.shape(guard.tile), default=1) > 0:
            holds = self.executor.values(guard.tile)
            check_guard(guard, self.scope, fails=~holds.reshape(len(holds), -1).all(axis=1))

    def _print(self, line: Print) -> None:
        tasks, shown = self.executor.tasks, [""] * self.executor.tasks
        if line.tile is not None:
            values = self.executor.values(line.tile)
            if line.style == "x" or (line.style and values.dtype.kind == "i"):
                values = values.view(f"u{values.itemsize}")
            with np.printoptions(formatter={"int": hex} if line.style == "x" else None):
                shown = [str(each) for each in values] * (tasks // len(values))
        ids = [np.broadcast_to(self.scope(axis), tasks).tolist() for axis in line.program]
        for program, text in zip(zip(*ids, strict=True), shown, strict=True):
            print(f"pid {program} {line.message.strip()} {text}".rstrip())

    def on_read(self, read: Read) -> None:
        self.define(read.value, self._variables[read.variable])

    def on_instruction(self, instruction: Instruction, sizes: tuple[int, ...]) -> None:
        if self._definedness is not None:
            self._definedness.follow(instruction)
        if isinstance(instruction, Assign):
            self._variables[instruction.variable] = in_register(self.scope(instruction.value))
        elif isinstance(instruction, ScalarLoad) and not self._is_looked_up(instruction):
            self.define(instruction.value, self.executor.element(instruction.reads[0]))
        if self._locks is None:
            self.executor.execute(instruction)
        else:
            self._locks.execute(instruction, self.executor)

    def _is_looked_up(self, load: ScalarLoad) -> bool:
        """The scope finds an element of an operand by itself, as long as that cannot change."""
        return load.value.op == "load" and not self._loads_own_writes

    def define(self, scalar: Expr, value: Any) -> None:
        self.scope.define(scalar, value)

    def count_of(self, loop: Loop) -> int:
        return super().count_of(loop) if loop.early_exit is None else 1

    def on_loop(self, loop: Loop, count: int) -> None:
        if loop.early_exit is not None and isinstance(loop.count, Expr):
            running, limit, is_while = loop.early_exit
            trips, most = 0, self.scope(limit)
            while trips < most and self._variables[running]:
                self.iterate(loop, trips)
                trips += 1
            if is_while and self._variables[running]:
                remedy = "its condition has to change through a tk.var or a tk.load"
                if self._locks is not None:
                    remedy = "programs run in order, so release each lock and wait for no later one"
                raise KernelError(
                    f"this loop is still running after {most:,} iterations, which is the limit; "
                    + remedy,
                    Status.DEADLOCK,
                    loop.source,
                )
            self.define(loop.count, trips)
        elif loop.is_grid and self._locks is not None:
            for program in range(count):
                self._locks.start(program, count)
                self.iterate(loop, program)
        elif loop.is_grid and not self._loads_own_writes:
            self._run_grid(loop)
        else:
            super().on_loop(loop, count)

    def _run_grid(self, grid: Loop) -> None:
        scope = self.scope
        numbers = [*grid.control, *_tile_geometry(grid)]
        if any(source.op in ("read", "trips") and source.level for source in sources_in(numbers)):
            super().on_loop(grid, int(grid.count))  # each point finds its own way as it goes
            return
        signature = list(outer_parts(numbers, grid.level))
        firsts, point_classes = classes.classify(grid, signature, scope)
        by_class = np.argsort(point_classes, kind="stable")
        groups = np.split(by_class, np.cumsum(np.bincount(point_classes))[:-1])
        limit = _batch_size(grid)
        for first, points in zip(firsts, groups, strict=True):
            scope.enter(grid.level, grid.index, first)
            shared = {value: scope(value) for value in signature}
            for start in range(0, len(points), limit):
                batch = points[start : start + limit]
                self.executor.tasks = len(batch)
                self.iterate(grid, batch, shared)
                for storage in _buffers(grid):
                    self.executor.slots.forget(storage)
                    if self._definedness is not None:
                        self._definedness.slots.forget(storage)
        self.executor.tasks = 1


def _buffers(grid: Loop) -> list[Storage]:
    loops = [grid, *[statement for statement in walk(grid.body) if isinstance(statement, Loop)]]
    return [storage for loop in loops for storage in loop.buffers]


def _tile_geometry(grid: Loop) -> list[Int]:
    """Beyond its control, what a batch has to agree on: the shapes and places of on-chip tiles."""
    numbers = [size for storage in _buffers(grid) for size in storage.shape]
    for statement in walk(grid.body):
        if isinstance(statement, Instruction):
            for view in statement.reads + statement.writes:
                numbers += view.geometry
        if isinstance(statement, Mmad):
            numbers.append(statement.init)
        if isinstance(statement, Compute) and statement.route is not None:
            numbers += [operand for operand in statement.operands if isinstance(operand, Expr)]
    return numbers


def _batch_size(grid: Loop) -> int:
    buffers = _buffers(grid)
    computes = any(isinstance(statement, Compute) for statement in walk(grid.body))
    multiplies = any(storage.space == "L0C" for storage in buffers)
    kind = ("mixed" if computes else "cube") if multiplies else "vector" if computes else "copies"
    return max(_BATCH_BYTES[kind] // max([storage.slot_bytes for storage in buffers] + [1]), 1)
