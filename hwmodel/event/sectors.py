"""Which sectors of global memory each copy touches."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hwmodel.program.addresses import Ints, Range
from hwmodel.program.instructions import Operand, Stage

Shape = tuple[int, ...]


class Sectors(NamedTuple):
    """The sectors `first + offsets`, which lie below `end`. Copies of one shape share the array."""

    first: int
    end: int
    offsets: Ints
    bypass: bool = False  # they go straight to or from DDR


class Addresses:
    """A stage's copies, on operands that lie in `ranges`, in sectors of `size` bytes."""

    def __init__(
        self, stage: Stage, operands: Sequence[Operand], ranges: Sequence[Range], size: int
    ) -> None:
        self._size = size
        self._boxes = [access.boxes() for access in stage.accesses]
        self._cores = [boxes.tasks % stage.cores for boxes in self._boxes]
        self._ranges = [ranges[access.operand] for access in stage.accesses]
        self._bypass = [operands[access.operand].bypass for access in stage.accesses]

    def copies(self, access: int, core: int) -> Iterator[tuple[int, int, list[int]]]:
        """The number, start and shape of each copy that one core makes, in order."""
        boxes, own = self._boxes[access], np.flatnonzero(self._cores[access] == core)
        starts = boxes.starts[own] + self._ranges[access].physical_start
        return zip(own.tolist(), starts.tolist(), boxes.shapes[own].tolist(), strict=True)

    def sectors(
        self, access: int, copy: tuple[int, int, list[int]], lane: int, lanes: int
    ) -> Sectors | None:
        """Vector cores that share a copy each take their part of its first axis."""
        (number, start, shape), boxes = copy, self._boxes[access]
        if self._ranges[access].pinned:
            return None
        if boxes.rows is not None:
            rows = start + np.array_split(boxes.rows[number], lanes)[lane]
            return self._of_rows(rows, tuple(shape), boxes.strides, self._bypass[access])
        if lanes > 1:
            part = -(-shape[0] // lanes)
            start += lane * part * boxes.strides[0]
            shape[0] = min(part, shape[0] - lane * part)
            if shape[0] <= 0:
                return None
        first, inside = divmod(start, self._size)
        low, high, offsets = _pattern(inside, tuple(shape), boxes.strides, self._size)
        return Sectors(first + low, first + high, offsets, self._bypass[access])

    def _of_rows(self, starts: Ints, shape: Shape, strides: Shape, bypass: bool) -> Sectors | None:
        if not len(starts):
            return None
        firsts, insides = np.divmod(starts, self._size)
        touched = []
        for inside in set(insides.tolist()):
            low, _, offsets = _pattern(inside, shape, strides, self._size)
            touched.append(np.add.outer(firsts[insides == inside] + low, offsets).ravel())
        numbers = np.unique(np.concatenate(touched))
        return Sectors(int(numbers[0]), int(numbers[-1]) + 1, numbers - numbers[0], bypass)


@lru_cache(maxsize=4096)
def _pattern(start: int, shape: Shape, strides: Shape, size: int) -> tuple[int, int, Ints]:
    """The first sector of a strided box, the end of its last, and all of them from the first."""
    starts, run = np.array([start]), 1
    for stride, count in sorted(zip(strides, shape, strict=True), key=lambda axis: abs(axis[0])):
        if 0 <= stride < run + size:  # gaps of less than a sector skip none
            run += (count - 1) * stride
        else:
            starts = np.add.outer(np.arange(count) * stride, starts).ravel()
    touched = starts[:, None] // size + np.arange((run - 1) // size + 2)
    numbers = np.unique(touched[touched <= (starts[:, None] + run - 1) // size])
    return int(numbers[0]), int(numbers[-1]) + 1, numbers - numbers[0]
