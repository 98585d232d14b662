"""A kernel that data steers: each expert multiplies however many tokens were routed to it.

opbase opcheck expert_matmul --plugin examples/expert_matmul.py
"""

import numpy as np

import opbase as ob
import opbase.tile as tk


@ob.register_kernel("expert_matmul")
class ExpertMatmul(ob.Operator):
    """`x[ends[e - 1]:ends[e]] @ weights[e]` for each expert e, on tokens sorted by expert."""

    dtypes = (tk.f16, tk.bf16)

    def infer(self, x, weights, ends):
        return ob.Layout.dense((x.shape[0], weights.shape[2]), x.dtype)

    def compute(self, x, weights, ends, out, *, bm=128, bn=256, bk=256, l0_depth=64):
        tokens, (experts, depth, width) = x.shape[0], weights.shape

        def end_of(e):
            # Timing uses the real ends where it knows them, and equal groups otherwise.
            return tk.load(ends[e], assume=(e + 1) * tokens // experts, most=tokens)

        for e, j in tk.grid(experts, tk.ceil_div(width, bn)):
            start, end = tk.select(e > 0, end_of(tk.maximum(e - 1, 0)), 0), end_of(e)
            a, b = x[start:end].tiles(bm, bk), weights[e].tiles(bk, bn)
            for i in tk.loop(a.rows):  # an expert with no tokens loads no weights
                acc = tk.alloc(tk.L0C(), (bm, bn), tk.f32)
                for k in tk.loop(tk.ceil_div(depth, bk)):
                    a1 = tk.copy(a[i, k], tk.L1(2)).tiles(bm, l0_depth)
                    b1 = tk.copy(b[k, j], tk.L1(2)).tiles(l0_depth, bn)
                    for step in tk.loop(a1.cols):
                        a0, b0 = tk.copy(a1[0, step], tk.L0A(2)), tk.copy(b1[step, 0], tk.L0B(2))
                        tk.mmad(acc, a0, b0, init=(k == 0) & (step == 0))
                tk.copy(acc, out[start:end].tiles(bm, bn)[i, j])

    def reference(self, x, weights, ends):
        groups = np.split(x, ends[:-1])
        return np.concatenate([rows @ own for rows, own in zip(groups, weights, strict=True)])

    @classmethod
    def examples(cls, rng, dtype):
        return [ob.Example([(307, 131), (4, 131, 263), np.array([3, 3, 290, 307], np.int32)])]
