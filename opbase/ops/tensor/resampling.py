"""Reading a tensor at positions that are known when it is compiled.

Flips, rolls, reflected borders and resized images are all of this kind.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.templates.boxes import fill, map_tiles, move, replaced
from opbase.ops.templates.compose import inline
from opbase.ops.templates.vector import FLOATS
from opbase.ops.tensor.indexing import around
from opbase.ops.tensor.movement import Movement
from opbase.ops.tensor.scattering import scatter_slices
from opbase.runtime.arguments import as_shape
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, Example
from opbase.runtime.operators.registry import register_kernel

Positions = Sequence[Sequence[float]]
# The indices of one neighbour, and its share if there are two.
Tap = tuple[Array, Array | None]
_CASES: list[tuple[Shape, tuple[int, ...], Positions]] = [
    ((37, 131), (0, 1), (range(36, -1, -1), range(130, -1, -2))),
    ((1,), (0,), ((0, 0, 0),)),
    ((3, 5, 7), (-2,), ((2, 1, 0, 1, 2, 3, 4, 3),)),
]
_BETWEEN = ((2, 3, 5, 67), (2, 3), ((0, 0.25, 1.5, 4), tuple(n / 2 for n in range(133))))


def _taps(positions: Sequence[float]) -> list[Tap]:
    at = np.asarray(positions)
    low = np.floor(at).astype(np.int32)
    if (at == low).all():
        return [(low, None)]
    share = (at - low).astype(np.float32)
    return [(low, 1 - share), (np.ceil(at).astype(np.int32), share)]


def _table(values: Array) -> tk.View:
    return tk.constant(values.shape, values.dtype, lambda: values)


def _along(table: Any, axis: int, rank: int) -> Any:
    return table[(..., *[None] * (rank - axis - 1))]


def _weighted_sum(*tiles: tk.View) -> tk.View:
    """Of values and their shares, in turn."""
    terms = [tk.cast(x, tk.f32) * share for x, share in zip(tiles[::2], tiles[1::2], strict=True)]
    return sum(terms[1:], terms[0])


@register_kernel("resample")
class Resample(Movement):
    """`x` at the `positions` listed for each of `axes`. Between two elements it is linear."""

    ulps, temporaries = 4, 3
    sized = tuple(
        Example([shape], {"axes": (0,), "positions": (range(shape[0] - 1, -1, -1),)})
        for shape in BENCHMARK_SHAPES.values()
    )

    def init(self, *, axes: Sequence[int], positions: Positions) -> None:
        try:
            self.taps = [_taps(each) for _, each in zip(axes, positions, strict=True)]
        except (TypeError, ValueError):
            raise OpbaseError(f"{self.name} needs a list of positions for each of axes") from None
        self.axes = axes

    def steps(self, rank: int) -> list[tuple[int, list[Tap]]]:
        self.axes_of(self.axes, rank)
        return [(axis % rank, taps) for axis, taps in zip(self.axes, self.taps, strict=True)]

    def resampled(self, shape: Shape, dtype: DType) -> Shape:
        for axis, taps in self.steps(len(shape)):
            if any(((at < 0) | (at >= shape[axis])).any() for at, _ in taps):
                raise invalid_tensor(f"{self.name}: a position lies outside axis {axis} of {shape}")
            if taps[1:] and not dtype.is_float:
                raise invalid_tensor(f"{self.name} interpolates floats, not {dtype}; add a cast")
            shape = replaced(shape, axis, len(taps[0][0]))
        return shape

    def infer(self, x: Layout) -> Layout:
        return Layout.dense(self.resampled(x.shape, x.dtype), x.dtype)

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        if not self.axes:
            move(x, out, **tiling)
        for left, (axis, taps) in zip(
            range(len(self.axes), 0, -1), self.steps(x.ndim), strict=True
        ):
            shape, dtype = replaced(x.dims, axis, len(taps[0][0])), tk.f32 if taps[1:] else x.dtype
            result = out if left == 1 else tk.scratch(shape, dtype)
            if len(taps) == 1 and result.dtype is x.dtype:
                (x,) = inline("gather", [x, _table(taps[0][0])], [result], axis=axis)
                continue
            operands = []
            for at, share in taps:
                operands += inline("gather", [x, _table(at)], axis=axis)
                shares = np.ones(len(at), np.float32) if share is None else share
                operands.append(_along(_table(shares), axis, x.ndim))
            map_tiles(_weighted_sum, operands, [result], **tiling)
            x = result

    def reference(self, x: Array) -> Array:
        for axis, taps in self.steps(x.ndim):
            shaped = partial(_along, axis=axis, rank=x.ndim)
            terms = [x.take(at, axis) * (True if w is None else shaped(w)) for at, w in taps]
            x = sum(terms[1:], terms[0])
        return x

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for shape, axes, positions in [*_CASES, *[_BETWEEN] * dtype.is_float]:
            yield Example([shape], {"axes": axes, "positions": positions})


@register_kernel("resample_grad")
class ResampleGrad(Resample):
    """The gradient of `resample` for an input of `shape`."""

    dtypes, ulps, temporaries = FLOATS, 8, 6
    sized = tuple(
        each._replace(attrs={**each.attrs, "shape": each.inputs[0]}) for each in Resample.sized
    )

    def init(self, *, shape: Sequence[int], axes: Sequence[int], positions: Positions) -> None:  # type: ignore[override]
        super().init(axes=axes, positions=positions)
        self.shape = as_shape(shape)

    def infer(self, grad_out: Layout) -> Layout:
        if grad_out.shape != (shape := self.resampled(self.shape, self.input_dtype(grad_out))):
            raise invalid_tensor(
                f"{self.name} needs grad_out of {list(shape)}, not {list(grad_out.shape)}"
            )
        return Layout.dense(self.shape, grad_out.dtype)

    def compute(self, grad: tk.View, out: tk.View, **tiling: Any) -> None:
        for axis, taps in self.steps(grad.ndim):
            total = tk.scratch(replaced(grad.dims, axis, self.shape[axis]), tk.f32)
            fill(total, 0.0, **tiling)
            for at, share in taps if grad.size else ():
                part = grad
                if share is not None:
                    part, shares = tk.scratch(grad.dims, tk.f32), _table(share)
                    operands = [grad, _along(shares, axis, grad.ndim)]
                    map_tiles(_weighted_sum, operands, [part], **tiling)
                tk.barrier()
                scatter_slices(
                    around(total, axis, 1), _table(at), around(part, axis, 1), tiling, True
                )
            tk.barrier()
            grad = total
        move(grad, out, **tiling)

    def reference(self, grad: Array) -> Array:
        for axis, taps in self.steps(grad.ndim):
            total = np.zeros(replaced(grad.shape, axis, self.shape[axis]), grad.dtype)
            for at, share in taps:
                part = grad if share is None else grad * _along(share, axis, grad.ndim)
                np.add.at(total, (*[slice(None)] * axis, at), part)
            grad = total
        return grad

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for (shape,), attrs, _ in super().examples(rng, dtype):
            assert isinstance(shape, tuple)
            yield Example([Resample(**attrs).resampled(shape, dtype)], {**attrs, "shape": shape})
