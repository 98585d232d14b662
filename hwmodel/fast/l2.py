"""L2 between kernels: a write-back cache of whole operands' ranges, least recently used out.

A kernel is taken to walk all its operands side by side, from their starts to their ends. One
that it uses again and again, as a matmul does its weights, is walked in a shorter lap.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Sequence

from hwmodel.fast.reuse import Use
from hwmodel.program.addresses import Range
from hwmodel.program.timing import PINNED, CacheState

# Shares are kept in steps, so that launches that find much the same state share one timing.
_STEPS = 64
# Of each operand that a launch passes through the cache: its number, its bounds and its use.
_Cached = list[tuple[int, int, int, Use]]


class Operands:
    """A kernel's operands at their addresses: all of a launch that does not depend on the cache."""

    __slots__ = ("all_found", "cached", "homes", "none_found", "touched", "wanted")

    def __init__(self, ranges: Sequence[Range], uses: Sequence[Use]) -> None:
        # The home of an operand is the first with the same range, and takes over its use.
        self.homes: tuple[int, ...] = ()
        if len(set(ranges)) < len(ranges):
            self.homes, merged = tuple(map(ranges.index, ranges)), [Use()] * len(uses)
            for home, use in zip(self.homes, uses, strict=True):
                merged[home] = merged[home].joined(use, max)
            uses = merged
        self.cached: _Cached = []
        self.wanted: list[tuple[int, int, float, float]] = []  # bounds, bytes and dirty share
        self.touched, none_found, all_found = 0.0, [], []
        for number, (start, end, pinned) in enumerate(ranges):
            size, written, low, high, _ = use = uses[number]
            none_found.append(PINNED if pinned else 0.0)
            if size and not pinned and start + low < end:
                start, end = start + low, min(start + high, end)
                self.cached.append((number, start, end, use))
                self.wanted.append((start, end, size, written / size))
                self.touched += size
                all_found.append(1.0)
            else:
                all_found.append(none_found[-1])
        self.none_found, self.all_found = none_found, self.by_home(all_found)

    def by_home(self, shares: list[float]) -> tuple[float, ...]:
        return tuple([shares[home] for home in self.homes] or shares)


class _Lines:
    """The `held` bytes of one range, spread evenly up to `end`. Eviction moves its start."""

    __slots__ = ("dirty", "end", "held", "start", "used")

    def __init__(self, start: int, end: int, held: float, dirty: float, used: float) -> None:
        self.start, self.end, self.held = start, end, held
        self.dirty = dirty  # a share of them
        self.used = used  # the bytes that had passed through the cache before its last launch

    def within(self, start: int, end: int) -> float:
        first, last = self.start, self.end
        overlap = (end if end < last else last) - (start if start > first else first)
        return self.held * overlap / (last - first)


