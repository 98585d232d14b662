"""RMS norm on the vector cores, a few rows at a time.

opbase opcheck row_rms_norm --plugin examples/rms_norm.py
"""

import numpy as np

import opbase as ob
import opbase.tile as tk


@ob.register_kernel("row_rms_norm")
class RowRmsNorm(ob.Operator):
    """`x / sqrt(mean(x²) + eps) * weight`, for rows of up to 8,192 elements."""

    dtypes = (tk.f16, tk.bf16)

    def init(self, *, eps=1e-6):
        self.eps = eps

    def infer(self, x, weight):
        return ob.Layout.dense(x.shape, x.dtype)

    def compute(self, x, weight, out, *, tile=8192):
        width = x.shape[1]
        rows = max(tile // width, 1)
        xs, outs = x.tiles(rows, width), out.tiles(rows, width)
        gain = tk.cast(tk.copy(weight, tk.UB()), tk.f32)  # before the grid: once on each core
        for i in tk.grid(xs.rows):
            values = tk.cast(tk.copy(xs[i, 0], tk.UB(2)), tk.f32)
            mean_square = tk.reduce_sum(values * values) * (1 / width)
            values *= tk.rsqrt(mean_square + self.eps)
            values *= gain
            tk.copy(tk.cast(values, out.dtype, out=tk.UB(2)), outs[i, 0])

    def reference(self, x, weight):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + self.eps) * weight

    @classmethod
    def examples(cls, rng, dtype):
        return [ob.Example([shape, shape[1:]]) for shape in ((1, 1), (67, 131), (5, 8191))]
