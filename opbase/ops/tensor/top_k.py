"""The largest elements along an axis."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, ceil_div
from opbase.ops.templates.boxes import Box, block_of, box_grid, grown, spread
from opbase.ops.templates.reordering import axis_last, reordered
from opbase.ops.templates.vector import NUMBERS, VectorOperator
from opbase.ops.tensor.sorting import sorted_reference, sorting_order, sorting_tile
from opbase.runtime.arguments import whole_number
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, ROW_CASES, Example, extreme_array
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel


@register_kernel("top_k")
class TopK(VectorOperator):
    """The `k` largest values along `axis` in falling order, and their positions as int64.

    NaN is the largest value, and equal values keep their order. For a row longer than the tile,
    `k` is at most half of the tile, which is about 2,000. Without `largest`, it gives the smallest
    in rising order.
    """

    dtypes, ulps = NUMBERS, 0

    def init(self, *, k: int, axis: int = -1, largest: bool = True) -> None:
        self.largest = largest
        self.k, self.axis = whole_number(k, "top_k: k"), axis

    def infer(self, x: Layout) -> Sequence[Layout]:
        axis, shape = self.axis_of(self.axis, x.ndim), list(x.shape)
        if self.k > shape[axis]:
            raise invalid_tensor(f"top_k: k is {self.k}, but axis {axis} of {shape} is shorter")
        shape[axis] = self.k
        return [Layout.dense(tuple(shape), dtype) for dtype in (self.input_dtype(x), tk.i64)]

    def default_tile(self, chip: Chip, inputs: Sequence[Layout], tiling: Tiling) -> int:
        return sorting_tile(chip)

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, *outputs = operands
        with reordered([x], outputs, axis_last(x.ndim, self.axis), tiling["cores"]) as views:
            self._top_of_rows(*views, **tiling)

    def _top_of_rows(self, x: tk.View, values: tk.View, positions: tk.View, **tiling: Any) -> None:
        """Each stage keeps the best of every tile, until the candidates of a row fit one tile."""
        tile, k, origins = tiling["tile"], self.k, None
        while x.dims[-1] > tile:
            if 2 * k > tile:
                raise OpbaseError(
                    f"top_k: rows of {x.dims[-1]:,} are sorted in tiles of {tile:,}, so k is at "
                    f"most {tile // 2:,}, not {k:,}"
                )
            whole, rest = divmod(x.dims[-1], tile)
            shape = (*x.dims[:-1], whole * k + min(rest, k))
            kept = tk.scratch(shape, x.dtype), tk.scratch(shape, tk.i32)
            self._keep_best(x, origins, *kept, tiling)
            tk.barrier()
            x, origins = kept
        self._keep_best(x, origins, values, positions, tiling)

    def _keep_best(
        self, x: tk.View, origins: tk.View | None, values: tk.View, places: tk.View, tiling: Tiling
    ) -> None:
        width, buffers = min(x.dims[-1], tiling["tile"]), tiling["buffers"]
        share = ceil_div(x.size, tiling["cores"] or tk.chip().vector_cores)
        row, outer = (*[1] * (x.ndim - 1), width), reversed(range(x.ndim - 1))
        sizes = grown(row, x.dims, outer, min(tiling["tile"], share), block_of([x]))
        first = Box(sizes, (0,) * x.ndim, buffers)
        for box, _ in box_grid(first, x.dims, range(x.ndim), tiling["cores"]):
            tile = spread(box.load(x), box.of(x))
            best = sorting_order(tile, self.largest)[..., : self.k]
            found = (
                best + box.start(x.ndim - 1)
                if origins is None
                else tk.take(box.load(origins), best)
            )
            results = box._replace(sizes=(*sizes[:-1], self.k))
            for result, view in ((tk.take(tile, best), values), (found, places)):
                results.store(result, view)

    def reference(self, x: Array) -> Sequence[Array]:
        return sorted_reference(x, self.axis, self.largest, self.k)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([extreme_array(rng, (23, 37), dtype)], {"k": 37})
        yield Example([(2, 3001)], {"k": 100}, {"tile": 256})
        yield Example(
            [extreme_array(rng, (3, 701), dtype)], {"k": 9, "largest": False}, {"tile": 256}
        )
        for shape, axis in ROW_CASES:
            yield Example([shape], {"k": min(shape[axis], 5), "axis": axis})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: Example([shape], {"k": 8}) for label, shape in BENCHMARK_SHAPES.items()}
