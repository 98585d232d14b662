"""Sums and extremes over any axes."""

from collections.abc import Iterable, Sequence
from functools import partial
from math import isfinite, nan
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout, dense_strides
from opbase.ops.math.scans import PRODUCT, near_one
from opbase.ops.reduction import Axes, Reduction
from opbase.ops.rows import MAX, MIN, SUM, RowPlan, Rows, Value, as_float32, with_ones
from opbase.ops.templates.boxes import index_dtype, offsets, spread
from opbase.ops.templates.vector import EVERY_DTYPE, NUMBERS, integer_range, summing_dtype
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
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


@register_kernel("prod")
class Prod(Reduction):
    """The product over `axis`. Floats multiply in float32; narrow integers and bool give int32."""

    dtypes, fold, temporaries = EVERY_DTYPE, PRODUCT, 4

    def reference(self, x: Array) -> Any:
        return self.reduced(np.prod, x)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return map(partial(near_one, rng, dtype), super().examples(rng, dtype))


@register_kernel("norm")
class Norm(Reduction):
    """`sum(|x| ** p) ** (1 / p)` over `axis`, for a finite `p` other than 0."""

    temporaries = 3

    def init(self, *, p: float = 2, axis: Axes = None, keepdims: bool = False) -> None:
        super().init(axis=axis, keepdims=keepdims)
        self.p = self.number("p", p)
        if not p or not isfinite(p):
            raise OpbaseError(f"norm: p is finite and not 0, unlike {p}; use max, min or sum")

    def prologue(self, *tiles: tk.View) -> tk.View:
        x = tk.cast(tiles[0], tk.f32)
        return x * x if self.p == 2 else tk.absolute(x) if self.p == 1 else tk.absolute(x) ** self.p

    def finish(self, total: tk.View, length: int) -> tk.View:
        return tk.sqrt(total) if self.p == 2 else total if self.p == 1 else total ** (1 / self.p)

    def reference(self, x: Array) -> Any:
        return self.reduced(np.sum, np.abs(x) ** self.p) ** (1 / self.p)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for number, example in enumerate(super().examples(rng, dtype)):
            yield example._replace(attrs={**example.attrs, "p": (2, 1, 2.5)[number % 3]})


@register_kernel("var_mean")
class VarMean(Reduction):
    """The variance and the mean over `axis`. The squares are divided by n - `correction`.

    With `root` the first result is the standard deviation.
    """

    temporaries = 3

    def init(
        self,
        *,
        axis: Axes = None,
        keepdims: bool = False,
        correction: float = 1,
        root: bool = False,
    ) -> None:
        super().init(axis=axis, keepdims=keepdims)
        self.correction, self.root = self.number("correction", correction), root

    def infer(self, *inputs: Layout) -> Any:
        return [super().infer(*inputs)] * 2

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        plan = self.plan(operands, tiling)
        if plan.shares > 1:
            self._in_shares(operands, tiling)
            return
        for rows, (values,), (variances, means) in plan.each(1, as_float32):
            mean = rows.fold(SUM, values) / float(plan.length)
            squares = rows.fold(SUM, rows.map(_squared_distance, values, mean))
            rows.store_per_row(self.finish(squares, plan.length), variances)
            rows.store_per_row(mean, means)

    def _in_shares(self, operands: Sequence[tk.View], tiling: Tiling) -> None:
        """All cores need the mean before they can start on the squares."""
        x, axes = operands[0], self.axes_of(self.axis, operands[0].ndim)
        exact = tk.scratch(with_ones(x.dims, axes), tk.f32)
        variances, means = (view.reshape(*exact.dims) for view in operands[1:])
        first = RowPlan([x, exact, means], x.dims, axes, tiling, keeps_rows=False)
        for rows, (total,), targets in first.totals(1, SUM, lambda rows, values: values):
            for target in targets:
                rows.store_per_row(total / float(first.length), target)
        tk.barrier()

        def terms(rows: Rows, values: Sequence[Value]) -> list[Value]:
            return [rows.map(_squared_distance, *values)]

        second = RowPlan([x, exact, variances], x.dims, axes, tiling, keeps_rows=False)
        for rows, (squares,), (target,) in second.totals(2, SUM, terms):
            rows.store_per_row(self.finish(squares, first.length), target)

    def finish(self, total: tk.View, length: int) -> tk.View:
        variance = total / float(max(length - self.correction, 0))
        return tk.sqrt(variance) if self.root else variance

    def reference(self, x: Array) -> Any:
        length, axes = self.reduction_length(x), self.axes_of(self.axis, x.ndim)
        squares = np.square(x - x.sum(axes, keepdims=True) / length)
        variance = self.reduced(np.sum, squares) / max(length - self.correction, 0)
        return np.sqrt(variance) if self.root else variance, self.reduced(np.sum, x) / length


