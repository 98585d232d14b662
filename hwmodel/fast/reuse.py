"""L2 within one stage: which reads find their bytes there, and which writes are evicted.

It works on regions, each one task's use of a piece of an operand, in the order of the waves. If all
regions fit, only the first use of each misses. If not, they pass through an LRU list.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, gcd, inf
from typing import Any, NamedTuple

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
    lap: float = 1.0  # the part of the kernel in which it is walked once; less if it is used again

    def joined(self, other: Use, combine: Callable[[float, float], float]) -> Use:
        """Both uses together. No more bytes count than lie between the bounds."""
        if not (self.size and other.size):
            return self if self.size else other
        low, high = min(self.low, other.low), max(self.high, other.high)
        lap = min(self.lap, other.lap)
        size = min(combine(self.size, other.size), high - low)
        return Use(size, min(combine(self.written, other.written), size), low, high, lap)


@dataclass
class Reuse:
    """Bytes of whole sectors. The arrays have a row for each access and a column for each wave."""

    body_bytes: Floats  # but here a row for each task body, and a column for each access
    total: Floats
    first: Floats  # not touched before in this stage
    missed: Floats  # read after they were touched before and evicted since
    sharers: Floats  # how many cores ask for each of those bytes at once
    passes: list[float]  # by access alone: how often a task covers what it has to fetch once
    written_back: Floats  # of the stage's own writes, by wave alone
    uses: dict[int, Use]


def analyse(stage: Stage, homes: Sequence[int], capacity: int, sector: int) -> Reuse:
    """Operand n has the addresses of operand `homes[n]`, or is UNCACHED."""
    body_bytes = _body_bytes(stage, sector)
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
        self._lengths = [len(regions.tasks) for regions in self.found.values()]
        self.access = np.array(list(self.found), np.intp).repeat(self._lengths)
        bases = np.array([homes[a.operand] * _SPACING for a in stage.accesses], np.int64)
        tasks = self._joined("tasks")
        starts, wave = self._joined("starts") + bases[self.access], tasks // stage.cores
        total = body_bytes[stage.schedule.ravel()[tasks], self.access] * self._joined("shares")
        time = wave + self._joined("phases")
        order = np.lexsort((time, starts))
        self._order = order = order[total[order] > 0]
        self.access, self.wave, self.time = self.access[order], wave[order], time[order]
        self.total, starts = total[order], starts[order].astype(np.int64)
        self.is_write = np.array([a.is_write for a in stage.accesses], np.bool_)[self.access]
        self.opens = np.ones(len(order), np.bool_)  # the first use of its region
        self.opens[1:] = starts[1:] != starts[:-1]
        ends = (self.each("ends") + bases[self.access]).astype(np.int64)
        self.is_spread = np.zeros(len(order), np.bool_)
        for number, regions in self.found.items():
            if regions.spread is not None:
                own = self.access == number
                self.is_spread |= own
                starts[own], ends[own] = (bases[number] + bound for bound in regions.spread)
        self.low, self.high = starts // sector * sector, -(-ends // sector) * sector
        self.distinct = np.minimum(self.total / self.each("passes"), self.high - self.low)
        self._find_new_bytes()

    def each(self, field: str) -> Any:
        """A field of Regions, for every piece."""
        return self._joined(field)[self._order]

    def _joined(self, field: str) -> Any:
        values = [getattr(regions, field) for regions in self.found.values()]
        if np.ndarray not in map(type, values):
            return np.array(values or np.zeros(0, np.intp)).repeat(self._lengths)
        pairs = zip(values, self._lengths, strict=True)
        return np.concatenate([x if isinstance(x, np.ndarray) else np.full(n, x) for x, n in pairs])

    def _find_new_bytes(self) -> None:
        if not len(self.total):
            self.reached = self.first = self.share = self.hull = self.total
            return
        # A region may grow from task to task, as under a causal mask: only the growth is new.
        lift = self.opens.cumsum() * (self.distinct.max() + 1)
        self.reached = np.maximum.accumulate(self.distinct + lift) - lift
        grown = self.reached.copy()
        grown[1:] -= self.reached[:-1] * ~self.opens[1:]
        # Regions whose bounds overlap, as halos do, cannot hold more than lies within those bounds:
        # share = min(1, bytes within the bounds / Σ bytes of the regions)
        reach = np.maximum.accumulate(self.high)
        apart = np.ones(len(reach), np.bool_)
        apart[1:] = self.low[1:] >= reach[:-1]
        firsts, cluster = apart.nonzero()[0], apart.cumsum() - 1
        hull = np.maximum.reduceat(self.high, firsts) - self.low[firsts]
        self.hull = hull[cluster]
        self.share = np.minimum(hull / np.maximum(np.add.reduceat(grown, firsts), 1e-9), 1.0)[
            cluster
        ]
        self.first = grown * self.share

    def starts_of(self, moments: Floats | Ints) -> Ints:
        """The first of each run of pieces that meet one region at one moment."""
        starts = self.opens.copy()
        starts[1:] |= moments[1:] != moments[:-1]
        return starts.nonzero()[0]

    def wave_bytes(self) -> float:
        """Distinct bytes in the fullest wave."""
        starts = self.starts_of(self.wave)
        sizes = np.maximum.reduceat(self.distinct * self.share, starts)
        return float(np.bincount(self.wave[starts], sizes).max())

    def summary(self, missed: Floats | None, written_back: Floats) -> Reuse:
        shape = (len(self.stage.accesses), len(self.stage.schedule))
        cells = self.access * shape[1] + self.wave

        def by_cell(amounts: Floats) -> Floats:
            return np.bincount(cells, amounts, shape[0] * shape[1]).reshape(shape).astype(float)

        first = by_cell(self.first)
        again = np.zeros(shape) if missed is None else by_cell(missed * ~self.is_write)
        sharers = np.ones(shape)
        if len(starts := self.starts_of(self.time)) < len(cells):
            fetched = self.first if missed is None else self.first + missed
            asking = np.add.reduceat(self.distinct, starts)
            asking /= np.maximum.reduceat(self.distinct, starts)
            asked = asking.repeat(np.concatenate([starts[1:], [len(cells)]]) - starts) * fetched
            sharers = np.maximum(by_cell(asked) / np.maximum(first + again, 1e-9), 1.0)
        total = by_cell(self.total)
        once = np.bincount(self.access, self.distinct, shape[0]) + again.sum(axis=1)
        passes = np.maximum(np.rint(total.sum(axis=1) / (once + 1)), 1).tolist()
        return Reuse(
            self.body_bytes, total, first, again, sharers, passes, written_back, self._uses()
        )

    def _uses(self) -> dict[int, Use]:
        if not len(self.total):
            return {}
        homes = self.low // _SPACING
        firsts = np.concatenate([[True], homes[1:] != homes[:-1]]).nonzero()[0]
        written = self.distinct * self.share * self.is_write
        sums = np.add.reduceat([self.first, written, self.first * self.wave], firsts, axis=1).T
        lows, highs = self.low[firsts].tolist(), np.maximum.reduceat(self.high, firsts).tolist()
        uses, waves = {}, len(self.stage.schedule)
        for home, (size, dirty, delay), low, high in zip(
            homes[firsts].tolist(), sums.tolist(), lows, highs, strict=True
        ):
            # Bytes that arrive evenly during n waves do so in wave (n - 1) / 2 on average.
            lap = (2 * delay / (size or 1) + 1) / waves
            bounds = low - home * _SPACING, high - home * _SPACING
            uses[home] = Use(size, min(dirty, size), *bounds, lap if lap < 0.75 else 1.0)
        return uses


def _through_the_cache(pieces: _Pieces, capacity: int, wave_bytes: float) -> tuple[Floats, Floats]:
    """The bytes of each piece that were evicted before it, and the bytes written back by wave."""
    # Cores that meet a region at one time are one use of it.
    uses = pieces.starts_of(pieces.time)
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
    missed[uses] += ((pieces.total - pieces.distinct) * too_long)[uses]
    # Overlapping regions are neighbours in time, but spread bytes come back only after the rest.
    cycles_through = pieces.is_spread * (pieces.hull > capacity)
    missed += pieces.distinct * (1 - pieces.share) * cycles_through

    # A region is dirty from a write until it is evicted.
    stay = np.cumsum(opens | is_lost) - 1
    written = np.maximum.reduceat(pieces.distinct * pieces.share * pieces.is_write, uses)
    dirty = np.maximum.reduceat(written, np.flatnonzero(opens | is_lost))[stay] * is_evicted
    when = pieces.wave[uses][by_time][np.minimum(evicted_at[place], count - 1)]
    return missed, np.bincount(when, dirty, len(pieces.stage.schedule)).astype(np.float64)


def _evictions(
    sizes: Floats, previous: Ints, is_reused: np.typing.NDArray[np.bool_], capacity: int
) -> Ints:
    """For uses in order of time: the use during which each leaves the cache, or their number.

    The cache holds the latest uses of different regions, as many as fit.
    """
    alone = (previous < 0) & ~is_reused
    lot = np.cumsum(sizes) // max(capacity * _MERGED, 1)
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


def sector_bytes(work: Transfer, sector: int, sparsity: float = inf) -> float:
    """The bytes of the sectors that a copy touches, on average over where it may start.

    A run that starts at a multiple of `step` touches ⌈bytes / step⌉ step - step + sector. Bursts
    that lie close together share sectors, so they touch no more than their whole span would.
    """
    step = gcd(work.alignment, sector)
    apart = work.bursts * (ceil(work.burst_bytes / step) * step - step + sector)
    span = min(work.bursts * work.burst_bytes * sparsity, apart)
    return min(apart, ceil(span / step) * step - step + sector) * work.lanes


def _body_bytes(stage: Stage, sector: int) -> Floats:
    """For each task body and access, the bytes of the sectors that its copies touch."""
    totals: dict[Body, list[float]] = {}
    for body in reversed(stage.all_bodies):
        own = totals[body] = [0.0] * len(stage.accesses)
        for item in body.items:
            if isinstance(item, Repeat):
                own[:] = [a + b * item.times for a, b in zip(own, totals[item.body], strict=True)]
            elif (work := _global_copy(item)) and work.access is not None:
                sparsity = stage.accesses[work.access].sparsity
                own[work.access] += sector_bytes(work, sector, sparsity)
    return np.array([totals[body] for body in stage.bodies])


def _global_copy(item: object) -> Transfer | None:
    return item.work if isinstance(item, Instruction) and isinstance(item.work, Transfer) else None


def _copies(stage: Stage) -> int:
    copies = [(_global_copy(instruction), times) for instruction, times in stage.runs.items()]
    return sum(times for work, times in copies if work and work.access is not None)
