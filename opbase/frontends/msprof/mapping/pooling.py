"""Pooling. The window follows from the sizes before and after it, or from the saved mask."""

from collections.abc import Sequence
from math import isqrt
from typing import Any

import opbase.tile as tk
from opbase.core.layout import Layout
from opbase.frontends.msprof.mapping.convolution import image_of, stride_and_padding
from opbase.frontends.msprof.mapping.rules import Call, call, rule
from opbase.frontends.msprof.rows import Row, Slot
from opbase.ops.nn.planes import PlaneBlock, blocks, tap, taps_in
from opbase.ops.nn.pooling import Pooling, as_one_image
from opbase.ops.training.pooling import MaxPool2dWithIndices


class _MaxPoolWithTaps(MaxPool2dWithIndices):
    """The vendor saves which tap of each window won, and not its place in the image."""

    def infer(self, x: Layout) -> Sequence[Layout]:
        return [self.pooled(x)._replace(format=x.format)] * 2

    def saved(self, block: PlaneBlock, taps: tk.View) -> tk.View:
        return taps


class _MaxPoolGradFromTaps(Pooling):
    """For an image like `x`, which it does not read."""

    name = "max_pool2d_grad"

    def infer(self, x: Layout, grad_out: Layout, taps: Layout) -> Layout:
        return x

    def compute(self, *operands: tk.View, tile: int = 16384) -> None:
        x, grad_out, taps, out = as_one_image(*operands)
        for block in blocks(x, self.axes(x.dims), tile, None):
            grad, winner = block.load_outputs(grad_out), block.load_outputs(taps)
            for (first, _), box in block.parts():
                grads = block.filled_patch(box, 0)
                for row, col in taps_in(box):
                    wins = tk.equal(winner, first + row * box.across.kernel + col)
                    tk.add(sums := tap(grads, box, row, col), tk.where(wins, grad, 0), out=sums)
                block.add_patch(grads, box, out)


def _window(x: Layout, y: Layout, mask: Slot = Slot()) -> dict[str, Any]:  # noqa: B008
    """The third axis of a mask of bits counts the taps."""
    side = isqrt(mask.shape[2]) if len(mask.shape) > 4 and mask.shape != y.shape else 0
    if side > 1 and side**2 == mask.shape[2]:
        sides = [stride_and_padding(x.shape[n], y.shape[n], side) for n in (2, 3)]
        stride, padding = zip(*sides, strict=True)
        return {"kernel_size": (side, side), "stride": stride, "padding": padding}
    strides = [max(x.shape[n] // y.shape[n], 1) for n in (2, 3)]
    windows = [x.shape[n] - (y.shape[n] - 1) * strides[n - 2] for n in (2, 3)]
    return {"kernel_size": windows, "stride": strides}


def _row_by_row(found: Call, x: Slot, window: dict[str, Any]) -> Call:
    """In float32 the measured time goes by the output rows of each block of channels."""
    width = image_of(x).shape[3] + 2 * window.get("padding", (0, 0))[1]
    tile = window["kernel_size"][0] * width * x.shape[-1]
    return found.tiled(tile=tile) if len(x.shape) == 5 and x.dtype is tk.f32 else found


@rule("MaxPool AvgPool AdaptiveAvgPool2d")
def _pooling(row: Row) -> Call:
    x = image_of(row.input(0))
    operator = "max_pool2d" if row.op_type.lower().startswith("max") else "avg_pool2d"
    return call(operator, x, **_window(x, image_of(row.output())))


@rule("MaxPoolWithArgmax")
def _pooling_with_mask(row: Row) -> Call:
    """In float16 the vendor unfolds the windows by im2col, which makes the mask cheap."""
    x = image_of(row.input(0))
    window = _window(x, image_of(row.output()), row.output(1))
    if x.dtype is tk.f16:
        return call("max_pool2d", x, **window).standing_in()
    return _row_by_row(call(_MaxPoolWithTaps, x, **window), row.input(0), window)


@rule("MaxPoolGradWithArgmax")
def _grad_from_mask(row: Row) -> Call:
    x, grad_out = image_of(row.input(0)), image_of(row.input(1))
    window = _window(x, grad_out, row.input(2))
    found = call(_MaxPoolGradFromTaps, x, grad_out, grad_out, **window)
    return _row_by_row(found, row.input(0), window)


@rule("MaxPoolGrad")
def _max_grad(row: Row) -> Call:
    x, grad_out = image_of(row.input(0)), image_of(row.input(1))
    return call("max_pool2d_grad", x, grad_out, **_window(x, grad_out))


@rule("AvgPoolGrad AvgPoolV2Grad AvgPoolGradVm AdaptiveAvgPool2dGrad")
def _average_grad(row: Row) -> Call:
    """MindSpore adds a matrix of divisors and a filter, after the gradient."""
    x = image_of(row.output())
    images = [s for s in row.inputs if len(s.shape) > 3 and s.shape[:2] == row.output().shape[:2]]
    grad_out = image_of(min(images, key=lambda slot: slot.size))
    return call("avg_pool2d_grad", grad_out, input_size=x.shape[2:], **_window(x, grad_out))
