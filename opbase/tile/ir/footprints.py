"""The pieces of global memory that a kernel touches, worked out for all iterations at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from math import prod
from operator import and_
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout, Shape
from opbase.core.region import Region
from opbase.tile.ir import expr
from opbase.tile.ir.expr import Int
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
from opbase.tile.ir.terms import level_of, levels_in

Numbers = NDArray[np.int64]
MOST_BOXES = 1 << 24  # that are held at once, at some 200 bytes each while they are compared
_BATCH = 1 << 14  # runs whose numbers stay in the host's cache


class TooManyBoxes(OpbaseError):
    def __init__(self) -> None:
        super().__init__(
            f"the kernel touches one tensor in over {MOST_BOXES:,} irregular pieces, which is the "
            "limit of its checks; use larger tiles, or ob.Device(sanitize=False)"
        )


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

    @property
    def most_runs(self) -> int:
        return prod(expr.high(loop.count) for loop in self.loops)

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

    @staticmethod
    def joined(parts: Sequence[Boxes]) -> Boxes:
        if len(parts) == 1:
            return parts[0]
        points, offsets, sizes, strides = zip(*parts, strict=True)
        columns = [np.concatenate(axis) for axis in zip(*sizes, strict=True)]
        return Boxes(np.concatenate(points), np.concatenate(offsets), columns, strides[0])


class Runs(NamedTuple):
    """Some iterations of nested loops: a scope over them, each loop's indices, and how many."""

    scope: Scope
    indices: dict[Loop, Numbers]
    length: int


def sites(body: Sequence[Statement]) -> Iterator[Site]:
    for statement, loops, conditions in nested(body):
        if isinstance(statement, Instruction):
            for views, writes in ((statement.reads, False), (statement.writes, True)):
                for view in views:
                    if view.storage.space == "GM":
                        yield Site(statement, view, writes, loops, conditions)


def all_runs(
    loops: Sequence[Loop], conditions: Sequence[Int], numbers: Sequence[Int], data: Data
) -> Iterator[Runs]:
    """In batches, each iteration where the conditions hold. Loops that change nothing run once."""
    levels = levels_in([*conditions, *numbers, *[loop.count for loop in loops]])

    def inside(depth: int, outer: dict[Loop, Numbers], length: int) -> Iterator[Runs]:
        """`depth` loops have been entered, so the conditions of that level are known."""
        scope = _entered(outer, data)
        if holds := [scope(each) != 0 for each in conditions if level_of(each) == depth]:
            kept = np.flatnonzero(reduce(and_, holds, np.ones(length, bool)))
            if not len(kept):
                return
            outer, length = {loop: index[kept] for loop, index in outer.items()}, len(kept)
            scope = _entered(outer, data)
        for loop in loops[depth:]:
            counts = scope(loop.count)
            if not (loop.is_grid or levels >> loop.level & 1):
                if isinstance(counts, int) and counts > 0:
                    continue
                counts = np.minimum(counts, 1)
            for parents, iterations in _in_batches(np.maximum(counts, np.zeros(length, np.int64))):
                indices = {each: index[parents] for each, index in outer.items()}
                yield from inside(loop.level, indices | {loop: iterations}, len(parents))
            return
        yield Runs(scope, outer, length)

    return inside(0, {}, 1)


def _entered(indices: dict[Loop, Numbers], data: Data) -> Scope:
    scope = Scope(data)
    for loop, index in indices.items():
        scope.enter(loop.level, loop.index, index)
    return scope


def boxes(site: Site, data: Data) -> Boxes:
    """Runs that touch nothing are left out, and so are axes that never have two elements."""
    if is_selective(site.instruction):
        recorded: Boxes = data[site.instruction]
        return recorded
    view = site.view
    axes = [
        (size, stride)
        for size, stride in zip(view.shape, view.strides, strict=True)
        if stride and expr.high(size) > 1
    ]
    strides = tuple(stride for _, stride in axes)
    doubtful = [size for size in {*view.shape, *site.instruction.sizes} if expr.low(size) <= 0]
    numbers = [view.offset, *view.shape, *doubtful]
    parts, total = [], 0
    for scope, indices, length in all_runs(site.loops, site.conditions, numbers, data):
        zeros = np.zeros(length, np.int64)
        points = indices[site.grid] if site.grid else zeros
        sizes = [zeros + scope(size) for size, _ in axes]
        found = Boxes(points, zeros + scope(view.offset), sizes, strides)
        if doubtful:
            found = found.taken(reduce(and_, [scope(size) > 0 for size in doubtful], zeros == 0))
        parts.append(found)
        if (total := total + len(found.offsets)) > MOST_BOXES:
            raise TooManyBoxes
    none = np.zeros(0, np.int64)
    return Boxes.joined(parts or [Boxes(none, none, [none] * len(axes), strides)])


def unrolled(counts: Numbers) -> tuple[Numbers, Numbers]:
    """For each of `counts[n]` iterations of each n, its n and its index."""
    parents = np.arange(len(counts)).repeat(counts)
    return parents, np.arange(len(parents)) - (counts.cumsum() - counts)[parents]


def _in_batches(counts: Numbers) -> Iterator[tuple[Numbers, Numbers]]:
    """As `unrolled`, a part at a time."""
    if (total := int(counts.sum())) <= _BATCH:
        yield from [unrolled(counts)] if total else ()
        return
    ends = counts.cumsum()
    for start in range(0, total, _BATCH):
        stop = min(start + _BATCH, total)
        first, last = ends.searchsorted([start, stop - 1], "right")
        own = slice(first, last + 1)
        begins = ends[own] - counts[own]
        parents, iterations = unrolled(ends[own].clip(max=stop) - begins.clip(min=start))
        yield parents + first, iterations + (start - begins).clip(min=0)[parents]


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
