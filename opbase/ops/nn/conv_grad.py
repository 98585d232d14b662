"""The gradients of two-dimensional convolution."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, Format
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape, round_up
from opbase.ops.blas.epilogue import Epilogue, Output
from opbase.ops.blas.gemm import Span, gemm
from opbase.ops.blas.policy import Policy, Problem
from opbase.ops.blas.template import as_multiplied
from opbase.ops.nn.conv import Conv2d, Convolution
from opbase.ops.nn.conv_kernels import as_filters, convolve, weight_gradient, with_channels_last
from opbase.ops.nn.sliding import Padding, Sizes, check_images, padded, pair, unpadded, windows_of
from opbase.ops.templates.compose import inline
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

# The fewest parts are taken that keep the cores nearly as busy as any number does.
_NEARLY = 0.8
# Up to this many, multiplying zeros costs about as much as a stage that puts patches in place.
_FEW_TAPS = 4


class ConvolutionGrad(Convolution):
    def check_grad(self, grad_out: Layout, x: Shape, weight: Shape) -> None:
        if not grad_out.dtype.is_float:
            raise invalid_tensor(f"{self.name} takes floats, not {grad_out.dtype}; add a cast")
        if grad_out.shape != (shape := self.output_shape(x, weight)):
            raise invalid_tensor(
                f"{self.name}: an input of {list(x)} and a weight of {list(weight)} need grad_out "
                f"of shape {list(shape)}, not {list(grad_out.shape)}"
            )


@register_kernel("conv2d_grad_input")
class Conv2dGradInput(ConvolutionGrad):
    """The gradient of `conv2d` for its input, which is also a transposed convolution.

    `input_size` is that input's shape, or its height and width.
    """

    def init(
        self,
        *,
        input_size: Sequence[int],
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        hf32: bool = False,
    ) -> None:
        if not isinstance(input_size, tuple | list) or len(input_size) not in (2, 4):
            raise OpbaseError(
                f"{self.name}: input_size is [N, C, H, W] or [H, W], not {input_size!r}"
            )
        self.set_up(stride, padding, dilation, groups, hf32)
        self.size = (*input_size[:-2], *pair(self.name, "input_size", input_size[-2:]))

    def input_shape(self, grad_out: Shape, weight: Shape) -> Shape:
        return (grad_out[0], weight[1] * self.groups, *self.size)[-4:]

    def infer(self, grad_out: Layout, weight: Layout) -> Layout:
        check_images(self.name, grad_out=grad_out, weight=weight)
        shape = self.input_shape(grad_out.shape, weight.shape)
        self.check_grad(grad_out, shape, weight.shape)
        return Layout.dense(shape, self.result_dtype(grad_out, weight))

    def has_disjoint_windows(self, weight: Shape) -> bool:
        """Whether strided windows cover the image exactly once, as in a patch embedding."""
        return weight[2] * weight[3] > _FEW_TAPS and all(
            a.kernel == a.stride == a.reach(1) and a.size == a.reach(a.windows) and not a.before
            for a in self.sliding.axes(self.size, weight)
        )

    def problem(self, grad_out: Layout, weight: Layout) -> Problem:
        features, channels, height, width = weight.shape
        if self.has_disjoint_windows(weight.shape):
            return Problem(
                channels * height * width, prod(grad_out.shape[2:]), features // self.groups,
                weight.dtype, grad_out.shape[0] * self.groups, (True, False),
            )  # fmt: skip
        return Problem(
            self.size[-2] * self.size[-1], channels, features // self.groups * height * width,
            weight.dtype, grad_out.shape[0] * self.groups, taps=height * width, width=self.size[-1],
        )  # fmt: skip

    def epilogue(self, images: Sequence[tk.View]) -> Epilogue | None:
        """For a subclass with further inputs, which have the result's shape."""
        return None

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        grad_out, weight, *images, out = operands
        if self.has_disjoint_windows(weight.dims):
            self._col2im(grad_out, weight, out, Policy(**tiling))
            return
        down, across = self.sliding.axes(out.dims, weight.dims)
        taps = down.kernel * across.kernel
        grad_out = with_channels_last(grad_out)
        matrices = as_filters(weight).reshape(self.groups, weight.dims[0] // self.groups, -1)

        def weights(
            group: tk.Int, features: Span, channels: Span, part: Span, space: tk.Space
        ) -> tk.View:
            if part[1] != taps:
                # The kernel is flipped, so its parts count from the end.
                own, first = matrices[group, features[0]].reshape(-1, taps), taps - sum(part)
                return tk.copy(own.T.window((first, part[1], 1), (*channels, 1)), space)
            terms = (channels[0] * taps, channels[1] * taps, 1)
            tile = tk.copy(matrices[group].window((*features, 1), terms), space)
            by_tap = tile.reshape(features[1], channels[1], taps).permute(0, 2, 1)
            return by_tap.reshape(features[1] * taps, channels[1]) if taps > 1 else tile

        convolve(
            self.grouped(grad_out), weights, self.grouped(out), Output(None, self.epilogue(images)),
            (down.reversed(), across.reversed()), Policy(**tiling), flip=True, hf32=self.hf32,
        )  # fmt: skip

    def _col2im(self, grad_out: tk.View, weight: tk.View, out: tk.View, policy: Policy) -> None:
        """One matmul gives every patch, with no zeros to multiply. A copy puts each in place."""
        (batch, features, rows, cols), kernel = grad_out.dims, weight.dims[2:]
        matrices = weight.reshape(self.groups, features // self.groups, -1).T
        grads = grad_out.reshape(batch, self.groups, -1, rows * cols)
        patches = tk.scratch((batch, self.groups, matrices.dims[1], rows * cols), out.dtype)
        gemm(matrices, grads, Output(patches), policy, hf32=self.hf32)
        source = patches.reshape(batch, -1, *kernel, rows, cols).permute(0, 1, 4, 2, 5, 3)
        inline("copy", [source], [out.reshape(*source.dims)])

    def reference(self, grad_out: Array, weight: Array) -> Array:
        shape = self.input_shape(grad_out.shape, weight.shape)
        axes, pixels = self.sliding.axes(shape, weight.shape), grad_out.shape[2:]
        matrices = as_multiplied(weight, self.hf32).reshape(self.groups, -1, weight[0].size)
        grads = self.grouped(as_multiplied(grad_out, self.hf32))
        columns = matrices.mT @ grads.reshape(*grads.shape[:3], pixels[0] * pixels[1])
        by_tap = columns.reshape(*shape[:2], *weight.shape[2:], *pixels)
        images = padded(np.zeros(shape, columns.dtype), axes)
        for row, col in np.ndindex(weight.shape[2:]):
            windows_of(images, axes)[..., row, col] += by_tap[:, :, row, col]
        return unpadded(images, axes)

    def unspecified(self, expected: Array, *inputs: Array) -> Array:
        """A weight that is not finite also meets the zeros around the gradients."""
        non_finite = ~np.isfinite(inputs[1].reshape(self.groups, -1, *inputs[1].shape[1:]))
        return np.asarray(non_finite.any((1, 3, 4)).reshape(-1, 1, 1))

    @classmethod
    def example(cls, x: Shape, weight: Shape, attrs: Mapping[str, Any]) -> Example:
        return Example(
            [Conv2d(**attrs).output_shape(x, weight), weight], {**attrs, "input_size": x}
        )


@register_kernel("conv2d_grad_weight")
class Conv2dGradWeight(ConvolutionGrad):
    """The gradient of `conv2d` for its weight."""

    fixed_keys = tuple(key for key in Convolution.fixed_keys if key != "split_k")

    def init(
        self,
        *,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        hf32: bool = False,
    ) -> None:
        self.set_up(stride, padding, dilation, groups, hf32)
        self.kernel = pair(self.name, "kernel_size", kernel_size)

    def image_format(self, inputs: Sequence[Layout]) -> Format:
        return Format.FRACTAL_Z if inputs[0].format is Format.NC1HWC0 else Format.ND

    def weight_shape(self, x: Shape, grad_out: Shape) -> Shape:
        return grad_out[1], x[1] // self.groups, *self.kernel

    def infer(self, x: Layout, grad_out: Layout) -> Layout:
        check_images(self.name, x=x, grad_out=grad_out)
        shape = self.weight_shape(x.shape, grad_out.shape)
        self.check_grad(grad_out, x.shape, shape)
        return Layout.dense(shape, self.result_dtype(x, grad_out))

    def problem(self, x: Layout, grad_out: Layout) -> Problem:
        features, channels, height, width = self.weight_shape(x.shape, grad_out.shape)
        pixels = grad_out.size // features
        return Problem(
            features // self.groups, channels * height * width, pixels, x.dtype, self.groups
        )

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        """The output is small and the sum is long, so the cores share the images."""
        if "split_k" not in given:
            rows, cols, _ = Policy().l1
            tiles = self.problem(*inputs).tiles(rows, cols)
            splits = range(1, max(min(chip.cores, inputs[0].shape[0]), 1) + 1)
            busy = [tiles * parts / round_up(tiles * parts, chip.cores) for parts in splits]
            enough = next(
                n for n, share in zip(splits, busy, strict=True) if share >= _NEARLY * max(busy)
            )
            given = {**given, "split_k": enough}
        return super().choose_tiling(chip, inputs, given)

    def compute(self, x: tk.View, grad_out: tk.View, out: tk.View, **tiling: Any) -> None:
        if not x.size:
            inline("fill", [], [out], shape=out.dims, dtype=out.dtype, value=0)
            return
        axes = self.sliding.axes(x.dims, self.kernel)
        images, grads = self.grouped(with_channels_last(x)), self.grouped(grad_out)
        weight_gradient(images, grads, out, axes, Policy(**tiling), self.hf32)

    def reduction_length(self, *inputs: Array) -> int:
        return inputs[1][:, 0].size

    def reference(self, x: Array, grad_out: Array) -> Array:
        shape = self.weight_shape(x.shape, grad_out.shape)
        columns, grads = self.columns(x, shape), self.grouped(as_multiplied(grad_out, self.hf32))
        by_image = grads.reshape(*grads.shape[:3], columns.shape[3]) @ columns.mT
        return np.asarray(by_image.sum(0).reshape(shape))

    @classmethod
    def example(cls, x: Shape, weight: Shape, attrs: Mapping[str, Any]) -> Example:
        grad_out = Conv2d(**attrs).output_shape(x, weight)
        return Example([x, grad_out], {**attrs, "kernel_size": weight[2:]})
