"""Kernels that combine the elements along some axes, however long those are.

A kernel states its values with `Rows.map` and asks for their sums or extremes. Rows that fit UB are
loaded once, and each value is worked out once. Longer rows are read again for every result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from math import inf, isinf, prod
from typing import Any, ClassVar, NamedTuple

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import DType
from opbase.core.layout import Layout, Shape, block_elements, ceil_div, round_up
from opbase.ops.templates.boxes import (
    VECTOR_LANES,
    Box,
    axis_runs,
    block_of,
    box_grid,
    grown,
    is_narrow,
    joined,
    spread,
    without_repeats,
)
from opbase.ops.templates.reordering import reordered, without_steps
from opbase.ops.templates.transfers import is_short_row, room_for
from opbase.ops.templates.vector import VectorOperator, integer_range
from opbase.runtime.operators.operator import Tiling

# Rows that run down a tensor are taken in strips of at least one vector of float32.
_LEAST_STRIP = VECTOR_LANES
# Cores share a row only if each gets this many tiles, which pays for the barrier.
_LEAST_SHARE = 2
# Rows of this many tiles pay for the stages that transpose them.
_LONG_ROW = 8
# Huawei's norms for the 910B take longer rows one at a time.
_LONGEST_BATCHED = 2000


class Fold(NamedTuple):
    """A way to combine elements: within a tile, between tiles, and when there are none."""

    within: Callable[[tk.View, int], tk.View]
    between: Callable[..., tk.View]
    neutral: float

    @property
    def is_extreme(self) -> bool:
        return isinf(self.neutral)

    def start(self, dtype: DType) -> float:
        if dtype.is_float:
            return self.neutral
        return integer_range(dtype)[self.neutral > 0] if self.is_extreme else int(self.neutral)


SUM = Fold(tk.reduce_sum, tk.add, 0.0)
MAX = Fold(tk.reduce_max, tk.maximum, -inf)
MIN = Fold(tk.reduce_min, tk.minimum, inf)


@dataclass(eq=False)
class Value:
    """Something with an element for each of the rows', worked out a box at a time."""

    make: Callable[[Box], tk.View]


# From the values of the inputs, those to fold.
Terms = Callable[["Rows", Sequence[Value]], Sequence[Value]]


