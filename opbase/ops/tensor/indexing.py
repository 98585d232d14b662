"""Reading and writing at positions that another tensor holds."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape, ceil_div, round_up
from opbase.ops.templates.boxes import Box, block_of, box_grid, grown, move
from opbase.ops.templates.ordering import compare
from opbase.ops.tensor.movement import Movement
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel

_INDEX_DTYPES = (tk.i32, tk.i64)
# Timing without data takes the indices to be this prime apart: spread out, and all different.
_ASSUMED_STRIDE = 1_000_003
# From this many rows on, picking single elements in UB is quicker than copying each.
_LEAST_ROWS = 8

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
    return index % size


def _around(view: tk.View, first: int, count: int) -> tk.View:
    """The view in three axes: those before `first`, the next `count`, and the rest."""
    dims, end = view.dims, first + count
    return view.reshape(prod(dims[:first]), prod(dims[first:end]), prod(dims[end:]))


class _Indexed(Movement):
    def init(self, *, axis: int = 0) -> None:
        self.axis = axis

    def picked_shape(self, x: Layout, indices: Layout) -> Shape:
        axis = self.axis_of(self.axis, x.ndim)
        if indices.dtype not in _INDEX_DTYPES:
            raise invalid_tensor(
                f"{self.name} needs int32 or int64 indices, not {indices.dtype}; add a cast"
            )
        if indices.size and not x.shape[axis]:
            raise invalid_tensor(f"{self.name}: axis {axis} of {list(x.shape)} is empty")
        return (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])

    def slices(
        self, x: tk.View, indices: tk.View, picked: tk.View, tiling: Mapping[str, Any]
    ) -> Iterator[tuple[tk.View, tk.View]]:
        """A grid over tiles of the slices of `x` that the indices name, and of their partners."""
        axis = self.axis % x.ndim
        x, picked, flat = (
            _around(x, axis, 1),
            _around(picked, axis, indices.ndim),
            indices.reshape(-1),
        )
        shape, cores = picked.dims, tiling["cores"]
        sizes = grown((1, 1, 1), shape, (2, 0), tiling["tile"], block_of([x]))
        for box in self.walk(Box(sizes, (0, 0, 0), 1), shape, cores):
            index = _position(flat, box.start(1), x.dims[1])
            yield box.of(x[:, index, None].broadcast_to(*shape)), box.of(picked)

    def walk(self, first: Box, shape: Shape, cores: int | None) -> Iterator[Box]:
        return (box for box, _ in box_grid(first, shape, range(len(shape)), cores))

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
class Gather(_Indexed):
    """The slices of `x` along `axis` that `indices` names, as `numpy.take` gives them.

    Negative indices count from the end. One that is out of range is an error.
    """

    def infer(self, x: Layout, indices: Layout) -> Layout:
        return Layout.dense(self.picked_shape(x, indices), x.dtype)

    def default_tile(self, chip: Any, inputs: Any, tiling: Any) -> int:
        return self.fitting_tile(chip, [inputs[0]] * 3, tiling["buffers"])

    def compute(self, x: tk.View, indices: tk.View, out: tk.View, **tiling: Any) -> None:
        axis = self.axis % x.ndim
        has_short_rows = prod(x.dims[axis + 1 :]) == 1 and x.dims[axis] <= tiling["tile"]
        if has_short_rows and prod(x.dims[:axis]) >= _LEAST_ROWS:
            rows, flat = x.reshape(-1, x.dims[axis]), indices.reshape(-1)
            self._pick_in_rows(rows, flat, out.reshape(-1, flat.size), **tiling)
            return
        for source, target in self.slices(x, indices, out, tiling):
            tk.copy(tk.copy(source, tk.UB(tiling["buffers"])), target)

    def _pick_in_rows(
        self, x: tk.View, indices: tk.View, out: tk.View, tile: int, buffers: int, cores: int | None
    ) -> None:
        (count, size), width = x.dims, min(indices.size, max(tile // 8, 32))
        # The vector unit clips indices, so the scalar unit looks at each of them once.
        for number in tk.grid(indices.size, cores=cores):
            _position(indices, number, size)
        share = ceil_div(count, cores or tk.chip().vector_cores)
        height = max(min(tile // round_up(max(size, width), 32), share), 1)
        targets = out.tiles(height, width)
        for i in tk.grid(targets.rows, cores=cores):
            rows = tk.copy(x.tiles(height, size)[i, 0], tk.UB(buffers))
            for j in tk.loop(targets.cols):
                at = tk.cast(tk.copy(indices.tiles(width)[j], tk.UB(buffers)), tk.i32)
                at = tk.where(compare(tk.less, at, 0), at + size, at)
                tk.copy(tk.take(rows, at, out=tk.UB(buffers)), targets[i, j])

    def reference(self, x: Array, indices: Array) -> Array:
        return np.take(x, indices, self.axis, mode="wrap")


@register_kernel("scatter")
class Scatter(_Indexed):
    """A copy of `x` in which `updates` replaces what `gather(x, indices, axis)` would read.

    If `updates` has the shape of `indices` and the rank of `x`, each index places one element, as
    in `torch.scatter`. Where indices repeat, the last one counts.
    """

    def infer(self, x: Layout, indices: Layout, updates: Layout) -> Layout:
        wanted, axis = self.picked_shape(x, indices), self.axis % x.ndim
        fits = updates.shape == wanted or (
            _is_by_element(x, indices, updates)
            and all(n == axis or indices.shape[n] <= x.shape[n] for n in range(x.ndim))
        )
        if not fits:
            raise invalid_tensor(
                f"scatter into {list(x.shape)} at indices of {list(indices.shape)} needs updates "
                f"of {list(wanted)}, or one for each index within the tensor, not "
                f"{list(updates.shape)}"
            )
        return Layout.dense(x.shape, self.input_dtype(x, updates))

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, indices, updates, out = operands
        move(x, out, **tiling)
        if not updates.size:
            return
        tk.barrier()
        walk = self._elements if _is_by_element(x, indices, updates) else self.slices
        for target, source in walk(out, indices, updates, tiling):
            tk.copy(tk.copy(source, tk.UB(tiling["buffers"])), target)

    def walk(self, first: Box, shape: Shape, cores: int | None) -> Iterator[Box]:
        """A plain grid, in which later indices come later."""
        for at in tk.grid(*map(ceil_div, shape, first.sizes), cores=cores):
            yield first._replace(at=at)

    def _elements(
        self, x: tk.View, indices: tk.View, updates: tk.View, tiling: Mapping[str, Any]
    ) -> Iterator[tuple[tk.View, tk.View]]:
        axis, flat = self.axis % x.ndim, indices.reshape(-1)
        for number in tk.grid(flat.size, cores=tiling["cores"]):
            at = tk.unravel(number, indices.dims)
            index = _position(flat, number, x.dims[axis])
            yield x[(*at[:axis], index, *at[axis + 1 :], None)], updates[(*at, None)]

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        result, axis = x.copy(), self.axis % x.ndim
        key: list[Any] = [slice(None)] * x.ndim
        if _is_by_element(x, indices, updates):
            key = list(np.indices(indices.shape, sparse=True))
        key[axis] = indices % max(x.shape[axis], 1)
        result[tuple(key)] = updates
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


def _is_by_element(x: Any, indices: Any, updates: Any) -> bool:
    return bool(indices.shape == updates.shape and x.ndim == indices.ndim > 1)
