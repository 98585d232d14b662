"""Convolution and pooling. The kernels have two spatial axes.

One runs as two, the first of size 1. Of three, the first joins the batch, and its taps channels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opbase.core.errors import invalid_tensor
from opbase.core.layout import Shape
from opbase.ops.decompositions.calls import launch, launch_all, moved, reshaped
from opbase.ops.decompositions.indexing import padded
from opbase.ops.decompositions.matmuls import on_cube
from opbase.ops.decompositions.resampling import resampled, resampled_grad
from opbase.runtime.memory.tensor import Tensor


class Window(NamedTuple):
    """A number for each spatial axis."""

    stride: Sequence[int]
    dilation: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]

    @property
    def attrs(self) -> dict[str, Any]:
        padding = _two(self.before, 0) + _two(self.after, 0)
        return {"stride": _two(self.stride), "dilation": _two(self.dilation), "padding": padding}


def _two(sizes: Sequence[int], first: int = 1) -> Shape:
    return (first, *sizes)[-2:]


def _planar(x: Tensor) -> Tensor:
    if x.ndim not in (3, 4):
        raise invalid_tensor(f"it has {x.ndim - 2} spatial axes, and only 1 or 2 are supported")
    return x if x.ndim == 4 else reshaped(x, (*x.shape[:2], 1, x.shape[2]))


def _like(x: Tensor, y: Tensor) -> Tensor:
    return y if x.ndim == 4 else y[:, :, 0]


class _Depth:
    """The first of three spatial axes, whose windows are laid out as images of their own."""

    def __init__(self, size: int, taps: int, window: Window) -> None:
        stride, dilation, before, after = (each[0] for each in window)
        self.size, self.widths, self.taps = size, (before, after), taps
        self.count = (before + size + after - (taps - 1) * dilation - 1) // stride + 1
        if self.count < 1:
            raise invalid_tensor(f"a kernel of {taps} does not fit a depth of {size}")
        self.planes = (np.arange(self.count)[:, None] * stride + np.arange(taps) * dilation).ravel()
        self.rest = Window(*[each[1:] for each in window])

    def unfolded(self, x: Tensor) -> Tensor:
        """[N, C, D, H, W] as [N·windows, C·taps, H, W]."""
        x = padded(x, [(0, 0), (0, 0), self.widths, (0, 0), (0, 0)])
        if not np.array_equal(self.planes, range(x.shape[2])):
            x = resampled(x, {2: self.planes})
        (n, c), plane = x.shape[:2], x.shape[3:]
        x = moved(reshaped(x, (n, c, self.count, self.taps, *plane)), [2], 1)
        return reshaped(x, (n * self.count, c * self.taps, *plane))

    def folded(self, grad: Tensor) -> Tensor:
        """The gradient of `unfolded`."""
        n, c, plane = grad.shape[0] // self.count, grad.shape[1] // self.taps, grad.shape[2:]
        grad = moved(reshaped(grad, (n, self.count, c, self.taps, *plane)), [1], 2)
        grad = reshaped(grad, (n, c, self.planes.size, *plane))
        whole = resampled_grad(grad, (n, c, self.size + sum(self.widths), *plane), {2: self.planes})
        return whole[:, :, self.widths[0] :][:, :, : self.size]


def _joined(x: Tensor, axis: int) -> Tensor:
    """That axis and the next as one."""
    return reshaped(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, hf32: bool = False
) -> Tensor:
    if x.ndim == 5:
        depth = _Depth(x.shape[2], weight.shape[2], window)
        y = conv(depth.unfolded(x), _joined(weight, 1), bias, depth.rest, groups, hf32)
        return launch("copy", moved(reshaped(y, (x.shape[0], depth.count, *y.shape[1:])), [1], 2))
    y = on_cube(
        "conv2d", _planar(x), _planar(weight), bias, groups=groups, **window.attrs, hf32=hf32
    )
    return _like(x, y)


def conv_grad_input(
    grad_out: Tensor,
    weight: Tensor,
    size: Sequence[int],
    window: Window,
    groups: int,
    hf32: bool = False,
) -> Tensor:
    """`size` is that of the input's spatial axes."""
    if grad_out.ndim == 5:
        depth = _Depth(size[0], weight.shape[2], window)
        if depth.count != grad_out.shape[2]:
            raise invalid_tensor(f"a depth of {size[0]} does not give {list(grad_out.shape)}")
        images, filters = _joined(moved(grad_out, [2], 1), 0), _joined(weight, 1)
        return depth.folded(conv_grad_input(images, filters, size[1:], depth.rest, groups, hf32))
    operands, attrs = map(_planar, (grad_out, weight)), {"input_size": _two(size), "groups": groups}
    return _like(
        grad_out, on_cube("conv2d_grad_input", *operands, **attrs, **window.attrs, hf32=hf32)
    )


def conv_grad_weight(
    x: Tensor,
    grad_out: Tensor,
    kernel: Sequence[int],
    window: Window,
    groups: int,
    hf32: bool = False,
) -> Tensor:
    if x.ndim == 5:
        depth, images = _Depth(x.shape[2], kernel[0], window), _joined(moved(grad_out, [2], 1), 0)
        y = conv_grad_weight(depth.unfolded(x), images, kernel[1:], depth.rest, groups, hf32)
        return reshaped(y, (y.shape[0], x.shape[1] // groups, *kernel))
    operands, attrs = map(_planar, (x, grad_out)), {"kernel_size": _two(kernel), "groups": groups}
    return _like(x, on_cube("conv2d_grad_weight", *operands, **attrs, **window.attrs, hf32=hf32))


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    output_padding: Sequence[int],
    hf32: bool = False,
) -> Tensor:
    axes = zip(x.shape[2:], weight.shape[2:], *window, output_padding, strict=True)
    size = [
        (count - 1) * stride + (taps - 1) * dilation + 1 + extra - before - after
        for count, taps, stride, dilation, before, after, extra in axes
    ]
    y = conv_grad_input(x, weight, size, window, groups, hf32)
    return y if bias is None else launch("add", y, reshaped(bias, (-1, *[1] * len(size))))


def pool(name: str, x: Tensor, kernel: Sequence[int], window: Window, **attrs: Any) -> list[Tensor]:
    """The results of one of the pooling operators."""
    results = launch_all(name, _planar(x), kernel_size=_two(kernel), **window.attrs, **attrs)
    return [_like(x, y) for y in results]
