"""Which sectors of global memory each copy touches."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import repeat

import numpy as np

from hwmodel.program.addresses import Ints, Range
from hwmodel.program.instructions import Operand, Stage

Shape = tuple[int, ...]
# The sectors `first + offsets`, which lie below `end`, and whether they bypass L2. Copies of one
# shape share the offsets. It is a plain tuple, since one is made for every copy.
Sectors = tuple[int, int, Ints, bool]  # first, end, offsets, bypass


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

    def copies(self, access: int, core: int, lane: int, lanes: int) -> Iterator[Sectors | None]:
        """One core's copies, in order. Vector cores that share them each take part of the rows."""
        boxes, bypass, size = self._boxes[access], self._bypass[access], self._size
        own = np.flatnonzero(self._cores[access] == core)
        starts, shapes = boxes.starts[own] + self._ranges[access].physical_start, boxes.shapes[own]
        if self._ranges[access].pinned:
            yield from repeat(None)
        if boxes.rows is not None:
            for number, start, shape in zip(own, starts, shapes.tolist(), strict=True):
                rows = start + np.array_split(boxes.rows[int(number)], lanes)[lane]
                yield self._of_rows(rows, tuple(shape), boxes.strides, bypass)
            return
        if lanes > 1:
            parts = -(-shapes[:, 0] // lanes)
            starts += lane * parts * boxes.strides[0]
            shapes[:, 0] = np.minimum(parts, shapes[:, 0] - lane * parts)
        last = None
        for first, *form in np.column_stack([starts // size, starts % size, shapes]).tolist():
            if form != last:
                last, (inside, *shape) = form, form
                low, high, offsets = _pattern(inside, tuple(shape), boxes.strides, size)
            yield (first + low, first + high, offsets, bypass) if low < high else None

    def _of_rows(self, starts: Ints, shape: Shape, strides: Shape, bypass: bool) -> Sectors | None:
        if not len(starts):
            return None
        firsts, insides = np.divmod(starts, self._size)
        touched = []
        for inside in set(insides.tolist()):
            low, _, offsets = _pattern(inside, shape, strides, self._size)
            touched.append(np.add.outer(firsts[insides == inside] + low, offsets).ravel())
        numbers = np.unique(np.concatenate(touched))
        return (int(numbers[0]), int(numbers[-1]) + 1, numbers - numbers[0], bypass)


@lru_cache(maxsize=4096)
def _pattern(start: int, shape: Shape, strides: Shape, size: int) -> tuple[int, int, Ints]:
    """The first sector of a strided box, the end of its last, and all of them from the first."""
    if min(shape) <= 0:
        return 0, 0, np.zeros(0, np.int64)
    starts, run = np.array([start]), 1
    for stride, count in sorted(zip(strides, shape, strict=True), key=lambda axis: abs(axis[0])):
        if 0 <= stride < run + size:  # gaps of less than a sector skip none
            run += (count - 1) * stride
        else:
            starts = np.add.outer(np.arange(count) * stride, starts).ravel()
    touched = starts[:, None] // size + np.arange((run - 1) // size + 2)
    numbers = np.unique(touched[touched <= (starts[:, None] + run - 1) // size])
    return int(numbers[0]), int(numbers[-1]) + 1, numbers - numbers[0]
