"""Sums and extremes over any axes."""

from math import nan
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout, dense_strides
from opbase.ops.reduction import Reduction
from opbase.ops.rows import MAX, MIN, RowPlan, Rows, Value
from opbase.ops.templates.boxes import Box, spread
from opbase.ops.templates.vector import EVERY_DTYPE, NUMBERS, integer_range, summing_dtype
from opbase.runtime.operators.registry import register_kernel


@register_kernel("sum")
class Sum(Reduction):
    """The sum over `axis`. Floats add up in float32; int8, uint8 and bool give int32."""

    dtypes = EVERY_DTYPE

    def reference(self, x: Array) -> Any:
        return self.reduced(np.sum, x)


@register_kernel("mean")
class Mean(Reduction):
    """The mean over `axis`, added up in float32."""

    def finish(self, total: tk.View, length: int) -> tk.View:
        return total / length if length else total * nan

    def reference(self, x: Array) -> Any:
        return self.reduced(np.sum, x) / self.reduction_length(x)


@register_kernel("add_reduce")
class AddReduce(Reduction):
    """`sum(a + b)` over `axis`, in one kernel that never stores `a + b`."""

    arity = 2

    def prologue(self, *tiles: tk.View) -> tk.View:
        a, b = (tk.cast(tile, tk.f32) for tile in tiles)
        return a + b

    def reference(self, a: Array, b: Array) -> Any:
        return self.reduced(np.sum, a + b)


@register_kernel("max")
class Max(Reduction):
    """The largest value over `axis`, or NaN if there is one."""

    dtypes, fold = EVERY_DTYPE, MAX

    def reference(self, x: Array) -> Any:
        return self.reduced(np.max, x)


@register_kernel("min")
class Min(Reduction):
    """The smallest value over `axis`, or NaN if there is one."""

    dtypes, fold = EVERY_DTYPE, MIN

    def reference(self, x: Array) -> Any:
        return self.reduced(np.min, x)


class _Position(Reduction):
    dtypes = NUMBERS
    temporaries = 3

    def output_dtype(self, *inputs: Layout) -> DType:
        self.input_dtype(*inputs)
        return tk.i64

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        plan, dtype = self.plan(operands, tiling), summing_dtype(operands[0].dtype)
        for rows, (x,), (out,) in plan.each(1, lambda tile: tk.cast(tile, dtype)):
            if plan.steps == 1 and len(plan.axes) == 1 and dtype.is_float:
                tile = spread(rows.tile(x, rows.box()), rows.box().of(plan.views[0]))
                keys = tile if self.fold is MAX else -tile
                rows.store_per_row(tk.argmax(keys, *plan.axes), out)
            else:
                rows.store_per_row(_first_of(rows, x, rows.fold(self.fold, x, dtype)), out)

    def position(self, function: Any, x: Array) -> Array:
        axes = self.axes_of(self.axis, x.ndim)
        last = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
        rows = last.reshape(*last.shape[: x.ndim - len(axes)], self.reduction_length(x))
        found = np.asarray(function(rows, axis=-1))
        return np.expand_dims(found, axes) if self.keepdims else found


def _first_of(rows: Rows, x: Value, best: tk.View) -> tk.View:
    """The first place in each row that holds its best value, or NaN."""
    dtype = tk.i32 if rows.length < 2**31 else tk.i64

    def candidates(tile: tk.View, positions: tk.View) -> tk.View:
        found = tk.equal(tile, best)
        found = found | tk.not_equal(tile, tile) if tile.dtype.is_float else found
        return tk.where(found, positions, integer_range(dtype)[1])

    positions = Value(lambda box: _positions(rows.plan, box, dtype))
    return rows.fold(MIN, rows.map(candidates, x, positions), dtype)


def _positions(plan: RowPlan, box: Box, dtype: DType) -> tk.View:
    """Each element's place in its row."""
    shape, total = box.of(plan.views[0]).shape, None
    strides = dense_strides(tuple(plan.shape[axis] for axis in plan.axes))
    for axis, stride in zip(plan.axes, strides, strict=True):
        steps = tk.arange(shape[axis], dtype, box.start(axis))
        steps = (steps * stride if stride > 1 else steps)[(..., *[None] * (len(shape) - axis - 1))]
        total = steps if total is None else total + steps
    return tk.full(tk.UB(), (1,), 0, dtype) if total is None else total


@register_kernel("argmax")
class ArgMax(_Position):
    """Where the first largest value, or NaN, lies, as int64. Several axes count as one, flat."""

    fold = MAX

    def reference(self, x: Array) -> Array:
        return self.position(np.argmax, x)


@register_kernel("argmin")
class ArgMin(_Position):
    """Where the first smallest value, or NaN, lies, as int64. Several axes count as one, flat."""

    fold = MIN

    def reference(self, x: Array) -> Array:
        return self.position(np.argmin, x)
