"""The matrix product."""

from collections.abc import Sequence

import opbase.tile as tk
from hwmodel.chip import Chip
from opbase.core.dtypes import Array
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.runtime.operator import Operator, Tiling
from opbase.runtime.registry import register_kernel


def swizzled(point: tk.Int, rows: int, cols: int, group: int) -> tuple[tk.Int, tk.Int]:
    """Walks down `group` rows of tiles, column by column, so that neighbours share operands."""
    band, inside = point // (group * cols), point % (group * cols)
    height = tk.minimum(group, rows - band * group)
    col = inside // height
    col = tk.select(band % 2, cols - 1 - col, col)
    return tk.bounded(band * group + inside % height, 0, rows - 1), tk.bounded(col, 0, cols - 1)


@register_kernel("matmul")
class Matmul(Operator):
    """`a @ b`, accumulated in float32 or int32."""

    ulps = 16

    def init(self, *, transpose_a: bool = False, transpose_b: bool = False) -> None:
        self.transpose_a, self.transpose_b = transpose_a, transpose_b

    def infer(self, a: Layout, b: Layout) -> Layout:
        self.check_same_dtype(a, b)
        (m, k), (other_k, n) = (
            a.shape[:: -1 if self.transpose_a else 1],
            b.shape[:: -1 if self.transpose_b else 1],
        )
        if k != other_k:
            raise invalid_tensor(
                f"matmul of {list(a.shape)} by {list(b.shape)}: K is {k} and {other_k}"
            )
        return Layout.dense((m, n), a.dtype if a.dtype.is_float else tk.i32)

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        depth = 128 // inputs[0].dtype.itemsize
        return {"l1": (128, 256, 4 * depth), "l0": (128, 256, depth), **given}

    def compute(
        self,
        a: tk.View,
        b: tk.View,
        out: tk.View,
        *,
        l1: Sequence[int] = (),
        l0: Sequence[int] = (),
        buffers: int = 2,
        swizzle: int = 3,
        cores: int | None = None,
    ) -> None:
        a, b = a.T if self.transpose_a else a, b.T if self.transpose_b else b
        (bm, bn, bk), depth = l1, l0[2]
        tiles_a, tiles_b, tiles_out = a.tiles(bm, bk), b.tiles(bk, bn), out.tiles(bm, bn)
        for point in tk.grid(tiles_out.count, cores=cores):
            i, j = swizzled(point, int(tiles_out.rows), int(tiles_out.cols), swizzle)
            acc = tk.alloc(tk.L0C(), (bm, bn), tk.accumulator_dtype(a.dtype))
            for k in tk.loop(tiles_a.cols):
                a1 = tk.copy(tiles_a[i, k], tk.L1(buffers)).tiles(bm, depth)
                b1 = tk.copy(tiles_b[k, j], tk.L1(buffers)).tiles(depth, bn)
                for s in tk.loop(a1.cols):
                    a0 = tk.copy(a1[0, s], tk.L0A(min(buffers, 2)))
                    b0 = tk.copy(b1[s, 0], tk.L0B(min(buffers, 2)))
                    tk.mmad(acc, a0, b0, init=(k == 0) & (s == 0))
            tk.copy(acc, tiles_out[i, j])

    def reference(self, a: Array, b: Array) -> Array:
        if a.dtype.kind == "i":
            a, b = a.astype("float64"), b.astype("float64")
        product: Array = (a.T if self.transpose_a else a) @ (b.T if self.transpose_b else b)
        return product
