"""The bytes that a tensor covers in its buffer, and which such regions overlap."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.layout import Layout, Shape


class Region(NamedTuple):
    offset: int
    layout: Layout

    @property
    def end(self) -> int:
        return self.offset + self.layout.span_bytes

    def overlaps(self, other: Region) -> bool:
        mine, theirs = self.layout, other.layout
        end = min(self.offset + mine.span_bytes, other.offset + theirs.span_bytes)
        if max(self.offset, other.offset) >= end:
            return False
        return (mine.is_contiguous and theirs.is_contiguous) or np.shares_memory(
            self._ghost(), other._ghost()
        )

    def byte_axes(self) -> tuple[Shape, Shape]:
        """Its shape and strides as an array of bytes."""
        layout, dtype = self.layout, self.layout.dtype
        if layout.format.is_blocked or layout.is_contiguous:
            return (layout.nbytes,), (1,)
        # Packed elements share their bytes along the axis with a stride of 1.
        axes = zip(layout.shape, layout.strides, strict=True)
        shape = [dtype.nbytes(n) if dtype.is_packed and step == 1 else n for n, step in axes]
        return (*shape, dtype.nbytes(1)), (*map(dtype.nbytes, layout.strides), 1)

    def _ghost(self) -> Array:
        """An array at these addresses, for NumPy's exact overlap test. It is never read."""
        shape, strides = self.byte_axes()
        interface = {"version": 3, "typestr": "|u1", "shape": shape, "strides": strides}
        at_offset = interface | {"data": (self.offset + 1, True)}
        return np.asarray(SimpleNamespace(__array_interface__=at_offset))


class RegionIndex:
    """Finds the regions that overlap another without trying them all.

    Regions that repeat with one period, such as the columns of a matrix, are sorted by where
    they lie in the period; others by where they start.
    """

    def __init__(self) -> None:
        # By period and by the bits of the length, each with its start, end and number, in order.
        self._shelves: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        self._regions: list[Region] = []
        self._numbers: dict[Region, int] = {}

    def add(self, region: Region) -> None:
        period, start, end = _phase(region)
        shelf = self._shelves.setdefault((period, (end - start).bit_length()), [])
        insort(shelf, (start, end, len(self._regions)))
        self._numbers[region] = len(self._regions)
        self._regions.append(region)

    def remove(self, region: Region) -> None:
        period, start, end = _phase(region)
        shelf = self._shelves[period, (end - start).bit_length()]
        del shelf[bisect_left(shelf, (start, end, self._numbers.pop(region)))]

    def near(self, region: Region) -> Iterator[Region]:
        """All that overlap it, and few others."""
        own_period, *phase = _phase(region)
        span = (region.offset, region.offset + region.layout.span_bytes)
        for (period, bits), shelf in self._shelves.items():
            start, end = span if not period else phase if period == own_period else (0, period)
            first, last = (bisect_left(shelf, (edge,)) for edge in (start - (1 << bits), end))
            for _, other_end, number in shelf[first:last]:
                if other_end > start:
                    yield self._regions[number]


def _phase(region: Region) -> tuple[int, int, int]:
    """The period, or 0 if there is none, and the part of each period that the region lies in."""
    axes = sorted(
        (stride, size) for size, stride in zip(*region.byte_axes(), strict=True) if size > 1
    )
    if len(axes) > 1 or (axes and axes[0][0] > 1):
        period = axes[-1][0]
        start = region.offset % period
        end = start + 1 + sum((size - 1) * stride for stride, size in axes[:-1])
        if end <= period:
            return period, start, end
    return 0, region.offset, region.offset + region.layout.span_bytes
