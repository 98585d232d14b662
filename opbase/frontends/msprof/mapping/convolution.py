"""Convolutions. The window follows from the sizes before and after it."""

from itertools import product
from math import isqrt, prod
from typing import Any

from opbase.core.dtypes import Format
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.frontends.msprof.mapping.rules import Call, call, rule
from opbase.frontends.msprof.rows import Row, Slot

_SMALL_IMAGE, _LONG_SUM = 1024, 768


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
    """FRACTAL_Z is (C1·kh·kw, N1, 16, C0), where N1 counts the filters of one group.

    Narrow groups are joined until they fill a fractal, with zeros between them, so a depthwise
    convolution runs on the cube in groups of 16. C1HWNCoC0 is an older form of that.
    """
    if len(slot.shape) == 6:
        blocks, height, width, _, filters, block = slot.shape
        return Layout.dense((blocks * filters, block, height, width), slot.dtype, Format.FRACTAL_Z)
    if not slot.format.startswith("FRACTAL_Z"):
        return slot.layout
    taps = max(slot.shape[0] * slot.shape[-1] // x.shape[1], 1)
    height = isqrt(taps) if isqrt(taps) ** 2 == taps else 1
    groups = max(y.shape[1] // prod(slot.shape[1:3]), 1)
    shape = (y.shape[1], x.shape[1] // groups, height, taps // height)
    return Layout.dense(shape, slot.dtype, Format.FRACTAL_Z)


def stride_and_padding(before: int, after: int, window: int) -> tuple[int, int]:
    nearest = sorted(range(1, 65), key=lambda stride: abs(stride - before / after))
    for stride, padding in product(nearest, range(window // 2 + 1)):
        if (before + 2 * padding - window) // stride + 1 == after:
            return stride, padding
    raise OpbaseError(f"no window of {window} takes {before} positions to {after}")


def geometry_of(x: Layout, w: Layout, y: Layout) -> dict[str, Any]:
    sides = [stride_and_padding(x.shape[n], y.shape[n], w.shape[n]) for n in (2, 3)]
    stride, padding = zip(*sides, strict=True)
    return {"stride": stride, "padding": padding, "groups": x.shape[1] // w.shape[1]}


@rule("Conv2D DepthwiseConv2D DepthwiseConv2dNative")
def _convolution(row: Row) -> Call:
    x = image_of(row.input(0))
    if not row.output().shape:
        attrs = {key: row.attr(key, key + "s") for key in ("stride", "padding", "dilation")}
        return call("conv2d", x, row.input(1).layout, **attrs, groups=row.attr("groups"))
    y = image_of(row.output())
    w = filters_of(row.input(1), x, y)
    bias = [row.input(0).shaped(y.shape[1])] if row.input(2).shape else []
    found = call("conv2d", x, w, *bias, **geometry_of(x, w, y), hf32=row.hf32)
    return _by_images(found, y, w)


def _by_images(found: Call, result: Layout, w: Layout) -> Call:
    """Block counts show whole images to a core, unless they are large and the sums short."""
    is_large = prod(result.shape[2:]) > _SMALL_IMAGE and prod(w.shape[1:]) < _LONG_SUM
    return found if is_large else found._replace(blocks=result.shape[0])


@rule("Conv2DBackpropInput Conv2DTranspose Deconvolution")
@rule("DepthwiseConv2DBackpropInput DepthwiseConv2dNativeBackpropInput")
def _input_gradient(row: Row) -> Call:
    filters, grad = [slot for slot in row.inputs if len(slot.shape) > 1][:2]
    # MindSpore has the gradient first.
    if grad.format.startswith(("FRACTAL", "C1HWN")) or len(filters.shape) == 5:
        filters, grad = grad, filters
    x, y = image_of(row.output()), image_of(grad)
    w = filters_of(filters, x, y)
    geometry = geometry_of(x, w, y)
    found = call("conv2d_grad_input", y, w, input_size=x.shape, **geometry, hf32=row.hf32)
    return _by_images(found, x, w)


@rule("Conv2DBackpropFilter DepthwiseConv2DBackpropFilter DepthwiseConv2dNativeBackpropFilter")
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
