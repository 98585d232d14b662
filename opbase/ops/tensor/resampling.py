"""Reading a tensor at positions that are known when it is compiled.

Flips, rolls, reflected borders and resized images are all of this kind.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.rows import SUM, RowPlan
from opbase.ops.templates.boxes import fill, map_tiles, move, replaced
from opbase.ops.templates.compose import inline
from opbase.ops.templates.transfers import table
from opbase.ops.templates.vector import FLOATS
from opbase.ops.tensor.indexing import around
from opbase.ops.tensor.movement import Movement
from opbase.ops.tensor.scattering import scatter_slices
from opbase.runtime.arguments import as_shape
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, Example
from opbase.runtime.operators.registry import register_kernel

Table = Sequence[Any]  # a number for each output, or a list of such rows
_CASES: list[tuple[Shape, dict[str, Any]]] = [
    ((37, 131), {"axes": (0, 1), "positions": (range(36, -1, -1), range(130, -1, -2))}),
    ((1,), {"axes": (0,), "positions": ((0, 0, 0),)}),
    ((3, 5, 7), {"axes": (-2,), "positions": ((2, 1, 0, 1, 2, 3, 4, 3),)}),
]
_FLOAT_CASES: list[tuple[Shape, dict[str, Any]]] = [
    ((2, 3, 5, 67), {"axes": (2, 3), "positions": ((0, 0.25, 1.5, 4), np.arange(133) / 2)}),
    ((9, 4), {"axes": (1,), "positions": [[[0, 3], [1, 3]]], "weights": [[[-1, 1], [2, 0]]]}),
]


class _Taps(NamedTuple):
    """Output j is the sum over k of `weights[k, j] * x[indices[k, j]]`."""

    indices: Array
    weights: Array | None  # None for one tap that counts whole

    @classmethod
    def of(cls, positions: Table, weights: Table | None) -> "_Taps":
        at = np.asarray(positions)
        low = np.floor(at).astype(np.int32)
        if weights is not None:
            return cls(low.reshape(len(low), -1), np.array(weights, np.float32).reshape(low.shape))
        if (at == low).all():
            return cls(low.reshape(1, len(low)), None)
        share = (at - low).astype(np.float32)
        return cls(np.stack([low, np.ceil(at).astype(np.int32)]), np.stack([1 - share, share]))


def _along(weights: Any, axis: int, rank: int) -> Any:
    """Weights by tap and output, to go with a tensor that has those two in place of `axis`."""
    return weights[(..., *[None] * (rank - axis - 1))]


def _weighted(x: tk.View, weight: tk.View) -> tk.View:
    """A tap with no weight only fills its table, and must not spread an infinity."""
    return tk.where(tk.equal(weight, 0.0), 0.0, tk.cast(x, tk.f32) * weight)


@register_kernel("resample")
class Resample(Movement):
    """`x` at the `positions` listed for each of `axes`. Between two elements it is linear.

    With `weights`, an axis has several rows of whole positions and of weights, which add up.
    """

    ulps, temporaries = 4, 3
    sized = tuple(
        Example([shape], {"axes": (0,), "positions": (range(shape[0] - 1, -1, -1),)})
        for shape in BENCHMARK_SHAPES.values()
    )

    def init(self, *, axes: Sequence[int], positions: Table, weights: Table | None = None) -> None:
        try:
            tables = zip(axes, positions, weights or [None] * len(axes), strict=True)
            self.axes, self.taps = axes, [_Taps.of(at, shares) for _, at, shares in tables]
        except (TypeError, ValueError):
            raise OpbaseError(
                f"{self.name} needs positions for each of axes, and any weights in the same shape"
            ) from None

    def steps(self, rank: int) -> list[tuple[int, _Taps]]:
        self.axes_of(self.axes, rank)
        return [(axis % rank, taps) for axis, taps in zip(self.axes, self.taps, strict=True)]

    def resampled(self, shape: Shape, dtype: DType) -> Shape:
        for axis, (indices, weights) in self.steps(len(shape)):
            if ((indices < 0) | (indices >= shape[axis])).any():
                raise invalid_tensor(f"{self.name}: a position lies outside axis {axis} of {shape}")
            if weights is not None and not dtype.is_float:
                raise invalid_tensor(f"{self.name} interpolates floats, not {dtype}; add a cast")
            shape = replaced(shape, axis, indices.shape[1])
        return shape

    def infer(self, x: Layout) -> Layout:
        return Layout.dense(self.resampled(x.shape, x.dtype), x.dtype)

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        for number, (axis, (indices, weights)) in enumerate(self.steps(x.ndim), 1):
            shape, is_last = replaced(x.dims, axis, indices.shape[1]), number == len(self.axes)
            if weights is None:
                given = [out] * (is_last and x.dtype is out.dtype)
                (x,) = inline("gather", [x, table(indices[0])], given, axis=axis)
                continue
            (terms,) = inline("gather", [x, table(indices)], axis=axis)
            x = out if is_last else tk.scratch(shape, tk.f32)
            views = [terms, _along(table(weights), axis, x.ndim), x[(*[slice(None)] * axis, None)]]
            plan = RowPlan(views, terms.dims, [axis], {**tiling, "rows": None})
            for rows, values, (target,) in plan.each(2):
                rows.store_per_row(rows.fold(SUM, rows.map(_weighted, *values)), target)
        if x is not out:
            move(x, out, **tiling)

    def reference(self, x: Array) -> Array:
        for axis, (indices, weights) in self.steps(x.ndim):
            if weights is None:
                x = x.take(indices[0], axis)
            else:
                shaped = _along(weights, axis, x.ndim)
                x = np.where(shaped == 0, 0, x.take(indices, axis) * shaped).sum(axis)
        return x

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [Example([x], attrs) for x, attrs in _CASES + _FLOAT_CASES * dtype.is_float]


@register_kernel("resample_grad")
class ResampleGrad(Resample):
    """The gradient of `resample` for an input of `shape`."""

    dtypes, ulps, temporaries = FLOATS, 8, 6
    sized = tuple(
        each._replace(attrs={**each.attrs, "shape": each.inputs[0]}) for each in Resample.sized
    )

    def init(  # type: ignore[override]
        self,
        *,
        shape: Sequence[int],
        axes: Sequence[int],
        positions: Table,
        weights: Table | None = None,
    ) -> None:
        super().init(axes=axes, positions=positions, weights=weights)
        self.shape = as_shape(shape)

    def infer(self, grad_out: Layout) -> Layout:
        if grad_out.shape != (shape := self.resampled(self.shape, self.input_dtype(grad_out))):
            raise invalid_tensor(
                f"{self.name} needs grad_out of {list(shape)}, not {list(grad_out.shape)}"
            )
        return Layout.dense(self.shape, grad_out.dtype)

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        grad = x
        for axis, (indices, weights) in self.steps(grad.ndim):
            total = tk.scratch(replaced(grad.dims, axis, self.shape[axis]), tk.f32)
            fill(total, 0.0, **tiling)
            terms = grad[(*[slice(None)] * axis, None)]
            if weights is not None:
                factors = [terms, _along(table(weights), axis, grad.ndim)]
                terms = tk.scratch(replaced(terms.dims, axis, len(weights)), tk.f32)
                map_tiles(_weighted, factors, [terms], **tiling)
            tk.barrier()
            if terms.size:
                operands = around(total, axis, 1), table(indices.ravel()), around(terms, axis, 2)
                scatter_slices(*operands, tiling, atomic=True)
            tk.barrier()
            grad = total
        move(grad, out, **tiling)

    def reference(self, grad: Array) -> Array:
        for axis, (indices, weights) in self.steps(grad.ndim):
            total = np.zeros(replaced(grad.shape, axis, self.shape[axis]), grad.dtype)
            terms = np.expand_dims(grad, axis)
            if weights is not None:
                shaped = _along(weights, axis, grad.ndim)
                terms = np.where(shaped == 0, 0, terms * shaped)
            key: Any = (*[slice(None)] * axis, indices)
            np.add.at(total, key, terms)
            grad = total
        return grad

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for shape, attrs in _CASES + _FLOAT_CASES:
            yield Example([Resample(**attrs).resampled(shape, dtype)], {**attrs, "shape": shape})
