"""The chip-wide SRAM within one kernel: which reads find their bytes there.

A read hits if the distinct bytes touched since the last use of its addresses fit the cache. That
distance comes from the average footprint of a window of waves (Denning's working set).
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwmodel.program.instructions import Access, Operand, Stage
from hwmodel.program.timing import Floats


def _sum_by(bins: NDArray[np.integer], amounts: Floats, count: int) -> Floats:
    return np.bincount(bins, amounts, count).astype(np.float64)


class Cache(NamedTuple):
    size: int
    conflict_free: float
    cores_in_step: float

    def miss_chance(self, distance: Floats | float) -> Floats:
        """Rises from 0 to 1 around the size, because some sets fill before others."""
        margin = max(self.size * (1 - self.conflict_free), 1.0)
        return np.minimum(np.maximum((distance - self.size + margin) / (2 * margin), 0.0), 1.0)


@dataclass
class Reads:
    """The bytes that a stage reads from one operand, by wave."""

    total: Floats
    first: Floats  # not touched before in this stage
    missed: Floats  # touched before, and evicted since
    first_awaited: Floats  # those two, with the reads of other cores that wait for the same fetch
    missed_awaited: Floats


@dataclass
class Reuse:
    reads: dict[int, Reads]
    touched: dict[int, float]  # distinct bytes, by operand
    fill: Floats  # distinct bytes that each wave adds to the cache


class _Touches:
    """Every task's use of one operand, ordered by region and then by time."""

    def __init__(self, stage: Stage, numbers: list[int], size: int) -> None:
        accesses = [stage.accesses[number] for number in numbers]
        tasks = np.concatenate([a.first_task + np.arange(len(a.regions)) for a in accesses])
        regions = np.concatenate([a.regions for a in accesses])
        which = np.repeat(np.arange(len(accesses)), [len(a.regions) for a in accesses])
        # Only the bodies that these tasks run: a stage may have as many bodies as operands.
        run = stage.schedule.ravel()[tasks]
        total = np.zeros(len(tasks))
        end = 0
        for number, access in zip(numbers, accesses, strict=True):
            start, end = end, end + len(access.regions)
            bodies = np.flatnonzero(np.bincount(run[start:end]))
            moved = np.zeros(len(stage.bodies))
            moved[bodies] = [stage.bodies[n].access_bytes.get(number, 0) for n in bodies.tolist()]
            total[start:end] = moved[run[start:end]]
        order = np.lexsort((tasks, regions))
        order = order[total[order] > 0]
        self.accesses, self.which = accesses, which[order]
        self.total = total[order].astype(np.float64)
        self.distinct = self.total / self.each("passes")
        self.wave = tasks[order] // stage.cores
        if len(order):
            self._find_gaps(tasks[order], regions[order], len(stage.schedule), size)

    def each(self, attribute: str) -> Floats:
        values: Floats = np.array([getattr(a, attribute) for a in self.accesses], np.float64)
        return np.asarray(values[self.which], np.float64)

    def _find_gaps(
        self, tasks: NDArray[np.int64], regions: NDArray[np.int64], waves: int, size: int
    ) -> None:
        opens = np.concatenate([[True], regions[1:] != regions[:-1]])
        starts = np.flatnonzero(opens)
        ends = np.append(starts[1:], len(opens)) - 1
        self.gap = np.concatenate([[0], self.wave[1:] - self.wave[:-1]]).astype(np.float64)
        self.gap[starts] = waves - (self.wave[ends] - self.wave[starts])
        self._fetches = np.flatnonzero(opens | (self.gap > 0))
        # Cores of one wave move in step, so they meet a region about one copy apart. A second
        # statement of the same task comes back to it about a task later.
        same_task = np.concatenate([[False], tasks[1:] == tasks[:-1]])
        self.wait = np.where(
            self.gap > 0, self.gap, np.where(same_task, 1, 1 / self.each("copies"))
        )
        # A region may grow from task to task, as under a causal mask: only the growth is new.
        lift = np.cumsum(opens) * (self.distinct.max() + 1)
        reached = np.maximum.accumulate(self.distinct + lift) - lift
        grown = np.where(opens, reached, reached - np.concatenate([[0], reached[:-1]]))
        # Regions overlap where they add up to more than the operand, as halos and gathers do.
        self.share = min(1.0, size / grown.sum())
        self.first, self.overlap = grown * self.share, grown * (1 - self.share)

    def awaited(self, fetched: Floats, cache: Cache) -> Floats:
        """Cores that read a region in one wave wait for its fetch, but for those that lag."""
        starts = self._fetches
        if len(starts) == len(fetched):
            return fetched
        waiting = np.minimum(
            np.add.reduceat(self.distinct, starts) / np.maximum.reduceat(self.distinct, starts),
            cache.cores_in_step,
        )
        share = waiting * np.add.reduceat(fetched, starts) / np.add.reduceat(self.distinct, starts)
        each = np.repeat(np.minimum(share, 1.0), np.diff(starts, append=len(fetched)))
        awaited: Floats = np.maximum(fetched, self.distinct * each)
        return awaited


