"""Tiles of a whole batch of tasks that still lie in their tensor, and are read only when needed."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError, Status
from opbase.core.layout import Shape

# From this many elements on, copying box by box is quicker than gathering them all first.
_LARGE_BOX = 8192
_LARGE_SUM = 32  # the same for adding


@dataclass
class Window:
    """For each task, the same strided box at another offset of one flat array."""

    flat: Array
    offsets: Array
    shape: Shape
    strides: Shape

    def read(self) -> Array:
        """An array with the tasks on its first axis. It may share memory with the tensor."""
        spaced = self._evenly_spaced()
        return self._boxes()[self.offsets] if spaced is None else spaced

    def write(self, values: Array | Window, add: bool) -> None:
        if isinstance(values, Window):
            if not add and prod(self.shape) >= _LARGE_BOX:
                targets, sources = self._boxes(), values._boxes()
                for target, source in np.broadcast(self.offsets, values.offsets):
                    targets[target] = sources[source]
                return
            values = values.read()
        spaced = self._evenly_spaced()
        if add and prod(self.shape) < _LARGE_SUM and self.flat.dtype.isbuiltin == 1:
            np.add.at(self._boxes(), self.offsets, values)
        elif add:
            boxes = self._boxes()
            each = np.broadcast_to(values, (len(self.offsets), *self.shape))
            for offset, tile in zip(self.offsets.tolist(), each, strict=True):
                boxes[offset, ...] += tile
        elif spaced is not None and len(spaced) == len(self.offsets):
            spaced[...] = values
        else:
            self._boxes()[self.offsets] = values

    def positions(self) -> Array:
        """Of each element in the flat array, in range or not."""
        grids = np.ix_(
            self.offsets, *[np.arange(n) * s for n, s in zip(self.shape, self.strides, strict=True)]
        )
        return sum(grids[1:], grids[0])

    def at(self, offsets: Array) -> Window:
        return Window(self.flat, offsets, self.shape, self.strides)

    def _span(self) -> int:
        return 1 + sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )

    def _strided(self, first: int, count: int, step: int) -> Array:
        size = self.flat.itemsize
        strides = tuple(stride * size for stride in (step, *self.strides))
        raw: Any = self.flat.view(np.uint8)
        return np.ndarray((count, *self.shape), self.flat.dtype, raw, first * size, strides)

    def _boxes(self) -> Array:
        """The box at every offset where it fits."""
        count = len(self.flat) - self._span() + 1
        if self.offsets.min() < 0 or self.offsets.max() >= count:
            raise _outside()
        return self._strided(0, count, 1)

    def _evenly_spaced(self) -> Array | None:
        offsets = self.offsets
        first, last = int(offsets[0]), int(offsets[-1])
        step = int(offsets[1]) - first if len(offsets) > 1 else 0
        if step < 0 or last - first != step * (len(offsets) - 1):
            return None
        if len(offsets) > 3 and (offsets[1:] - offsets[:-1] != step).any():
            return None
        if first < 0 or last + self._span() > len(self.flat):
            raise _outside()
        return self._strided(first, len(offsets) if step else 1, step)


def _outside() -> OpbaseError:
    return OpbaseError("a copy in the kernel reaches outside its tensor", Status.DEVICE_ERROR)
