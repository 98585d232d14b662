"""The addresses of a kernel's copies, worked out for all iterations at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from math import inf, prod
from operator import and_
from typing import Any, NamedTuple, cast

import numpy as np

from hwmodel.program.addresses import Access, Boxes, Ints, Regions
from opbase.core.layout import Layout
from opbase.tile.ir import expr, footprints
from opbase.tile.ir.expr import Int
from opbase.tile.ir.memory import Ref
from opbase.tile.ir.nodes import Copy, Indexed, Instruction, Loop, Statement, When
from opbase.tile.ir.scope import Data, Scope
from opbase.tile.ir.terms import levels_in, linear_terms
from opbase.tile.lower.stored import StoredLayout

# In a guess at where a task spends its time, no loop counts for more iterations.
_MOST_ITERATIONS = 1024
# How many runs of one copy the fast engine lists; fewer if their addresses are only assumed.
_MOST_LISTED, _MOST_ASSUMED = 100_000, 4096
# Without data, successive indices of a gather lie this part of its table apart: no rows bunch up.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class CopySite(NamedTuple):
    """A copy to or from an operand, and where it stands in its grid's body."""

    instruction: Instruction
    view: Ref
    loops: tuple[Loop, ...]
    conditions: tuple[Int, ...]
    # In the grid's body and in each loop's: the shares of the bytes that come before, and with it.
    places: tuple[tuple[float, float], ...]


def copy_sites(body: Sequence[Statement]) -> list[CopySite]:
    return _sites(body, (), ())[0]


def _sites(
    body: Sequence[Statement], loops: tuple[Loop, ...], conditions: tuple[Int, ...]
) -> tuple[list[CopySite], float]:
    """Also about how many elements the body moves."""
    found: list[tuple[CopySite, float, float]] = []
    total = 0.0
    for statement, around in _unconditional(body, conditions):
        if isinstance(statement, Loop):
            inner, moved = _sites(statement.body, (*loops, statement), around)
            moved *= min(max(expr.high(statement.count), 1), _MOST_ITERATIONS)
        elif isinstance(statement, Copy | Indexed):
            ends = (statement.reads[0], statement.writes[0])
            if isinstance(statement, Indexed):
                ends = (statement.table, statement.tile)
            inner = [
                CopySite(statement, end, loops, around, ()) for end in ends if end.space == "GM"
            ]
            moved = max(min(end.size for end in ends), 1) if inner else 0
        else:
            continue
        found += [(site, total, moved) for site in inner]
        total += moved
    sites = [
        site._replace(places=((before / total, moved / total), *site.places))
        for site, before, moved in found
    ]
    return sites, total


def _unconditional(
    body: Sequence[Statement], conditions: tuple[Int, ...]
) -> Iterator[tuple[Statement, tuple[Int, ...]]]:
    for statement in body:
        if isinstance(statement, When):
            yield from _unconditional(statement.body, (*conditions, statement.condition))
        else:
            yield statement, conditions


class Grid:
    """A grid's tasks. Its accesses share the numbers that depend on the task alone."""

    def __init__(self, loop: Loop, first_task: int, data: Data) -> None:
        self.loop, self.first_task, self.data = loop, first_task, data
        self.points = np.arange(int(loop.count))
        self.scope = Scope(data)
        self.scope.enter(loop.level, loop.index, self.points)


class _Runs(NamedTuple):
    """Runs of a site, with some of its loops unrolled and the others at their first iteration."""

    scope: Scope
    points: Ints
    kept: Any  # an index for those that move anything
    phases: Any
    counts: list[Any]  # of each loop

    def each(self, number: Int) -> Ints:
        values: Ints = np.broadcast_to(self.scope(number), self.points.shape)[self.kept]
        return values


