"""Running sums."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout
from opbase.ops.rows import RowOperator, RowPlan
from opbase.ops.vector import EVERY_DTYPE, MOST_TILE, summing_dtype
from opbase.runtime.examples import Example, axis_benchmarks, axis_examples
from opbase.runtime.registry import register_kernel


@register_kernel("cumsum")
class Cumsum(RowOperator):
    """The running sum along `axis`. Floats add up in float32; int8, uint8 and bool give int32."""

    dtypes, in_place = EVERY_DTYPE, True

    def init(self, *, axis: int = -1) -> None:
        self.axis = axis

    def infer(self, x: Layout) -> Layout:
        self.axis_of(self.axis, x.ndim)
        return Layout.dense(x.shape, x.dtype if x.dtype.is_float else summing_dtype(x.dtype))

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        plan = RowPlan([x, out], x.dims, [self.axis % x.ndim], tiling)
        dtype = summing_dtype(x.dtype)
        for rows, (values,), (target,) in plan.each(1, lambda tile: tk.cast(tile, dtype)):
            before = rows.per_row(0, dtype) if plan.steps > 1 else None
            for box in rows.boxes():
                tile = rows.tile(values, box)
                sums = tk.cumsum(tile, *plan.axes) if plan.axes else tile
                if before is not None:
                    sums = sums + before
                    tk.add(before, tk.reduce_sum(tile, *plan.axes), out=before)
                box.store(sums, target)

    def reference(self, x: Array) -> Array:
        return np.cumsum(x, self.axis)

    def absolute_error(self, *inputs: Array) -> Any:
        """Within a tile the terms are added one by one, and all roundings may go the same way."""
        terms = min(inputs[0].shape[self.axis], MOST_TILE)
        return terms * tk.f32.finfo.eps / 2 * np.abs(self.reference(*inputs))

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return axis_examples(rng, dtype)

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return axis_benchmarks()
