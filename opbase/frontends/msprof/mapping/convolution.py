"""Convolutions and pooling. The window follows from the sizes before and after it."""

from itertools import product
from math import isqrt, prod
from typing import Any

from opbase.core.dtypes import Format
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.frontends.msprof.mapping.rules import Call, call, rule
from opbase.frontends.msprof.rows import Row, Slot


def image_of(slot: Slot) -> Layout:
    """With the shape of NCHW, in the format that it has. NC1HWC0 counts its padded channels."""
    if len(slot.shape) == 5:
        batch, blocks, height, width, block = slot.shape
        return Layout.dense((batch, blocks * block, height, width), slot.dtype, Format.NC1HWC0)
    if slot.format != "NHWC":
        return slot.layout
    batch, height, width, channels = slot.shape
    strides = (height * width * channels, 1, width * channels, channels)
    return Layout((batch, channels, height, width), slot.dtype, strides)


def filters_of(slot: Slot, x: Layout, y: Layout) -> Layout:
    """FRACTAL_Z is (C1·kh·kw, N1, 16, C0)."""
    if not slot.format.startswith("FRACTAL_Z"):
        return slot.layout
    taps = max(slot.shape[0] * slot.shape[-1] // x.shape[1], 1)
    height = isqrt(taps) if isqrt(taps) ** 2 == taps else 1
    depthwise = slot.shape[1] == 1 and y.shape[1] == x.shape[1] > slot.shape[2]
    shape = (y.shape[1], 1 if depthwise else x.shape[1], height, taps // height)
    return Layout.dense(shape, slot.dtype, Format.ND if depthwise else Format.FRACTAL_Z)


def _stride_and_padding(before: int, after: int, window: int) -> tuple[int, int]:
    nearest = sorted(range(1, 65), key=lambda stride: abs(stride - before / after))
    for stride, padding in product(nearest, range(window // 2 + 1)):
        if (before + 2 * padding - window) // stride + 1 == after:
            return stride, padding
    raise OpbaseError(f"no window of {window} takes {before} positions to {after}")


def geometry_of(x: Layout, w: Layout, y: Layout) -> dict[str, Any]:
    sides = [_stride_and_padding(x.shape[n], y.shape[n], w.shape[n]) for n in (2, 3)]
    stride, padding = zip(*sides, strict=True)
    return {"stride": stride, "padding": padding, "groups": x.shape[1] // w.shape[1]}


@rule("Conv2D DepthwiseConv2D")
def _convolution(row: Row) -> Call:
    x = image_of(row.input(0))
    if not row.output().shape:
        attrs = {key: row.attr(key, key + "s") for key in ("stride", "padding", "dilation")}
        return call("conv2d", x, row.input(1).layout, **attrs, groups=row.attr("groups"))
    y = image_of(row.output())
    w = filters_of(row.input(1), x, y)
    bias = [row.input(0).shaped(y.shape[1])] if row.input(2).shape else []
    found = call("conv2d", x, w, *bias, **geometry_of(x, w, y), hf32=row.hf32)
    return found._replace(blocks=x.shape[0])  # its block counts show whole images to a core


@rule("Conv2DBackpropInput DepthwiseConv2DBackpropInput Conv2DTranspose Deconvolution")
def _input_gradient(row: Row) -> Call:
    filters, grad = [slot for slot in row.inputs if len(slot.shape) > 1][:2]
    # MindSpore has the gradient first.
    if grad.format.startswith("FRACTAL") or len(filters.shape) > len(grad.shape):
        filters, grad = grad, filters
    x, y = image_of(row.output()), image_of(grad)
    w = filters_of(filters, x, y)
    return call(
        "conv2d_grad_input", y, w, input_size=x.shape, **geometry_of(x, w, y), hf32=row.hf32
    )


@rule("Conv2DBackpropFilter DepthwiseConv2DBackpropFilter")
def _weight_gradient(row: Row) -> Call:
    x, y = [image_of(slot) for slot in row.inputs if len(slot.shape) > 1][:2]
    if _has_gradient_first(x, y, row.output()):
        x, y = y, x
    w = filters_of(row.output(), x, y)
    return call(
        "conv2d_grad_weight", x, y, kernel_size=w.shape[2:], **geometry_of(x, w, y), hf32=row.hf32
    )


def _has_gradient_first(first: Layout, second: Layout, filters: Slot) -> bool:
    """MindSpore has that order. The image is the larger; the gradient has a channel a filter."""
    if first.shape[2:] != second.shape[2:]:
        return first.shape[2:] < second.shape[2:]
    count = prod(filters.shape[1:3]) if filters.format == "FRACTAL_Z" else filters.shape[0]
    return first.shape[1] == count != second.shape[1]


@rule("MaxPool AvgPool", like="MaxPoolWithArgmax")
def _pooling(row: Row) -> Call:
    x = image_of(row.input(0))
    operator = "max_pool2d" if row.op_type.lower().startswith("max") else "avg_pool2d"
    pooled = call(operator, x, **_pooling_window(x, image_of(row.output())))
    # The kernel that also saves where each maximum was goes a few output rows at a time.
    return pooled.tiled(tile=1024) if "argmax" in row.op_type.lower() else pooled


@rule("MaxPoolGradWithArgmax MaxPoolGrad")
def _pooling_grad(row: Row) -> Call:
    x, grad_out = image_of(row.input(0)), image_of(row.input(1))
    return call("max_pool2d_grad", x, grad_out, **_pooling_window(x, grad_out))


@rule("AvgPoolGrad AvgPoolV2Grad")
def _average_pooling_grad(row: Row) -> Call:
    x = image_of(row.output())
    grad_out = image_of(min((s for s in row.inputs if len(s.shape) > 3), key=lambda s: s.size))
    return call("avg_pool2d_grad", grad_out, input_size=x.shape[2:], **_pooling_window(x, grad_out))


def _pooling_window(x: Layout, y: Layout) -> dict[str, Any]:
    strides = [max(before // after, 1) for before, after in zip(x.shape, y.shape, strict=True)]
    windows = [x.shape[n] - (y.shape[n] - 1) * strides[n] for n in (2, 3)]
    return {"kernel_size": windows, "stride": strides[2:]}
