"""One grid point of flash attention: tiles of queries against a run of keys.

Four steps overlap, each a block of keys behind the one before: the cube makes scores, the vector
cores turn them into weights, the cube mixes the values, and the vector cores add that to the total.
The next tile of queries enters while the last one is still on its way.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

import opbase.tile as tk
from opbase.core.layout import FRACTAL_ROWS
from opbase.ops.transformer.cube_unit import SIDE, CubeUnit
from opbase.tile.language.buffers import Space

# Brings keys or values into L1, given the first one, how many (SIDE at most) and their columns.
Fetch = Callable[[tk.Int, tk.Int, slice], tk.View]

# Finite, so that a block in which every key is masked gives weights of 0 and not NaN.
_LOWEST = float(np.finfo(np.float32).min)
_KEYS_SHARE_OF_L1 = 0.6


class Job(Protocol):
    """Tiles of queries of one height, which all see the same run of key positions."""

    tiles: int
    value_depth: int
    rows_at_once: int  # that `finish` takes

    def new_queries(self) -> tk.View: ...
    def load_queries(self, tile: tk.Int, into: tk.View) -> None: ...
    def fetchers(self, tile: tk.Int) -> tuple[Fetch, Fetch]: ...
    def hide(self, tile: tk.Int, scores: tk.View, row: tk.Int, key: tk.Int) -> None: ...

    def finish(
        self, tile: tk.Int, row: tk.Int, mixed: tk.View, peak: tk.View, total: tk.View
    ) -> None:
        """Takes some rows. Their result is `mixed / total`, with `total` relative to exp(peak)."""


class _Block(NamedTuple):
    tile: tk.Int
    start: tk.Int
    width: tk.Int
    is_first: tk.Int
    is_last: tk.Int


class OnlineSoftmax:
    """`cols` keys make one hand-over, and the vector cores hold `chunk` rows of it at once."""

    def __init__(self, job: Job, scale: float, cols: int, chunk: int) -> None:
        self._job, self._scale, self._cols, self._chunk = job, scale, cols, chunk
        self._queries = job.new_queries()
        self._height = self._queries.shape[0]
        self._cube = CubeUnit(self._queries.dtype, self._queries.dims[0])
        # For each row: its highest score so far, and its sum of exp(score - peak).
        self._peak = tk.full(tk.UB(), (self._height, 1), 0.0, tk.f32)
        self._total = tk.full(tk.UB(), (self._height, 1), 0.0, tk.f32)
        self._mixed = tk.alloc(tk.Workspace(), (self._height, job.value_depth), tk.f32)

    def run(self, first: tk.Int, count: tk.Int) -> None:
        """Attends to `count` keys from `first` on. Two last turns let the later steps catch up."""
        cols, height = self._cols, self._height
        steps = tk.maximum(tk.ceil_div(count, cols), 1)
        blocks = steps * self._job.tiles

        def block(j: tk.Int) -> _Block:
            j = tk.maximum(j, 0)
            tile, step = (j // steps, j % steps) if self._job.tiles > 1 else (0, j)
            width = tk.maximum(tk.minimum(count - step * cols, cols), 0)
            return _Block(tile, first + step * cols, width, step == 0, step == steps - 1)

        # Split cores hand over through global memory, and others within the core.
        to_vector, to_cube = (tk.Workspace,) * 2 if tk.chip().is_split else (tk.UB, tk.L1)
        for j in tk.loop(blocks + 2):
            scores = tk.alloc(to_vector(2), (height, cols), tk.f32)
            weights = tk.alloc(to_cube(2), (height, cols), self._queries.dtype)
            part = tk.alloc(to_vector(2), (height, self._job.value_depth), tk.f32)
            with tk.when(j < blocks):
                self._score(scores, block(j))
            with tk.when((j > 0) & (j <= blocks)):
                statistics = self._weigh(scores.earlier(), weights, block(j - 1))
                self._mix(weights, part, block(j - 1))
            with tk.when(j > 1):
                self._add(part.earlier(), [each.earlier() for each in statistics], block(j - 2))

    def _score(self, scores: tk.View, block: _Block) -> None:
        with tk.when(block.is_first):
            self._job.load_queries(block.tile, tk.next_slot(self._queries))
        keys, _ = self._job.fetchers(block.tile)
        step = _keys_in_a_load(self._queries.dims[1] * self._queries.dtype.itemsize)
        for n in tk.loop(tk.ceil_div(block.width, step)):
            first = n * step
            tile = keys(block.start + first, tk.minimum(block.width - first, step), slice(None))
            self._cube.product_into(scores[:, first:], self._queries, tile.T)

    def _weigh(self, scores: tk.View, weights: tk.View, block: _Block) -> list[tk.View]:
        """Gives the factor by which the new peak shrinks all before it, the peak and the total."""
        with tk.when(block.is_first):
            tk.fill(self._peak, _LOWEST)
            tk.fill(self._total, 0.0)
        peak = tk.copy(self._peak, tk.UB(2))
        sums = tk.full(tk.UB(), self._total.shape, 0.0, tk.f32)
        for first, rows in self._chunks(self._chunk, block.width > 0):
            s = _received(scores[rows, : block.width], tk.UB(2))
            tk.mul(s, self._scale, out=s)
            self._job.hide(block.tile, s, first, block.start)
            higher = tk.maximum(self._peak[rows], tk.reduce_max(s), out=peak[rows])
            tk.sub(s, higher, out=s)
            tk.exp(s, out=s)
            tk.reduce_sum(s, out=sums[rows])
            tk.copy(tk.buffered(tk.cast(s, weights.dtype), 2), weights[rows, : block.width])
        fade = tk.exp(self._peak - peak, out=tk.UB(2))
        total = tk.add(self._total * fade, sums, out=tk.UB(2))
        tk.copy(peak, self._peak)
        tk.copy(total, self._total)
        return [fade, peak, total]

    def _mix(self, weights: tk.View, part: tk.View, block: _Block) -> None:
        """`part = weights @ values`, SIDE keys by SIDE columns at a time."""
        _, values = self._job.fetchers(block.tile)
        in_l1 = _received(weights[:, : block.width], tk.L1())
        pieces = in_l1.tiles(in_l1.dims[0], SIDE)
        for n in tk.loop(tk.select(block.width > 0, tk.ceil_div(self._job.value_depth, SIDE), 0)):
            acc, columns = self._cube.accumulator(), slice(n * SIDE, (n + 1) * SIDE)
            for k in tk.loop(pieces.cols):
                tile = values(block.start + k * SIDE, pieces[0, k].shape[1], columns)
                self._cube.multiply(acc, pieces[0, k], tile, init=k == 0)
            tk.copy(acc, part[:, columns])

    def _add(self, part: tk.View, statistics: list[tk.View], block: _Block) -> None:
        """The running total stays in the workspace, so that a head of any size fits."""
        fade, peak, total = statistics
        for first, rows in self._chunks(self._job.rows_at_once):
            mixed = _received(part[rows], tk.UB(2))
            with tk.when(block.width == 0):
                tk.fill(mixed, 0.0)
            with tk.when(block.is_first == 0):
                before = tk.copy(self._mixed[rows], tk.UB())
                tk.add(mixed, tk.mul(before, fade[rows], out=before), out=mixed)
            with tk.when(block.is_last == 0):
                tk.copy(mixed, self._mixed[rows])
            with tk.when(block.is_last):
                self._job.finish(block.tile, first, mixed, peak[rows], total[rows])

    def _chunks(self, size: int, needed: tk.Int = 1) -> Iterator[tuple[tk.Int, slice]]:
        for r in tk.loop(tk.select(needed, tk.ceil_div(self._height, size), 0)):
            yield r * size, slice(r * size, (r + 1) * size)


def _received(tile: tk.View, space: Space) -> tk.View:
    return tk.copy(tile, space) if tk.chip().is_split else tile


def _keys_in_a_load(key_bytes: int) -> int:
    """SIDE, unless two such loads would leave too little of L1 for queries, weights and values."""
    keys = SIDE
    while keys > FRACTAL_ROWS and 2 * keys * key_bytes > _KEYS_SHARE_OF_L1 * tk.chip().buffers.l1:
        keys //= 2
    return keys
