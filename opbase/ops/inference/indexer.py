"""The scores by which DeepSeek's sparse attention chooses the keys of each query."""

from collections.abc import Iterable, Mapping

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import register_kernel

_MASK_TILE = 4096


@register_kernel("index_scores")
class IndexScores(Operator):
    """`Σ_n weights[n] · relu(q[n] · key)` for each token and key, as float32 B,S,Skv.

    `q` is B,S,N,D, `keys` B,Skv,D and `weights` B,S,N. The last query sees the last key, and keys
    after a query's own score -inf.
    """

    def infer(self, q: Layout, keys: Layout, weights: Layout) -> Layout:
        self.check_same_dtype(q, keys, weights)
        fits = q.ndim == 4 and keys.ndim == 3 and weights.shape == q.shape[:3] and all(q.shape[2:])
        if not fits or keys.shape[::2] != q.shape[::3] or keys.shape[1] < q.shape[1]:
            raise invalid_tensor(
                f"{self.name} needs [B, S, N, D], [B, Skv, D] with Skv at least S, and [B, S, N], "
                f"not {list(q.shape)}, {list(keys.shape)} and {list(weights.shape)}"
            )
        return Layout.dense((*q.shape[:2], keys.shape[1]), tk.f32)

    def compute(
        self, q: tk.View, keys: tk.View, weights: tk.View, out: tk.View, *, tokens: int = 64
    ) -> None:
        (batch, length, heads, depth), total = q.dims, keys.dims[1]
        earlier, half_l0b = total - length, tk.chip().buffers.l0b // 2
        columns = max(half_l0b // (q.dtype.itemsize * round_up(depth + heads, 32)) // 16, 1) * 16
        columns = min(columns, 256)
        for b, block, j in tk.grid(batch, ceil_div(length, tokens), ceil_div(total, columns)):
            first = block * tokens
            count = tk.minimum(length - first, tokens)
            with tk.when(j * columns < earlier + first + count):
                tile = tk.copy(tk.copy(keys[b].tiles(columns, depth)[j, 0], tk.L1(2)).T, tk.L0B())
                for n in tk.loop(count):
                    _score(
                        q[b, first + n],
                        tile,
                        weights[b, first + n],
                        out[b, first + n].tiles(columns)[j],
                    )
        if length > 1:
            tk.barrier()
            _hide_later_keys(out, earlier)

    def reference(self, q: Array, keys: Array, weights: Array) -> Array:
        by_head = np.maximum(np.einsum("bsnd,bkd->bsnk", q, keys), 0)
        own = np.arange(keys.shape[1] - q.shape[1], keys.shape[1])
        is_seen = np.arange(keys.shape[1]) <= own[:, None]
        return np.where(is_seen, np.einsum("bsn,bsnk->bsk", weights, by_head), -np.inf)

    def absolute_error(self, *inputs: Array) -> Array:
        """Each head's score is rounded to the inputs' dtype, at worst bfloat16, before the sum."""
        q, keys, weights = inputs
        bound = np.einsum("bsn,bsnk->bsk", abs(weights), abs(np.einsum("bsnd,bkd->bsnk", q, keys)))
        return np.asarray(bound * (0 if q.dtype == np.float64 else tk.bf16.finfo.eps / 2))

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        sizes = (1, 1, 1, 1, 1), (3, 1, 5, 24, 701), (2, 67, 4, 16, 300), (1, 9, 64, 128, 9)
        return [_example(*size) for size in sizes]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": _example(2, 1, 16, 64, 512),
            "large": _example(1, 256, 64, 128, 4096),
            "ragged": _example(3, 37, 7, 80, 1013),
        }


def _score(q: tk.View, keys: tk.View, weights: tk.View, target: tk.View) -> None:
    """Both sums run on the cube: the ReLU is applied on the way from L0C back to L1."""
    by_head = tk.alloc(tk.L0C(), (q.shape[0], keys.shape[1]), tk.f32)
    slots = 2 if q.size * q.dtype.itemsize <= tk.chip().buffers.l0a // 4 else 1
    tk.mmad(by_head, tk.copy(q, tk.L0A(slots)), keys, init=True)
    rectified = tk.copy(by_head, tk.L1(2), dtype=q.dtype, relu=True)
    scores = tk.alloc(tk.L0C(), (1, keys.shape[1]), tk.f32)
    tk.mmad(scores, tk.copy(weights[None], tk.L0A()), tk.copy(rectified, tk.L0B(2)), init=True)
    tk.copy(scores, target[None])


def _hide_later_keys(scores: tk.View, earlier: int) -> None:
    batch, length, _ = scores.dims
    for b, token in tk.grid(batch, length - 1):
        hidden = tk.full(tk.UB(), (min(length, _MASK_TILE),), -np.inf, tk.f32)
        later = length - 1 - token
        for piece in tk.loop(tk.ceil_div(later, _MASK_TILE)):
            count = tk.minimum(later - piece * _MASK_TILE, _MASK_TILE)
            first = earlier + token + 1 + piece * _MASK_TILE
            tk.copy(hidden.window((0, count, 1)), scores[b, token].window((first, count, 1)))


def _example(batch: int, length: int, heads: int, depth: int, keys: int) -> Example:
    return Example([(batch, length, heads, depth), (batch, keys, depth), (batch, length, heads)])
