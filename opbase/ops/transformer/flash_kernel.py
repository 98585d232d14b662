"""The kernel of flash attention, whatever holds the keys, and its tiling rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Protocol, Self

import opbase.tile as tk
from hwmodel.chip import Chip
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.ops.transformer.cube_unit import SIDE
from opbase.ops.transformer.online_softmax import Blocks, Fetch, OnlineSoftmax
from opbase.ops.transformer.semantics import AttentionOperator, apply_mask, hide_causally
from opbase.runtime.operator import Tiling
from opbase.tile.capacity import BufferOverflow

# Fewer keys than this are not worth a share of their own, since shares must be merged.
_LEAST_SHARE = 1024
_MOST_SHARES = 64


class Cache(Protocol):
    """Where keys and values lie."""

    heads: int

    def length(self, batch: tk.Int) -> tk.Int: ...
    def fetchers(self, batch: tk.Int, head: tk.Int) -> tuple[Fetch, Fetch]: ...


class _Cut(NamedTuple):
    """How queries are cut. A few tokens fill a tile with the heads that share their keys."""

    tokens: int
    heads: int

    @classmethod
    def fitting(cls, length: int, group: int, rows: int) -> Self:
        shares = [n for n in range(1, group + 1) if group % n == 0 and n * length <= rows]
        return cls(min(length, rows), max(shares, default=1))


@dataclass(frozen=True)
class _QueryTile:
    """One grid point's place in any tensor whose first axes are B,S,N."""

    cut: _Cut
    batch: tk.Int
    index: tk.Int
    heads: tk.Int

    def of(self, tensor: tk.View) -> tk.View:
        return tensor[self.batch].tiles(*self.cut, tensor.dims[3])[self.index, self.heads, 0]

    def load(self, tensor: tk.View) -> tk.View:
        source = self.of(tensor)
        if self.cut.heads == 1:
            return tk.copy(source[:, 0], tk.L1(2))
        rows = tk.alloc(tk.L1(2), (source.shape[0] * self.cut.heads, source.shape[2]), tensor.dtype)
        tk.copy(source, rows.reshape(*source.shape))
        return rows

    def store(self, rows: tk.View, tensor: tk.View) -> None:
        target = self.of(tensor)
        if self.cut.heads == 1:
            tk.copy(rows, target[:, 0])
        else:
            tk.copy(rows.reshape(*target.shape), target)


