"""Writing at positions that another tensor holds."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape, ceil_div
from opbase.ops.templates.boxes import index_dtype, move, offsets, plain_boxes, spread
from opbase.ops.templates.compose import inline
from opbase.ops.templates.vector import FLOATS
from opbase.ops.tensor.indexing import (
    Case,
    Indexed,
    around,
    element_key,
    element_offsets,
    from_start,
    is_better_transposed,
    lies_within,
    slices_as_rows,
)
from opbase.ops.tensor.movement import Movement
from opbase.runtime.arguments import whole_number
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, Example, random_array
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

_LEAST_TILE = 512


def scatter_slices(
    out: tk.View,
    indices: tk.View,
    updates: tk.View,
    tiling: Tiling,
    atomic: bool = False,
    skipped: int | None = None,
) -> None:
    """`out[:, indices] = updates`, with three axes each, converted to the dtype of `out`."""
    if is_better_transposed(out, updates):
        with slices_as_rows([updates, out], out, tiling["cores"]) as (new, _, table):
            scatter_slices(table, indices, new, tiling, atomic, skipped)
        return
    outer, size, inner = out.dims
    rows, dtype = out.reshape(outer * size, inner), index_dtype(outer * size)
    if inner == 1:
        rows, updates = rows[:, 0], updates[..., 0]
    for box in plain_boxes(updates, **tiling, in_order=None if atomic else 1):
        part = box.of(updates)
        given = tk.copy(indices.tiles(box.sizes[1])[box.at[1]], tk.UB(box.buffers))
        at = from_start(given, size, dtype)[None]
        if outer > 1:
            at = at + (tk.arange(part.shape[0], dtype, box.start(0)) * size)[:, None]
        target = rows if inner == 1 else rows.tiles(outer * size, box.sizes[2])[0, box.at[2]]
        values = tk.cast(spread(box.load(updates), part), out.dtype)
        mask = None if skipped is None else tk.not_equal(at, skipped)
        tk.scatter(target, at, values, mask=mask, atomic=atomic)


def scatter_tile(operator: Movement, chip: Chip, updates: Layout, tiling: Tiling) -> int:
    share = ceil_div(updates.size, tiling["cores"] or chip.vector_cores)
    return min(max(share, _LEAST_TILE), operator.fitting_tile(chip, [updates] * 3, 2))


@register_kernel("scatter")
class Scatter(Indexed):
    """A copy of `x` in which `updates` replaces what `gather(x, indices, axis)` would read.

    If `updates` has the shape of `indices` and the rank of `x`, each index places one element, as
    in `torch.scatter`. Where indices repeat, the last one counts. With `inplace` it changes `x`,
    and only the updates cost time.
    """

    temporaries, adds = 6, False

    def init(self, *, axis: int = 0, negative: bool = True, inplace: bool = False) -> None:
        super().init(axis=axis, negative=negative)
        self.in_place = inplace  # type: ignore[misc]

    def infer(self, x: Layout, indices: Layout, updates: Layout) -> Layout:
        wanted = self.picked_shape(x, indices)
        fits = updates.shape == wanted or (
            _is_by_element(x, indices, updates) and lies_within(indices, x, self.axis)
        )
        if not fits:
            raise invalid_tensor(
                f"{self.name} into {list(x.shape)} at indices of {list(indices.shape)} needs "
                f"updates of {list(wanted)}, or one for each index within the tensor, not "
                f"{list(updates.shape)}"
            )
        return Layout.dense(x.shape, self.input_dtype(x, updates))

    def updates(self, inputs: int) -> Mapping[int, int]:
        return {0: 0} if self.in_place else {}

    def default_tile(self, chip: Chip, inputs: Any, tiling: Tiling) -> int:
        return scatter_tile(self, chip, max(inputs[::2], key=lambda x: x.size), tiling)

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, indices, updates, out = operands
        if not self.in_place:
            move(x, out, **tiling)
        if not updates.size:
            return
        tk.barrier()
        axis, share = self.axis % x.ndim, ceil_div(updates.size, tk.chip().vector_cores)
        tiling["tile"] = min(tiling["tile"], max(share, _LEAST_TILE))
        if not _is_by_element(x, indices, updates):
            slices = around(out, axis, 1), indices.reshape(-1), around(updates, axis, indices.ndim)
            scatter_slices(*slices, tiling, self.adds)
            return
        for box in plain_boxes(updates, **tiling, in_order=None if self.adds else axis):
            at = element_offsets(box, indices, x.dims, axis)
            values = spread(box.load(updates), box.of(updates))
            tk.scatter(out.reshape(-1), at, values, atomic=self.adds)

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        result, axis = x.copy(), self.axis % x.ndim
        key: Any = (*[slice(None)] * axis, indices % max(x.shape[axis], 1))
        if _is_by_element(x, indices, updates):
            key = element_key(indices, x.shape, axis)
        if self.adds:
            np.add.at(result, key, updates)
        else:
            result[key] = updates
        return result

    @classmethod
    def example(cls, rng: np.random.Generator, case: Case) -> Example:
        (shape, picks, axis), example = case, super().example(rng, case)
        axis %= len(shape)
        return example._replace(
            inputs=[*example.inputs, (*shape[:axis], *picks, *shape[axis + 1 :])]
        )

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield from super().examples(rng, dtype)
        yield Example([(7, 31), rng.integers(-31, 31, (5, 13)), (5, 13)], {"axis": 1})
        yield Example([(3, 2, 701), rng.integers(0, 3, (5, 2, 700)), (5, 2, 700)])
        yield Example([(2, 9), rng.integers(0, 9, (2, 5003)), (2, 5003)], {"axis": 1})


@register_kernel("scatter_add")
class ScatterAdd(Scatter):
    """As `scatter`, but the updates are added, by atomic copies that round each time."""

    dtypes, ulps, adds = (*FLOATS, tk.i32, tk.i8), 8, True


def _is_by_element(x: Any, indices: Any, updates: Any) -> bool:
    return bool(indices.shape == updates.shape and x.ndim == indices.ndim > 1)


@register_kernel("nonzero")
class Nonzero(Movement):
    """The indices of the true elements of `mask`, as `count` rows of int64.

    `count` is their number, which `sum` gives.
    """

    dtypes, temporaries = (tk.boolean,), 6

    def init(self, *, count: int) -> None:
        self.count = whole_number(count, "nonzero: count")

    def infer(self, mask: Layout) -> Layout:
        self.input_dtype(mask)
        return Layout.dense((self.count, mask.ndim), tk.i64)

    def default_tile(self, chip: Chip, inputs: Any, tiling: Tiling) -> int:
        return scatter_tile(self, chip, inputs[0], tiling)

    def check_values(self, *inputs: Array) -> None:
        if (found := np.count_nonzero(inputs[0])) != self.count:
            raise invalid_tensor(f"count is {self.count}, but {found} elements are true")

    def compute(self, mask: tk.View, out: tk.View, **tiling: Any) -> None:
        (ranks,) = inline("cumsum", [mask.reshape(-1)])
        for box in plain_boxes(mask, **tiling):
            part = box.of(mask)
            rows, found = box.load(ranks.reshape(*mask.dims)) - 1, spread(box.load(mask), part)
            for axis, strides in enumerate(np.eye(mask.ndim, dtype=int).tolist()):
                along = spread(tk.cast(offsets(box, mask, strides), tk.i64), part)
                tk.scatter(out[:, axis], rows, along, mask=found)

    def reference(self, mask: Array) -> Array:
        return np.argwhere(mask)

    @classmethod
    def _example(cls, rng: np.random.Generator, shape: Shape) -> Example:
        mask = random_array(rng, shape, tk.boolean)
        return Example([mask], {"count": int(mask.sum())})

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [cls._example(rng, shape) for shape in ((7, 13, 101), (1,), (0, 5), (2, 20011))]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: cls._example(rng, shape) for label, shape in BENCHMARK_SHAPES.items()}