class RowPlan:
    """Cuts views into boxes. They broadcast to `shape`, whose `axes` run along the rows.

    A narrow last axis changes places in UB with the one before it. With `keeps_rows` it does not
    if the rows run along it: each is then padded and worked on by itself.
    """

    def __init__(
        self,
        views: Sequence[tk.View],
        shape: Shape,
        axes: Sequence[int],
        tiling: Tiling,
        keeps_rows: bool = True,
    ) -> None:
        self.cores: int = tiling["cores"] or tk.chip().vector_cores
        if 2 * prod(with_ones(shape, axes)) <= self.cores:  # too few rows to load gaps quickly
            views = [without_steps(x, tiling["cores"]) if tk.is_input(x) else x for x in views]
        views = [view.broadcast_to(*shape) for view in views]
        # Empty views cannot be reshaped and keep their strides.
        runs = axis_runs(views, axes) if all(shape) else [[axis] for axis in range(len(shape))]
        self.views, self.tiling = joined(views, runs) if all(shape) else [*views], tiling
        self.is_swapped = all(shape) and self._should_swap(runs, axes, keeps_rows)
        if self.is_swapped:
            self.views, runs = [view.T for view in self.views], [*runs[:-2], runs[-1], runs[-2]]
        self.shape = self.views[0].dims
        self.axes = [n for n, run in enumerate(runs) if run[0] in axes]
        self.kept = [n for n in range(len(self.shape)) if n not in self.axes]
        self.length = prod(self.shape[axis] for axis in self.axes)
        self.sizes = self._box_sizes()
        self.counts = tuple(map(ceil_div, self.shape, self.sizes))
        self.tasks = prod(self.counts[axis] for axis in self.kept)
        self.steps = prod(self.counts[axis] for axis in self.axes)

    def _should_swap(self, runs: list[list[int]], axes: Sequence[int], keeps_rows: bool) -> bool:
        if len(runs) < 2 or any(view.format.is_blocked for view in self.views):
            return False
        *_, before, last = self.views[0].dims
        is_row = [run[0] in axes for run in runs[-2:]]
        is_allowed = is_row == [True, False] or (is_row == [False, True] and not keeps_rows)
        is_ragged = is_row[0] and is_short_row(last, self.views[0].dtype)
        return is_allowed and (is_narrow(self.views) or (is_ragged and before >= _LEAST_STRIP))

    def _box_sizes(self) -> Shape:
        shape, block = self.shape, block_of(self.views)
        tile = max(self.tiling["tile"] // max(map(room_for, self.views)), 1)
        box, last, length = (1,) * len(shape), len(shape) - 1, max(self.length, 1)
        if self.is_swapped:  # the narrow axis stays whole, so that a box is one run of memory
            box = (*box[:-2], min(shape[-2], max(tile // block, 1)), 1)
        share = ceil_div(prod(shape[axis] for axis in self.kept), self.cores)
        most = self.tiling["rows"] or tile
        if last in self.kept:
            strip = min(max(min(tile // length, share), _LEAST_STRIP), tile, most)
            box = grown(box, shape, [last], strip * prod(box), block)
        box = grown(box, shape, reversed(self.axes), tile, block)
        rows = min(most, share) // (box[last] if last in self.kept else 1)
        elements = min(tile, prod(box[:last]) * round_up(box[last], block) * rows)
        return grown(box, shape, [n for n in reversed(self.kept) if n != last], elements, block)

    def each(
        self,
        inputs: int,
        widen: Callable[[tk.View], tk.View] = lambda tile: tile,
        shares: int = 1,
    ) -> Iterator[tuple[Rows, list[Value], list[tk.View]]]:
        """A grid over the rows, which gives the values of the inputs and the other views.

        With `shares`, that many grid points each take a part of every row.
        """
        values = [self._loaded(view, widen) for view in self.views[:inputs]]
        # A strip's place changes slowest, so that the narrow last ones do not all go to one core.
        order = sorted(self.kept, key=lambda axis: axis < len(self.shape) - 1)
        first = Box(self.sizes, (0,) * len(self.shape), self.tiling["buffers"])
        for box, share in box_grid(first, self.shape, order, self.tiling["cores"], shares):
            yield Rows(self, box, share, shares), values, self.views[inputs:]
            if self.tiling["buffers"] == 1:  # the one buffer holds the rows from load to store
                tk.pipe_barrier()

    @property
    def shares(self) -> int:
        """How many cores can work on each row."""
        return min(self.cores // max(self.tasks, 1), self.steps // _LEAST_SHARE)

    def totals(
        self, inputs: int, fold: Fold, terms: Terms, dtype: DType = tk.f32
    ) -> Iterator[tuple[Rows, list[tk.View], list[tk.View]]]:
        """A grid over the rows, which gives the folds of some terms, and the other views.

        Idle cores take shares of each row, and a second stage folds their partial results.
        """
        plan = self
        if (shares := self.shares) > 1:
            shape, parts = with_ones(self.shape, self.axes), []
            for rows, values, _ in self.each(inputs, shares=shares):
                for total in rows.fold_all(fold, terms(rows, values), dtype):
                    parts.append(tk.scratch((shares, *shape), dtype))
                    rows.store_per_row(total, parts[-1][rows.share])
            tk.barrier()
            others = [x.window(*[(0, size, 1) for size in shape]) for x in self.views[inputs:]]
            plan = RowPlan([*parts, *others], parts[0].dims, [0], self.tiling)
            inputs, terms = len(parts), lambda rows, values: values
        for rows, values, others in plan.each(inputs):
            yield rows, rows.fold_all(fold, terms(rows, values), dtype), others

    @contextmanager
    def spread(self, inputs: int) -> Iterator[RowPlan]:
        """This plan, or one on transposed copies if a few long strips would set the time."""
        last, dtype = len(self.shape) - 1, self.views[0].dtype
        is_strip = self.is_swapped or last in self.kept
        is_few = 2 * self.tasks <= self.cores and self.steps >= _LONG_ROW
        # A last strip that ends inside a block pays for each row, on one core.
        is_ragged = last in self.kept and self.shape[last] % block_elements(dtype) > 0
        columns = prod(self.shape[axis] for axis in self.kept)
        is_held_up = is_ragged and columns // self.cores < _LEAST_STRIP < self.length
        is_held_up &= not tk.chip().vector.has_registers  # which pad for next to nothing
        if not (is_strip and (is_few or is_held_up)):
            yield self
            return
        order, cores = [*self.kept, *self.axes], self.tiling["cores"]
        with reordered(self.views[:inputs], self.views[inputs:], order, cores) as views:
            axes = range(len(self.kept), len(order))
            yield RowPlan(views, views[0].dims, axes, {**self.tiling, "rows": None})

    def _loaded(self, view: tk.View, widen: Callable[[tk.View], tk.View]) -> Value:
        is_shared = not any(view.strides[axis] for axis in self.kept)
        if is_shared and self.steps == 1 and self.tasks > self.cores:
            tile = widen(Box(self.sizes, (0,) * view.ndim, 1).load(view))
            return Value(lambda box: tile)
        return Value(lambda box: widen(box.load(view)))


class Rows:
    """The rows of one grid point. A result for each row is a tile whose `axes` have size 1."""

    def __init__(self, plan: RowPlan, box: Box, share: tk.Int, shares: int) -> None:
        self.plan, self.share, self.length, self._box = plan, share, plan.length, box
        most = ceil_div(plan.steps, shares)
        self._first = share * most
        self._steps = tk.maximum(tk.minimum(plan.steps - self._first, most), 0)
        self._made: dict[Value, tk.View] = {}

    def box(self, step: tk.Int = 0) -> Box:
        axes, at = self.plan.axes, list(self._box.at)
        counts = [max(self.plan.counts[axis], 1) for axis in axes]
        for axis, index in zip(axes, tk.unravel(step, counts), strict=False):
            at[axis] = index
        return self._box._replace(at=tuple(at))

    def boxes(self) -> Iterator[Box]:
        """One pass along the rows."""
        if self.plan.steps == 1:
            yield self.box()
            return
        for step in tk.loop(self._steps):
            self._made = {}
            yield self.box(self._first + step)

    def tile(self, value: Value | tk.View, box: Box) -> tk.View:
        if isinstance(value, tk.View):
            return value
        if value not in self._made:
            self._made[value] = value.make(box)
        return self._made[value]

    def map(self, function: Callable[..., tk.View], *values: Value | tk.View) -> Value:
        return Value(lambda box: function(*[self.tile(value, box) for value in values]))

    def per_row(self, value: float, dtype: DType) -> tk.View:
        """A new tile with that value for each row."""
        plan = self.plan
        shape = self.box().of(plan.views[0]).shape
        sizes = [1 if axis in plan.axes else size for axis, size in enumerate(shape)]
        return tk.full(tk.UB(), sizes, value, dtype)

    def fold(self, fold: Fold, value: Value, dtype: DType = tk.f32) -> tk.View:
        return self.fold_all(fold, [value], dtype)[0]

    def fold_all(self, fold: Fold, values: Sequence[Value], dtype: DType = tk.f32) -> list[tk.View]:
        """A result for each of the values, from one pass."""
        is_long = self.plan.steps != 1
        totals = [self.per_row(fold.start(dtype), dtype) for _ in values if is_long]
        for box in self.boxes():
            for number, value in enumerate(values):
                tile = spread(tk.cast(self.tile(value, box), dtype), box.of(self.plan.views[0]))
                for axis in self.plan.axes:
                    tile = fold.within(tile, axis) if tile.dims[axis] > 1 else tile
                if is_long:
                    fold.between(totals[number], tile, out=totals[number])
                else:
                    totals.append(tile)
        return totals

    def mean(self, value: Value) -> tk.View:
        return self.fold(SUM, value) * (1 / self.length)

    def store(self, *results: tuple[Value, tk.View]) -> None:
        """Writes values to views, all in one pass, so that a view may be one of the inputs."""
        for box in self.boxes():
            tiles = [self.tile(value, box) for value, _ in results]
            for tile, (_, view) in zip(tiles, results, strict=True):
                box.store(tile, view)

    def store_per_row(self, tile: tk.View, view: tk.View) -> None:
        plan, box = self.plan, self.box()
        sizes = [1 if axis in plan.axes else size for axis, size in enumerate(view.dims)]
        box.store(tile, without_repeats(view).window(*[(0, size, 1) for size in sizes]))


class RowOperator(VectorOperator):
    """Adds the tiling key `rows`, the most rows that a tile holds."""

    fetches_tiling = True
    temporaries = 2

    @cached_property
    def tiling_defaults(self) -> dict[str, Any]:
        return {"tile": 8192, "rows": None, "buffers": 2, "cores": None}

    def default_tile(self, chip: Chip, inputs: Sequence[Layout], tiling: Tiling) -> int:
        operands = [*inputs, *self.outputs_for(inputs)]
        largest = max(layout.size for layout in operands)
        streamed = [layout for layout in operands if layout.size == largest]
        return self.fitting_tile(chip, streamed, tiling["buffers"])

    def tiling_space(self, chip: Chip, inputs: Sequence[Layout]) -> Mapping[str, Sequence[Any]]:
        return {"tile": [2048, 4096, 8192, 12288, 16384], "rows": [1, 8, 1024], "buffers": [1, 2]}


class RowNormaliser(RowOperator):
    """It has one buffer and few rows to a tile, as Huawei's kernels for the 910B have.

    Those for coupled cores, and for vector units with registers, measure as full tiles do.
    """

    in_place = True
    default_buffers: ClassVar[int] = 1
    # Rows share a tile as long as they have no more elements than this between them.
    batch_elements: ClassVar[int] = 4000

    def row_length(self, inputs: Sequence[Layout]) -> int:
        raise NotImplementedError

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        if not works_row_by_row(chip):
            return super().choose_tiling(chip, inputs, given)
        length = max(self.row_length(inputs), 1)
        rows = max(self.batch_elements // length, 1) if length <= _LONGEST_BATCHED else 1
        return super().choose_tiling(
            chip, inputs, {"rows": rows, "buffers": self.default_buffers, **given}
        )


def works_row_by_row(chip: Chip) -> bool:
    """Whether Huawei's kernels for the chip take few rows at a time, as those for the 910B do."""
    return chip.is_split and not chip.vector.has_registers


def with_ones(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def as_float32(tile: tk.View) -> tk.View:
    return tk.cast(tile, tk.f32)
