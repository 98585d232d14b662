"""The kernel of flash attention, whatever holds the keys. For each block of keys:

    scores  = scale · q kᵀ                                  cube
    new_max = max(row_max, max(scores))                     vector
    weights = exp(scores - new_max)
    alpha   = exp(row_max - new_max)
    row_sum = alpha · row_sum + sum(weights)
    acc     = alpha · acc + weights v                       cube, then vector

and at the end `out = acc / row_sum`. `examples/flash_attention.py` is the plain form of this.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import gcd, lcm, prod
from typing import NamedTuple, Protocol, Self

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import DType
from opbase.core.layout import FRACTAL_ROWS, ceil_div, round_up
from opbase.ops.transformer.cube_unit import SIDE, CubeUnit, moved
from opbase.ops.transformer.semantics import AttentionOperator, apply_mask, hide_causally
from opbase.runtime.operators.operator import Tiling

# Brings keys or values into L1, given the first one, how many (SIDE at most) and their columns.
Fetch = Callable[[tk.Int, tk.Int, slice], tk.View]

# Finite, so that a block in which every key is masked gives weights of 0 and not NaN.
_LOWEST = float(np.finfo(np.float32).min)
# For the queries, and again for the keys. Weights and values have the rest.
_SHARE_OF_L1 = 0.3
_TILES_SHARE_OF_UB = 0.93


class Cache(Protocol):
    """Where keys and values lie."""

    heads: int

    def length(self, batch: tk.Int) -> tk.Int: ...
    def fetchers(self, batch: tk.Int, head: tk.Int) -> tuple[Fetch, Fetch]: ...


def fetcher(rows: tk.View) -> Fetch:
    """For keys or values that are the rows of one matrix."""
    return lambda first, count, columns: tk.copy(
        rows.window((first, count, 1), (0, rows.shape[1], 1))[:, columns], tk.L1(2)
    )


class QueryTile(NamedTuple):
    """The rows of a tile. A few tokens fill it with the heads that share their keys."""

    tokens: int
    heads: int

    @classmethod
    def fitting(cls, length: int, group: int, rows: int) -> Self:
        shares = [n for n in range(1, group + 1) if group % n == 0 and n * length <= rows]
        return cls(min(length, rows), max(shares, default=1))


@dataclass(frozen=True)
class Operands:
    operator: AttentionOperator
    queries: Sequence[tk.View]  # B,S,N,·, joined along the last axis
    cache: Cache
    out: tk.View
    statistics: Sequence[tk.View] = ()  # B,N,S: the log-sum-exp, then the maximum and the sum
    mask: tk.View | None = None  # B,N,Sq,Skv
    sinks: tk.View | None = None  # N
    keep: tk.View | None = None  # a bit for each weight that dropout leaves


def handover_spaces(
    chip: Chip, dtype: DType, rows: int, depth: int, value_depth: int, cols: int, chunk: int
) -> list[type[tk.Space]]:
    """Where scores, weights and their product with the values pass between cube and vector cores.

    That is on chip wherever there is a route and room, and otherwise in global memory.
    """
    on_chip: list[type[tk.Space]] = [tk.UB, tk.L1, tk.UB]
    if not chip.is_split:
        return on_chip
    lanes = chip.vector_cores_per_core
    scores, product, in_work = (
        tk.f32.nbytes(ceil_div(height, lanes) * width)
        for height, width in ((rows, cols), (rows, value_depth), (min(chunk, rows), cols))
    )
    # Beside the scores, UB holds a product, the accumulator and two slots of narrow weights.
    ub = _TILES_SHARE_OF_UB * chip.buffers.ub - 2 * product - in_work
    # Queries, weights, keys and values have two slots each.
    l1 = 2 * dtype.nbytes(round_up(rows, FRACTAL_ROWS) * (depth + cols) + SIDE * (depth + SIDE))
    fits = (
        "l0c_to_ub" in chip.routes and 2 * scores <= ub,
        "ub_to_l1" in chip.routes and l1 <= chip.buffers.l1,
        "l0c_to_ub" in chip.routes and 2 * in_work <= ub,
    )
    return [space if fit else tk.Workspace for space, fit in zip(on_chip, fits, strict=True)]


def attend(operands: Operands, tiling: Tiling) -> None:
    (batch, length, heads, _), split = operands.queries[0].dims, tiling["split"]
    # The rows of a tile have to be evenly spaced rows of a mask: those of one head, or one token.
    is_by_head = operands.keep is not None or (operands.mask is not None and length > 1)
    group = 1 if is_by_head else heads // operands.cache.heads
    tile = QueryTile.fitting(length, group, tiling["rows"])
    in_turn = gcd(tiling["heads"], heads // tile.heads)
    results = [operands.out, *[each.permute(0, 2, 1)[..., None] for each in operands.statistics]]
    # Flash decoding: several cores each take a share of the keys, and their results are merged.
    widths = (operands.out.dims[3], 1, 1) if split > 1 else ()
    shares = [tk.scratch((split, batch, length, heads, width), tk.f32) for width in widths]
    counts = (batch, heads // tile.heads // in_turn, ceil_div(length, tile.tokens), split)
    for point in tk.grid(prod(counts), cores=tiling.get("cores")):
        b, h, i, share = tk.unravel(point, counts)
        if operands.operator.causal:
            # Tiles grow with their row, so each head starts elsewhere to even out the cores.
            i = (i + point // (counts[2] * split)) % counts[2]
        task = _Task(operands, tiling, tile, b, i * tile.tokens, share)
        task.run(h * in_turn, in_turn, [each[share] for each in shares] or results)
    if shares:
        tk.barrier()
        _merge(operands.operator, shares, results)


class _KeyBlock(NamedTuple):
    """Some keys, for the queries of the heads from `head` on."""

    head: tk.Int
    start: tk.Int
    width: tk.Int
    is_first: tk.Int
    is_last: tk.Int


class _Task:
    """One grid point: a run of tokens of one sequence, against one share of the keys."""

    def __init__(
        self,
        operands: Operands,
        tiling: Tiling,
        tile: QueryTile,
        batch: tk.Int,
        token: tk.Int,
        share: tk.Int,
    ) -> None:
        self._operands, self._tiling, self._tile = operands, tiling, tile
        self._batch, self._token, self._share = batch, token, share
        q, self._value_depth = operands.queries[0], operands.out.dims[3]
        self._tokens = self._rows_of(q, 0).shape[0]
        self._length = operands.cache.length(batch)
        # The key that belongs to the first token, given that the last query has the last key.
        self._lead = self._length - q.dims[1] + token
        self._rows, depth = self._tokens * tile.heads, sum(x.dims[3] for x in operands.queries)
        # The most rows of queries or keys of which L1 holds two slots.
        self._room = int(_SHARE_OF_L1 * tk.chip().buffers.l1) // (2 * q.dtype.nbytes(depth))
        self._q = tk.alloc(
            tk.L1(2 if prod(tile) <= self._room else 1), (self._rows, depth), q.dtype
        )
        self._cube = CubeUnit(q.dtype, prod(tile))

    def run(self, first_tile: tk.Int, tiles: int, results: Sequence[tk.View]) -> None:
        """All tiles of heads share one loop, so that the next enters before the last has left."""
        rows, cols = self._rows, self._tiling["cols"]
        height, depth = self._q.dims
        for_scores, for_weights, for_product = handover_spaces(
            tk.chip(), self._q.dtype, height, depth, self._value_depth, cols, self._tiling["chunk"]
        )
        row_max, row_sum = (tk.full(tk.UB(), (rows, 1), 0.0, tk.f32) for _ in range(2))
        acc = tk.alloc(for_product(), (rows, self._value_depth), tk.f32)
        start, count = self._keys()
        steps = tk.maximum(tk.ceil_div(count, cols), 1)
        for j in tk.loop(tiles * steps, stages=2):
            tile, step = (j // steps, j % steps) if tiles > 1 else (0, j)
            width = tk.maximum(tk.minimum(count - step * cols, cols), 0)
            head = (first_tile + tile) * self._tile.heads
            block = _KeyBlock(head, start + step * cols, width, step == 0, step == steps - 1)
            scores = tk.alloc(for_scores(2), (rows, cols), tk.f32)
            weights = tk.alloc(for_weights(), (rows, cols), self._q.dtype)
            product = tk.alloc(for_product(), (rows, self._value_depth), tk.f32)
            self._score(block, scores)
            statistics = self._softmax(block, scores, weights, row_max, row_sum)
            self._multiply_values(block, weights, product)
            self._accumulate(block, product, acc, statistics, results)

    def _keys(self) -> tuple[tk.Int, tk.Int]:
        """The first and the count of this task's share of the keys that it may look at."""
        operator, shares = self._operands.operator, self._tiling["split"]
        end = tk.maximum(self._lead + self._tokens, 0) if operator.causal else self._length
        start = 0 if operator.window is None else tk.maximum(self._lead + 1 - operator.window, 0)
        each = tk.ceil_div(end - start, shares * SIDE) * SIDE if shares > 1 else end - start
        start = start + self._share * each
        return start, tk.maximum(tk.minimum(end - start, each), 0)

    def _score(self, block: _KeyBlock, scores: tk.View) -> None:
        with tk.when(block.is_first):
            self._load_queries(block.head, tk.next_slot(self._q))
        keys, _ = self._fetchers(block)
        step = max((n for n in (SIDE, 64, 32) if n <= self._room), default=FRACTAL_ROWS)
        for n in tk.loop(tk.ceil_div(block.width, step)):
            first = n * step
            tile = keys(block.start + first, tk.minimum(block.width - first, step), slice(None))
            self._cube.matmul_into(scores[:, first:], self._q, tile.T)

    def _softmax(
        self,
        block: _KeyBlock,
        scores: tk.View,
        weights: tk.View,
        row_max: tk.View,
        row_sum: tk.View,
    ) -> Sequence[tk.View]:
        """Gives alpha, and the maximum and the sum of each row as this block leaves them."""
        with tk.when(block.is_first):
            self._reset(block, row_max, row_sum)
        new_max = tk.copy(row_max, tk.UB())
        block_sum = tk.full(tk.UB(), row_sum.shape, 0.0, tk.f32)
        for first, rows in self._chunks(self._tiling["chunk"], block.width > 0):
            s = moved(scores[rows, : block.width], tk.UB(2))
            self._operands.operator.scale_in_place(s, self._q.dims[1])
            self._hide(block, s, first)
            tk.sub(s, tk.maximum(row_max[rows], tk.reduce_max(s), out=new_max[rows]), out=s)
            tk.exp(s, out=s)
            tk.reduce_sum(s, out=block_sum[rows])
            if (keep := self._operands.keep) is not None:
                head = self._batch * self._operands.out.dims[2] + block.head
                bits = self._over(keep[head // 8], block, s, self._token + first)
                self._operands.operator.drop_in_place(bits, head, s)
            tk.copy(tk.buffered(tk.cast(s, weights.dtype), 2), weights[rows, : block.width])
        alpha = tk.exp(row_max - new_max)
        new_sum = row_sum * alpha + block_sum
        tk.copy(new_max, row_max)
        tk.copy(new_sum, row_sum)
        return alpha, new_max, new_sum

    def _reset(self, block: _KeyBlock, row_max: tk.View, row_sum: tk.View) -> None:
        """A sink is a first key whose value is zero. Only one share counts it."""
        sinks, heads = self._operands.sinks, self._tile.heads
        tk.fill(row_max, _LOWEST)
        tk.fill(row_sum, 0.0)
        if sinks is None:
            return
        own = sinks.window((block.head, heads, 1))
        logits = tk.copy(own.broadcast_to(self._tokens, heads) if heads > 1 else own, tk.UB())
        column = tk.cast(logits, tk.f32).reshape(self._rows if heads > 1 else 1, 1)
        tk.maximum(row_max, column, out=row_max)
        with tk.when(self._share == 0):
            tk.exp(column - row_max, out=row_sum)

    def _over(self, mask: tk.View, block: _KeyBlock, scores: tk.View, row: tk.Int) -> tk.View:
        """The part of a matrix that lies over a tile of scores, from that row of it on."""
        rows, keys = scores.shape
        return mask.window((row, rows, 1), (block.start, keys, 1))

    def _hide(self, block: _KeyBlock, scores: tk.View, row: tk.Int) -> None:
        operands = self._operands
        if operands.mask is not None:
            if self._tile.heads > 1:
                mask, first = operands.mask[self._batch, :, 0], block.head
            else:
                mask, first = operands.mask[self._batch, block.head], self._token
            apply_mask(scores, self._over(mask, block, scores, first + row))
        if operands.operator.causal and operands.out.dims[1] > 1:
            lead = self._lead - block.start
            hide_causally(scores, lead, row, self._tile.heads, operands.operator.window)

    def _multiply_values(self, block: _KeyBlock, weights: tk.View, product: tk.View) -> None:
        """SIDE keys by SIDE columns at a time."""
        _, values = self._fetchers(block)
        in_l1 = moved(weights[:, : block.width], tk.L1())
        pieces = in_l1.tiles(in_l1.dims[0], SIDE)
        for n in tk.loop(tk.select(block.width > 0, ceil_div(self._value_depth, SIDE), 0)):
            total, columns = self._cube.accumulator(), slice(n * SIDE, (n + 1) * SIDE)
            for k in tk.loop(pieces.cols):
                tile = values(block.start + k * SIDE, pieces[0, k].shape[1], columns)
                self._cube.multiply(total, pieces[0, k], tile, init=k == 0)
            tk.copy(total, product[:, columns])

    def _accumulate(
        self,
        block: _KeyBlock,
        product: tk.View,
        acc: tk.View,
        statistics: Sequence[tk.View],
        results: Sequence[tk.View],
    ) -> None:
        alpha, row_max, row_sum = statistics
        # Whole tokens or equal parts of one, in eights so that the statistics start a block.
        heads = self._tile.heads
        most = self._tiling["chunk"] * 2 * SIDE // round_up(self._value_depth, 16)
        parts = [n for n in range(8, max(most, 8) + 1, 8) if heads % n == 0]
        height = most // lcm(heads, 8) * lcm(heads, 8) or max(parts, default=lcm(heads, 8))
        for first, rows in self._chunks(height):
            total = moved(product[rows], tk.UB(2))
            with tk.when(block.width == 0):
                tk.fill(total, 0.0)
            with tk.when(block.is_first == 0):
                before = moved(acc[rows], tk.UB())
                tk.add(total, tk.mul(before, alpha[rows], out=before), out=total)
            with tk.when(block.is_last == 0):
                tk.copy(total, acc[rows])
            with tk.when(block.is_last):
                self._store(block, first, [total, row_max[rows], row_sum[rows]], results)

    def _store(
        self, block: _KeyBlock, row: tk.Int, parts: list[tk.View], results: Sequence[tk.View]
    ) -> None:
        """A share stores its accumulator and statistics as they are."""
        heads, (acc, row_max, row_sum) = self._tile.heads, parts
        if self._tiling["split"] == 1:
            row_sum = self._operands.operator.divisor(row_sum)
            parts = [tk.cast(tk.div(acc, row_sum, out=acc), results[0].dtype)]
            parts += _statistics(row_max, row_sum, len(results) - 1)
        for part, result in zip(parts, results, strict=True):
            tokens = self._rows_of(result, block.head)[row // heads :]
            target = tokens[: acc.shape[0] // heads]
            if acc.dims[0] < heads:
                tk.copy(part, tokens[0, row % heads :][: acc.shape[0]])
            elif heads == 1:
                tk.copy(part, target[:, 0])
            else:
                tk.copy(part.reshape(*target.shape), target)

    def _load_queries(self, head: tk.Int, into: tk.View) -> None:
        first = 0
        for part in self._operands.queries:
            source, end = self._rows_of(part, head), first + part.dims[3]
            if source.dims[1] == 1:
                tk.copy(source[:, 0], into[:, first:end])
            else:
                tk.copy(source, into.reshape(*source.shape[:2], into.shape[1])[..., first:end])
            first = end

    def _fetchers(self, block: _KeyBlock) -> tuple[Fetch, Fetch]:
        cache = self._operands.cache
        return cache.fetchers(
            self._batch, block.head // (self._operands.out.dims[2] // cache.heads)
        )

    def _rows_of(self, tensor: tk.View, head: tk.Int) -> tk.View:
        """Tokens × heads × the rest, of a tensor whose first axes are B,S,N."""
        tokens = tensor[self._batch, self._token :][: self._tile.tokens]
        heads = (head, self._tile.heads, 1)
        return tokens.window((0, tokens.shape[0], 1), heads, (0, tensor.dims[3], 1))

    def _chunks(self, size: int, needed: tk.Int = 1) -> Iterator[tuple[tk.Int, slice]]:
        for r in tk.loop(tk.select(needed, tk.ceil_div(self._rows, size), 0)):
            yield r * size, slice(r * size, (r + 1) * size)


def _merge(operator: AttentionOperator, shares: list[tk.View], results: list[tk.View]) -> None:
    """out = Σ alpha · acc / Σ alpha · row_sum, over the shares."""
    (count, *rows, depth), (out, *statistics) = shares[0].dims, results
    for at in tk.grid(*rows):
        maxima, sums = (tk.copy(part[:, *at], tk.UB(2)) for part in shares[1:])
        row_max = tk.reduce_max(maxima, 0)
        alpha = tk.exp(maxima - row_max)
        row_sum = operator.divisor(tk.reduce_sum(sums * alpha, 0))
        columns = shares[0][:, *at].tiles(count, SIDE)
        for n in tk.loop(ceil_div(depth, SIDE)):
            acc = tk.reduce_sum(tk.copy(columns[0, n], tk.UB(2)) * alpha, 0)
            tk.copy(tk.cast(acc / row_sum, out.dtype)[0], out[at].tiles(SIDE)[n])
        for number, column in enumerate(_statistics(row_max, row_sum, len(statistics))):
            tk.copy(column[0], statistics[number][at])


def _statistics(row_max: tk.View, row_sum: tk.View, count: int) -> list[tk.View]:
    lse = [row_max + tk.log(row_sum)] if count else []
    # Copies, since the next block of keys changes the originals while these are stored.
    return lse + [tk.copy(each, tk.UB()) for each in (row_max, row_sum)[: max(count - 1, 0)]]
