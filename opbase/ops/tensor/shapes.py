"""The same elements in another arrangement."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, Format
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import (
    BLOCK_BYTES,
    Layout,
    block_elements,
    dense_strides,
    reshaped_strides,
    round_up,
)
from opbase.ops.templates.boxes import boxes, move
from opbase.ops.templates.transfers import is_short_row
from opbase.ops.tensor.movement import Movement
from opbase.runtime.arguments import as_shape
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

_SHORT_ROW = 32
_LONG_SIDE = 128


@register_kernel("reshape")
class Reshape(Movement):
    """A view in `shape`, where one size may be -1. It copies only if it must, or into `out`."""

    keeps_axes = False
    cases = (
        Example([(6, 37, 11)], {"shape": (-1, 33)}),
        Example([(1, 1)], {"shape": ()}),
        Example([(0, 4)], {"shape": (2, 0)}),
        Example([(3, 40009)], {"shape": (40009, 3)}),
    )
    sized = tuple(Example([shape], {"shape": (-1,)}) for shape in BENCHMARK_SHAPES.values())

    def init(self, *, shape: Sequence[int]) -> None:
        self.shape = as_shape(shape, least=-1)

    def infer(self, x: Layout) -> Layout:
        known = prod(size for size in self.shape if size != -1)
        shape = tuple(x.size // max(known, 1) if size == -1 else size for size in self.shape)
        if prod(shape) != x.size or self.shape.count(-1) > 1:
            raise invalid_tensor(f"cannot reshape {list(x.shape)} to {list(self.shape)}")
        is_same_image = shape == x.shape and x.format is not Format.NZ
        return Layout.dense(shape, x.dtype, x.format if is_same_image else Format.ND)

    def view(self, *inputs: Layout) -> Layout | None:
        x, (shape, _, _, format, _) = inputs[0], self.infer(*inputs)
        strides = (
            dense_strides(shape) if x.is_contiguous else reshaped_strides(x.shape, x.strides, shape)
        )
        if strides is None or x.format.is_blocked:
            return None
        return Layout(shape, x.dtype, strides, format, x.alignment)

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        move(x, out.reshape(*x.dims), **tiling)

    def reference(self, x: Array) -> Array:
        return x.reshape(self.shape)


@register_kernel("transpose")
class Transpose(Movement):
    """A copy whose axis `n` is the input's axis `perm[n]`. By default the axes are reversed."""

    fetches_tiling = True
    keeps_axes = False
    cases = (
        Example([(131, 257)]),
        Example([()]),
        Example([(3, 0, 2)]),
        Example([(3, 37, 5, 67)], {"perm": (0, 2, 1, 3)}),
        Example([(2, 3, 61, 67)], {"perm": (0, -2, -1, 1)}),
        Example([(5, 7, 3, 11, 13)]),
        Example([(40009, 2)]),
    )
    sized = tuple(Example([shape]) for shape in BENCHMARK_SHAPES.values())

    def init(self, *, perm: Sequence[int] | None = None) -> None:
        self.perm = perm

    def order(self, rank: int) -> list[int]:
        if self.perm is None:
            return list(reversed(range(rank)))
        if not isinstance(self.perm, Sequence) or len(self.axes_of(self.perm, rank)) != rank:
            raise OpbaseError(f"transpose: perm must name each of {rank} axes, not {self.perm!r}")
        return [axis % rank for axis in self.perm]

    def infer(self, x: Layout) -> Layout:
        order = self.order(x.ndim)
        return Layout.dense([x.shape[axis] for axis in order], x.dtype, x.format.permuted(order))

    def streamed(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Sequence[Layout]:
        return [*inputs, *outputs, *outputs]

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        if chip.is_split and (tile := self._measured_tile(chip, inputs[0])):
            given = {"tile": tile, "buffers": 1, **given}
        return super().choose_tiling(chip, inputs, given)

    def _measured_tile(self, chip: Chip, x: Layout) -> int | None:
        """Where Huawei's kernels take the time of small tiles in one buffer, the size of those."""
        order = [axis for axis in self.order(x.ndim) if x.shape[axis] > 1]
        if order == sorted(order):
            return None
        row, has_registers = x.shape[order[-1]], chip.vector.has_registers
        if order[-1] != max(order):
            sides = row, x.shape[max(order)]
            if min(sides) < _LONG_SIDE:
                return None
            is_ragged = any(side % block_elements(x.dtype) for side in sides)
            return x.dtype.elements_in(1024 * (4 if has_registers else 8 if is_ragged else 6))
        if row < _SHORT_ROW or is_short_row(row, x.dtype) or has_registers:
            return None
        # Long rows that stay whole move a few at a time, or singly if they end inside a block.
        is_ragged = row % block_elements(x.dtype) > 0
        return min(max(round_up(row, BLOCK_BYTES), 128 if is_ragged else 1024), 8192)

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        for box, (source, target) in boxes([x.permute(*self.order(x.ndim)), out], **tiling):
            box.store(box.load(source), target)
            if box.buffers == 1:  # the one buffer holds the tile from load to store
                tk.pipe_barrier()

    def reference(self, x: Array) -> Array:
        return x.transpose(self.perm)


@register_kernel("broadcast_to")
class BroadcastTo(Movement):
    """A copy in `shape`, which repeats the axes of size 1 and adds leading ones."""

    cases = (
        Example([(37, 1)], {"shape": (3, 37, 131)}),
        Example([()], {"shape": (40009,)}),
        Example([(3,)], {"shape": (5003, 3)}),
        Example([(1, 3)], {"shape": (0, 3)}),
    )
    sized = tuple(Example([shape[-1:]], {"shape": shape}) for shape in BENCHMARK_SHAPES.values())

    def init(self, *, shape: Sequence[int]) -> None:
        self.shape = as_shape(shape)

    def infer(self, x: Layout) -> Layout:
        pairs = zip(reversed(x.shape), reversed(self.shape), strict=False)
        if x.ndim > len(self.shape) or any(old not in (1, new) for old, new in pairs):
            raise invalid_tensor(
                f"cannot broadcast {list(x.shape)} to {list(self.shape)}; sizes must be equal or 1"
            )
        return Layout.dense(self.shape, x.dtype)

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        move(x, out, **tiling)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)
