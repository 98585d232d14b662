"""Running sums."""

from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.ops.templates.along_axis import AlongAxis
from opbase.ops.templates.vector import EVERY_DTYPE, MOST_TILE, summing_dtype
from opbase.runtime.operators.registry import register_kernel


@register_kernel("cumsum")
class Cumsum(AlongAxis):
    """The running sum along `axis`. Floats add up in float32; int8, uint8 and bool give int32."""

    dtypes = EVERY_DTYPE

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        plan = self.plan(x, out, tiling)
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
        return np.cumsum(x, self.axis).reshape(x.shape)

    def absolute_error(self, *inputs: Array) -> Any:
        """Within a tile the terms are added one by one, and all roundings may go the same way."""
        terms = min(np.atleast_1d(inputs[0]).shape[self.axis], MOST_TILE)
        return terms * tk.f32.finfo.eps / 2 * np.abs(self.reference(*inputs))