class CopyAccess(Access):
    def __init__(self, site: CopySite, grid: Grid, layout: Layout) -> None:
        view, sparsity = site.view, inf
        if isinstance(site.instruction, Copy) and not layout.format.is_blocked:
            dims = view.dims
            span = 1 + sum(
                [(n - 1) * abs(step) for n, step in zip(dims, view.strides, strict=True)]
            )
            sparsity = max(span / max(prod(dims), 1), 1.0)
        super().__init__(view.storage.operand, view in site.instruction.writes, sparsity)
        self._site, self._grid, self._stored = site, grid, StoredLayout(layout)

    def boxes(self) -> Boxes:
        site, runs = self._site, self._runs(_levels_of(self._site.loops))
        offsets, *sizes = (runs.each(n) for n in (site.view.offset, *site.instruction.sizes))
        return Boxes(self._tasks(runs), *self._stored.boxes(offsets, sizes, site.view.strides))

    def regions(self, each_copy: bool = False) -> Regions:
        site, view = self._site, self._site.view
        steps, levels = ({}, _levels_of(site.loops)) if each_copy else self._loop_roles
        # Too many runs to list are known by their middle one, and taken to be spread out.
        most = _MOST_ASSUMED if levels and not self._is_decided else _MOST_LISTED
        sampled = levels if levels and self._count(levels) > most else 0
        runs = self._runs(levels & ~sampled, sampled)
        passes, pass_share, part, iterations = 1.0, 1.0, 1.0, 1.0
        low = runs.scope(view.offset)
        low = high = low if isinstance(low, np.ndarray) else np.full(len(runs.points), low)
        for loop, count, (_, share) in zip(site.loops, runs.counts, site.places, strict=False):
            mean = count if isinstance(count, int) else float(count.sum()) / (count.size or 1)
            part *= share / max(mean, 1.0)
            if loop.level in steps:
                reach = steps[loop.level] * (count - 1)
                low, high = (low, high + reach) if steps[loop.level] > 0 else (low + reach, high)
                iterations = iterations * count
            elif not levels >> loop.level & 1:
                passes, pass_share, iterations = passes * count, part, iterations * count
        shares: Any = 1.0
        if levels and not sampled:
            sizes = [np.maximum(runs.scope(size), 1) for size in site.instruction.sizes]
            amounts = iterations * prod(sizes) + 0 * runs.points
            shares = _shares(runs.points[runs.kept], amounts[runs.kept])
        starts, ends = self._stored.bounds(low[runs.kept], high[runs.kept], view)
        phases, passes = (
            x[runs.kept] if isinstance(x, np.ndarray) else x for x in (runs.phases, passes)
        )
        spread = self._spread if sampled else None
        return Regions(self._tasks(runs), starts, ends, shares, phases, passes, pass_share, spread)

    @property
    def _is_decided(self) -> bool:
        return Scope(self._grid.data).decides([self._site.view.offset])

    @property
    def _spread(self) -> tuple[int, int]:
        """The bounds of all that it can touch."""
        view = self._site.view
        offsets = [np.clip([bound(view.offset)], 0, 1 << 48) for bound in (expr.low, expr.high)]
        (start,), (end,) = self._stored.bounds(offsets[0], offsets[1], view)
        return int(start), int(end)

    def _count(self, levels: int) -> float:
        """About how many runs there are with the loops at these levels unrolled."""
        counts = zip(self._site.loops, self._runs(0).counts, strict=True)
        means = [float(np.mean(count)) for loop, count in counts if levels >> loop.level & 1]
        return len(self._grid.points) * prod(means)

    def _tasks(self, runs: _Runs) -> Ints:
        points: Ints = runs.points[runs.kept]
        return points + self._grid.first_task if self._grid.first_task else points

    @cached_property
    def _loop_roles(self) -> tuple[dict[int, int], int]:
        """The step of each loop that moves the offset evenly, by level, and the levels to unroll.

        The remaining loops come back to the same addresses.
        """
        site = self._site
        steps: dict[int, int] = {}
        uneven = 0
        for term, factor in linear_terms(site.view.offset).items():
            if term is not None and factor:
                if term.op == "index":
                    steps[term.level] = factor
                else:
                    uneven |= term.levels
        counts = [loop.count for loop in site.loops]
        control = levels_in([*site.conditions, *site.instruction.sizes, *counts])
        uneven |= control & ~sum(1 << level for level in steps)
        for loop in reversed(site.loops):
            if uneven >> loop.level & 1:
                uneven |= levels_in([loop.count])
        uneven &= _levels_of(site.loops)
        return {level: step for level, step in steps.items() if not uneven >> level & 1}, uneven

    def _runs(self, levels: int, halfway: int = 0) -> _Runs:
        """Unrolls the loops at these levels. Others are at their start, or else `halfway`."""
        site, grid = self._site, self._grid
        scope = Scope(grid.data) if levels else grid.scope
        indices: list[tuple[Loop, Any]] = [(grid.loop, grid.points)]
        if levels:
            scope.enter(grid.loop.level, grid.loop.index, grid.points)
        for loop in site.loops:
            if levels >> loop.level & 1:
                counts = np.maximum(scope(loop.count), 0) + 0 * indices[0][1]
                parents, iterations = footprints.unrolled(counts)
                indices = [(outer, i[parents] if np.ndim(i) else i) for outer, i in indices]
                for outer, index in indices:
                    scope.enter(outer.level, outer.index, index)
                indices.append((loop, iterations))
            else:
                indices.append((loop, scope(loop.count) // 2 if halfway >> loop.level & 1 else 0))
            scope.enter(loop.level, loop.index, indices[-1][1])
        counts = [scope(loop.count) for loop in site.loops]
        counts = [np.maximum(n, 1) if isinstance(n, np.ndarray) else max(n, 1) for n in counts]
        phases, span = site.places[0]
        for (_, index), count, (before, share) in zip(
            indices[1:], counts, site.places[1:], strict=True
        ):
            phases, span = phases + span * (index + before) / count, span * share / count
        kept: Any = slice(None)
        rolled = _levels_of(site.loops) & ~levels
        needs = [(n, True) for n in site.instruction.sizes if expr.low(n) <= 0]
        needs += [(condition, False) for condition in site.conditions]
        met = [
            scope(number) > 0 if is_size else scope(number) != 0
            for number, is_size in needs
            if not levels_in([number]) & rolled
        ]
        if met:
            kept = reduce(and_, met, indices[0][1] >= 0)
        return _Runs(scope, indices[0][1], kept, phases, counts)


class IndexedAccess(CopyAccess):
    """A gather or a scatter. Its rows are the real ones if its indices are known."""

    def boxes(self) -> Boxes:
        move, runs = self._move, self._runs(_levels_of(self._site.loops))
        axes, offsets = move.indices.ndim, runs.each(move.table.offset)
        counts = np.prod([runs.each(n) for n in (1, *move.sizes[:axes])], axis=0)
        if (known := self._known_rows) is None:
            table_rows = runs.each(move.table.shape[0]).repeat(counts)
            rows = (np.arange(counts.sum()) * _GOLDEN_RATIO % 1 * table_rows).astype(np.int64)
            elements, ends = offsets.repeat(counts) + rows * move.table.strides[0], counts.cumsum()
        else:
            # A mask leaves rows out, so a task's rows are shared among its copies by their sizes.
            points, elements = runs.points[runs.kept], known.offsets
            share = np.bincount(known.points, minlength=len(self._grid.points))[points]
            ends = np.rint(np.cumsum(_shares(points, counts) * share))
        row_starts = np.split(self._stored.in_bytes(elements), ends[:-1].astype(np.int64))
        sizes = [runs.each(size) for size in move.sizes[axes:]]
        boxes = self._stored.boxes(0 * offsets, sizes, move.table.strides[1:])
        return Boxes(self._tasks(runs), *boxes, row_starts)

    def regions(self, each_copy: bool = False) -> Regions:
        table = self._move.table
        if (known := self._known_rows) is None or len(known.points) > _MOST_LISTED:
            runs = self._runs(0)
            tasks, (start, end) = self._tasks(runs), self._spread
            names = start + np.arange(len(tasks))
            return Regions(tasks, names, names, spread=(start, end))
        row = replace(table, shape=table.shape[1:], strides=table.strides[1:])
        starts, ends = self._stored.bounds(known.offsets, known.offsets, row)
        shares = 1 / np.bincount(known.points)[known.points]
        phases = (np.arange(len(starts)) - known.points.searchsorted(known.points)) * shares
        return Regions(self._grid.first_task + known.points, starts, ends, shares, phases)

    @property
    def _move(self) -> Indexed:
        return cast(Indexed, self._site.instruction)

    @cached_property
    def _known_rows(self) -> footprints.Boxes | None:
        rows = self._grid.data.get(self._move)
        return None if rows is None else rows.taken(rows.points.argsort(kind="stable"))


def _shares(points: Ints, amounts: Any) -> Any:
    """Each run's share of its task's amount."""
    return amounts / np.bincount(points, amounts)[points]


def _levels_of(loops: Sequence[Loop]) -> int:
    return sum(1 << loop.level for loop in loops)
