"""A matmul on the cube, double-buffered in L1 and in L0.

opbase opcheck tiled_matmul --plugin examples/matmul.py
"""

import opbase as ob
import opbase.tile as tk


@ob.register_kernel("tiled_matmul")
class TiledMatmul(ob.Operator):
    """`a @ b`, accumulated in float32."""

    dtypes = (tk.f16, tk.bf16)

    def infer(self, a, b):
        return ob.Layout.dense((a.shape[0], b.shape[1]), a.dtype)

    def compute(self, a, b, out, *, bm=128, bn=256, bk=256, l0_depth=64):
        a, b, out = a.tiles(bm, bk), b.tiles(bk, bn), out.tiles(bm, bn)
        for i, j in tk.grid(out.rows, out.cols):
            acc = tk.alloc(tk.L0C(), (bm, bn), tk.f32)
            for k in tk.loop(a.cols):  # long loads from global memory ...
                a1 = tk.copy(a[i, k], tk.L1(2)).tiles(bm, l0_depth)
                b1 = tk.copy(b[k, j], tk.L1(2)).tiles(l0_depth, bn)
                for step in tk.loop(a1.cols):  # ... and the short ones that L0 holds
                    a0, b0 = tk.copy(a1[0, step], tk.L0A(2)), tk.copy(b1[step, 0], tk.L0B(2))
                    tk.mmad(acc, a0, b0, init=(k == 0) & (step == 0))
            tk.copy(acc, out[i, j])

    def reference(self, a, b):
        return a @ b

    @classmethod
    def examples(cls, rng, dtype):
        return [ob.Example([(m, k), (k, n)]) for m, k, n in ((1, 1, 1), (131, 523, 257))]
