"""Races between cores: global memory that one writes and another touches, with no barrier."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations_with_replacement, takewhile

import numpy as np

from opbase.core.errors import Status
from opbase.core.source import is_ours
from opbase.tile.checks.bounding import bounding_site
from opbase.tile.checks.overlap import Spans, are_tiles, islands, spans
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.footprints import (
    Boxes,
    Numbers,
    Site,
    TooManyBoxes,
    boxes,
    sites,
)
from opbase.tile.ir.nodes import TracedKernel, gives_old_values, is_atomic
from opbase.tile.ir.plan import StagePlan
from opbase.tile.ir.scope import Data

# Up to this many runs of a copy, listing them all is quicker than trying bounds first.
_FEW_RUNS = 1 << 14
# The built-in operators' tests hold them at smaller sizes, where the check costs next to nothing.
_MOST_BUILT_IN_RUNS = 1 << 17
Clash = tuple[Site, Site, Sequence[int]]  # with the grid point of each


def check_cores(kernel: TracedKernel, plan: StagePlan, data: Data) -> None:
    """Addresses that come from data are checked where `data` decides them.

    Races between two writes go into the kernel's `shared_writes`, if any, for values to decide.
    """
    if sum(int(grid.count) for grid in plan.grids) <= 1:
        return
    by_operand: dict[int, list[Site]] = defaultdict(list)
    found = sites(plan.stage.body)
    for site in _before_any_lock([*found]) if kernel.waits_at_atomics else found:
        by_operand[site.view.storage.operand].append(site)
    shared_writes = kernel.shared_writes
    for operand, uses in by_operand.items():
        if any(site.writes for site in uses) and not all(map(_is_atomic, uses)):
            decided = [site for site in uses if site.is_decided_by(data)]
            for first, second, points in _races(decided, plan.cores, data):
                is_overwritten = all(s.writes and not _is_atomic(s) for s in (first, second))
                error = race(first, second, *points, has_programs=shared_writes is not None)
                if shared_writes is None or not is_overwritten:
                    raise error
                shared_writes.setdefault(operand, error)


def _before_any_lock(found: list[Site]) -> list[Site]:
    """Those before any atomic that a program could wait at. Evaluation checks the others."""
    first = next((site for site in found if gives_old_values(site.instruction)), None)
    if first is None:
        return found
    repeating = {loop for loop in first.loops if not loop.is_grid}
    return [*takewhile(lambda site: site is not first and repeating.isdisjoint(site.loops), found)]


def _races(uses: list[Site], cores: int, data: Data) -> Iterator[Clash]:
    runs = max((site.most_runs for site in uses), default=0)
    if runs > _MOST_BUILT_IN_RUNS and all(is_ours(site.instruction.source.file) for site in uses):
        return
    if runs > _FEW_RUNS:
        with suppress(TooManyBoxes):
            if not any(_clashes([*map(bounding_site, uses)], cores, data)):
                return
    yield from _clashes(uses, cores, data)


def _clashes(uses: list[Site], cores: int, data: Data) -> Iterator[Clash]:
    found = [(site, _per_core(site, cores, data)) for site in uses]
    uses = [site for site, each in found if len(each.offsets)]
    sets = [each for _, each in found if len(each.offsets)]
    if not sets or (len(sets) == 1 and are_tiles(sets[0])) or _lie_apart(sets):
        return
    shared = _contested(spans(sets))
    own = {n: shared.taken(shared.sets == n) for n in np.flatnonzero(np.bincount(shared.sets))}
    for one, other in combinations_with_replacement(own, 2):
        first, second = uses[one], uses[other]
        if (first.writes or second.writes) and not (_is_atomic(first) and _is_atomic(second)):
            # The points of one grid run in any order; those of two are in order on one core.
            modulus = None if first.grid is second.grid else cores
            if points := _clash(own[one], own[other], modulus):
                yield first, second, sorted(points) if one == other else points


def _per_core(site: Site, cores: int, data: Data) -> Boxes:
    """What stands outside a grid runs on every core. Two of them are enough to show a race."""
    found = boxes(site, data)
    if site.grid is not None or cores == 1:
        return found
    twice = found.taken(np.tile(np.arange(len(found.offsets)), 2))
    return twice._replace(points=np.arange(2).repeat(len(found.offsets)))


def _is_atomic(site: Site) -> bool:
    return is_atomic(site.instruction)


def _lie_apart(sets: list[Boxes]) -> bool:
    """The quick answer for most vector kernels: no box starts before another ends."""
    starts = np.concatenate([each.offsets for each in sets])
    lasts = np.concatenate(
        [
            sum(((n - 1) * s for n, s in zip(each.sizes, each.strides, strict=True)), each.offsets)
            for each in sets
        ]
    )
    starts.sort()
    lasts.sort()
    return bool((lasts[:-1] < starts[1:]).all())


def _contested(found: Spans) -> Spans:
    """The spans of the islands that have several points, in order."""
    ordered, firsts = islands(found)
    least, most = (pick.reduceat(ordered.points, firsts) for pick in (np.minimum, np.maximum))
    return ordered.taken((least != most).repeat(np.diff(firsts, append=len(ordered.points))))


def _clash(mine: Spans, theirs: Spans, modulus: int | None) -> tuple[int, int] | None:
    """A point of each whose spans overlap, and that do not run in order."""
    my_owners, their_owners = (
        each.points if modulus is None else each.points % modulus for each in (mine, theirs)
    )
    # With a stretch of the line for each owner, a span meets only those of its own owner.
    stretch = max(mine.ends.max(), theirs.ends.max())
    in_order = _overlaps(mine, theirs, my_owners * stretch, their_owners * stretch)
    clashes = _overlaps(mine, theirs) > in_order
    if not clashes.any():
        return None
    at = clashes.argmax()
    meets = (theirs.starts < mine.ends[at]) & (theirs.ends > mine.starts[at])
    return int(mine.points[at]), int(theirs.points[meets & (their_owners != my_owners[at])].min())


def _overlaps(
    mine: Spans, theirs: Spans, my_shift: Numbers | int = 0, their_shift: Numbers | int = 0
) -> Numbers:
    """How many each of mine meets: those begun before its end, less those over by its start."""
    begun = np.sort(theirs.starts + their_shift).searchsorted(mine.ends + my_shift)
    return begun - np.sort(theirs.ends + their_shift).searchsorted(mine.starts + my_shift, "right")


def race(first: Site, second: Site, *points: int, has_programs: bool) -> KernelError:
    """A kernel from a front end has programs, and no barrier between them."""
    both_write = first.writes and second.writes
    if has_programs and both_write:
        fix = "give each its own part, or use an atomic"
    elif has_programs:
        fix = "programs run in no order, so write in one kernel and read in the next"
    elif both_write:
        fix = "give each its own part, add with tk.copy(..., atomic=True), or put a tk.barrier()"
    else:
        fix = "write in one grid and read in the next, with a tk.barrier()"
    one, other = (
        f"{'program' if has_programs else 'core' if site.grid is None else 'grid point'} {point} "
        f"{_does(site)} at {site.instruction.source}"
        for site, point in zip((first, second), points, strict=True)
    )
    return KernelError(
        f"race between cores on '{first.view.storage.name}': {one} what {other}; {fix}"
        + ("" if has_programs else " between them"),
        Status.RACE,
        second.instruction.source,
    )


def _does(site: Site) -> str:
    return "updates" if _is_atomic(site) else "writes" if site.writes else "reads"
