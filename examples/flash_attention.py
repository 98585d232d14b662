"""Flash attention as the paper writes it. `stages=` overlaps the cube with the vector cores.

opbase opcheck textbook_attention --plugin examples/flash_attention.py
"""

import numpy as np

import opbase as ob
import opbase.tile as tk


@ob.register_kernel("textbook_attention")
class TextbookAttention(ob.Operator):
    """`softmax(q kᵀ / √D) v` on tensors of batch × tokens × heads × D."""

    dtypes = (tk.f16, tk.bf16)

    def compute(self, q, k, v, out, *, bm=128, bn=128, stages=3):
        batch, tokens, heads, depth = q.dims
        for b, h, i in tk.grid(batch, heads, tk.ceil_div(tokens, bm)):
            queries = tk.copy(q[b, :, h].tiles(bm, depth)[i, 0], tk.L1())
            keys, values = (x[b, :, h].tiles(bn, depth) for x in (k, v))
            rows = queries.shape[0]
            row_max = tk.full(tk.UB(), (rows, 1), -np.inf, tk.f32)
            row_sum = tk.full(tk.UB(), (rows, 1), 0.0, tk.f32)
            acc = tk.full(tk.UB(), (rows, depth), 0.0, tk.f32)
            for j in tk.loop(keys.rows, stages=stages):
                scores = matmul(queries, keys[j, 0].T) * depth**-0.5
                new_max = tk.maximum(row_max, tk.reduce_max(scores))
                weights = tk.exp(scores - new_max)
                alpha = tk.exp(row_max - new_max)
                tk.copy(new_max, row_max)
                tk.add(row_sum * alpha, tk.reduce_sum(weights), out=row_sum)
                acc *= alpha
                acc += matmul(tk.cast(weights, v.dtype), values[j, 0])
            tk.copy(tk.cast(acc / row_sum, out.dtype), out[b, :, h].tiles(bm, depth)[i, 0])

    def reference(self, q, k, v):
        scores = np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)

    @classmethod
    def examples(cls, rng, dtype):
        return [ob.Example([shape] * 3) for shape in ((1, 1, 1, 1), (2, 659, 2, 40))]


def matmul(a, b):
    """`a @ b` in UB. The chip chooses the way there and back."""
    product = tk.alloc(tk.L0C(), (a.shape[0], b.shape[1]), tk.f32)
    tk.mmad(product, tk.copy(a, tk.L0A()), tk.copy(b, tk.L0B()), init=True)
    return tk.copy(product, tk.UB())
