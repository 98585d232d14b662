"""Finding the bin of each value."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, dense_strides
from opbase.ops.templates.boxes import index_dtype, offsets, plain_boxes, spread
from opbase.ops.templates.compose import inline
from opbase.ops.templates.ordering import compare
from opbase.ops.templates.vector import NUMBERS, summing_dtype
from opbase.ops.tensor.movement import Movement
from opbase.ops.tensor.scattering import scatter_tile
from opbase.runtime.arguments import whole_number
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, Example, random_array
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel


class _Searching(Movement):
    dtypes, temporaries = NUMBERS, 8

    def default_tile(self, chip: Chip, inputs: Sequence[Layout], tiling: Tiling) -> int:
        return scatter_tile(self, chip, inputs[-1], tiling)


@register_kernel("search_sorted")
class SearchSorted(_Searching):
    """How many elements of its rising row lie below each of `x`, or not above it if `right`.

    `rows` and `x` differ only in their last axis. NaN lies above everything. The result is int64.
    """

    sized = tuple(Example([(shape[0], 64), shape]) for shape in BENCHMARK_SHAPES.values())

    def init(self, *, right: bool = False) -> None:
        self.right = right

    def infer(self, rows: Layout, x: Layout) -> Layout:
        self.input_dtype(rows, x)
        if not rows.ndim == x.ndim > 0 or rows.shape[:-1] != x.shape[:-1]:
            raise invalid_tensor(
                f"{self.name}: {list(rows.shape)} and {list(x.shape)} differ in a leading axis"
            )
        return Layout.dense(x.shape, tk.i64)

    def compute(self, rows: tk.View, x: tk.View, out: tk.View, **tiling: Any) -> None:
        size, dtype, wide = rows.dims[-1], index_dtype(2 * rows.size), summing_dtype(x.dtype)
        for box in plain_boxes(out, **tiling):
            keys = spread(tk.cast(box.load(x), wide), box.of(out))
            before = offsets(box, out, [*dense_strides(rows.dims)[:-1], 0], dtype) - 1
            count = tk.full(tk.UB(), keys.shape, 0, dtype)
            for bit in reversed(range(size.bit_length())):
                trial = tk.minimum(count + (1 << bit), size)
                seen = tk.cast(tk.gather(rows.reshape(-1), before + trial), wide)
                is_past = compare(tk.greater if self.right else tk.greater_equal, seen, keys)
                if wide.is_float:
                    is_past = is_past | (tk.not_equal(seen, seen) & tk.equal(keys, keys))
                count = tk.where(is_past, count, trial)
            box.store(count, out)

    def reference(self, rows: Array, x: Array) -> Array:
        places = np.zeros(x.shape, np.int64)
        for at in np.ndindex(x.shape[:-1]):
            places[at] = np.searchsorted(rows[at], x[at], "right" if self.right else "left")
        return places

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for number, shape in enumerate([(3, 37), (1,), (2, 0), (5003,)]):
            rows = np.sort(random_array(rng, shape, dtype))
            yield Example([rows, (*shape[:-1], 701)], {"right": number % 2 == 1})


@register_kernel("histogram")
class Histogram(_Searching):
    """How many elements fall in each of `bins` equal parts of `min` to `max`, as int32."""

    sized = tuple(
        Example([shape], {"bins": 64, "min": -3, "max": 3}) for shape in BENCHMARK_SHAPES.values()
    )
    cases = (
        Example([(37, 131)], {"bins": 7, "min": -2, "max": 99}),
        Example([(0,)], {"bins": 1, "min": 0, "max": 1}),
        Example([(20011,)], {"bins": 64, "min": 0, "max": 63}),
    )

    def init(self, *, bins: int, min: float, max: float) -> None:
        self.bins = whole_number(bins, "histogram: bins", least=1)
        self.min, self.max = float(self.number("min", min)), float(self.number("max", max))
        if not self.min < self.max:
            raise OpbaseError(f"histogram: min must lie below max, unlike {min} and {max}")

    def infer(self, x: Layout) -> Layout:
        self.input_dtype(x)
        return Layout.dense([self.bins], tk.i32)

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        inline("fill", [], [out], shape=out.dims, dtype=tk.i32)
        x = x.reshape(x.size)
        for box in plain_boxes(x, **tiling) if x.size else ():
            values = spread(tk.cast(box.load(x), tk.f32), box.of(x))
            at = (values - self.min) * float(self.bins) / (self.max - self.min)
            bins = tk.cast(tk.minimum(at, float(self.bins - 1)), tk.i32)
            ones = tk.full(tk.UB(), bins.shape, 1, tk.i32)
            tk.scatter(
                out, bins, ones, mask=(values >= self.min) & (values <= self.max), atomic=True
            )

    def reference(self, x: Array) -> Array:
        values = x.astype(np.float32)
        inside = values[(values >= self.min) & (values <= self.max)]
        at = ((inside - self.min) * self.bins / (self.max - self.min)).astype(int)
        return np.bincount(np.minimum(at, self.bins - 1), minlength=self.bins)
