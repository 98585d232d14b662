"""A view cut into tiles, of which those at the far edges clip."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, NoReturn

from opbase.core.layout import Shape
from opbase.tile.ir import expr
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.expr import Int

if TYPE_CHECKING:
    from opbase.tile.language.view import View


@dataclass(frozen=True)
class Tiles:
    """`tiles[i, j]` is one of them."""

    view: View
    tile_shape: Shape

    @property
    def counts(self) -> tuple[Int, ...]:
        return tuple(map(expr.ceil_div, self.view.shape, self.tile_shape))

    @property
    def count(self) -> Int:
        return prod(self.counts)

    @property
    def rows(self) -> Int:
        return self.counts[0]

    @property
    def cols(self) -> Int:
        return self.counts[-1]

    def __iter__(self) -> NoReturn:
        raise KernelError("Python cannot loop over tiles; write `for i in tk.grid(tiles.count):`")

    def __getitem__(self, key: Int | tuple[Int, ...]) -> View:
        indices = expr.integers((key,), "an index")
        if len(indices) != self.view.ndim:
            raise KernelError(f"a tile of {self.view} needs {self.view.ndim} indices")
        axes = []
        for index, tile, size in zip(indices, self.tile_shape, self.view.shape, strict=True):
            if expr.low(index) < 0:
                self.view.guard(expr.minimum(index, 0), 1)
            start = index * tile
            axes.append((start, expr.maximum(expr.minimum(size - start, tile), 0), 1))
        return self.view.window(*axes)
