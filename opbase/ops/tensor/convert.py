"""Copies, with or without a change of dtype or format."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, DTypeLike, Format, as_dtype, as_format
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.elementwise import Elementwise
from opbase.ops.templates.boxes import has_small_gaps, move, move_between
from opbase.ops.templates.vector import EVERY_DTYPE, FLOATS, holds
from opbase.ops.tensor.movement import Movement
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, Example, random_array
from opbase.runtime.operators.registry import register_kernel


class _Unchanged(Elementwise):
    dtypes, ulps = EVERY_DTYPE, 0

    def widen(self, tile: tk.View) -> tk.View:
        return tile

    def apply(self, x: tk.View) -> tk.View:
        return x

    def reference(self, x: Array) -> Array:
        return x


@register_kernel("copy")
class Copy(_Unchanged):
    """The same values in new memory. Either side may be strided."""

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, out = operands
        if has_small_gaps(out):
            move_between(x, out, **tiling)
        else:
            super().compute(x, out, **tiling)


@register_kernel("cast")
class Cast(_Unchanged):
    """Converts to `dtype`, as NumPy's `astype` does."""

    def init(self, *, dtype: DTypeLike) -> None:
        self.dtype = as_dtype(dtype)

    def output_dtype(self, *inputs: Layout) -> DType:
        return self.dtype

    def reference(self, x: Array) -> Array:
        return x.astype(self.dtype.numpy)

    @classmethod
    def example(cls, rng: np.random.Generator, *inputs: Array | Shape) -> Example:
        return Example(inputs, {"dtype": "float32"})

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield from super().examples(rng, dtype)
        # What a negative float gives as an unsigned integer is not defined.
        values = np.abs(random_array(rng, (7, 131), dtype))
        for target in ("float16", "int8", "uint8", "int32", "int64", "bool"):
            yield Example([values], {"dtype": target})


@register_kernel("checked_cast")
class CheckedCast(Movement):
    """`cast`, which is an error where the narrower of the two dtypes cannot hold the values.

    An infinity in a narrow float counts as a result that has overflowed.
    """

    dtypes = FLOATS
    cases = (Example([(7, 131)], {"dtype": "float16"}), Example([()], {"dtype": "float32"}))
    sized = tuple(Example([shape], {"dtype": "float32"}) for shape in BENCHMARK_SHAPES.values())

    def init(self, *, dtype: DTypeLike) -> None:
        self.dtype = as_dtype(dtype)

    def infer(self, x: Layout) -> Layout:
        return Layout.dense(x.shape, self.dtype)

    def check_values(self, *inputs: Array) -> None:
        (x,) = inputs
        if x.itemsize >= self.dtype.itemsize:
            check_fits(x, self.dtype)
        elif np.isinf(x).any():
            raise invalid_tensor(f"a result has overflowed {x.dtype}; scale its operands down")

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        move(x, out, **tiling)

    def reference(self, x: Array) -> Array:
        return x.astype(self.dtype.numpy)


def check_range(values: Array, dtype: DType) -> float:
    """Refuses finite values beyond the dtype's range. It gives the size of the largest."""
    ends = [values.min(initial=0).item(), values.max(initial=0).item()]
    if not np.isfinite(np.array(ends, float)).all():
        return check_range(values[np.isfinite(values)], dtype)
    for end in ends:
        if not holds(dtype, end):
            raise invalid_tensor(f"{dtype} cannot hold the value {end:.9g}")
    return float(max(map(abs, ends)))


def check_fits(values: Array, dtype: DType) -> None:
    """Also refuses floats that are all so small that the dtype has few bits left for them."""
    largest = check_range(values, dtype)
    if dtype.is_float and 0 < largest < dtype.finfo.smallest_normal:
        raise invalid_tensor(f"{dtype} cannot hold values that are all within {largest:.3g} of 0")


@register_kernel("format_cast")
class FormatCast(Movement):
    """Converts to `format`. Between NHWC and the other formats of images the axes move.

    Otherwise the shape stays. A plain tensor with four axes is taken to be NCHW.
    """

    keeps_axes, takes_blocked_images = False, True
    cases = (
        Example([(3, 37, 131)], {"format": "NZ"}),
        Example([(1, 1)], {"format": "NZ"}),
        Example([(0, 5)], {"format": "NZ"}),
        Example([(2, 3, 37, 41)], {"format": "NHWC"}),
        Example([(2, 3, 5, 7)], {"format": "NCHW"}),
        Example([(2, 37, 29, 31)], {"format": "NC1HWC0"}),
        Example([(19, 37, 3, 2)], {"format": "FRACTAL_Z"}),
    )
    sized = tuple(Example([shape], {"format": "NZ"}) for shape in BENCHMARK_SHAPES.values())

    def init(self, *, format: Format | str) -> None:
        self.format = as_format(format)

    def order(self, x: Layout | tk.View) -> Shape:
        if self.format is Format.NHWC and x.format is not Format.NHWC:
            return 0, 2, 3, 1
        if self.format.channel_axis == 1 and x.format is Format.NHWC:
            return 0, 3, 1, 2
        return tuple(range(x.ndim))

    def infer(self, x: Layout) -> Layout:
        self.format.check_shape(x.shape)
        return Layout.dense(tuple(x.shape[axis] for axis in self.order(x)), x.dtype, self.format)

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        move(x.permute(*self.order(x)), out, **tiling)

    def reference_for(self, inputs: Sequence[Layout]) -> Callable[..., Any]:
        return lambda x: x.transpose(self.order(inputs[0]))
