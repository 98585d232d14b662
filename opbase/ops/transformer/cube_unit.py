"""One set of L0 buffers that all the matmuls of an attention kernel take turns in."""

import opbase.tile as tk
from opbase.core.dtypes import DType

SIDE = 128


class CubeUnit:
    """Make it inside a grid point. Each L0 buffer is double-buffered across all of them."""

    def __init__(self, dtype: DType, rows: int) -> None:
        self._depth = 256 // dtype.itemsize
        self._a = tk.alloc(tk.L0A(2), (rows, self._depth), dtype)
        self._b = tk.alloc(tk.L0B(2), (self._depth, SIDE), dtype)
        self._acc = tk.alloc(tk.L0C(2), (rows, SIDE), tk.f32)

    def accumulator(self) -> tk.View:
        return tk.next_slot(self._acc)

    def multiply(self, acc: tk.View, a: tk.View, b: tk.View, init: tk.Int = True) -> None:
        """Adds `a @ b`, both in L1, to an accumulator."""
        slices_a, slices_b = a.tiles(a.dims[0], self._depth), b.tiles(self._depth, SIDE)
        for k in tk.loop(tk.minimum(slices_a.cols, slices_b.rows)):
            left, right = _staged(slices_a[0, k], self._a), _staged(slices_b[k, 0], self._b)
            tk.mmad(acc, left, right, init=(k == 0) & init)

    def matmul_into(self, target: tk.View, a: tk.View, b: tk.View, atomic: bool = False) -> None:
        """Writes `a @ b` to the target, SIDE columns at a time."""
        columns = b.tiles(b.dims[0], SIDE)
        for n in tk.loop(columns.cols):
            acc, part = self.accumulator(), columns[0, n]
            self.multiply(acc, a, part)
            tk.copy(acc, target[: a.shape[0], n * SIDE :][:, : part.shape[1]], atomic=atomic)


def moved(tile: tk.View, space: tk.Space) -> tk.View:
    """The tile in that space, where a direct route may have put it already."""
    return tile if tile.space == space.name else tk.copy(tile, space)


def _staged(tile: tk.View, buffer: tk.View) -> tk.View:
    return tk.copy(tile, tk.next_slot(buffer))[: tile.shape[0], : tile.shape[1]]
