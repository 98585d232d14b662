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
from opbase.ops.transformer.flash_kernel import FlashOperator
from opbase.ops.transformer.online_softmax import Fetch
from opbase.ops.transformer.semantics import softmax_mix
from opbase.runtime.arguments import check_counts
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel


class _PagedCache:
    def __init__(
        self, k: tk.View, v: tk.View, table: tk.View, lengths: tk.View, assumed: Sequence[int]
    ) -> None:
        self._k, self._v, self._table, self._lengths, self._assumed = k, v, table, lengths, assumed
        self._page, self.heads = k.dims[1:3]

    def length(self, batch: tk.Int) -> tk.Int:
        most = self._table.dims[1] * self._page
        length = tk.load(self._lengths[batch], assume=tk.lookup(self._assumed, batch), most=most)
        self._table.guard(length, most + 1)
        in_range: tk.Int = tk.maximum(tk.minimum(length, most), 0)
        return in_range

    def fetchers(self, batch: tk.Int, head: tk.Int) -> tuple[Fetch, Fetch]:
        keys, values = (
            partial(self._fetch, x[:, :, head], self._table[batch]) for x in (self._k, self._v)
        )
        return keys, values

    def _fetch(
        self, pages: tk.View, table: tk.View, first: tk.Int, count: tk.Int, columns: slice
    ) -> tk.View:
        pages, piece = pages[..., columns], gcd(self._page, SIDE)
        tile = tk.alloc(tk.L1(2), (count, pages.shape[2]), pages.dtype)
        pieces = tile.tiles(piece, tile.dims[1])
        for n in tk.loop(pieces.rows):
            position, target = first + n * piece, pieces[n, 0]
            page = pages[tk.load(table[position // self._page])]
            rows = (position % self._page, target.shape[0], 1)
            tk.copy(page.window(rows, (0, page.shape[1], 1)), target)
        return tile


@register_kernel("paged_attention")
class PagedAttention(FlashOperator):
    """Causal attention of new tokens (B,S,N,D) against pages of keys and values (pages,size,N,D).

    Row b of `block_table` lists the pages of sequence b, which has `lengths[b]` keys, the new ones
    included. Timing without values takes the lengths to be `assumed_lengths`, by default full.
    """

    def init(  # type: ignore[override]
        self, *, scale: float | None = None, assumed_lengths: Sequence[int] | int | None = None
    ) -> None:
        super().init(causal=True, scale=scale)
        self.assumed_lengths = assumed_lengths

    def infer(
        self, q: Layout, k_pages: Layout, v_pages: Layout, block_table: Layout, lengths: Layout
    ) -> Layout:
        out, batch = self.attended(q, k_pages, v_pages, paged=True), q.shape[:1]
        fits = block_table.ndim == 2 and block_table.shape[:1] == lengths.shape == batch
        if not fits or block_table.dtype.is_float or lengths.dtype.is_float or not k_pages.shape[1]:
            raise invalid_tensor(
                f"{self.name} needs an integer table of {batch[0]} rows and {batch[0]} integer "
                f"lengths, not {list(block_table.shape)} {block_table.dtype} and "
                f"{list(lengths.shape)} {lengths.dtype}"
            )
        return out

    def longest(self, inputs: Sequence[Layout]) -> int:
        return max(self._assumed(inputs[3].shape, inputs[1].shape[1]), default=0)

    def _assumed(self, table: Sequence[int], page: int) -> Sequence[int]:
        batch, most = table[0], table[1] * page
        lengths = most if self.assumed_lengths is None else self.assumed_lengths
        each = [lengths] * batch if isinstance(lengths, int) else lengths
        check_counts("assumed_lengths", each, batch, most)
        return each

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        q, k, v, table, lengths, out = operands
        cache = _PagedCache(k, v, table, lengths, self._assumed(table.dims, k.dims[1]))
        self.attend(q, cache, None, [out], tiling)

    def reference(
        self, q: Array, k_pages: Array, v_pages: Array, block_table: Array, lengths: Array
    ) -> Array:
        out = np.empty((*q.shape[:3], v_pages.shape[3]), q.dtype)
        for b, length in enumerate(lengths.tolist()):
            pages = block_table[b, : ceil_div(length, k_pages.shape[1])]
            k, v = (x[pages].reshape(1, -1, *x.shape[2:])[:, :length] for x in (k_pages, v_pages))
            out[b] = softmax_mix(self.scores(q[b : b + 1], k), v)[0][0]
        return out

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield _example(rng, (1, 4, 2, 32), 128, [700, 1, 129])
        yield _example(rng, (3, 3, 1, 19), 24, [53, 211])
        yield _example(rng, (1, 2, 2, 8), 256, [2300])

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": _example(rng, (1, 8, 2, 64), 128, [256]),
            "large": _example(rng, (1, 32, 8, 128), 128, [2048] * 16),
            "ragged": _example(rng, (1, 28, 4, 128), 16, [37, 1999, 1013, 512, 701]),
        }


def _example(
    rng: np.random.Generator, query: Sequence[int], page: int, lengths: list[int]
) -> Example:
    tokens, heads, kv_heads, depth = query
    batch, width = len(lengths), ceil_div(max(lengths), page)
    table = rng.permutation(batch * width).astype(np.int32).reshape(batch, width)
    pages = (batch * width, page, kv_heads, depth)
    queries, counts = (batch, tokens, heads, depth), np.array(lengths, np.int32)
    return Example([queries, pages, pages, table, counts], {"assumed_lengths": lengths})
