"""What one grid point of flash attention reads, may look at, and writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import lcm
from typing import NamedTuple, Protocol, Self

import opbase.tile as tk
from opbase.core.layout import ceil_div, round_up
from opbase.ops.transformer.cube_unit import SIDE
from opbase.ops.transformer.online_softmax import Fetch
from opbase.ops.transformer.semantics import AttentionOperator, apply_mask, hide_causally


class Cache(Protocol):
    """Where keys and values lie."""

    heads: int

    def length(self, batch: tk.Int) -> tk.Int: ...
    def fetchers(self, batch: tk.Int, head: tk.Int) -> tuple[Fetch, Fetch]: ...


class Cut(NamedTuple):
    """How queries are cut. A few tokens fill a tile with the heads that share their keys."""

    tokens: int
    heads: int

    @classmethod
    def fitting(cls, length: int, group: int, rows: int) -> Self:
        shares = [n for n in range(1, group + 1) if group % n == 0 and n * length <= rows]
        return cls(min(length, rows), max(shares, default=1))


@dataclass(frozen=True)
class Operands:
    """`results` are B,S,N,·: the output and perhaps its log-sum-exp, or else a Shares' parts."""

    operator: AttentionOperator
    q: tk.View
    cache: Cache
    mask: tk.View | None
    results: Sequence[tk.View]
    cut: Cut
    q_rope: tk.View | None = None  # continues the last axis of `q`


class FlashJob:
    """One tile of tokens, in `tiles` successive runs of heads.

    `at` is the sequence, the first run of heads and the tile of tokens. `finish` takes about
    `elements` at once.
    """

    def __init__(
        self, operands: Operands, at: tuple[tk.Int, tk.Int, tk.Int], tiles: int, elements: int
    ) -> None:
        self._operands, (self._batch, self._first_heads, self._index) = operands, at
        q, cut, operator = operands.q, operands.cut, operands.operator
        self.tiles, self.value_depth = tiles, operands.results[0].dims[3]
        # Whole tokens, and a multiple of 8 so that each chunk's statistics start a block.
        unit = lcm(cut.heads, 8)
        self.rows_at_once = max(elements // round_up(self.value_depth, 16) // unit, 1) * unit
        keys, self._tokens = operands.cache.length(self._batch), self._part(q, 0).shape[0]
        # The key that belongs to the tile's first token, given that the last query has the last.
        self._lead = keys - q.dims[1] + self._index * cut.tokens
        self._end = tk.maximum(self._lead + self._tokens, 0) if operator.causal else keys
        window = operator.window
        self._start = 0 if window is None else tk.maximum(self._lead + 1 - window, 0)

    def keys(self, share: tk.Int, shares: int) -> tuple[tk.Int, tk.Int]:
        """The first and the count of one share of the keys that the tile may look at."""
        visible = self._end - self._start
        each = tk.ceil_div(visible, shares * SIDE) * SIDE if shares > 1 else visible
        return self._start + share * each, tk.maximum(tk.minimum(visible - share * each, each), 0)

    def new_queries(self) -> tk.View:
        q, q_rope = self._operands.q, self._operands.q_rope
        depth = q.dims[3] + (0 if q_rope is None else q_rope.dims[3])
        return tk.alloc(tk.L1(2), (self._tokens * self._operands.cut.heads, depth), q.dtype)

    def load_queries(self, tile: tk.Int, into: tk.View) -> None:
        q, first = self._operands.q, 0
        for part in filter(None, (q, self._operands.q_rope)):
            source, end = self._part(part, tile), first + part.dims[3]
            if source.dims[1] == 1:
                tk.copy(source[:, 0], into[:, first:end])
            else:
                tk.copy(source, into.reshape(*source.shape[:2], into.shape[1])[..., first:end])
            first = end

    def fetchers(self, tile: tk.Int) -> tuple[Fetch, Fetch]:
        cache, head = self._operands.cache, (self._first_heads + tile) * self._operands.cut.heads
        return cache.fetchers(self._batch, head // (self._operands.q.dims[2] // cache.heads))

    def hide(self, tile: tk.Int, scores: tk.View, row: tk.Int, key: tk.Int) -> None:
        operands, (rows, keys) = self._operands, scores.shape
        if operands.mask is not None:
            mask = operands.mask[self._batch, self._first_heads + tile]
            first = self._index * operands.cut.tokens + row
            apply_mask(scores, mask.window((first, rows, 1), (key, keys, 1)))
        if operands.operator.causal and operands.q.dims[1] > 1:
            window = operands.operator.window
            hide_causally(scores, self._lead - key, row, operands.cut.heads, window)

    def finish(
        self, tile: tk.Int, row: tk.Int, mixed: tk.View, peak: tk.View, total: tk.View
    ) -> None:
        results, heads = self._operands.results, self._operands.cut.heads
        parts = [mixed, peak, total]
        is_share = len(results) == len(parts)
        if not is_share:
            parts = [tk.cast(tk.div(mixed, total, out=mixed), results[0].dtype)]
            parts += [peak + tk.log(total) for _ in results[1:]]
        for rows, result in zip(parts, results, strict=True):
            target = self._part(result, tile)[row // heads :][: mixed.shape[0] // heads]
            if heads == 1:
                tk.copy(rows, target[:, 0])
            else:
                tk.copy(rows.reshape(*target.shape), target)

    def _part(self, tensor: tk.View, tile: tk.Int) -> tk.View:
        """Tokens × heads × the rest, of a tensor whose first axes are B,S,N."""
        cut = self._operands.cut
        tokens = tensor[self._batch, self._index * cut.tokens :][: cut.tokens]
        heads = ((self._first_heads + tile) * cut.heads, cut.heads, 1)
        return tokens.window((0, tokens.shape[0], 1), heads, (0, tensor.dims[3], 1))


class Shares:
    """Flash decoding: several cores each take a share of the keys, and their results are merged."""

    def __init__(self, out: tk.View, count: int) -> None:
        self._out, rows = out, (count, *out.dims[:3])
        self.parts = [tk.scratch((*rows, width), tk.f32) for width in (out.dims[3], 1, 1)]

    def merge(self, lse: tk.View | None) -> None:
        count, *rows, depth = self.parts[0].dims
        for at in tk.grid(*rows):
            peaks, totals = (tk.copy(part[:, *at], tk.UB(2)) for part in self.parts[1:])
            peak = tk.reduce_max(peaks, 0)
            weights = tk.exp(peaks - peak)
            total = tk.reduce_sum(totals * weights, 0)
            columns = self.parts[0][:, *at].tiles(count, SIDE)
            for n in tk.loop(ceil_div(depth, SIDE)):
                mixed = tk.reduce_sum(tk.copy(columns[0, n], tk.UB(2)) * weights, 0) / total
                tk.copy(tk.cast(mixed, self._out.dtype)[0], self._out[at].tiles(SIDE)[n])
            if lse is not None:
                tk.copy((peak + tk.log(total))[0], lse[at])
