"""Evaluates a traced kernel with NumPy, for values. Grid points that run alike go as one batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.core.layout import Shape
from opbase.tile.checks.guards import check_guard
from opbase.tile.evaluate import opcodes
from opbase.tile.evaluate.accumulators import Accumulator, Widener
from opbase.tile.evaluate.slots import Slots, as_array
from opbase.tile.evaluate.windows import Window
from opbase.tile.ir import classes
from opbase.tile.ir.expr import Expr, Int
from opbase.tile.ir.memory import Ref, Storage
from opbase.tile.ir.nodes import (
    Compute,
    Copy,
    Guard,
    Instruction,
    Loop,
    Mmad,
    ScalarLoad,
    TracedKernel,
    walk,
)
from opbase.tile.ir.scope import Scope
from opbase.tile.ir.terms import outer_parts
from opbase.tile.ir.walker import Walker

# A batch's largest tile. Vector work is quickest while it stays in the host's cache, and products
# while BLAS sees many tiles at once. Plain copies touch each byte once, so the cache is no help.
_BATCH_BYTES = {"vector": 1 << 19, "mixed": 1 << 22, "cube": 1 << 26, "copies": 1 << 24}


def evaluate(kernel: TracedKernel, memory: Sequence[Array]) -> None:
    """`memory` has a flat array for each operand, starting at its first element."""
    for operand, make in kernel.constants.items():
        memory[operand][...] = make().ravel()
    with np.errstate(all="ignore"):
        for stage in kernel.stages:
            _Evaluator(stage, memory).iterate(stage, 0)


class _Evaluator(Walker):
    def __init__(self, stage: Loop, memory: Sequence[Array]) -> None:
        super().__init__(Scope(dict(enumerate(memory))))
        self._memory = memory
        self._slots, self._widen = Slots(self.scope), Widener()
        self._tasks = 1
        written = [
            memory[view.storage.operand]
            for statement in walk(stage.body)
            if isinstance(statement, Copy) and (view := statement.writes[0]).space == "GM"
        ]
        # A read can be put off only if nothing overwrites the tensor meanwhile.
        self._changing = [
            any(np.may_share_memory(flat, other) for other in written) for flat in memory
        ]
        # A scalar that the stage itself writes is not known ahead, so points cannot be batched.
        self._loads_own_writes = any(
            isinstance(statement, ScalarLoad) and self._changing[statement.value.payload]
            for statement in walk(stage.body)
        )

    def on_next_slots(self, buffers: Sequence[Storage]) -> None:
        for storage in buffers:
            self._slots.advance(storage)

    def on_guard(self, guard: Guard) -> None:
        check_guard(guard, self.scope)

    def on_loop(self, loop: Loop, count: int) -> None:
        if loop.is_grid and not self._loads_own_writes:
            self._run_grid(loop)
        else:
            super().on_loop(loop, count)

    def _run_grid(self, grid: Loop) -> None:
        scope = self.scope
        signature = list(outer_parts([*grid.control, *_tile_geometry(grid)], grid.level))
        firsts, point_classes = classes.classify(grid, signature, scope)
        by_class = np.argsort(point_classes, kind="stable")
        groups = np.split(by_class, np.cumsum(np.bincount(point_classes))[:-1])
        limit = _batch_size(grid)
        for first, points in zip(firsts, groups, strict=True):
            scope.enter(grid.level, grid.index, first)
            shared = {value: scope(value) for value in signature}
            for start in range(0, len(points), limit):
                batch = points[start : start + limit]
                self._tasks = len(batch)
                self.iterate(grid, batch, shared)
                for storage in _buffers(grid):
                    self._slots.forget(storage)
        self._tasks = 1

    def on_instruction(self, instruction: Instruction, sizes: tuple[int, ...]) -> None:
        if isinstance(instruction, Copy):
            self._copy(instruction)
        elif isinstance(instruction, Mmad):
            self._mmad(instruction)
        elif isinstance(instruction, Compute):
            self._compute(instruction)
        elif isinstance(instruction, ScalarLoad) and self._loads_own_writes:
            self.scope.reload(instruction.value)

    def _shape(self, view: Ref) -> Shape:
        return tuple(map(self.scope, view.shape))

    def _window(self, view: Ref) -> Window:
        offsets = np.zeros(self._tasks, np.int64) + self.scope(view.offset)
        return Window(self._memory[view.storage.operand], offsets, self._shape(view), view.strides)

    def _read(self, view: Ref) -> Array | Window:
        if view.space != "GM":
            contents = self._slots.read(view, self._shape(view))
            if isinstance(contents, Window) and len(contents.offsets) != self._tasks:
                return contents.at(contents.offsets.repeat(self._tasks))
            return contents
        window = self._window(view)
        return window.read().copy() if self._changing[view.storage.operand] else window

    def _copy(self, copy: Copy) -> None:
        source, target = copy.reads[0], copy.writes[0]
        contents = self._drain(copy) if source.space == "L0C" else self._read(source)
        if target.space == "GM":
            self._window(target).write(contents, copy.atomic)
        else:
            self._slots.write(target, self._shape(target), contents)

    def _drain(self, copy: Copy) -> Array | Window:
        source = copy.reads[0]
        accumulator = self._slots.accumulator(source, self._shape(source))
        if accumulator is not None and copy.writes[0].space == "GM":
            sums = accumulator.result()
            if isinstance(sums, Window) and not isinstance(copy.scale, Ref):
                return replace(sums, flat=self._drained(sums.flat, copy))
        return self._drained(as_array(self._read(source)), copy)

    def _drained(self, values: Array, copy: Copy) -> Array:
        dtype, scale = copy.writes[0].dtype, copy.scale
        if isinstance(scale, Ref):
            values = (
                values.astype(np.float32) * as_array(self._read(scale))[:, None, : values.shape[-1]]
            )
        elif scale is not None:
            values = values.astype(np.float32) * np.float32(scale)
        if copy.relu:
            values = np.maximum(values, 0)
        if dtype is DType.INT8:
            values = np.clip(np.rint(values), -128, 127)
        return values.astype(dtype.numpy, copy=False)

    def _mmad(self, mmad: Mmad) -> None:
        view = mmad.writes[0]
        shape, starts = self._shape(view), self.scope(mmad.init)
        accumulator = None if starts else self._slots.accumulator(view, shape)
        if accumulator is None:
            total = None
            if not starts:
                total = as_array(self._read(view))
            elif len(mmad.reads) > 2:
                total = as_array(self._read(mmad.reads[2])).astype(view.dtype.numpy)[:, None]
            accumulator = Accumulator(total, shape, not view.dtype.is_float)
        accumulator.add(*[self._widen(self._read(factor), mmad.mode) for factor in mmad.reads[:2]])
        self._slots.write(view, shape, accumulator)

    def _compute(self, compute: Compute) -> None:
        view = compute.writes[0]
        shape, operands = self._shape(view), []
        # What a copy pipe rearranges goes to the cube, which wants it wide: convert it only once.
        feeds_cube = compute.route is not None
        for operand in compute.operands:
            if isinstance(operand, Ref):
                contents = self._read(operand)
                operands.append(as_array(self._widen(contents, "") if feeds_cube else contents))
            else:
                number = operand if isinstance(operand, float) else self.scope(operand)
                operands.append(np.asarray(number).reshape((-1,) + (1,) * len(shape)))
        result = opcodes.compute(compute, operands)
        if not feeds_cube:
            result = result.astype(view.dtype.numpy, copy=False)
        if result.shape[1:] != shape:
            result = np.broadcast_to(result, (len(result), *shape))
        self._slots.write(view, shape, result)


def _buffers(grid: Loop) -> list[Any]:
    loops = [grid, *[statement for statement in walk(grid.body) if isinstance(statement, Loop)]]
    return [storage for loop in loops for storage in loop.buffers]


def _tile_geometry(grid: Loop) -> list[Int]:
    """Beyond its control, what a batch has to agree on: the shapes and places of on-chip tiles."""
    numbers = [size for storage in _buffers(grid) for size in storage.shape]
    for statement in walk(grid.body):
        if isinstance(statement, Instruction):
            for view in statement.reads + statement.writes:
                numbers += view.shape
                numbers += [number for step in view.steps for number in step.numbers]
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
