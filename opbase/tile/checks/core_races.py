"""Races between cores: global memory that one writes and another touches, with no barrier."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement

import numpy as np

from opbase.core.errors import Status
from opbase.tile.checks.overlap import Cells, cells
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.footprints import Boxes, Numbers, Site, boxes, sites
from opbase.tile.ir.nodes import is_atomic
from opbase.tile.ir.plan import StagePlan
from opbase.tile.ir.scope import Data


def check_cores(plan: StagePlan, data: Data, shared_writes: dict[int, Exception] | None) -> None:
    """Addresses that come from data are checked where `data` decides them.

    Races between two writes go into `shared_writes`, if given, for their values to decide.
    """
    if sum(int(grid.count) for grid in plan.grids) <= 1:
        return
    by_operand: dict[int, list[Site]] = defaultdict(list)
    for site in sites(plan.stage.body):
        by_operand[site.view.storage.operand].append(site)
    for uses in by_operand.values():
        if any(site.writes for site in uses) and not all(map(_is_atomic, uses)):
            decided = [site for site in uses if site.is_decided_by(data)]
            for first, second, points in _clashes(decided, plan.cores, data):
                is_overwritten = all(s.writes and not _is_atomic(s) for s in (first, second))
                race = _race(first, second, *points, has_programs=shared_writes is not None)
                if shared_writes is None or not is_overwritten:
                    raise race
                shared_writes.setdefault(first.view.storage.operand, race)


def _clashes(
    uses: list[Site], cores: int, data: Data
) -> Iterator[tuple[Site, Site, Sequence[int]]]:
    found = [(site, _per_core(site, cores, data)) for site in uses]
    uses = [site for site, each in found if len(each.offsets)]
    sets = [each for _, each in found if len(each.offsets)]
    if not sets or _lie_apart(sets):
        return
    shared = _shared(cells(sets))
    for one, other in combinations_with_replacement(sorted({*shared.sets.tolist()}), 2):
        first, second = uses[one], uses[other]
        if (first.writes or second.writes) and not (_is_atomic(first) and _is_atomic(second)):
            # The points of one grid run in any order; those of two are in order on one core.
            modulus = None if first.grid is second.grid else cores
            if points := _clash(shared, one, other, modulus):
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


def _shared(found: Cells) -> Cells:
    """The cells that several points have, in order."""
    order = found.numbers.argsort()
    numbers, points = found.numbers[order], found.points[order]
    contested = numbers[1:][(numbers[1:] == numbers[:-1]) & (points[1:] != points[:-1])]
    kept = order[np.isin(numbers, contested)] if len(contested) else order[:0]
    return Cells(*[column[kept] for column in found])


def _clash(shared: Cells, one: int, other: int, modulus: int | None) -> tuple[int, int] | None:
    """A point of each of the two sets that have a cell in common, and are not in order."""
    mine, theirs = shared.sets == one, shared.sets == other
    numbers, points = shared.numbers[theirs], shared.points[theirs]
    parties: Numbers = shared.points if modulus is None else shared.points % modulus
    # If a cell has any party but mine, then its lowest or its highest is not mine.
    order = np.lexsort((parties[theirs], numbers))
    for side, back in (("left", 0), ("right", 1)):
        at = numbers.searchsorted(shared.numbers[mine], side) - back
        at = order[at.clip(0, len(order) - 1)]
        clashes = (numbers[at] == shared.numbers[mine]) & (parties[theirs][at] != parties[mine])
        if clashes.any():
            first = clashes.argmax()
            return int(shared.points[mine][first]), int(points[at[first]])
    return None


def _race(first: Site, second: Site, *points: int, has_programs: bool) -> KernelError:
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
