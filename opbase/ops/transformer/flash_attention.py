"""Attention with an online softmax, which never stores the matrix of scores."""

from collections.abc import Sequence

import numpy as np

import opbase.tile as tk
from hwmodel.chip import Chip
from opbase.core.dtypes import Array
from opbase.core.layout import Layout
from opbase.runtime.operator import Operator, Tiling
from opbase.runtime.registry import register_kernel


@register_kernel("flash_attention")
class FlashAttention(Operator):
    """`softmax(q kᵀ / √D) v` on B,S,N,D inputs."""

    def init(self, *, causal: bool = False) -> None:
        self.causal = causal

    def infer(self, q: Layout, k: Layout, v: Layout) -> Layout:
        self.check_same_dtype(q, k, v)
        return Layout.dense(q.shape, q.dtype)

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        return {"rows": 128 if chip.is_split else 64, **given}

    def compute(
        self, q: tk.View, k: tk.View, v: tk.View, out: tk.View, *, rows: int = 128, cols: int = 128
    ) -> None:
        batch, length, heads, depth = q.dims
        for b, h, i in tk.grid(batch, heads, tk.ceil_div(length, rows)):
            keys, values = k[b, :, h].tiles(cols, depth), v[b, :, h].tiles(cols, depth)
            q1 = tk.copy(q[b, :, h].tiles(rows, depth)[i, 0], tk.L1(2))
            height = q1.shape[0]
            peak = tk.full(tk.UB(), (height, 1), -np.inf, tk.f32)
            total = tk.full(tk.UB(), (height, 1), 0.0, tk.f32)
            mixed = tk.full(tk.UB(), (height, depth), 0.0, tk.f32)
            steps = (
                tk.minimum(keys.rows, tk.ceil_div((i + 1) * rows, cols))
                if self.causal
                else keys.rows
            )
            # The cube works one step ahead of the vector cores.
            for j in tk.loop(steps + 1):
                with tk.when(j < steps):
                    k0 = tk.copy(tk.copy(keys[j, 0], tk.L1(2)).T, tk.L0B())
                    acc = tk.alloc(tk.L0C(), (height, k0.shape[1]), tk.f32)
                    tk.mmad(acc, tk.copy(q1, tk.L0A()), k0, init=True)
                    scores = tk.copy(acc, tk.UB(2))
                with tk.when(j > 0):
                    s = tk.mul(scores.earlier(), depth**-0.5, out=scores.earlier())
                    if self.causal:
                        with tk.when(j * cols > i * rows + 1):
                            row = tk.arange(height, tk.f32, i * rows)[:, None]
                            tk.where(
                                tk.arange(s.shape[1], tk.f32, (j - 1) * cols) <= row,
                                s,
                                -np.inf,
                                out=s,
                            )
                    higher = tk.maximum(peak, tk.reduce_max(s))
                    p, fade = tk.exp(tk.sub(s, higher, out=s), out=s), tk.exp(peak - higher)
                    tk.add(total * fade, tk.reduce_sum(p), out=total)
                    tk.copy(higher, peak)
                    acc = tk.alloc(tk.L0C(), (height, depth), tk.f32)
                    v0 = tk.copy(tk.copy(values[tk.maximum(j - 1, 0), 0], tk.L1(2)), tk.L0B())
                    tk.mmad(acc, tk.copy(tk.cast(p, q.dtype), tk.L0A()), v0, init=True)
                    tk.add(tk.mul(mixed, fade, out=mixed), tk.copy(acc, tk.UB()), out=mixed)
            tk.copy(
                tk.cast(tk.div(mixed, total, out=mixed), out.dtype),
                out[b, :, h].tiles(rows, depth)[i, 0],
            )

    def reference(self, q: Array, k: Array, v: Array) -> Array:
        scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) / np.sqrt(q.shape[-1])
        if self.causal:
            scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed: Array = (weights / weights.sum(-1, keepdims=True)) @ v.transpose(0, 2, 1, 3)
        return mixed.transpose(0, 2, 1, 3)
