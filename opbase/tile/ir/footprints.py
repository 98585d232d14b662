"""The pieces of global memory that a kernel touches, worked out for all iterations at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opbase.core.layout import Layout, Shape
from opbase.core.region import Region
from opbase.tile.ir import expr
from opbase.tile.ir.expr import Expr, Int
from opbase.tile.ir.memory import Ref
from opbase.tile.ir.nodes import (
    Instruction,
    Loop,
    Statement,
    TracedKernel,
    is_atomic,
    is_selective,
    nested,
)
from opbase.tile.ir.scope import Data, Scope

Numbers = NDArray[np.int64]
# Of a statement that runs more often, only the first and last iterations of each loop are taken.
MOST_RUNS = 1 << 14


class Site(NamedTuple):
    """An instruction's use of an operand, with the loops and conditions around it."""

    instruction: Instruction
    view: Ref
    writes: bool
    loops: tuple[Loop, ...]
    conditions: tuple[Int, ...]

    @property
    def grid(self) -> Loop | None:
        return self.loops[0] if self.loops and self.loops[0].is_grid else None

    @property
    def numbers(self) -> list[Int]:
        """All that decides what it touches."""
        counts = [loop.count for loop in self.loops]
        return [
            self.view.offset,
            *self.view.shape,
            *self.instruction.sizes,
            *self.conditions,
            *counts,
        ]

    def is_decided_by(self, data: Data) -> bool:
        if is_selective(self.instruction):
            return self.instruction in data
        return Scope(data).decides(self.numbers)


class Boxes(NamedTuple):
    """One strided box for each run of a site. Offsets and strides count elements."""

    points: Numbers  # of the grid
    offsets: Numbers
    sizes: list[Numbers]
    strides: Shape

    def taken(self, which: Any) -> Boxes:
        sizes = [size[which] for size in self.sizes]
        return Boxes(self.points[which], self.offsets[which], sizes, self.strides)


def sites(body: Sequence[Statement]) -> Iterator[Site]:
    for statement, loops, conditions in nested(body):
        if isinstance(statement, Instruction):
            for views, writes in ((statement.reads, False), (statement.writes, True)):
                for view in views:
                    if view.storage.space == "GM":
                        yield Site(statement, view, writes, loops, conditions)


def all_runs(
    loops: Sequence[Loop], numbers: Sequence[Int], data: Data, most: int = MOST_RUNS
) -> tuple[Scope, dict[Loop, Numbers], int]:
    """A scope over the iterations that change the numbers, each loop's indices, and how many."""
    levels = 0
    for number in numbers:
        levels |= number.levels if isinstance(number, Expr) else 0
    indices: dict[Loop, Numbers] = {}
    runs, scope = 1, Scope(data)
    for loop in loops:
        counts = scope(loop.count)
        if not (loop.is_grid or levels >> loop.level & 1):
            if isinstance(counts, int) and counts > 0:
                continue
            counts = np.minimum(counts, 1)
        parents, iterations = unrolled(np.maximum(counts, np.zeros(runs, np.int64)), most)
        indices = {outer: index[parents] for outer, index in indices.items()} | {loop: iterations}
        runs = len(iterations)
        for entered, index in indices.items():
            scope.enter(entered.level, entered.index, index)
    return scope, indices, runs


def boxes(site: Site, data: Data, most: int = MOST_RUNS) -> Boxes:
    """Runs that touch nothing are left out, and so are axes that never have two elements."""
    view = site.view
    if is_selective(site.instruction):
        recorded: Boxes = data[site.instruction]
        return recorded
    scope, indices, runs = all_runs(site.loops, site.numbers, data, most)
    zeros = np.zeros(runs, np.int64)
    axes = [
        (size, stride)
        for size, stride in zip(view.shape, view.strides, strict=True)
        if stride and expr.high(size) > 1
    ]
    found = Boxes(
        indices[site.grid] if site.grid else zeros,
        zeros + scope(view.offset),
        [zeros + scope(size) for size, _ in axes],
        tuple(stride for _, stride in axes),
    )
    needs = [scope(c) != 0 for c in site.conditions]
    needs += [scope(n) > 0 for n in {*view.shape, *site.instruction.sizes} if expr.low(n) <= 0]
    return found.taken(reduce(and_, needs, zeros == 0)) if needs else found


def unrolled(counts: Numbers, most: float = np.inf) -> tuple[Numbers, Numbers]:
    """For each of `counts[n]` iterations of each n, its n and its index; about `most` in all."""
    kept = counts
    if counts.sum() > most:
        kept = np.minimum(counts, max(int(most) // len(counts), 2))
    parents = np.arange(len(counts)).repeat(kept)
    iterations = np.arange(len(parents)) - (kept.cumsum() - kept)[parents]
    if kept is not counts:
        iterations += (iterations >= kept[parents] // 2) * (counts - kept)[parents]
    return parents, iterations


def regions_read(
    kernel: TracedKernel, operand: int, region: Region, generously: bool
) -> Iterator[Region]:
    """What the kernel reads, or adds to, of an operand that lies in `region`.

    Addresses that come from data count as all of it if `generously`, and otherwise as none.
    """
    layout = region.layout
    for stage in kernel.stages:
        for site in sites(stage.body):
            adds = is_atomic(site.instruction)
            if site.view.storage.operand != operand or (site.writes and not adds):
                continue
            is_steered = not site.is_decided_by({})
            if is_steered or layout.format.is_blocked:
                if generously or not is_steered:
                    yield region
                continue
            found = boxes(site, {})
            for offset, *shape in np.unique([found.offsets, *found.sizes], axis=1).T.tolist():
                start = region.offset + layout.dtype.nbytes(offset)
                yield Region(start, Layout(tuple(shape), layout.dtype, found.strides))
