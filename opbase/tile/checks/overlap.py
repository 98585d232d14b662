"""Finds which of many strided boxes share elements, without visiting the elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opbase.tile.ir.footprints import MOST_BOXES, Boxes, Numbers, TooManyBoxes, unrolled


class Spans(NamedTuple):
    """Boxes as intervals of one line. Two boxes share an element if some of theirs overlap."""

    starts: Numbers
    ends: Numbers
    sets: Numbers  # which of the sets of boxes each came from
    points: Numbers  # and which point of that set

    def taken(self, which: Any) -> Spans:
        return Spans(*[column[which] for column in self])


def spans(sets: Sequence[Boxes]) -> Spans:
    """A box is cut only where another starts or ends, so tiles that line up stay whole."""
    sets, frame = _in_one_frame(sets)
    lows, highs = zip(*[_corners(each, frame) for each in sets], strict=True)
    total = sum(len(each.offsets) for each in sets)
    box, starts, lengths = np.arange(total), np.zeros(total, np.int64), np.ones(total, np.int64)
    for axis in range(len(frame)):
        if lengths.max() > 1:
            parents, steps = _cut(lengths)
            box, starts = box[parents], starts[parents] + steps
        low, high = (np.concatenate([each[axis] for each in ends]) for ends in (lows, highs))
        edges = _distinct(np.concatenate([low, high]))
        first = edges.searchsorted(low)
        lengths = (edges.searchsorted(high) - first)[box]
        starts = starts * (len(edges) - 1) + first[box]
    origins = np.arange(len(sets)).repeat([len(each.offsets) for each in sets])
    points = np.concatenate([each.points for each in sets])
    return Spans(starts, starts + lengths, origins[box], points[box])


def islands(found: Spans) -> tuple[Spans, Numbers]:
    """The spans in order, and the first of each group that overlaps none before it."""
    ordered = found.taken(found.starts.argsort())
    is_first = np.ones(len(ordered.starts), bool)
    is_first[1:] = ordered.starts[1:] >= np.maximum.accumulate(ordered.ends)[:-1]
    return ordered, np.flatnonzero(is_first)


def are_tiles(boxes: Boxes) -> bool:
    """The quick proof that none overlap: a grid cuts the operand, and each has a cell to itself."""
    axes = sorted(zip(boxes.strides, boxes.sizes, strict=True), key=lambda axis: -axis[0])
    if len(axes) < 2 or axes[-1][0] != 1:
        return False
    rest, outer, cells = boxes.offsets, 0, 0 * boxes.offsets
    for stride, sizes in axes:
        low, rest = np.divmod(rest, stride)
        last, side = low + sizes - 1, int(sizes.max())
        cell, end = low // side, int(last.max()) + 1
        if (outer and end * stride > outer) or (last // side != cell).any():
            return False
        outer, cells = stride, cells * end + cell
    cells.sort()
    return bool((cells[1:] != cells[:-1]).all())


def cover_the_same(one: Sequence[Boxes], other: Sequence[Boxes]) -> bool:
    one, other = ([each for each in sets if len(each.offsets)] for sets in (one, other))
    if not (one and other):
        return len(one) == len(other)
    found = spans([*one, *other])
    is_first = found.sets < len(one)
    return _length(found.taken(is_first)) == _length(found) == _length(found.taken(~is_first))


def _length(found: Spans) -> int:
    """Of their union."""
    ordered, firsts = islands(found)
    return int((np.maximum.reduceat(ordered.ends, firsts) - ordered.starts[firsts]).sum())


def _cut(counts: Numbers) -> tuple[Numbers, Numbers]:
    if counts.sum() > MOST_BOXES:
        raise TooManyBoxes
    return unrolled(counts)


def _distinct(numbers: Numbers) -> Numbers:
    """As `np.unique`, without its import of `numpy.ma`, which takes longer than a check."""
    ordered, is_new = np.sort(numbers), np.ones(len(numbers), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_new]


def _in_one_frame(sets: Sequence[Boxes]) -> tuple[list[Boxes], list[int]]:
    """Strides, largest first, by which every box is a plain range on each axis.

    A box that wraps around an axis is not, and then that axis is cut into its separate rows.
    """
    flat = [_without_repeated_strides(each) for each in sets]
    while True:
        frame = sorted({1, *[stride for each in flat for stride in each.strides]}, reverse=True)
        wrapped = max(_wrapped_stride(each, frame) for each in flat)
        if not wrapped:
            return flat, frame
        flat = [
            _in_rows(each, each.strides.index(wrapped)) if wrapped in each.strides else each
            for each in flat
        ]


def _without_repeated_strides(boxes: Boxes) -> Boxes:
    for axis, stride in enumerate(boxes.strides):
        if stride in boxes.strides[:axis]:
            return _without_repeated_strides(_in_rows(boxes, axis))
    return boxes


def _wrapped_stride(boxes: Boxes, frame: list[int]) -> int:
    """A stride of the frame whose next step some box reaches with its smaller ones; else 0."""
    rest = boxes.offsets
    for stride in frame[:-1]:
        rest = last = rest % stride
        for size, inner in zip(boxes.sizes, boxes.strides, strict=True):
            if inner < stride:
                last = last + (size - 1) * inner
        if last.max() >= stride:
            return stride
    return 0


def _in_rows(boxes: Boxes, axis: int) -> Boxes:
    parents, rows = _cut(boxes.sizes[axis])
    points, offsets, sizes, strides = boxes.taken(parents)
    del sizes[axis]
    return Boxes(
        points, offsets + rows * strides[axis], sizes, strides[:axis] + strides[axis + 1 :]
    )


def _corners(boxes: Boxes, frame: list[int]) -> tuple[list[Numbers], list[Numbers]]:
    sizes, rest = dict(zip(boxes.strides, boxes.sizes, strict=True)), boxes.offsets
    lows: list[Numbers] = []
    highs: list[Numbers] = []
    for stride in frame:
        low, rest = np.divmod(rest, stride)
        lows.append(low)
        highs.append(low + sizes[stride] if stride in sizes else low + 1)
    return lows, highs
