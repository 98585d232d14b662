"""Sorting rows of any length."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout, ceil_div
from opbase.ops.templates.boxes import index_dtype, plain_boxes, spread
from opbase.ops.templates.ordering import compare
from opbase.ops.templates.reordering import axis_last, reordered
from opbase.ops.templates.vector import NUMBERS, VectorOperator, summing_dtype, working_dtype
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, ROW_CASES, Example, extreme_array
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

# How many bisections a task makes at once.
_SEARCHES = 8
Pair = tuple[tk.View, tk.View]  # values, and the positions that they came from


def sorting_tile(chip: Chip) -> int:
    """Room for the values, their positions and the scratch of the sort."""
    return chip.buffers.ub // 48 // 256 * 256


def sorting_order(tile: tk.View, descending: bool) -> tk.View:
    """NaN is the largest value, and equal values keep their order."""
    if descending:
        return tk.argsort(tk.cast(tile, working_dtype(tile.dtype)))
    keys, last = tk.cast(tile, summing_dtype(tile.dtype)), tile.shape[-1] - 1
    if not keys.dtype.is_float:
        return tk.argsort(~keys)
    # The unit sorts downwards, so the row is read from its end, and the result too.
    backwards = -tk.arange(tile.shape[-1], tk.i32, -last)
    return tk.take(last - tk.argsort(tk.take(keys, backwards)), backwards)


def sorted_reference(x: Array, axis: int, descending: bool, count: int) -> tuple[Array, Array]:
    keys = np.moveaxis(x, axis, -1)
    keys = keys if keys.dtype.kind in "iu" else keys.astype(np.float32)
    if descending:
        order = np.lexsort((~keys if keys.dtype.kind in "iu" else -keys, keys == keys))
    else:
        order = np.argsort(keys, kind="stable")
    positions = np.moveaxis(order[..., :count], -1, axis)
    return np.take_along_axis(x, positions, axis), positions


@register_kernel("sort")
class Sort(VectorOperator):
    """The values along `axis` in order, and their positions as int64.

    NaN is the largest value, and equal values keep their order.
    """

    dtypes, ulps = NUMBERS, 0

    def init(self, *, axis: int = -1, descending: bool = False) -> None:
        self.axis, self.descending = axis, descending

    def infer(self, x: Layout) -> Sequence[Layout]:
        self.axis_of(self.axis, x.ndim)
        return [Layout.dense(x.shape, dtype) for dtype in (self.input_dtype(x), tk.i64)]

    def default_tile(self, chip: Chip, inputs: Sequence[Layout], tiling: Tiling) -> int:
        share = ceil_div(inputs[0].size, tiling["cores"] or chip.vector_cores)
        return min(sorting_tile(chip), max(share, inputs[0].shape[self.axis] + 32))

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, *outputs = operands
        with reordered([x], outputs, axis_last(x.ndim, self.axis), tiling["cores"]) as views:
            self._sort_rows(*views, **tiling)

    def _sort_rows(self, x: tk.View, values: tk.View, positions: tk.View, **tiling: Any) -> None:
        """A long row is sorted tile by tile, and each further stage merges its runs in pairs."""
        width, length = max(tiling["tile"] // 32, 1) * 32, x.dims[-1]
        if length <= width:
            self._sort_tiles(x, (values, positions), {**tiling, "tile": width})
            return
        spare = [(tk.scratch(x.dims, x.dtype), tk.scratch(x.dims, tk.i32)) for _ in range(2)]
        self._sort_tiles(x, spare[0], {**tiling, "tile": width}, width)
        levels = (ceil_div(length, width) - 1).bit_length()
        for level in range(levels):
            tk.barrier()
            target = (values, positions) if level == levels - 1 else spare[1 - level % 2]
            self._merge(spare[level % 2], target, level, width, tiling["cores"])

    def _sort_tiles(self, x: tk.View, target: Pair, tiling: Tiling, block: int = 32) -> None:
        for box in plain_boxes(x, **tiling, block=block):
            tile = spread(box.load(x), box.of(x))
            order = sorting_order(tile, self.descending)
            box.store(tk.take(tile, order), target[0])
            box.store(order + box.start(x.ndim - 1), target[1])

    def _merge(self, source: Pair, target: Pair, level: int, width: int, cores: int | None) -> None:
        """A task makes one tile of the result, from the parts of both runs that belong in it."""
        *leading, length = source[0].dims
        run, splits = width << level, self._splits(source[0], level, width, cores)
        tk.barrier()
        for row, number in tk.grid(*splits.dims, cores=cores):
            at, start = tk.unravel(row, leading) if leading else (), number * width
            first, count = start // (2 * run) * (2 * run), tk.minimum(length - start, width)
            second = tk.minimum(first + run, length)
            begin, following = (
                tk.load(splits[row, tk.minimum(n, splits.dims[1] - 1)], assume=0, most=run)
                for n in (number, number + 1)
            )
            ends_pair = start + count == tk.minimum(first + 2 * run, length)
            own = tk.select(ends_pair, second - first, following) - begin
            own = tk.minimum(tk.maximum(own, 0), count)
            spans = (first + begin, own), (second + start - first - begin, count - own)
            values, positions = (_side_by_side(view[at], spans, width) for view in source)
            places = tk.arange(count, tk.i32)
            places = tk.where(compare(tk.less, places, own), places, places + (width - own))
            order = tk.take(places, sorting_order(tk.take(values, places), self.descending))
            for tile, view in zip((values, positions), target, strict=True):
                result = tk.cast(tk.take(tile, order), view.dtype)
                tk.copy(result, view[at].tiles(width)[number])

    def _splits(self, x: tk.View, level: int, width: int, cores: int | None) -> tk.View:
        """For each tile of a merged pair of runs: how many of the elements before it come from the
        first run. That is the merge path of Green, McColl and Bader, which bisection finds.
        """
        length, run, dtype = x.dims[-1], width << level, index_dtype(x.size)
        splits = tk.scratch((x.size // length, ceil_div(length, width)), dtype)
        parts = splits.tiles(1, _SEARCHES)
        for row, part in tk.grid(*parts.counts, cores=cores):
            numbers = tk.arange(parts[row, part].shape[1], dtype, part * _SEARCHES)
            before = (numbers & (2 << level) - 1) * width
            first = numbers * width - before
            second, end = (tk.minimum(first + n * run, length) for n in (1, 2))
            taken, most = tk.maximum(before - (end - second), 0), tk.minimum(before, second - first)
            for step in tk.loop(run.bit_length()):
                trial = tk.minimum(taken + (1 << run.bit_length() - 1 >> step), most)
                places = first + trial - 1, second + before - trial
                a, b = (
                    tk.gather(
                        x.reshape(-1), tk.minimum(tk.maximum(n, 0), length - 1) + row * length
                    )
                    for n in places
                )
                is_past = _is_above(b, a) if self.descending else _is_above(a, b)
                tk.where(is_past, taken, trial, out=taken)
            tk.copy(taken[None], parts[row, part])
        return splits

    def reference(self, x: Array) -> Sequence[Array]:
        return sorted_reference(x, self.axis, self.descending, x.shape[self.axis])

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for descending in (False, True):
            attrs = {"descending": descending}
            yield Example([extreme_array(rng, (23, 37), dtype)], attrs)
            yield Example([extreme_array(rng, (3, 701), dtype)], attrs, {"tile": 256})
        yield from (
            Example([shape], {"axis": axis}) for shape, axis in ROW_CASES[:3] + ROW_CASES[4:]
        )

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: Example([shape]) for label, shape in BENCHMARK_SHAPES.items()}


def _is_above(a: tk.View, b: tk.View) -> tk.View:
    """NaN is above every number."""
    a, b = (tk.cast(tile, summing_dtype(tile.dtype)) for tile in (a, b))
    is_above = compare(tk.greater, a, b)
    return is_above | (tk.not_equal(a, a) & tk.equal(b, b)) if a.dtype.is_float else is_above


def _side_by_side(row: tk.View, spans: Sequence[tuple[tk.Int, tk.Int]], width: int) -> tk.View:
    """A tile with each span of the row at a multiple of `width`."""
    tile = tk.alloc(tk.UB(), (len(spans) * width,), row.dtype)
    for number, (start, count) in enumerate(spans):
        tk.copy(row.window((start, count, 1)), tile.window((number * width, count, 1)))
    return tile
