"""Attention against a cache of keys and values that is kept in pages."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from math import gcd
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, ceil_div
from opbase.ops.transformer.cube_unit import SIDE
from opbase.ops.transformer.flash_kernel import Fetch, Operands, attend
from opbase.ops.transformer.flash_operator import FlashOperator
from opbase.runtime.arguments import check_counts
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel


class PagedCache:
    """Keys and values are each one tensor of pages, or several whose last axes are joined."""

    def __init__(
        self,
        keys: Sequence[tk.View],
        values: Sequence[tk.View],
        table: tk.View,
        lengths: tk.View,
        assumed: Sequence[int],
        has_window: bool = False,
    ) -> None:
        self._keys, self._values, self._has_window = keys, values, has_window
        self._table, self._lengths, self._assumed = table, lengths, assumed
        self._page, self.heads = keys[0].dims[1:3]

    def length(self, batch: tk.Int) -> tk.Int:
        most = self._table.dims[1] * self._page
        length = tk.load(self._lengths[batch], assume=tk.lookup(self._assumed, batch), most=most)
        self._table.guard(length, most + 1)
        in_range: tk.Int = tk.maximum(tk.minimum(length, most), 0)
        return in_range

    def fetchers(self, batch: tk.Int, head: tk.Int) -> tuple[Fetch, Fetch]:
        keys, values = (
            partial(self._fetch, [x[:, :, head] for x in parts], batch)
            for parts in (self._keys, self._values)
        )
        return keys, values

    def new_tile(self, parts: Sequence[tk.View], rows: tk.Int) -> tk.View:
        return joined_tile(parts, rows)

    def _fetch(
        self, parts: list[tk.View], batch: tk.Int, first: tk.Int, count: tk.Int, columns: slice
    ) -> tk.View:
        """A piece never crosses the end of a page, wherever a window starts."""
        parts, piece = [pages[..., columns] for pages in parts], gcd(self._page, SIDE)
        tile = self.new_tile(parts, count)
        lead = first % piece if self._has_window else 0
        for n in tk.loop(tk.select(count > 0, tk.ceil_div(lead + count, piece), 0)):
            row = tk.maximum(n * piece - lead, 0)
            rows = tk.bounded(tk.minimum((n + 1) * piece - lead, count) - row, 0, piece)
            position = first + row
            # Timing without the table takes each sequence's pages to follow those of the last.
            entry, each = position // self._page, ceil_div(max(self._assumed), self._page)
            assumed = (batch * each + entry) % max(parts[0].dims[0], 1)
            page = tk.load(self._table[batch, entry], assume=assumed)
            join([pages[page] for pages in parts], position % self._page, rows, tile, row)
        return tile


def joined_tile(parts: Sequence[tk.View], rows: tk.Int) -> tk.View:
    return tk.alloc(tk.L1(2), (rows, sum(part.shape[-1] for part in parts)), parts[0].dtype)


def join(parts: Sequence[tk.View], first: tk.Int, rows: tk.Int, tile: tk.View, row: tk.Int) -> None:
    """Copies the same rows of each matrix side by side into the tile."""
    column: tk.Int = 0
    for part in parts:
        source = part.window((first, rows, 1), (0, part.shape[1], 1))
        tk.copy(source, tile.window((row, rows, 1), (column, part.shape[1], 1)))
        column = column + part.shape[1]


class PagedOperator(FlashOperator):
    """Its last inputs are the block table and the lengths, and then any sink logits."""

    assumed_lengths: Sequence[int] | int | None

    def check_table(self, batch: int, page: int, block_table: Layout, lengths: Layout) -> None:
        fits = block_table.ndim == 2 and block_table.shape[:1] == lengths.shape == (batch,)
        if not fits or block_table.dtype.is_float or lengths.dtype.is_float or not page:
            raise invalid_tensor(
                f"{self.name} needs an integer table of {batch} rows and {batch} integer "
                f"lengths, not {list(block_table.shape)} {block_table.dtype} and "
                f"{list(lengths.shape)} {lengths.dtype}"
            )

    def longest(self, inputs: Sequence[Layout]) -> int:
        return max(self.assumed(inputs[-2 - self.sinks].shape, inputs[1].shape[1]), default=0)

    def assumed(self, table: Sequence[int], page: int) -> Sequence[int]:
        batch, most = table[0], table[1] * page
        lengths = most if self.assumed_lengths is None else self.assumed_lengths
        each = [lengths] * batch if isinstance(lengths, int) else lengths
        check_counts("assumed_lengths", each, batch, most)
        return each


@register_kernel("paged_attention")
class PagedAttention(PagedOperator):
    """Causal attention of new tokens (B,S,N,D) against pages of keys and values (pages,size,N,D).

    Row b of `block_table` lists the pages of sequence b, which has `lengths[b]` keys, the new ones
    included. Timing without values takes the lengths to be `assumed_lengths`, by default full.
    `window`, `softcap` and `sinks` are as in `flash_attention`.
    """

    def init(  # type: ignore[override]
        self,
        *,
        scale: float | None = None,
        window: int | None = None,
        assumed_lengths: Sequence[int] | int | None = None,
        softcap: float | None = None,
        sinks: bool = False,
    ) -> None:
        super().init(causal=True, scale=scale, window=window, softcap=softcap, sinks=sinks)
        self.assumed_lengths = assumed_lengths

    def infer(
        self,
        q: Layout,
        k_pages: Layout,
        v_pages: Layout,
        block_table: Layout,
        lengths: Layout,
        sink_logits: Layout | None = None,
    ) -> Layout:
        out = self.attended(q, k_pages, v_pages, paged=True)
        if (sink_logits is not None) != self.sinks:
            raise invalid_tensor(f"{self.name} takes sink logits together with sinks=true")
        self.check_optional(q, k_pages, sink_logits)
        self.check_table(q.shape[0], k_pages.shape[1], block_table, lengths)
        return out

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        q, k, v, table, lengths, *sinks, out = operands
        assumed = self.assumed(table.dims, k.dims[1])
        cache = PagedCache([k], [v], table, lengths, assumed, self.window is not None)
        attend(Operands(self, [q], cache, out, sinks=sinks[0] if sinks else None), tiling)

    def reference(
        self,
        q: Array,
        k_pages: Array,
        v_pages: Array,
        block_table: Array,
        lengths: Array,
        *sinks: Array,
    ) -> Array:
        out = np.empty((*q.shape[:3], v_pages.shape[3]), q.dtype)
        for b, length in enumerate(lengths.tolist()):
            pages = block_table[b, : ceil_div(length, k_pages.shape[1])]
            k, v = (x[pages].reshape(1, -1, *x.shape[2:])[:, :length] for x in (k_pages, v_pages))
            out[b] = self.weighted(self.scores(q[b : b + 1], k), v, *sinks)[0][0]
        return out

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield paged_example(rng, (1, 4, 2, 32), 128, [700, 1, 129])
        yield paged_example(rng, (3, 3, 1, 19), 24, [53, 211])
        yield paged_example(rng, (1, 2, 2, 8), 256, [2300])
        yield paged_example(rng, (3, 4, 2, 16), 32, [701, 20, 333], window=150)
        inputs, attrs, _ = paged_example(rng, (1, 8, 2, 16), 32, [77, 0], window=40, softcap=3)
        yield Example([*inputs, (8,)], {**attrs, "sinks": True})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": paged_example(rng, (1, 8, 2, 64), 128, [256]),
            "large": paged_example(rng, (1, 32, 8, 128), 128, [2048] * 16),
            "ragged": paged_example(rng, (1, 28, 4, 128), 16, [37, 1999, 1013, 512, 701]),
        }


def paged_example(
    rng: np.random.Generator, query: Sequence[int], page: int, lengths: list[int], **attrs: int
) -> Example:
    tokens, heads, kv_heads, depth = query
    batch, width = len(lengths), ceil_div(max(lengths), page)
    table = rng.permutation(batch * width).astype(np.int32).reshape(batch, width)
    pages = (batch * width, page, kv_heads, depth)
    queries, counts = (batch, tokens, heads, depth), np.array(lengths, np.int32)
    return Example([queries, pages, pages, table, counts], {"assumed_lengths": lengths, **attrs})
