"""Pooling over the height and width of images."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.nn.planes import PlaneBlock, blocks, inside, tap, taps_in
from opbase.ops.nn.sliding import (
    Axes,
    Padding,
    Sizes,
    Sliding,
    check_images,
    has_channels_last,
    padded,
    pair,
    windows_of,
)
from opbase.ops.templates.compose import inline
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import register_kernel

_HALVING = {"kernel_size": 3, "stride": 2, "padding": 1}
_EXAMPLES: list[tuple[Shape, dict[str, Any]]] = [
    ((1, 1, 1, 1), {"kernel_size": 1}),
    ((0, 3, 4, 4), {"kernel_size": 2}),
    ((2, 19, 23, 29), _HALVING),
    ((3, 5, 7, 7), {"kernel_size": 7}),
    ((1, 3, 11, 13), {"kernel_size": (2, 3), "stride": 2, "dilation": 2, "ceil_mode": True}),
    ((1, 2, 3, 2003), {"kernel_size": 3, "stride": 1, "padding": (1, 0, 0, 1)}),
]
_BENCHMARKS = {"small": (1, 16, 16, 16), "large": (8, 64, 112, 112), "ragged": (3, 67, 53, 59)}


class Pooling(Operator):
    channels_first = takes_blocked_images = True

    def init(
        self,
        *,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel = pair(self.name, "kernel_size", kernel_size)
        steps = kernel_size if stride is None else stride
        self.sliding = Sliding(self.name, steps, padding, dilation, ceil_mode)

    def axes(self, shape: Shape) -> Axes:
        return self.sliding.axes(shape, self.kernel)

    def pooled(self, x: Layout) -> Layout:
        check_images(self.name, x=x)
        if x.dtype not in (*self.dtypes, tk.i8, tk.u8):
            raise invalid_tensor(f"{self.name} does not take {x.dtype}; add a cast to float32")
        down, across = self.axes(x.shape)
        return Layout.dense((*x.shape[:2], down.windows, across.windows), x.dtype)

    def covers(self, shape: Shape) -> bool:
        """Whether the window is the whole image, which makes this a plain reduction."""
        return all(
            a.kernel == a.size == a.reach(a.windows) and not a.before for a in self.axes(shape)
        )

    def reduction_length(self, *inputs: Array) -> int:
        return self.kernel[0] * self.kernel[1]

    def tiling_space(self, chip: Chip, inputs: Sequence[Layout]) -> Mapping[str, Sequence[Any]]:
        return {"tile": [2048, 4096, 6144, 8192, 12288]}

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [cls.example(shape, attrs) for shape, attrs in _EXAMPLES]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: cls.example(shape, _HALVING) for label, shape in _BENCHMARKS.items()}

    @classmethod
    def example(cls, shape: Shape, attrs: Mapping[str, Any]) -> Example:
        return Example([shape], attrs)


@register_kernel("max_pool2d")
class MaxPool2d(Pooling):
    """The largest value in each window. `stride` is `kernel_size` unless given.

    `padding` is one number, two, [top, left, bottom, right], `same` or `valid`.
    """

    def infer(self, x: Layout) -> Layout:
        return self.pooled(x)

    def compute(
        self, x: tk.View, out: tk.View, *, tile: int = 8192, cores: int | None = None
    ) -> None:
        if self.covers(x.dims) and not x.format.is_blocked:
            inline("max", [x], [out], {"cores": cores}, axis=(2, 3), keepdims=True)
            return
        x, out = as_one_image(x, out)
        for block in blocks(x, self.axes(x.dims), tile, cores):
            largest = block.full(-np.inf)
            for seen in block.taps(x, -np.inf):
                tk.maximum(largest, seen, out=largest)
            block.store(largest, out)

    def reference(self, x: Array) -> Array:
        axes = self.axes(x.shape)
        wide = x if x.dtype.kind == "f" else x.astype(np.float32)
        return np.asarray(windows_of(padded(wide, axes, -np.inf), axes).max((4, 5)))


@register_kernel("avg_pool2d")
class AvgPool2d(Pooling):
    """The mean of each window. Padding counts as zeros unless `count_include_pad` is false."""

    def init(
        self,
        *,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().init(
            kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation,
            ceil_mode=ceil_mode,
        )  # fmt: skip
        self.count_include_pad = count_include_pad

    def infer(self, x: Layout) -> Layout:
        if not x.dtype.is_float:
            raise invalid_tensor(f"avg_pool2d does not take {x.dtype}; add a cast to float32")
        return self.pooled(x)

    def counted(self, axes: Axes) -> Axes:
        """The axes of an image that has a one wherever the divisor counts an element."""
        down, across = (
            a._replace(size=a.before + a.size + a.after, before=0) if self.count_include_pad else a
            for a in axes
        )
        return down, across

    def compute(
        self, x: tk.View, out: tk.View, *, tile: int = 8192, cores: int | None = None
    ) -> None:
        if self.covers(x.dims) and not x.format.is_blocked:
            inline("mean", [x], [out], {"cores": cores}, axis=(2, 3), keepdims=True)
            return
        axes = self.axes(x.dims)
        counted = self.counted(axes)
        x, out = as_one_image(x, out)
        for block in blocks(x, axes, tile, cores):
            total = block.full(0)
            for seen in block.taps(x, 0):
                tk.add(total, seen, out=total)
            if any(axis.is_padded for axis in counted):
                mean = total / counts_in(block._replace(boxes=block.boxes.over(counted)))
            else:
                mean = total * (1 / (self.kernel[0] * self.kernel[1]))
            block.store(mean, out)

    def reference(self, x: Array) -> Array:
        axes = self.axes(x.shape)
        counted = self.counted(axes)
        ones = padded(np.ones((1, 1, counted[0].size, counted[1].size), x.dtype), counted)
        totals = windows_of(padded(x, axes), axes).sum((4, 5))
        return np.asarray(totals / windows_of(ones, counted).sum((4, 5)))

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield from super().examples(rng, dtype)
        yield Example([(2, 5, 11, 13)], {**_HALVING, "count_include_pad": False})
        yield Example([(1, 3, 67, 71)], {"kernel_size": 61, "stride": 3})


def as_one_image(*tensors: tk.View) -> Sequence[tk.View]:
    """Images that lie by planes join, so that a block can take the planes of several."""
    if any(has_channels_last(images) or images.format.is_blocked for images in tensors):
        return tensors
    return [images.reshape(1, -1, *images.dims[2:]) for images in tensors]


def counts_in(block: PlaneBlock) -> tk.View:
    """How many elements of each window lie in the image."""
    counts = block.full(0)
    for _, box in block.parts():
        ones = block.filled_patch(box, 0)
        tk.fill(inside(ones, box), 1)
        for row, col in taps_in(box):
            tk.add(counts, tap(ones, box, row, col), out=counts)
    return counts