def _squared_distance(x: tk.View, mean: tk.View) -> tk.View:
    centred = as_float32(x) - mean
    return centred * centred


class _Position(Reduction):
    dtypes = NUMBERS
    temporaries = 3

    def init(self, *, axis: Axes = None, keepdims: bool = False, with_values: bool = False) -> None:
        super().init(axis=axis, keepdims=keepdims)
        self.with_values = with_values

    def infer(self, *inputs: Layout) -> Any:
        values = super().infer(*inputs)
        return [*[values] * self.with_values, Layout.dense(values.shape, tk.i64)]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        plan, dtype = self.plan(operands, tiling), summing_dtype(operands[0].dtype)
        if (shares := plan.shares) > 1:
            self._in_shares(plan, shares, dtype)
            return
        for rows, (x,), (*values, out) in plan.each(1, lambda tile: tk.cast(tile, dtype)):
            is_short = plan.steps == 1 and len(plan.axes) == 1 and dtype.is_float
            if values or not is_short:
                best = rows.fold(self.fold, x, dtype)
            for view in values:
                rows.store_per_row(best, view)
            if is_short:
                tile = spread(rows.tile(x, rows.box()), rows.box().of(plan.views[0]))
                keys = tile if self.fold is MAX else -tile
                rows.store_per_row(tk.argmax(keys, *plan.axes), out)
            else:
                rows.store_per_row(_first_of(rows, x, best, _positions(rows)), out)

    def _in_shares(self, plan: RowPlan, shares: int, dtype: DType) -> None:
        """Each core finds the best of its part of a row, and a second stage the best of those."""
        shape = (shares, *with_ones(plan.shape, plan.axes))
        bests, places = tk.scratch(shape, dtype), tk.scratch(shape, index_dtype(plan.length))
        for rows, (x,), _ in plan.each(1, lambda tile: tk.cast(tile, dtype), shares):
            best = rows.fold(self.fold, x, dtype)
            rows.store_per_row(best, bests[rows.share])
            rows.store_per_row(_first_of(rows, x, best, _positions(rows)), places[rows.share])
        tk.barrier()
        results = [view.window(*[(0, size, 1) for size in shape[1:]]) for view in plan.views[1:]]
        last = RowPlan([bests, places, *results], shape, [0], plan.tiling)
        for rows, (x, positions), (*values, out) in last.each(2):
            best = rows.fold(self.fold, x, dtype)
            for view in values:
                rows.store_per_row(best, view)
            rows.store_per_row(_first_of(rows, x, best, positions, places.dtype), out)

    def position(self, function: Any, extreme: Any, x: Array) -> Any:
        axes = self.axes_of(self.axis, x.ndim)
        last = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
        rows = last.reshape(*last.shape[: x.ndim - len(axes)], self.reduction_length(x))
        found = np.asarray(function(rows, axis=-1))
        found = np.expand_dims(found, axes) if self.keepdims else found
        return (self.reduced(extreme, x), found) if self.with_values else found

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for number, example in enumerate(super().examples(rng, dtype)):
            yield example._replace(attrs={**example.attrs, "with_values": number % 3 == 1})


def _first_of(
    rows: Rows, x: Value, best: tk.View, positions: Value, dtype: DType | None = None
) -> tk.View:
    """The first place in each row that holds its best value, or NaN."""
    wide = dtype or index_dtype(rows.length)

    def candidates(tile: tk.View, positions: tk.View) -> tk.View:
        found = tk.equal(tile, best)
        found = found | tk.not_equal(tile, tile) if tile.dtype.is_float else found
        return tk.where(found, positions, integer_range(wide)[1])

    return rows.fold(MIN, rows.map(candidates, x, positions), wide)


def _positions(rows: Rows) -> Value:
    plan, dtype = rows.plan, index_dtype(rows.length)
    steps = dict(
        zip(plan.axes, dense_strides(tuple(plan.shape[n] for n in plan.axes)), strict=True)
    )
    strides = [steps.get(axis, 0) for axis in range(len(plan.shape))]
    return Value(lambda box: offsets(box, plan.views[0], strides, dtype))


@register_kernel("argmax")
class ArgMax(_Position):
    """Where the first largest value, or NaN, lies, as int64. Several axes count as one, flat.

    `with_values` gives that value first.
    """

    fold = MAX

    def reference(self, x: Array) -> Any:
        return self.position(np.argmax, np.max, x)


@register_kernel("argmin")
class ArgMin(_Position):
    """Where the first smallest value, or NaN, lies, as int64. Several axes count as one, flat.

    `with_values` gives that value first.
    """

    fold = MIN

    def reference(self, x: Array) -> Any:
        return self.position(np.argmin, np.min, x)
