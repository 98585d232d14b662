"""Two-dimensional convolution."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, Format
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import FRACTAL_ROWS, Layout, Shape, round_up
from opbase.ops.blas.epilogue import Activation, Output
from opbase.ops.blas.gemm import Span, gemm
from opbase.ops.blas.policy import Policy, Problem
from opbase.ops.blas.template import FLOATS, CubeOperator, as_multiplied
from opbase.ops.nn.conv_kernels import as_filters, convolve, with_channels_last
from opbase.ops.nn.planes import blocks, tap, taps_in
from opbase.ops.nn.sliding import (
    Axes,
    Padding,
    Sizes,
    Sliding,
    check_images,
    padded,
    windows_of,
)
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel
from opbase.tile.checks.capacity import BufferOverflow

# The shapes of the input and the weight, and the attributes.
Case = tuple[Shape, Shape, Mapping[str, Any]]
_EXAMPLES: list[Case] = [
    ((1, 1, 1, 1), (1, 1, 1, 1), {}),
    ((0, 3, 5, 5), (2, 3, 3, 3), {}),
    ((2, 3, 37, 41), (19, 3, 7, 7), {"stride": 2, "padding": 3}),
    ((2, 67, 7, 11), (263, 67, 1, 1), {}),
    ((1, 74, 11, 13), (10, 37, 3, 2), {"groups": 2, "dilation": 2, "padding": (1, 0, 2, 3)}),
    ((2, 19, 17, 13), (19, 1, 3, 3), {"groups": 19, "padding": "same", "stride": 2}),
    ((1, 2, 3, 701), (3, 2, 2, 5), {"padding": 2, "stride": (1, 2)}),
    ((2, 6, 12, 15), (10, 3, 2, 3), {"stride": (2, 3), "groups": 2}),
    ((1, 2, 23, 29), (3, 2, 18, 21), {"padding": 1, "stride": (2, 3)}),
]
_BENCHMARKS: dict[str, Case] = {
    "small": ((1, 16, 16, 16), (16, 16, 3, 3), {"padding": 1}),
    "large": ((16, 128, 28, 28), (128, 128, 3, 3), {"padding": 1}),
    "ragged": ((3, 67, 53, 59), (101, 67, 3, 5), {"stride": 2, "padding": 1}),
}


class Convolution(CubeOperator):
    """What convolution and its gradients share.

    Images in NC1HWC0 and weights in FRACTAL_Z feed the cube as they lie. Plain ones are converted
    in stages of their own, as the vendor's TransData kernels do.
    """

    channels_first = takes_blocked_images = True
    fixed_keys: tuple[str, ...] = (
        "depth_a",
        "depth_b",
        "split",
        "swizzle",
        "l2",
        "realign",
        "split_k",
    )

    def set_up(
        self, stride: Sizes, padding: Padding, dilation: Sizes, groups: int, hf32: bool
    ) -> None:
        if type(groups) is not int or groups < 1:
            raise OpbaseError(f"{self.name}: groups must be a whole number above 0, not {groups!r}")
        self.sliding = Sliding(self.name, stride, padding, dilation)
        self.groups, self.hf32 = groups, hf32

    def output_shape(self, x: Shape, weight: Shape) -> Shape:
        if x[1] != weight[1] * self.groups or weight[0] % self.groups or not min(weight[:2]):
            raise invalid_tensor(
                f"{self.name}: an input of {list(x)} does not match a weight of {list(weight)} in "
                f"{self.groups} groups; a weight is [outputs, inputs / groups, height, width], and "
                "the groups must divide the outputs"
            )
        down, across = self.sliding.axes(x, weight)
        return x[0], weight[0], down.windows, across.windows

    def image_format(self, inputs: Sequence[Layout]) -> Format:
        return inputs[0].format

    def grouped(self, images: Any) -> Any:
        """A view or an array, with its channels split into groups."""
        batch, channels, *rest = images.shape
        return images.reshape(batch, self.groups, channels // self.groups, *rest)

    def reduction_length(self, *inputs: Array) -> int:
        return int(inputs[1].size // min(inputs[1].shape[:2]))

    def columns(self, x: Array, weight: Shape) -> Array:
        """For references: N × groups × (channels, taps) × pixels."""
        axes = self.sliding.axes(x.shape, weight)
        windows = windows_of(padded(as_multiplied(x, self.hf32), axes), axes)
        shape = (len(x), self.groups, prod(weight[1:]), axes[0].windows * axes[1].windows)
        return windows.transpose(0, 1, 4, 5, 2, 3).reshape(shape)

    def shrink_tiling(
        self, tiling: Tiling, given: Tiling, overflow: BufferOverflow
    ) -> Tiling | None:
        """A patch can be larger than the matrix that it unfolds to, as with a wide stride."""
        if overflow.space != "L1" or "l1" in given or "l0" in given:
            return super().shrink_tiling(tiling, given, overflow)
        l1 = list(tiling["l1"])
        axis = 2 if l1[2] > 2 * FRACTAL_ROWS else int(l1[1] > l1[0])
        l1[axis] = round_up(l1[axis] // 2, FRACTAL_ROWS * (2 if axis == 2 else 1))
        return {**tiling, "l1": tuple(l1), "l0": tuple(map(min, l1, tiling["l0"]))}

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [cls.example(*case) for case in _EXAMPLES]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: cls.example(*case) for label, case in _BENCHMARKS.items()}

    @classmethod
    def example(cls, x: Shape, weight: Shape, attrs: Mapping[str, Any]) -> Example:
        return Example([x, weight], attrs)


@register_kernel("conv2d")
class Conv2d(Convolution):
    """`activation(x ⋆ weight + bias)` on NCHW, NHWC or NC1HWC0 images, with `weight` as in PyTorch.

    `padding` is one number, two, [top, left, bottom, right], `same` or `valid`. A depthwise
    convolution of floats runs on the vector unit, and any other on the cube.
    """

    dtypes = (*FLOATS, tk.i8)

    def init(
        self,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        activation: str | None = None,
        hf32: bool = False,
    ) -> None:
        self.set_up(stride, padding, dilation, groups, hf32)
        self.activation = Activation(activation)

    def infer(self, x: Layout, weight: Layout, bias: Layout | None = None) -> Layout:
        check_images(self.name, x=x, weight=weight)
        dtype = self.result_dtype(x, weight, activation=self.activation)
        self.check_bias(bias, weight.shape[:1], x.dtype)
        return Layout.dense(self.output_shape(x.shape, weight.shape), dtype)

    def problem(self, x: Layout, weight: Layout, *bias: Layout) -> Problem:
        batch, features, height, width = self.output_shape(x.shape, weight.shape)
        taps = weight.shape[2] * weight.shape[3]
        return Problem(
            height * width, features // self.groups, weight.size // features, x.dtype,
            batch * self.groups, (taps == 1, True), bool(bias),
            taps=taps, width=width if taps > 1 else 1,
        )  # fmt: skip

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, weight, *rest, out = operands
        policy, axes = Policy(**tiling), self.sliding.axes(x.dims, weight.dims)
        features, channels, *kernel = weight.dims
        bias = rest[0].reshape(features) if rest else None
        taps = kernel[0] * kernel[1]
        relu, epilogue = self.activation.before(None)
        output = Output(None, epilogue, relu)
        if self.groups == features > 1 and channels == 1 and x.dtype.is_float and not self.hf32:
            self._depthwise(x, weight.reshape(features, -1), bias, out, axes, policy)
        elif self.groups == 1 and all(a.kernel == a.stride == 1 and not a.is_padded for a in axes):
            images, result = (view.reshape(*view.dims[:2], -1).T for view in (x, out))
            matrix = weight.reshape(features, -1)
            gemm(images, matrix.T, output._replace(view=result), policy, bias=bias, hf32=self.hf32)
        else:
            x, matrices = (
                with_channels_last(x),
                as_filters(weight).reshape(self.groups, -1, channels * taps),
            )

            def weights(
                group: tk.Int, inputs: Span, outputs: Span, part: Span, space: tk.Space
            ) -> tk.View:
                terms = (inputs[0] * taps + part[0], inputs[1] * part[1], 1)
                return tk.copy(matrices[group].T.window(terms, (*outputs, 1)), space)

            rows = None if bias is None else bias.reshape(self.groups, -1)
            convolve(
                self.grouped(x), weights, self.grouped(out), output, axes, policy,
                bias=rows, hf32=self.hf32,
            )  # fmt: skip

    def _depthwise(
        self,
        x: tk.View,
        matrix: tk.View,
        bias: tk.View | None,
        out: tk.View,
        axes: Axes,
        policy: Policy,
    ) -> None:
        for block in blocks(x, axes, policy.tile, policy.cores):
            total = block.full(0)
            for taps, box in block.parts():
                own = tk.copy(matrix.window((*block.planes, 1), (*taps, 1)), tk.UB(2))
                factors, patch = tk.transpose(tk.cast(own, tk.f32)), block.load(x, box, 0)
                for row, col in taps_in(box):
                    factor = factors[row * box.across.kernel + col]
                    tk.add(total, tap(patch, box, row, col) * factor, out=total)
            if bias is not None:
                shift = tk.copy(bias.window((*block.planes, 1)), tk.UB(2))
                tk.add(total, tk.cast(shift, tk.f32), out=total)
            block.store(self.activation.apply(total), out)

    def reference(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        matrices = as_multiplied(weight, self.hf32).reshape(self.groups, -1, weight[0].size)
        sums = matrices @ self.columns(x, weight.shape)
        result = sums.reshape(self.output_shape(x.shape, weight.shape))
        return self.activation.reference(
            result if bias is None else result + bias.reshape(-1, 1, 1)
        )

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield from super().examples(rng, dtype)
        if dtype.is_float:
            yield Example([(2, 6, 9, 9), (10, 3, 3, 3), (10,)], {"groups": 2, "activation": "silu"})
            yield Example([(2, 6, 9, 9), (6, 1, 3, 3), (6,)], {"groups": 6, "activation": "relu"})
