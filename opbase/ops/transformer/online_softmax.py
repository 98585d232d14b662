"""One grid point of flash attention: a tile of queries against a run of keys.

Four steps overlap, each a block of keys behind the one before: the cube makes scores, the vector
cores turn them into weights, the cube mixes the values, and the vector cores add that to the total.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import opbase.tile as tk
from opbase.ops.transformer.cube_unit import SIDE, CubeUnit

# Brings keys or values into L1, given the first one, how many (SIDE at most) and their columns.
Fetch = Callable[[tk.Int, tk.Int, slice], tk.View]
# Masks a chunk of scores in place, given its first row and its first key.
Mask = Callable[[tk.View, tk.Int, tk.Int], None]

# Finite, so that a block in which every key is masked gives weights of 0 and not NaN.
LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Blocks:
    cols: int  # keys in one hand-over between the cube and the vector cores
    chunk: int  # rows that the vector cores hold at once


class OnlineSoftmax:
    """After `run`, the result is `mixed / total`, with `total` relative to `exp(peak)`."""

    def __init__(self, queries: tk.View, value_depth: int, scale: float, blocks: Blocks) -> None:
        self._queries, self._scale, self._blocks = queries, scale, blocks
        self._height, self._depth = queries.shape[0], value_depth
        self._cube = CubeUnit(queries.dtype, queries.dims[0])
        self.peak = tk.full(tk.UB(), (self._height, 1), LOWEST, tk.f32)
        self.total = tk.full(tk.UB(), (self._height, 1), 0.0, tk.f32)
        self.mixed = tk.full(tk.UB(), (self._height, value_depth), 0.0, tk.f32)

    def run(self, first: tk.Int, count: tk.Int, keys: Fetch, values: Fetch, mask: Mask) -> None:
        cols, height = self._blocks.cols, self._height
        steps = tk.ceil_div(count, cols)

        def block(j: tk.Int) -> tuple[tk.Int, tk.Int]:
            passed = tk.maximum(j, 0) * cols
            return first + passed, tk.maximum(tk.minimum(count - passed, cols), 0)

        for j in tk.loop(steps + 2):
            scores = tk.alloc(tk.Workspace(2), (height, cols), tk.f32)
            weights = tk.alloc(tk.Workspace(2), (height, cols), self._queries.dtype)
            part = tk.alloc(tk.Workspace(2), (height, self._depth), tk.f32)
            with tk.when(j < steps):
                self._score(scores, keys, *block(j))
            with tk.when((j > 0) & (j <= steps)):
                fade = self._weigh(scores.earlier(), weights, mask, *block(j - 1))
                self._mix(weights, part, values, *block(j - 1))
            with tk.when(j > 1):
                self._add(part.earlier(), fade.earlier())

    def _score(self, scores: tk.View, keys: Fetch, start: tk.Int, width: tk.Int) -> None:
        for n in tk.loop(tk.ceil_div(width, SIDE)):
            tile = keys(start + n * SIDE, tk.minimum(width - n * SIDE, SIDE), slice(None))
            self._cube.product_into(scores[:, n * SIDE :], self._queries, tile.T)

    def _weigh(
        self, scores: tk.View, weights: tk.View, mask: Mask, start: tk.Int, width: tk.Int
    ) -> tk.View:
        """Returns the factor by which the new peak shrinks all that came before."""
        chunk = self._blocks.chunk
        before = tk.copy(self.peak, tk.UB())
        sums = tk.full(tk.UB(), self.total.shape, 0.0, tk.f32)
        for r in tk.loop(tk.ceil_div(self._height, chunk)):
            rows = slice(r * chunk, (r + 1) * chunk)
            s = tk.copy(scores[rows, :width], tk.UB(2))
            mask(tk.mul(s, self._scale, out=s), r * chunk, start)
            peak = tk.maximum(before[rows], tk.reduce_max(s), out=self.peak[rows])
            tk.exp(tk.sub(s, peak, out=s), out=s)
            tk.reduce_sum(s, out=sums[rows])
            tk.copy(tk.buffered(tk.cast(s, weights.dtype), 2), weights[rows, :width])
        fade = tk.exp(before - self.peak, out=tk.UB(2))
        tk.add(self.total * fade, sums, out=self.total)
        return fade

    def _mix(
        self, weights: tk.View, part: tk.View, values: Fetch, start: tk.Int, width: tk.Int
    ) -> None:
        in_l1 = tk.copy(weights[:, :width], tk.L1())
        pieces = in_l1.tiles(in_l1.dims[0], SIDE)
        for n in tk.loop(tk.ceil_div(self._depth, SIDE)):
            acc, columns = self._cube.accumulator(), slice(n * SIDE, (n + 1) * SIDE)
            for k in tk.loop(pieces.cols):
                tile = values(start + k * SIDE, pieces[0, k].shape[1], columns)
                self._cube.multiply(acc, pieces[0, k], tile, init=k == 0)
            tk.copy(acc, part[:, columns])

    def _add(self, part: tk.View, fade: tk.View) -> None:
        tk.add(tk.mul(self.mixed, fade, out=self.mixed), tk.copy(part, tk.UB()), out=self.mixed)
