"""Reading at positions that another tensor holds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import SHORT_ROW_BYTES, Layout, Shape, ceil_div, dense_strides, round_up
from opbase.ops.elementwise import Elementwise
from opbase.ops.templates.boxes import (
    Box,
    block_of,
    box_grid,
    grown,
    index_dtype,
    offsets,
    plain_boxes,
    replaced,
    spread,
)
from opbase.ops.templates.ordering import compare
from opbase.ops.templates.reordering import LEAST_REORDERED, axis_last, reordered
from opbase.ops.templates.transfers import is_short_row
from opbase.ops.tensor.movement import Movement
from opbase.runtime.arguments import as_shape
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

_INDEX_DTYPES = (tk.i32, tk.i64)
# Timing without data takes the indices to be this prime apart: spread out, and all different.
_ASSUMED_STRIDE = 1_000_003
# From this many rows on, picking single elements in UB is quicker than copying each.
_LEAST_ROWS = 8
# One element from global memory takes about as long as this many in a row.
_DENSE = 64
_MOST_SLOTS = 8

# The shape of the tensor, that of the indices, and the axis.
Case = tuple[Shape, Shape, int]
_CASES: list[Case] = [
    ((37, 131), (5, 7), 0), ((1,), (), 0), ((5, 3), (0,), 0), ((3, 40009), (2,), 0),
    ((3, 61, 5), (17,), 1), ((131, 67), (3, 13), -1), ((40009,), (211,), 0),
]  # fmt: skip
_SIZED: dict[str, Case] = {
    "small": ((1000, 64), (16,), 0),
    "large": ((8192, 1024), (4096,), 0),
    "ragged": ((5003, 769), (7, 211), 0),
}


def _position(indices: tk.View, number: tk.Int, size: int) -> tk.Int:
    index = tk.load(indices[number], assume=number * _ASSUMED_STRIDE % size, most=2**62)
    is_inside = (index >= -size) & (index < size)
    tk.require(is_inside, f"index {{}} is out of range for an axis of size {size}", index)
    result: tk.Int = index % size
    return result


def from_start(indices: tk.View, size: int, dtype: DType = tk.i32) -> tk.View:
    """Negative indices count from the end."""
    at = tk.cast(indices, dtype)
    return tk.where(compare(tk.less, at, 0), at + size, at)


def check_indices(indices: Array, size: int, negative: bool = True) -> None:
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not -size * negative <= index < size:
            raise invalid_tensor(f"index {index} is out of range for an axis of size {size}")


def around(view: tk.View, first: int, count: int) -> tk.View:
    """The view in three axes: those before `first`, the next `count`, and the rest."""
    dims, end = view.dims, first + count
    return view.reshape(prod(dims[:first]), prod(dims[first:end]), prod(dims[end:]))


def is_better_transposed(table: tk.View, slices: tk.View) -> bool:
    """Whether to move the outer axis last first, of two tensors as `around` gives them.

    The picked slices are short runs, which together cost more than two passes over the table.
    """
    outer, count, inner = slices.dims
    is_short = inner == 1 or is_short_row(inner, table.dtype)
    is_dense = outer * count * SHORT_ROW_BYTES >= table.dtype.nbytes(table.size)
    return is_short and is_dense and outer >= _LEAST_ROWS and slices.size >= LEAST_REORDERED


@contextmanager
def slices_as_rows(
    inputs: Sequence[tk.View], out: tk.View, cores: int | None
) -> Iterator[list[tk.View]]:
    """Copies of tensors as `around` gives them, in which each slice is one row."""
    with reordered(inputs, [out], (1, 2, 0), cores, dense=True) as views:
        yield [view.reshape(1, view.dims[0], -1) for view in views]


class Indexed(Movement):
    """Its first input is a tensor, and its second has indices along `axis`."""

    negative = True

    def init(self, *, axis: int = 0, negative: bool = True) -> None:
        self.axis, self.negative = axis, negative

    def check_values(self, *inputs: Array) -> None:
        check_indices(inputs[1], inputs[0].shape[self.axis], self.negative)

    def picked_shape(self, x: Layout, indices: Layout) -> Shape:
        axis = self.axis_of(self.axis, x.ndim)
        if indices.dtype not in _INDEX_DTYPES:
            raise invalid_tensor(
                f"{self.name} needs int32 or int64 indices, not {indices.dtype}; add a cast"
            )
        if indices.size and not x.shape[axis]:
            raise invalid_tensor(f"{self.name}: axis {axis} of {list(x.shape)} is empty")
        return (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])

    @classmethod
    def example(cls, rng: np.random.Generator, case: Case) -> Example:
        shape, picks, axis = case
        indices = np.asarray(rng.integers(-shape[axis], shape[axis], picks))
        return Example([shape, indices.astype(np.int32 if axis else np.int64)], {"axis": axis})

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [cls.example(rng, case) for case in _CASES]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: cls.example(rng, case) for label, case in _SIZED.items()}


@register_kernel("gather")
class Gather(Indexed):
    """The slices of `x` along `axis` that `indices` names, as `numpy.take` gives them.

    An index that is out of range is an error. Negative ones count from the end, unless `negative`
    is false.
    """

    def infer(self, x: Layout, indices: Layout) -> Layout:
        return Layout.dense(self.picked_shape(x, indices), x.dtype)

    def default_tile(self, chip: Any, inputs: Any, tiling: Any) -> int:
        return self.fitting_tile(chip, [inputs[0]] * 3, tiling["buffers"])

    def compute(self, x: tk.View, indices: tk.View, out: tk.View, **tiling: Any) -> None:
        axis, flat = self.axis % x.ndim, indices.reshape(-1)
        x, out = around(x, axis, 1), around(out, axis, indices.ndim)
        outer, size, inner = x.dims
        fits_tile = inner == 1 and size <= tiling["tile"] and outer >= _LEAST_ROWS
        if fits_tile and (
            x.dtype.nbytes(size) >= SHORT_ROW_BYTES or not is_better_transposed(x, out)
        ):
            self._pick_in_rows(x[..., 0], flat, out[..., 0], **tiling)
        elif is_better_transposed(x, out):
            with slices_as_rows([x], out, tiling["cores"]) as (table, result):
                self._pick_slices(table, flat, result, tiling)
        else:
            self._pick_slices(x, flat, out, tiling)

    def _pick_slices(self, x: tk.View, flat: tk.View, out: tk.View, tiling: Tiling) -> None:
        sizes = grown((1, 1, 1), out.dims, (2, 0), tiling["tile"], block_of([x]))
        # A small slice leaves room for more slots, which hide the latency of its copies.
        room = tiling["tile"] // (sizes[0] * round_up(sizes[2], block_of([x])))
        slots = min(tiling["buffers"] * max(room, 1), _MOST_SLOTS) if tiling["buffers"] > 1 else 1
        for box, _ in box_grid(Box(sizes, (0, 0, 0), 1), out.dims, range(3), tiling["cores"]):
            index = _position(flat, box.start(1), x.dims[1])
            source = box.of(x[:, index, None].broadcast_to(*out.dims))
            tk.copy(tk.copy(source, tk.UB(slots)), box.of(out))

    def _pick_in_rows(
        self, x: tk.View, indices: tk.View, out: tk.View, tile: int, buffers: int, cores: int | None
    ) -> None:
        (count, size), width = x.dims, min(indices.size, max(tile // 8, 32))
        share = ceil_div(count, cores or tk.chip().vector_cores)
        height = max(min(tile // round_up(max(size, width), 32), share), 1)
        targets = out.tiles(height, width)
        for i in tk.grid(targets.rows, cores=cores):
            rows = tk.copy(x.tiles(height, size)[i, 0], tk.UB(buffers))
            for j in tk.loop(targets.cols):
                at = from_start(tk.copy(indices.tiles(width)[j], tk.UB(buffers)), size)
                tk.copy(tk.take(rows, at, out=tk.UB(buffers)), targets[i, j])

    def reference(self, x: Array, indices: Array) -> Array:
        return np.take(x, indices, self.axis, mode="wrap")


@register_kernel("gather_elements")
class GatherElements(Indexed):
    """One element for each index, along `axis`, as `torch.gather` gives them."""

    temporaries = 4

    def infer(self, x: Layout, indices: Layout) -> Layout:
        self.picked_shape(x, indices)
        if not lies_within(indices, x, self.axis):
            raise invalid_tensor(
                f"{self.name}: indices of {list(indices.shape)} do not lie within {list(x.shape)}"
            )
        return Layout.dense(indices.shape, x.dtype)

    def compute(self, x: tk.View, indices: tk.View, out: tk.View, **tiling: Any) -> None:
        axis, tile = self.axis % x.ndim, tiling["tile"]
        size, count = x.dims[axis], out.dims[axis]
        # A row that is read densely is cheaper to load whole.
        if max(size, count) > tile or size > _DENSE * count:
            for box in plain_boxes(out, **tiling):
                at = element_offsets(box, indices, x.dims, axis)
                box.store(tk.gather(x.reshape(-1), at), out)
            return
        x = x.window(*[(0, n, 1) for n in replaced(out.dims, axis, size)])
        order = axis_last(x.ndim, axis)
        with reordered([x, indices], [out], order, tiling["cores"]) as (x, indices, out):
            for box in plain_boxes(x if size >= count else out, **tiling):
                rows, picks = (box._replace(sizes=(*box.sizes[:-1], n)) for n in (size, count))
                at = from_start(spread(picks.load(indices), picks.of(indices)), size)
                picks.store(tk.take(spread(rows.load(x), rows.of(x)), at), out)

    def reference(self, x: Array, indices: Array) -> Array:
        picked: Array = x[element_key(indices, x.shape, self.axis)]
        return picked

    @classmethod
    def example(cls, rng: np.random.Generator, case: Case) -> Example:
        shape, picks, axis = case
        others = [max(size - 1, 1) for size in shape]
        others[axis] = prod(picks)
        indices = rng.integers(-shape[axis], shape[axis], others)
        return Example([shape, indices], {"axis": axis})


def lies_within(indices: Any, x: Any, axis: int) -> bool:
    """Whether each index can stand for one element of `x`."""
    return bool(indices.ndim == x.ndim) and all(
        n == axis % x.ndim or indices.shape[n] <= x.shape[n] for n in range(x.ndim)
    )


def element_offsets(box: Box, indices: tk.View, shape: Shape, axis: int) -> tk.View:
    """Where, in a flat tensor of that shape, the box's indices along `axis` point."""
    strides, dtype = dense_strides(shape), index_dtype(prod(shape))
    at = from_start(box.load(indices), shape[axis], dtype)
    others = offsets(box, indices, replaced(strides, axis, 0), dtype)
    return spread((at * strides[axis] if strides[axis] > 1 else at) + others, box.of(indices))


