"""The chip-wide SRAM between kernels: a write-back cache of address ranges, least recent out."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from hwmodel.program.timing import PINNED, CacheState

# Shares are kept in steps, so that launches that find much the same state share one timing.
_STEPS = 32


class Range(NamedTuple):
    """An operand's addresses. Pinned ranges were placed in the SRAM and never leave it."""

    start: int
    end: int
    pinned: bool = False


class Use(NamedTuple):
    """How a kernel uses one operand."""

    size: float  # distinct bytes that pass through the cache
    writes: bool


class _Lines:
    """The cached part of one range. It is taken to be spread evenly over the range."""

    __slots__ = ("dirty", "end", "held")

    def __init__(self, end: int, held: float, dirty: bool) -> None:
        self.end, self.held, self.dirty = end, held, dirty


class L2:
    def __init__(self, size: int) -> None:
        self.size = size
        self._held = 0.0
        self._ranges: OrderedDict[int, _Lines] = OrderedDict()
        self._starts: list[int] = []

    def launch(self, ranges: Sequence[Range], uses: Sequence[Use]) -> CacheState:
        """Passes a kernel's operands through the cache, and says what it found."""
        resident, touched = [], 0.0
        for (start, end, pinned), (size, _) in zip(ranges, uses, strict=True):
            if pinned or not size:
                resident.append(PINNED if pinned else 0.0)
                continue
            share = self._held_within(start, end) / size
            resident.append(1.0 if share >= 1 else round(share * _STEPS) / _STEPS)
            touched += size
        # Operands stream past each other, so each keeps the same share when they do not all fit.
        kept = 1.0 if touched <= self.size else self.size / touched
        evicted = 0.0
        for (start, end, pinned), (size, writes) in zip(ranges, uses, strict=True):
            if size and not pinned:
                was_dirty = self._put(start, end, size * kept, writes)
                if kept < 1:
                    evicted += (size if writes else was_dirty) * (1 - kept)
        if self._held > self.size:
            evicted += self._evict()
        write_back = round(evicted / touched * _STEPS) / _STEPS if evicted and touched else 0.0
        return CacheState(tuple(resident), write_back, self.size)

    def invalidate(self, start: int, end: int) -> None:
        """Forgets a range that a DMA engine has overwritten in DDR."""
        self._carve(start, end)

    def flush(self) -> None:
        """Empties the cache at no cost, as a benchmark does between measurements."""
        self._ranges.clear()
        self._starts.clear()
        self._held = 0.0

    def _overlapping(self, start: int, end: int) -> list[int]:
        first = bisect_left(self._starts, start)
        if first and self._ranges[self._starts[first - 1]].end > start:
            first -= 1
        return self._starts[first : bisect_left(self._starts, end)]

    def _held_within(self, start: int, end: int) -> float:
        lines = self._ranges.get(start)
        if lines is not None and lines.end == end:
            return lines.held
        held = 0.0
        for other in self._overlapping(start, end):
            lines = self._ranges[other]
            held += lines.held * (min(end, lines.end) - max(start, other)) / (lines.end - other)
        return held

    def _put(self, start: int, end: int, held: float, dirty: bool) -> float:
        """Makes a range the most recent. Returns the dirty bytes that it held before."""
        lines = self._ranges.get(start)
        if lines is None or lines.end != end:
            was_dirty = self._carve(start, end)
            self._insert(start, _Lines(end, held, dirty or was_dirty > held / 2))
            return was_dirty
        was_dirty = lines.held if lines.dirty else 0.0
        self._held += held - lines.held
        lines.held, lines.dirty = held, dirty or lines.dirty
        self._ranges.move_to_end(start)
        return was_dirty

    def _insert(self, start: int, lines: _Lines) -> None:
        self._ranges[start] = lines
        insort(self._starts, start)
        self._held += lines.held

    def _remove(self, start: int) -> None:
        self._held -= self._ranges.pop(start).held
        del self._starts[bisect_left(self._starts, start)]

    def _carve(self, start: int, end: int) -> float:
        """Removes whatever overlaps the range. Returns the dirty bytes removed."""
        dirty = 0.0
        for other in self._overlapping(start, end):
            lines = self._ranges[other]
            density = lines.held / (lines.end - other)
            dirty += lines.dirty * density * (min(end, lines.end) - max(start, other))
            self._remove(other)
            for low, high in ((other, start), (end, lines.end)):
                if low < high:
                    self._insert(low, _Lines(high, density * (high - low), lines.dirty))
        return dirty

    def _evict(self) -> float:
        dirty = 0.0
        while self._ranges and (excess := self._held - self.size) > 0.5:
            start, lines = next(iter(self._ranges.items()))
            dirty += lines.dirty * min(excess, lines.held)
            if lines.held <= excess:
                self._remove(start)
            else:
                lines.held -= excess
                self._held -= excess
        return dirty