def analyse(stage: Stage, operands: list[Operand], cache: Cache) -> Reuse:
    waves = len(stage.schedule)
    by_operand: dict[int, list[int]] = defaultdict(list)
    for number, access in enumerate(stage.accesses):
        by_operand[access.operand].append(number)
    touches = {
        operand: _Touches(stage, numbers, operands[operand].size)
        for operand, numbers in by_operand.items()
    }
    touches = {operand: use for operand, use in touches.items() if len(use.total)}
    cached = [use for operand, use in touches.items() if not operands[operand].bypass]
    fill = sum((_sum_by(use.wave, use.first, waves) for use in cached), np.zeros(waves))
    fits = fill.sum() <= cache.size * cache.conflict_free
    footprints = None if fits else _footprints(cached, waves)
    reads = {}
    for operand, use in touches.items():
        if all(access.is_write for access in use.accesses):
            continue
        reading = 1 - use.each("is_write")
        total = _sum_by(use.wave, use.total * reading, waves)
        none = missed = missed_awaited = np.zeros(waves)
        if operands[operand].bypass:
            reads[operand] = Reads(total, none, total, none, total)
            continue
        if footprints is not None:
            evicted = _evicted(use, operands[operand].size, footprints, cache) * reading
            missed = _sum_by(use.wave, evicted, waves)
            missed_awaited = _sum_by(use.wave, use.awaited(evicted, cache) * reading, waves)
        first = _sum_by(use.wave, use.first * reading, waves)
        first_awaited = _sum_by(use.wave, use.awaited(use.first * reading, cache) * reading, waves)
        reads[operand] = Reads(total, first, missed, first_awaited, missed_awaited)
    return Reuse(reads, {operand: float(use.first.sum()) for operand, use in touches.items()}, fill)


def _footprints(touches: list[_Touches], waves: int) -> Floats:
    """Distinct bytes in a window of 0, 1, 2... waves, on average."""
    by_gap = sum(
        (_sum_by(u.gap.astype(np.intp), u.distinct * u.share, waves + 1) for u in touches),
        np.zeros(waves + 1),
    )
    at_least = np.cumsum(by_gap[::-1])[::-1]
    return np.concatenate([[0.0], np.cumsum(at_least[1:]) / waves])


def _evicted(use: _Touches, size: int, footprints: Floats, cache: Cache) -> Floats:
    def chance(waves: Floats) -> Floats:
        return cache.miss_chance(np.interp(waves, np.arange(len(footprints)), footprints))

    across_tasks = (use.distinct - use.first - use.overlap) * chance(use.wait)
    within_task = (use.total - use.distinct) * chance(use.each("pass_share"))
    scattered = any(_is_scattered_read(access) for access in use.accesses)
    overlap_chance = (
        max(0.0, 1 - cache.size / size) if scattered else cache.miss_chance(footprints[1])
    )
    evicted: Floats = across_tasks + within_task + use.overlap * overlap_chance
    return evicted


def _is_scattered_read(access: Access) -> bool:
    return access.scattered and not access.is_write