class FlashOperator(AttentionOperator):
    def longest(self, inputs: Sequence[Layout]) -> int:
        """How many keys a query meets at most."""
        return inputs[1].shape[1]

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        q, k = inputs[:2]
        batch, length, heads, depth = q.shape
        rows = given.get("rows", SIDE if depth <= 2 * SIDE and chip.is_split else SIDE // 2)
        _check(rows=rows, **{key: given[key] for key in given.keys() & {"cols", "chunk", "split"}})
        cut = _Cut.fitting(length, heads // k.shape[2], rows)
        tasks = batch * heads // cut.heads * ceil_div(length, rows)
        idle = (given.get("cores") or chip.cores) // max(tasks, 1)
        keys = (
            min(self.longest(inputs), length + self.window) if self.window else self.longest(inputs)
        )
        return {
            "rows": rows,
            "cols": min(max(round_up(keys, SIDE), SIDE), 4 * SIDE),
            "chunk": 16 * max(chip.vector_cores_per_core, 1),
            "split": max(min(idle, keys // _LEAST_SHARE), 1),
            **given,
        }

    def shrink_tiling(
        self, tiling: Tiling, given: Tiling, overflow: BufferOverflow
    ) -> Tiling | None:
        steps = [("cols", 2 * SIDE), ("rows", 64), ("cols", SIDE), ("rows", 16), ("chunk", 8)]
        if overflow.space == "UB":
            steps.insert(0, ("chunk", 16))
        for key, least in steps:
            if key not in given and tiling[key] > least:
                return {**tiling, key: max(round_up(tiling[key] // 2, least), least)}
        return None

    def tiling_space(self, chip: Chip, inputs: Sequence[Layout]) -> Mapping[str, Sequence[Any]]:
        few_queries = inputs[0].shape[1] < SIDE
        return {
            "rows": [64, 128],
            "cols": [128, 256, 512, 1024],
            "chunk": [16, 32, 64],
            "split": [1, 2, 4, 8] if few_queries else [1],
        }

    def attend(
        self,
        q: tk.View,
        cache: Cache,
        mask: tk.View | None,
        outputs: Sequence[tk.View],
        tiling: Tiling,
    ) -> None:
        """`outputs` is the result, and perhaps the log-sum-exp of each row as B,N,S."""
        batch, length, heads, _ = q.dims
        out, split, group = outputs[0], tiling["split"], heads // cache.heads
        lse = outputs[1].permute(0, 2, 1)[..., None] if len(outputs) > 1 else None
        cut = _Cut.fitting(length, 1 if mask is not None else group, tiling["rows"])
        shares = _Shares(out, split) if split > 1 else None
        counts = (batch, heads // cut.heads, ceil_div(length, cut.tokens), split)
        for point in tk.grid(prod(counts), cores=tiling["cores"]):
            b, h, i, share = tk.unravel(point, counts)
            if self.causal:
                # Tiles grow with their row, so each head starts elsewhere to even out the cores.
                i = (i + point // (counts[2] * split)) % counts[2]
            tile = _QueryTile(cut, b, i, h)
            keys = _Visibility(self, tile, tile.of(q).shape[0], length, cache.length(b), mask)
            state = OnlineSoftmax(
                tile.load(q),
                out.dims[3],
                self.scale_for(q.dims[3]),
                Blocks(tiling["cols"], tiling["chunk"]),
            )
            state.run(
                *keys.share(share, split), *cache.fetchers(b, h * cut.heads // group), keys.hide
            )
            if shares is not None:
                for rows, part in zip(
                    (state.mixed, state.peak, state.total), shares.parts, strict=True
                ):
                    tile.store(rows, part[share])
            else:
                tile.store(
                    tk.cast(tk.div(state.mixed, state.total, out=state.mixed), out.dtype), out
                )
                if lse is not None:
                    tile.store(state.peak + tk.log(state.total), lse)
        if shares is not None:
            tk.barrier()
            shares.merge(lse)


class _Visibility:
    """The keys that a tile of queries may look at."""

    def __init__(
        self,
        operator: AttentionOperator,
        tile: _QueryTile,
        tokens: tk.Int,
        length: int,
        keys: tk.Int,
        mask: tk.View | None,
    ) -> None:
        self._tile, self._mask, self._window = tile, mask, operator.window
        # The last query sees the last key, so a lone one needs no causal mask.
        self._lead = keys - length + tile.index * tile.cut.tokens
        self._hides = operator.causal and length > 1
        self._end = tk.maximum(self._lead + tokens, 0) if operator.causal else keys
        self._start = 0 if self._window is None else tk.maximum(self._lead + 1 - self._window, 0)

    def share(self, number: tk.Int, shares: int) -> tuple[tk.Int, tk.Int]:
        """The first key and the count of one share."""
        visible = self._end - self._start
        each = tk.ceil_div(visible, shares * SIDE) * SIDE if shares > 1 else visible
        return self._start + number * each, tk.maximum(tk.minimum(visible - number * each, each), 0)

    def hide(self, scores: tk.View, row: tk.Int, key: tk.Int) -> None:
        tile, (rows, keys) = self._tile, scores.shape
        if self._mask is not None:
            first = tile.index * tile.cut.tokens + row
            apply_mask(
                scores, self._mask[tile.batch, tile.heads].window((first, rows, 1), (key, keys, 1))
            )
        if self._hides:
            hide_causally(scores, self._lead - key, row, tile.cut.heads, self._window)


class _Shares:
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


def _check(**tiling: object) -> None:
    rules = {
        "rows": (16, SIDE),
        "cols": (SIDE, 16 * SIDE),
        "chunk": (8, SIDE),
        "split": (1, _MOST_SHARES),
    }
    for key, value in tiling.items():
        multiple, most = rules[key]
        if not isinstance(value, int) or not 0 < value <= most or value % multiple:
            raise OpbaseError(
                f"attention: {key} is a multiple of {multiple} up to {most}, not {value!r}"
            )