class L2:
    def __init__(self, size: int) -> None:
        self.size = size
        self._held = self._passed = 0.0
        self._lines: OrderedDict[int, _Lines] = OrderedDict()  # by end, the oldest first
        self._ends: list[int] = []

    def copy(self) -> L2:
        other = L2(self.size)
        other._held, other._passed, other._ends = self._held, self._passed, self._ends.copy()
        for end, x in self._lines.items():
            other._lines[end] = _Lines(x.start, x.end, x.held, x.dirty, x.used)
        return other

    def launch(self, ranges: Sequence[Range], uses: Sequence[Use]) -> CacheState:
        """Passes a kernel's operands through the cache, and says what it found."""
        return self.pass_through(Operands(ranges, uses))

    def pass_through(self, operands: Operands) -> CacheState:
        if self._hits_throughout(operands):
            return tuple.__new__(
                CacheState, (operands.all_found, 0.0, self.size, operands.homes, False)
            )
        resident, cached, touched = operands.none_found.copy(), operands.cached, operands.touched
        for number, start, end, use in cached:
            if share := self._found(start, end, use, cached, touched):
                resident[number] = 1.0 if share >= 1 else round(share * _STEPS) / _STEPS
        # If the operands do not all fit, what the kernel's last stretch touched stays.
        stretch, evicted = 1.0, 0.0
        if touched > self.size:
            stretch = _stretch_that_fills(self.size, cached)
        for number, start, end, use in cached:
            kept = stretch / use.lap if stretch < use.lap else 1.0
            evicted += self._put(start, end, use, resident[number], kept)
        self._passed += touched
        if self._held > self.size:
            evicted += self._evict()
        write_back = round(evicted / touched * _STEPS) / _STEPS if evicted and touched else 0.0
        return CacheState(operands.by_home(resident), write_back, self.size, operands.homes)

    def invalidate(self, start: int, end: int) -> None:
        """Forgets a range that a DMA engine has overwritten in DDR."""
        self._carve(start, end)

    def _hits_throughout(self, operands: Operands) -> bool:
        """The launch in short, if it finds just what it needs, too recently used to be evicted."""
        by_end, passed, room = self._lines, self._passed, self.size - operands.touched
        for start, end, size, _ in operands.wanted:
            lines = by_end.get(end)
            if lines is None or lines.start != start or lines.held != size:
                return False
            if passed - lines.used > room:
                return False
        if self._held > self.size:
            return False
        for _, end, _, dirty in operands.wanted:
            by_end.move_to_end(end)
            lines = by_end[end]
            lines.used = passed
            if dirty > lines.dirty:
                lines.dirty = dirty
        self._passed += operands.touched
        return True

    def _overlapping(self, start: int, end: int) -> list[_Lines]:
        lines = self._lines.get(end)
        if lines is not None and lines.start == start:
            return [lines]
        found = []
        for number in range(bisect_right(self._ends, start), len(self._ends)):
            if (lines := self._lines[self._ends[number]]).start >= end:
                break
            found.append(lines)
        return found

    def _found(self, start: int, end: int, use: Use, cached: _Cached, touched: float) -> float:
        """The share of the bytes that it uses that are still held when the kernel gets to them."""
        share = 0.0
        for lines in self._overlapping(start, end):
            low, high = max(start, lines.start), min(end, lines.end)
            part = min(lines.within(start, end) / use.size, (high - low) / (end - start))
            if min(self._passed - lines.used, self._held) + touched > self.size:
                progress = [(at - start) / (end - start) * use.lap for at in (low, high)]
                part *= self._surviving(lines, (low, high), progress, cached)
            share += part
        return share

    def _surviving(
        self, lines: _Lines, bounds: tuple[int, int], progress: list[float], cached: _Cached
    ) -> float:
        """A byte hits if the distinct bytes touched since its last use fit the cache.

        distance = later launches' bytes + the rest of its own launch's + this kernel's so far
        """
        later, beside, used = 0.0, 0.0, lines.used
        for other in reversed(self._lines.values()):
            if other.used > used:
                later += other.held
            elif other.used == used:
                beside += other.held
            else:
                break
        distances = [later + beside * (lines.end - at) / (lines.end - lines.start) for at in bounds]
        for _, start, end, use in cached:
            size = use.size  # without what later launches have counted
            for other in self._overlapping(start, end) if later else ():
                if other.used > used:
                    size -= other.within(start, end)
            if size > 0:
                for side, done in enumerate(progress):
                    distances[side] += size * done / use.lap if done < use.lap else size
        least, most = sorted(distances)
        return 1.0 if most <= self.size else max(self.size - least, 0) / (most - least + 1)

    def _put(self, start: int, end: int, use: Use, found: float, kept: float) -> float:
        """Makes a range the most recent. Returns the dirty bytes of it that leave meanwhile."""
        lines = self._lines.get(end)
        if lines is not None and lines.start == start and kept == 1:
            before, was_dirty = lines.held, lines.held * lines.dirty
            self._held -= before
            self._lines.move_to_end(end)
        else:
            before, was_dirty = self._carve(start, end)
            start = start if kept == 1 else end - max(round((end - start) * kept), 1)
            lines = self._insert(_Lines(start, end, 0, 0, 0))
        # A kernel that touches few bytes of a range leaves the others there.
        size, written, lost = use.size, use.written, 0.0
        if before > found * size:
            lost = min((before / size - found) * size / before, 1 - found)
        if kept == 1 and before * (1 - lost) > size:
            size = before * (1 - lost)
        # The kernel's own writes are counted where it is timed.
        still_dirty = was_dirty * (1 - lost)
        unwritten = still_dirty - written if still_dirty > written else 0.0
        lines.held, lines.used = size * kept, self._passed
        lines.dirty = (still_dirty if unwritten else written) / size
        self._held += lines.held
        return was_dirty * lost + unwritten * (1 - kept)

    def _insert(self, lines: _Lines) -> _Lines:
        self._lines[lines.end] = lines
        insort(self._ends, lines.end)
        self._held += lines.held
        return lines

    def _remove(self, lines: _Lines) -> None:
        self._held -= self._lines.pop(lines.end).held
        del self._ends[bisect_left(self._ends, lines.end)]

    def _carve(self, start: int, end: int) -> tuple[float, float]:
        """Removes whatever overlaps the range. Returns the bytes removed, and the dirty ones."""
        removed = dirty = 0.0
        for lines in self._overlapping(start, end):
            inside = lines.within(start, end)
            removed, dirty = removed + inside, dirty + inside * lines.dirty
            first, below = lines.start, lines.within(0, start) if lines.start < start else None
            if lines.end > end:
                self._shrink(lines, end)
            else:
                self._remove(lines)
            if below is not None:
                # A list cannot be entered in the middle, so the head counts as newly used.
                self._insert(_Lines(first, start, below, lines.dirty, self._passed))
        return removed, dirty

    def _shrink(self, lines: _Lines, start: int) -> None:
        held = lines.within(start, lines.end)
        self._held -= lines.held - held
        lines.start, lines.held = start, held

    def _evict(self) -> float:
        """Takes from the starts of the oldest launch's ranges, the same share of each."""
        dirty = 0.0
        while self._lines and (excess := self._held - self.size) > 1:
            launch: list[_Lines] = []
            held = 0.0
            for lines in self._lines.values():
                if launch and lines.used != launch[0].used:
                    break
                launch.append(lines)
                held += lines.held
            share = excess / held if excess < held else 1.0
            for lines in launch:
                dirty += lines.held * lines.dirty * share
                start = lines.start + int((lines.end - lines.start) * share) + 1
                if start < lines.end:
                    self._shrink(lines, start)
                else:
                    self._remove(lines)
        return dirty


def _stretch_that_fills(size: int, cached: _Cached) -> float:
    """The part s of a kernel's run in which it touches `size` bytes: Σ bytes * min(s / lap, 1)."""
    room, rate = float(size), sum([use.size / use.lap for _, _, _, use in cached])
    for lap, walked in sorted([(use.lap, use.size) for _, _, _, use in cached]):
        if room <= rate * lap:
            return room / rate
        room, rate = room - walked, rate - walked / lap
    return 1.0