def element_key(indices: Array, shape: Shape, axis: int) -> tuple[Array, ...]:
    key: list[Array] = list(np.indices(indices.shape, sparse=True))
    key[axis] = indices % max(shape[axis], 1)
    return tuple(key)


@register_kernel("flat_index")
class FlatIndex(Elementwise):
    """One index for each of the axes of `sizes`, as a position in those axes joined.

    The indices broadcast, and negative ones count from the end.
    """

    dtypes, ulps = _INDEX_DTYPES, 0

    def init(self, *, sizes: Sequence[int]) -> None:
        self.sizes = as_shape(sizes)
        self.arity = len(self.sizes)

    def output_dtype(self, *inputs: Layout) -> DType:
        for each in inputs:
            self.input_dtype(each)
        return index_dtype(prod(self.sizes) + 1)

    def check_values(self, *inputs: Array) -> None:
        for indices, size in zip(inputs, self.sizes, strict=True):
            check_indices(indices, size)

    def apply(self, *tiles: tk.View) -> tk.View:
        total = prod(self.sizes)
        flat = tk.full(tk.UB(), (1,), 0, index_dtype(total + 1))
        for tile, size in zip(tiles, self.sizes, strict=True):
            at = from_start(tile, size, flat.dtype)
            # Fused with its neighbours it goes unchecked, so a bad index stays out of range.
            is_inside = tk.equal(tk.minimum(tk.maximum(at, 0), size - 1), at)
            flat = tk.where(is_inside & tk.not_equal(flat, total), flat * size + at, total)
        return flat

    def reference(self, *inputs: Array) -> Any:
        return np.ravel_multi_index(inputs, self.sizes, "wrap") if all(self.sizes) else sum(inputs)

    @classmethod
    def example(cls, rng: np.random.Generator, *inputs: Array | Shape) -> Example:
        shape = inputs[0].shape if isinstance(inputs[0], np.ndarray) else inputs[0]
        indices = [np.asarray(rng.integers(-7, 7, each)) for each in (shape, shape[-1:])]
        return Example(indices, {"sizes": (7, 11)})
