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
        access = np.array(list(self.found), np.intp).repeat(self._lengths)
        self._bases = [homes[a.operand] * _SPACING for a in stage.accesses]
        bases, tasks = np.array(self._bases, np.int64)[access], self._joined("tasks")
        starts, wave = self._joined("starts") + bases, tasks // stage.cores
        total = body_bytes[stage.schedule.ravel()[tasks], access] * self._joined("shares")
        time = wave + self._joined("phases")
        order = np.lexsort((time, starts))
        self._order = order = order if total.all() else order[total[order] > 0]
        self.access, self.wave, self.time = access[order], wave[order], time[order]
        self.total, starts, ends = (
            total[order],
            starts[order],
            (self._joined("ends") + bases)[order],
        )
        self.is_write = np.array([a.is_write for a in stage.accesses], np.bool_)[self.access]
        self.opens = _changes(starts)  # the first use of its region
        self.is_spread = np.zeros(len(order), np.bool_)
        for number, regions in self.found.items():
            if regions.spread is not None:
                own = self.access == number
                self.is_spread |= own
                starts[own], ends[own] = (self._bases[number] + bound for bound in regions.spread)
        self.low, self.high = starts // sector * sector, (ends + (sector - 1)) // sector * sector
        self.distinct = np.minimum(self.total / self.each("passes"), self.high - self.low)
        self._find_new_bytes()

    def each(self, field: str) -> Any:
        """A field of Regions: for every piece, or one number for them all."""
        values = self._joined(field)
        return values[self._order] if isinstance(values, np.ndarray) else values

    def _joined(self, field: str) -> Any:
        values = [getattr(regions, field) for regions in self.found.values()]
        arrays = [*map(type, values)].count(np.ndarray)
        if arrays == len(values):
            return np.concatenate(values) if values else np.zeros(0, np.intp)
        if not arrays:
            return values[0] if len(set(values)) == 1 else np.array(values).repeat(self._lengths)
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
        apart = self.opens.copy()
        apart[1:] = self.low[1:] >= reach[:-1]
        firsts, cluster = apart.nonzero()[0], apart.cumsum() - 1
        hull = np.maximum.reduceat(self.high, firsts) - self.low[firsts]
        shares = np.minimum(hull / np.maximum(np.add.reduceat(grown, firsts), 1e-9), 1.0)
        self.hull, self.share = hull[cluster], shares[cluster]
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
            sums = np.bincount(cells, amounts, shape[0] * shape[1])
            return sums.reshape(shape).astype(float, copy=False)

        first = by_cell(self.first)
        again = np.zeros(shape) if missed is None else by_cell(missed * ~self.is_write)
        if len(starts := self.starts_of(self.time)) < len(cells):
            fetched = self.first if missed is None else self.first + missed
            asking = np.add.reduceat(self.distinct, starts)
            asking /= np.maximum.reduceat(self.distinct, starts)
            asked = asking.repeat(np.concatenate([starts[1:], [len(cells)]]) - starts) * fetched
            sharers = np.maximum(by_cell(asked) / np.maximum(first + again, 1e-9), 1.0)
        else:
            sharers = np.ones(shape)
        total = by_cell(self.total)
        once = np.bincount(self.access, self.distinct, shape[0]).tolist()
        passes = [
            float(max(round(sum(moved) / (distinct + sum(lost) + 1)), 1))
            for moved, distinct, lost in zip(total.tolist(), once, again.tolist(), strict=True)
        ]
        return Reuse(
            self.body_bytes, total, first, again, sharers, passes, written_back, self._uses()
        )

    def _uses(self) -> dict[int, Use]:
        bases = sorted({self._bases[number] for number in self.found})
        edges = [*self.low.searchsorted(bases).tolist(), len(self.low)]
        starts = {base: edges[n] for n, base in enumerate(bases) if edges[n] < edges[n + 1]}
        if not starts:
            return {}
        firsts, waves, uses = np.array([*starts.values()]), len(self.stage.schedule), {}
        amounts = self.first, self.distinct * self.share * self.is_write, self.first * self.wave
        sums = [np.add.reduceat(each, firsts).tolist() for each in amounts]
        lows, highs = self.low[firsts].tolist(), np.maximum.reduceat(self.high, firsts).tolist()
        for base, size, dirty, delay, low, high in zip(starts, *sums, lows, highs, strict=True):
            # Bytes that arrive evenly during n waves do so in wave (n - 1) / 2 on average.
            lap = (2 * delay / (size or 1) + 1) / waves
            uses[base // _SPACING] = Use(
                size, min(dirty, size), low - base, high - base, lap if lap < 0.75 else 1.0
            )
        return uses


def _changes(values: Ints) -> np.typing.NDArray[np.bool_]:
    """Whether each value differs from the one before it. The first does."""
    differs = np.empty(len(values), np.bool_)
    differs[:1], differs[1:] = True, values[1:] != values[:-1]
    return differs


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
    total, room, oldest, during = 0.0, float(capacity), 0, []
    for number, before in enumerate(earlier):
        total += held[number]
        if before >= oldest:
            total -= held[before]
            held[before] = 0.0
        # An entry counts as gone once half of it is.
        while total > room and total - held[oldest] * 0.5 > room:
            total -= held[oldest]
            oldest += 1
            during.append(number)
            if oldest > number:
                break
    during += [len(firsts)] * (len(firsts) - oldest)
    uses = np.append(firsts, len(sizes))[np.fromiter(during, np.intp, len(firsts))]
    return np.asarray(uses[entry])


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
            if type(item) is Repeat:
                if any(inner := totals[item.body]):
                    for access, moved in enumerate(inner):
                        own[access] += moved * item.times
            elif type(item) is Instruction:
                work = item.work
                if type(work) is Transfer and work.access is not None:
                    sparsity = stage.accesses[work.access].sparsity
                    own[work.access] += sector_bytes(work, sector, sparsity)
    return np.array([totals[body] for body in stage.bodies])


def _copies(stage: Stage) -> int:
    runs = [(instruction.work, times) for instruction, times in stage.runs.items()]
    return sum(times for work, times in runs if type(work) is Transfer and work.access is not None)
