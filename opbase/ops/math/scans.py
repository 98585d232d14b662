"""Running sums, products and extremes."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout
from opbase.ops.along_axis import AlongAxis
from opbase.ops.rows import MAX, MIN, SUM, Fold, RowPlan
from opbase.ops.templates.boxes import spread
from opbase.ops.templates.ordering import compare
from opbase.ops.templates.vector import EVERY_DTYPE, MOST_TILE, summing_dtype
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel


def _along_rows(tile: tk.View, axis: int, function: Callable[[tk.View], tk.View]) -> tk.View:
    if axis == tile.ndim - 1:
        return function(tile)
    order = [*range(tile.ndim)]
    order[axis], order[-1] = order[-1], axis
    return tk.transpose(function(tk.transpose(tile, *order)), *order)


def _scanned(combine: Callable[..., tk.View], rows: tk.View) -> tk.View:
    """Hillis and Steele's scan: each step doubles the run that an element has combined."""
    at = tk.arange(rows.shape[-1], tk.i32)
    for step in range((rows.dims[-1] - 1).bit_length()):
        before = at - (1 << step)
        rows = tk.where(
            compare(tk.less, before, 0), rows, combine(tk.take(rows, tk.maximum(before, 0)), rows)
        )
    return rows


def _product(rows: tk.View) -> tk.View:
    return tk.take(_scanned(tk.mul, rows), tk.arange(1, tk.i32, rows.shape[-1] - 1))


PRODUCT = Fold(lambda tile, axis: _along_rows(tile, axis, _product), tk.mul, 1.0)


def near_one(rng: np.random.Generator, dtype: DType, example: Example) -> Example:
    """The example with floats whose long products stay in range."""
    (x,) = example.arrays(rng, dtype)
    scaled = np.asarray(1 + np.nan_to_num(x.astype(float)).clip(-3, 3) / 1000).astype(x.dtype)
    return example._replace(inputs=[scaled]) if dtype.is_float else example


class Scan(AlongAxis):
    dtypes, temporaries = EVERY_DTYPE, 4
    fold: ClassVar[Fold]
    function: ClassVar[np.ufunc]

    def infer(self, x: Layout) -> Layout:
        result = super().infer(x)
        return Layout.dense(x.shape, x.dtype) if self.fold.is_extreme else result

    def within(self, tile: tk.View, axis: int) -> tk.View:
        return _along_rows(tile, axis, partial(_scanned, self.fold.between))

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        with self.plan(x, out, tiling).spread(1) as plan:
            self._scan(plan, summing_dtype(x.dtype))

    def _scan(self, plan: RowPlan, dtype: DType) -> None:
        fold = self.fold
        for rows, (values,), (target,) in plan.each(1, lambda tile: tk.cast(tile, dtype)):
            before = rows.per_row(fold.start(dtype), dtype) if plan.steps > 1 else None
            for box in rows.boxes():
                tile = spread(rows.tile(values, box), box.of(target))
                running = self.within(tile, *plan.axes) if plan.axes else tile
                if before is not None:
                    running = fold.between(running, before)
                    fold.between(before, fold.within(tile, *plan.axes), out=before)
                box.store(running, target)

    def reference(self, x: Array) -> Array:
        dtype = x.dtype if x.dtype.kind == "f" else np.int64
        return self.function.accumulate(np.atleast_1d(x), self.axis, dtype).reshape(x.shape)


@register_kernel("cumprod")
class Cumprod(Scan):
    """The running product along `axis`, in the dtypes of `cumsum`."""

    fold, function = PRODUCT, np.multiply

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return map(partial(near_one, rng, dtype), super().examples(rng, dtype))


@register_kernel("cummax")
class Cummax(Scan):
    """The largest value so far along `axis`, or NaN from the first one on."""

    fold, function = MAX, np.maximum


@register_kernel("cummin")
class Cummin(Scan):
    """The smallest value so far along `axis`, or NaN from the first one on."""

    fold, function = MIN, np.minimum


@register_kernel("cumsum")
class Cumsum(Scan):
    """The running sum along `axis`. Floats add up in float32; int8, uint8 and bool give int32."""

    fold, function, temporaries = SUM, np.add, 2

    def within(self, tile: tk.View, axis: int) -> tk.View:
        return tk.cumsum(tile, axis)

    def absolute_error(self, *inputs: Array) -> Any:
        """Within a tile the terms are added one by one, and all roundings may go the same way."""
        terms = min(np.atleast_1d(inputs[0]).shape[self.axis], MOST_TILE)
        return terms * tk.f32.finfo.eps / 2 * np.abs(self.reference(*inputs))
