"""Sorting rows of any length."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout, ceil_div
from opbase.ops.templates.boxes import plain_boxes, spread
from opbase.ops.templates.reordering import axis_last, reordered
from opbase.ops.templates.vector import NUMBERS, VectorOperator, summing_dtype, working_dtype
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, ROW_CASES, Example, extreme_array
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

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
        """A long row is cut into blocks of half a tile, which a bitonic network merges in pairs."""
        width = max(tiling["tile"] // 64, 1) * 32
        if x.dims[-1] <= 2 * width:
            self._sort_tiles(x, (values, positions), {**tiling, "tile": 2 * width})
            return
        spare = [(tk.scratch(x.dims, x.dtype), tk.scratch(x.dims, tk.i32)) for _ in range(2)]
        self._sort_tiles(x, spare[0], {**tiling, "tile": 2 * width}, 2 * width)
        masks = [*_network(ceil_div(x.dims[-1], width))]
        for step, mask in enumerate(masks, 1):
            tk.barrier()
            target = (values, positions) if step == len(masks) else spare[step % 2]
            self._merge(spare[1 - step % 2], target, mask, width, tiling["cores"])

    def _sort_tiles(self, x: tk.View, target: Pair, tiling: Tiling, block: int = 32) -> None:
        for box in plain_boxes(x, **tiling, block=block):
            tile = spread(box.load(x), box.of(x))
            order = sorting_order(tile, self.descending)
            box.store(tk.take(tile, order), target[0])
            box.store(order + box.start(x.ndim - 1), target[1])

    def _merge(self, source: Pair, target: Pair, mask: int, width: int, cores: int | None) -> None:
        """Each block meets the one whose number differs by `mask`. The lower gets the first."""
        *leading, length = source[0].dims
        lower = [n for n in range(ceil_div(length, width)) if n < n ^ mask]
        for row, pair in tk.grid(prod(leading), len(lower), cores=cores):
            at = tk.unravel(row, leading) if leading else ()
            first = tk.lookup([n * width for n in lower], pair)
            second = tk.lookup([min((n ^ mask) * width, length) for n in lower], pair)
            # Only a row's last block is short, so the second follows the first without a gap.
            counts = [tk.minimum(length - start, width) for start in (first, second)]
            parts = [((first, counts[0], 1), (0, counts[0], 1))]
            parts += [((second, counts[1], 1), (width, counts[1], 1))]
            tiles = []
            for view in source:
                tile = tk.alloc(tk.UB(), (2 * width,), view.dtype)
                for there, here in parts:
                    tk.copy(view[at].window(there), tile.window(here))
                tiles.append(tile.window((0, counts[0] + counts[1], 1)))
            by_position = sorting_order(tiles[1], descending=False)
            order = sorting_order(tk.take(tiles[0], by_position), self.descending)
            order = tk.take(by_position, order)
            for tile, view in zip(tiles, target, strict=True):
                result = tk.alloc(tk.UB(), (2 * width,), view.dtype)
                tk.cast(tk.take(tile, order), view.dtype, out=result)
                for there, here in parts:
                    tk.copy(result.window(here), view[at].window(there))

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


def _network(blocks: int) -> Iterator[int]:
    """The steps that merge sorted pairs of blocks: a mirror image, and then halving distances.

    Every step moves smaller values down, so a row needs no padding to a power of two.
    """
    for level in range(2, (blocks - 1).bit_length() + 1):
        yield (1 << level) - 1
        yield from (1 << bit for bit in reversed(range(level - 1)))
