"""Carries out single instructions, for a batch of tasks at once."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.core.layout import Shape
from opbase.tile.evaluate import opcodes
from opbase.tile.evaluate.accumulators import Accumulator, Widener, scaled
from opbase.tile.evaluate.atomics import apply_atomic
from opbase.tile.evaluate.shared_writes import SharedWrites
from opbase.tile.evaluate.slots import Slots, as_array
from opbase.tile.evaluate.windows import Window
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.expr import Expr
from opbase.tile.ir.memory import Ref
from opbase.tile.ir.nodes import (
    Compute,
    Copy,
    Gather,
    Indexed,
    Instruction,
    Mmad,
    ScalarStore,
    Scatter,
)
from opbase.tile.ir.scalar_ops import in_register
from opbase.tile.ir.scope import Scope, as_scalars


class Executor:
    """`changing` are the operands that something may overwrite while a tile still shows them."""

    def __init__(
        self,
        scope: Scope,
        memory: Mapping[int, Array],
        changing: Collection[int],
        shared: Mapping[int, SharedWrites],
    ) -> None:
        self.scope, self._memory, self.changing = scope, memory, changing
        self.slots, self._widen = Slots(scope), Widener()
        self._shared, self.tasks = shared, 1

    def execute(self, instruction: Instruction) -> None:
        if isinstance(instruction, Compute):
            self._compute(instruction)
        elif isinstance(instruction, Copy):
            self._copy(instruction)
        elif isinstance(instruction, Mmad):
            self._mmad(instruction)
        elif isinstance(instruction, Gather):
            self._gather(instruction)
        elif isinstance(instruction, Scatter):
            self._scatter(instruction)
        elif isinstance(instruction, ScalarStore):
            element = instruction.writes[0]
            value = self._number(instruction.value, element.ndim)
            self._write(element, value.astype(element.dtype.numpy))

    def values(self, view: Ref) -> Array:
        return as_array(self._read(view))

    def element(self, view: Ref) -> Any:
        """A number if all tasks have the same, and else an array."""
        values = self.values(view).reshape(-1)
        return as_scalars(values if len(values) > 1 else values[0])

    def row_offsets(self, move: Indexed | Copy) -> tuple[Array, Array]:
        """Which indices of each task take part, and where the rows that those name start.

        The rows of a copy are its elements.
        """
        if isinstance(move, Indexed):
            table, indices = move.table, self.values(move.indices)
            count, stride = self.scope(table.shape[0]), table.strides[0]
        else:
            table = move.reads[0] if move.reads[0].space == "GM" else move.writes[0]
            count, stride = self.scope(prod(table.storage.shape)), 1
            offsets = np.zeros(self.tasks, np.int64) + self.scope(table.offset)
            indices = Window(np.empty(0), offsets, self.shape(table), table.strides).positions()
        shape = (self.tasks, *indices.shape[1:])
        live = np.broadcast_to(True if move.mask is None else self.values(move.mask), shape)
        picked = np.broadcast_to(indices, shape)[live].astype(np.int64)
        if (outside := (picked < 0) | (picked >= count)).any():
            raise KernelError(
                f"index {picked[outside][0]} is out of range for {table.storage.name}, whose axis "
                f"has size {count}",
                source=move.source,
            )
        if isinstance(move, Copy):
            return live, picked
        starts = np.broadcast_to(self._number(table.offset, len(shape) - 1), shape)[live]
        return live, starts + picked * stride

    def rows(self, move: Indexed) -> tuple[Array, Window]:
        (live, offsets), table = self.row_offsets(move), move.table
        flat = self._memory[table.storage.operand]
        return live, Window(flat, offsets, self.shape(table)[1:], table.strides[1:])

    def positions(self, instruction: Instruction, view: Ref) -> Array:
        """The elements of an operand that the instruction touches through that view."""
        if isinstance(instruction, Indexed):
            return self.rows(instruction)[1].positions().ravel()
        if isinstance(instruction, Copy) and instruction.mask is not None:
            return self.row_offsets(instruction)[1]
        return self.window(view).positions().ravel()

    def _gather(self, gather: Gather) -> None:
        live, rows = self.rows(gather)
        shape = self.shape(gather.tile)
        tile = np.empty((self.tasks, *shape), gather.tile.dtype.numpy)
        if gather.mask is not None:
            tile[...] = self._number(gather.other, len(shape)).astype(tile.dtype)
        if len(rows.offsets):
            tile[live] = rows.read()
        self.slots.write(gather.tile, shape, tile)

    def _scatter(self, scatter: Scatter) -> None:
        live, rows = self.rows(scatter)
        values = np.broadcast_to(self.values(scatter.tile), (*live.shape, *rows.shape))
        if isinstance(scatter.atomic, str):
            expected = (
                None
                if scatter.expected is None
                else np.broadcast_to(self.values(scatter.expected), live.shape)[live]
            )
            old = np.zeros(values.shape, values.dtype)
            old[live] = apply_atomic(
                scatter.atomic, rows.flat, rows.positions().ravel(), values[live].ravel(), expected
            ).reshape(-1, *rows.shape)
            if scatter.old is not None:
                self.slots.write(scatter.old, old.shape[1:], old)
        elif len(rows.offsets):
            self._store(scatter.table, rows, values[live], scatter.atomic)

    def _copy_elements(self, copy: Copy) -> None:
        (live, positions), (source, *_), (target,) = self.row_offsets(copy), copy.reads, copy.writes
        if source.space == "GM":
            tile = np.zeros(live.shape, source.dtype.numpy)
            tile[live] = self._memory[source.storage.operand][positions]
            self.slots.write(target, tile.shape[1:], tile)
            return
        flat, values = self._memory[target.storage.operand], self.values(source)
        values = np.broadcast_to(values, live.shape)[live]
        if isinstance(copy.atomic, str):
            apply_atomic(copy.atomic, flat, positions, values)
        elif len(positions):
            self._store(target, Window(flat, positions, (), ()), values, copy.atomic)

    def _number(self, number: Any, axes: int) -> Array:
        return np.asarray(in_register(self.scope(number))).reshape((-1,) + (1,) * axes)

    def _write(self, view: Ref, contents: Array | Window, add: bool = False) -> None:
        if view.space == "GM":
            self._store(view, self.window(view), contents, add)
        else:
            self.slots.write(view, self.shape(view), contents)

    def _store(self, view: Ref, window: Window, contents: Array | Window, add: bool) -> None:
        if add or (shared := self._shared.get(view.storage.operand)) is None:
            window.write(contents, add)
        else:
            shared.write(window, as_array(contents))

    def shape(self, view: Ref) -> Shape:
        return tuple(map(self.scope, view.shape))

    def window(self, view: Ref) -> Window:
        offsets = np.zeros(self.tasks, np.int64) + self.scope(view.offset)
        return Window(self._memory[view.storage.operand], offsets, self.shape(view), view.strides)

    def _read(self, view: Ref) -> Array | Window:
        if view.space != "GM":
            contents = self.slots.read(view, self.shape(view))
            if isinstance(contents, Window) and len(contents.offsets) != self.tasks:
                return contents.at(contents.offsets.repeat(self.tasks))
            return contents
        window = self.window(view)
        return window.read().copy() if view.storage.operand in self.changing else window

    def _copy(self, copy: Copy) -> None:
        if copy.mask is not None or isinstance(copy.atomic, str):
            self._copy_elements(copy)
            return
        source, target = copy.reads[0], copy.writes[0]
        contents = self._drain(copy) if source.space == "L0C" else self._read(source)
        self._write(target, contents, copy.atomic)

    def _drain(self, copy: Copy) -> Array | Window:
        source = copy.reads[0]
        accumulator = self.slots.accumulator(source, self.shape(source))
        if accumulator is not None and copy.writes[0].space == "GM":
            held, target = accumulator.result(), copy.writes[0]
            is_plain = not (copy.scale is not None or copy.relu or copy.atomic or self._shared)
            if is_plain and target.dtype.is_float:
                return held  # which are rounded as they are stored
            if isinstance(held, Window) and not isinstance(copy.scale, Ref | Expr):
                return replace(held, flat=self._drained(held.flat, copy).ravel())
        return self._drained(as_array(self._read(source)), copy)

    def _drained(self, values: Array, copy: Copy) -> Array:
        dtype, scale = copy.writes[0].dtype, copy.scale
        if isinstance(scale, Ref):
            values = (
                values.astype(np.float32) * as_array(self._read(scale))[:, None, : values.shape[-1]]
            )
        elif scale is not None:
            values = values.astype(np.float32) * self._number(scale, 2).astype(np.float32)
        if copy.relu:
            values = np.maximum(values, 0)
        if not dtype.is_float and dtype.bits < 32 and dtype is not DType.BOOL:
            values = np.clip(np.rint(values), int(dtype.iinfo.min), int(dtype.iinfo.max))
        return values.astype(dtype.numpy, copy=False)

    def _mmad(self, mmad: Mmad) -> None:
        view = mmad.writes[0]
        shape, starts = self.shape(view), self.scope(mmad.init)
        accumulator = None if starts else self.slots.accumulator(view, shape)
        if accumulator is None:
            total = None
            if not starts:
                total = as_array(self._read(view))
            elif len(mmad.reads) == 3:
                total = as_array(self._read(mmad.reads[2])).astype(view.dtype.numpy)[:, None]
            accumulator = Accumulator(total, shape, not view.dtype.is_float)
        factors = [self._widen(self._read(factor), mmad.mode) for factor in mmad.reads[:2]]
        if mmad.scale_block:
            factors = scaled(factors, [*map(self.values, mmad.reads[2:])], mmad.scale_block)
        accumulator.add(*factors)
        self.slots.write(view, shape, accumulator)

    def operands(self, compute: Compute) -> list[Array]:
        operands = []
        for operand in compute.operands:
            if not isinstance(operand, Ref):
                operands.append(self._number(operand, compute.writes[0].ndim))
                if isinstance(operand, Expr) and compute.route is None:
                    _check_held(compute, operand, operands[-1])
            elif compute.route is None:
                operands.append(self.values(operand))
            else:
                operands.append(as_array(self._widen(self._read(operand), "")))
        return operands

    def _compute(self, compute: Compute) -> None:
        view = compute.writes[0]
        shape, result = self.shape(view), opcodes.compute(compute, self.operands(compute))
        # What a copy pipe rearranges goes to the cube, which wants it wide: convert it only once.
        feeds_cube = compute.route is not None and bool(compute.reads)
        if not feeds_cube:
            result = result.astype(view.dtype.numpy, copy=False)
        if result.shape[1:] != shape:
            result = np.broadcast_to(result, (len(result), *shape))
        self.slots.write(view, shape, result)


def _check_held(compute: Compute, scalar: Expr, values: Array) -> None:
    """A scalar takes the dtype of the tiles beside it, which must be able to hold it."""
    tiles = compute.writes if compute.name in ("where", "fill", "arange") else compute.reads
    dtype = tiles[0].dtype
    if dtype.is_float:
        if compute.name not in ("add", "sub", "mul", "div", "power"):
            return
        lost = np.isfinite(values) & ~np.isfinite(values.astype(np.float64).astype(dtype.numpy))
    elif dtype is DType.BOOL:
        return
    else:
        least, most = int(dtype.iinfo.min), int(dtype.iinfo.max)
        if not scalar.is_float and least <= scalar.low and scalar.high <= most:
            return
        lost = (values < least) | (values > most) | (values % 1 != 0)
    if lost.any():
        raise KernelError(
            f"{compute.name}: {dtype} cannot hold {values[lost][0]}; tk.cast to a dtype that can",
            source=compute.source,
        )
