"""L2 within one stage: which reads find their bytes there, and which writes are evicted.

It works on regions, each one task's use of a piece of an operand, in the order of the waves. If all
regions fit, only the first use of each misses. If not, they pass through an LRU list.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, gcd
from typing import NamedTuple

import numpy as np

from hwmodel.program.addresses import Floats, Ints
from hwmodel.program.instructions import Body, Instruction, Repeat, Stage, Transfer

UNCACHED = -1
# Operands are laid this far apart, so that one sort orders the regions of them all.
_SPACING = 1 << 44
# Where one wave fills more than this share of L2, order within tasks matters, and up to so many
# copies are followed one by one.
_LARGE_WAVE, _MOST_COPIES = 0.25, 100_000
# Neighbours that are used only once pass through the list together, up to this share of L2.
_MERGED = 1 / 256


class Use(NamedTuple):
    """How a stage or a kernel uses one operand."""

    size: float = 0.0  # distinct bytes that pass through the cache
    written: float = 0.0  # of those
    low: int = 0  # they lie between these two, from the operand's start
    high: int = 0

    def joined(self, other: Use, combine: Callable[[float, float], float]) -> Use:
        """Both uses together. No more bytes count than lie between the bounds."""
        if not (self.size and other.size):
            return self if self.size else other
        low, high = min(self.low, other.low), max(self.high, other.high)
        size = min(combine(self.size, other.size), high - low)
        return Use(size, min(combine(self.written, other.written), size), low, high)


@dataclass
class Reuse:
    """Bytes of whole sectors. The arrays have a row for each access and a column for each wave."""

    body_bytes: Floats  # but here a row for each task body, and a column for each access
    total: Floats
    first: Floats  # not touched before in this stage
    missed: Floats  # touched before, and evicted since
    sharers: Floats  # how many cores ask for each of those bytes in the same wave
    written_back: Floats  # of the stage's own writes, by wave alone
    uses: dict[int, Use]


def analyse(stage: Stage, homes: Sequence[int], capacity: int, sector: int) -> Reuse:
    """Operand n has the addresses of operand `homes[n]`, or is UNCACHED."""
    body_bytes = _sector_bytes(stage, sector)
    pieces = _Pieces(stage, body_bytes, homes, sector, each_copy=False)
    if pieces.first.sum() <= capacity:
        return pieces.summary(None, np.zeros(len(stage.schedule)))
    wave_bytes = pieces.wave_bytes()
    if wave_bytes > capacity * _LARGE_WAVE and _copies(stage) <= _MOST_COPIES:
        pieces = _Pieces(stage, body_bytes, homes, sector, each_copy=True)
    return pieces.summary(*_through_the_cache(pieces, capacity, wave_bytes))


class _Pieces:
    """The regions of all cached accesses, ordered by address and then by time."""

    def __init__(
        self, stage: Stage, body_bytes: Floats, homes: Sequence[int], sector: int, each_copy: bool
    ) -> None:
        self.stage, self.body_bytes = stage, body_bytes
        self.found = {
            number: access.regions(each_copy)
            for number, access in enumerate(stage.accesses)
            if homes[access.operand] != UNCACHED
        }
        self.access = np.repeat(
            np.array(list(self.found), np.intp), [len(each.tasks) for each in self.found.values()]
        )
        self._order: Ints | slice = slice(None)
        tasks = self.each("tasks").astype(np.intp)
        base = np.array([homes[access.operand] * _SPACING for access in stage.accesses], np.int64)
        starts, wave = self.each("starts") + base[self.access], tasks // stage.cores
        total = body_bytes[stage.schedule.ravel()[tasks], self.access] * self.each("shares")
        time = wave + self.each("phases")
        order = np.lexsort((time, starts))
        self._order = order = order[total[order] > 0]
        self.access, self.wave, self.time = self.access[order], wave[order], time[order]
        self.total, starts = total[order], starts[order].astype(np.int64)
        self.is_write = np.array([a.is_write for a in stage.accesses], np.bool_)[self.access]
        self.opens = np.ones(len(order), np.bool_)  # the first use of its region
        self.opens[1:] = starts[1:] != starts[:-1]
        if any(each.is_spread for each in self.found.values()):
            self.opens |= self.each("is_spread") > 0
        self.low = starts // sector * sector
        self.high = -(-(self.each("ends").astype(np.int64) + base[self.access]) // sector) * sector
        self.distinct = np.minimum(self.total / self.each("passes"), self.high - self.low)
        self._find_new_bytes()

    def each(self, field: str) -> Floats:
        """A field of Regions, for every piece."""
        values = np.empty(sum([len(regions.tasks) for regions in self.found.values()]))
        at = 0
        for regions in self.found.values():
            values[at : at + len(regions.tasks)] = getattr(regions, field)
            at += len(regions.tasks)
        return values[self._order]

    def _find_new_bytes(self) -> None:
        if not len(self.total):
            self.reached = self.first = self.share = self.hull = self.total
            return
        # A region may grow from task to task, as under a causal mask: only the growth is new.
        lift = np.cumsum(self.opens) * (self.distinct.max() + 1)
        self.reached = np.maximum.accumulate(self.distinct + lift) - lift
        grown = self.reached.copy()
        grown[1:] -= self.reached[:-1] * ~self.opens[1:]
        # Regions whose bounds overlap, as halos do, cannot hold more than lies within those bounds:
        # share = min(1, bytes within the bounds / Σ bytes of the regions)
        reach = np.maximum.accumulate(self.high)
        apart = np.ones(len(reach), np.bool_)
        apart[1:] = self.low[1:] >= reach[:-1]
        firsts, cluster = np.flatnonzero(apart), np.cumsum(apart) - 1
        hull = np.maximum.reduceat(self.high, firsts) - self.low[firsts]
        self.hull = hull[cluster]
        self.share = np.minimum(hull / np.add.reduceat(grown, firsts), 1.0)[cluster]
        self.first = grown * self.share

    def starts_of_fetches(self) -> Ints:
        """The first of each run of pieces that meet one region in one wave."""
        starts = self.opens.copy()
        starts[1:] |= self.wave[1:] != self.wave[:-1]
        return np.flatnonzero(starts)

    def wave_bytes(self) -> float:
        """Distinct bytes in the fullest wave."""
        starts = self.starts_of_fetches()
        sizes = np.maximum.reduceat(self.distinct * self.share, starts)
        return float(np.bincount(self.wave[starts], sizes).max())

    def summary(self, missed: Floats | None, written_back: Floats) -> Reuse:
        shape = (len(self.stage.accesses), len(self.stage.schedule))
        cells = self.access * shape[1] + self.wave

        def by_cell(amounts: Floats) -> Floats:
            return np.bincount(cells, amounts, shape[0] * shape[1]).reshape(shape).astype(float)

        first = by_cell(self.first)
        again = np.zeros(shape) if missed is None else by_cell(missed)
        sharers = np.ones(shape)
        if len(starts := self.starts_of_fetches()) < len(cells):
            fetched = self.first if missed is None else self.first + missed
            asking = np.add.reduceat(self.distinct, starts)
            asking /= np.maximum.reduceat(self.distinct, starts)
            asked = np.repeat(asking, np.diff(starts, append=len(cells))) * fetched
            sharers = np.maximum(by_cell(asked) / np.maximum(first + again, 1e-9), 1.0)
        total = by_cell(self.total)
        return Reuse(self.body_bytes, total, first, again, sharers, written_back, self._uses())

    def _uses(self) -> dict[int, Use]:
        if not len(self.total):
            return {}
        homes = self.low // _SPACING
        firsts = np.flatnonzero(np.diff(homes, prepend=-2))
        written = self.distinct * self.share * self.is_write
        sizes, written = np.add.reduceat([self.first, written], firsts, axis=1).tolist()
        lows, highs = self.low[firsts].tolist(), np.maximum.reduceat(self.high, firsts).tolist()
        return {
            home: Use(size, min(dirty, size), low - home * _SPACING, high - home * _SPACING)
            for home, size, dirty, low, high in zip(
                homes[firsts].tolist(), sizes, written, lows, highs, strict=True
            )
        }


def _through_the_cache(pieces: _Pieces, capacity: int, wave_bytes: float) -> tuple[Floats, Floats]:
    """The bytes of each piece that were evicted before it, and the bytes written back by wave."""
    # Cores that meet a region at one time are one use of it.
    is_use = pieces.opens.copy()
    is_use[1:] |= pieces.time[1:] != pieces.time[:-1]
    uses = np.flatnonzero(is_use)
    opens, count = pieces.opens[uses], len(uses)
    sizes = np.maximum.reduceat(pieces.reached * pieces.share, uses)
    by_time = np.argsort(pieces.time[uses], kind="stable")
    place = np.empty(count, np.int64)
    place[by_time] = np.arange(count)
    previous = np.where(opens, -1, np.roll(place, 1))
    following = np.where(np.append(opens[1:], True), count, np.roll(place, -1))
    evicted_at = _evictions(sizes[by_time], previous[by_time], following[by_time] < count, capacity)
    is_evicted = evicted_at[place] < following
    is_lost = np.roll(is_evicted, 1) & ~opens

    missed = np.zeros(len(pieces.total))
    needed = np.maximum.reduceat(pieces.distinct * pieces.share, uses)
    missed[uses] = np.maximum(needed - np.add.reduceat(pieces.first, uses), 0) * is_lost
    # A task that passes over its region again finds it, unless all tasks' passes overflow L2.
    too_long = pieces.each("pass_share") * pieces.each("passes") * wave_bytes > capacity
    missed += (pieces.total - pieces.distinct) * too_long / _sharing(is_use)
    # Overlapping regions are neighbours in time, but spread bytes come back only after the rest.
    cycles_through = pieces.each("is_spread") * (pieces.hull > capacity)
    missed += pieces.distinct * (1 - pieces.share) * cycles_through

    # A region is dirty from a write until it is evicted.
    stay = np.cumsum(opens | is_lost) - 1
    written = np.maximum.reduceat(pieces.distinct * pieces.share * pieces.is_write, uses)
    dirty = np.maximum.reduceat(written, np.flatnonzero(opens | is_lost))[stay] * is_evicted
    when = pieces.wave[uses][by_time][np.minimum(evicted_at[place], count - 1)]
    return missed, np.bincount(when, dirty, len(pieces.stage.schedule)).astype(np.float64)


def _sharing(is_use: np.typing.NDArray[np.bool_]) -> Ints:
    """For each piece, how many there are in its use."""
    use = np.cumsum(is_use) - 1
    return np.bincount(use)[use]


def _evictions(sizes: Floats, previous: Ints, is_reused: Ints, capacity: int) -> Ints:
    """For uses in order of time: the use during which each leaves the cache, or their number.

    The cache holds the latest uses of different regions, as many as fit.
    """
    alone = (previous < 0) & ~is_reused
    lot = np.cumsum(sizes) // (capacity * _MERGED)
    starts_entry = np.ones(len(sizes), np.bool_)
    starts_entry[1:] = ~(alone[1:] & alone[:-1]) | (lot[1:] != lot[:-1])
    firsts, entry = np.flatnonzero(starts_entry), np.cumsum(starts_entry) - 1
    held = np.add.reduceat(sizes, firsts).tolist()
    earlier = np.where(previous < 0, -1, entry[previous])[firsts].tolist()
    total, oldest, oldest_after = 0.0, 0, []
    for number, before in enumerate(earlier):
        total += held[number]
        if before >= oldest:
            total -= held[before]
            held[before] = 0.0
        # An entry counts as gone once half of it is.
        while total - held[oldest] / 2 > capacity:
            total -= held[oldest]
            oldest += 1
            if oldest > number:
                break
        oldest_after.append(oldest)
    during = np.searchsorted(oldest_after, entry, side="right")
    return np.append(firsts, len(sizes))[during]


def _sector_bytes(stage: Stage, sector: int) -> Floats:
    """For each task body and access, the bytes of the sectors that its copies touch."""
    totals: dict[Body, list[float]] = {}
    for body in reversed(stage.all_bodies):
        own = totals[body] = [0.0] * len(stage.accesses)
        for item in body.items:
            if isinstance(item, Repeat):
                own[:] = [a + b * item.times for a, b in zip(own, totals[item.body], strict=True)]
            elif (work := _global_copy(item)) and work.access is not None:
                # On average over where a burst may start: ⌈bytes / step⌉ step - step + sector
                step = gcd(work.alignment, sector)
                burst = ceil(work.burst_bytes / step) * step - step + sector
                own[work.access] += work.bursts * burst * work.lanes
    return np.array([totals[body] for body in stage.bodies])


def _global_copy(item: object) -> Transfer | None:
    return item.work if isinstance(item, Instruction) and isinstance(item.work, Transfer) else None


def _copies(stage: Stage) -> int:
    copies = [(_global_copy(instruction), times) for instruction, times in stage.runs.items()]
    return sum(times for work, times in copies if work and work.access is not None)
