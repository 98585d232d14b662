"""Convolution and pooling."""

from collections.abc import Sequence

from opbase.core.layout import ceil_div
from opbase.frontends.onnx.node import Site, converts
from opbase.frontends.onnx.values import Unsupported
from opbase.ops.decompositions import pooling, windows
from opbase.ops.decompositions.resampling import resampled
from opbase.runtime.memory.tensor import Tensor


def window_of(site: Site, kernel: Sequence[int]) -> windows.Window:
    attrs, rank = site.attrs, len(kernel)
    if not 0 < rank <= 3:
        raise Unsupported(f"it has {rank} spatial axes, and 1 to 3 are supported")
    stride, dilation = attrs.get("strides", [1] * rank), attrs.get("dilations", [1] * rank)
    pads = attrs.get("pads", [0] * 2 * rank)
    before, after = pads[:rank], pads[rank:]
    if attrs.get("auto_pad", "").startswith("SAME"):
        axes = zip(site.shape(0)[2:], kernel, stride, dilation, strict=True)
        totals = [
            max((ceil_div(size, step) - 1) * step + (taps - 1) * gap + 1 - size, 0)
            for size, taps, step, gap in axes
        ]
        before, after = [n // 2 for n in totals], [n - n // 2 for n in totals]
        if attrs["auto_pad"] == "SAME_LOWER":
            before, after = after, before
    return windows.Window(stride, dilation, before, after)


@converts("Conv")
def conv(site: Site) -> Tensor:
    window, groups = window_of(site, site.shape(1)[2:]), site.attrs.get("group", 1)
    return windows.conv(site.for_cube(0), site.for_cube(1), site.optional(2), window, groups)


@converts("ConvTranspose", auto_pad=["NOTSET", "VALID"], output_shape=[])
def conv_transpose(site: Site) -> Tensor:
    window, groups = window_of(site, site.shape(1)[2:]), site.attrs.get("group", 1)
    x, weight, bias = site.for_cube(0), site.for_cube(1), site.optional(2)
    extra = site.attrs.get("output_padding", [0] * (x.ndim - 2))
    return windows.conv_transpose(x, weight, bias, window, groups, extra)


@converts("MaxPool", "AveragePool")
def pool(site: Site) -> list[Tensor]:
    x, kernel = site.tensor(0), site.attrs["kernel_shape"]
    window, ceil_mode = window_of(site, kernel), bool(site.attrs.get("ceil_mode"))
    if site.node.kind == "MaxPool":
        if len(kernel) == 3:
            return [pooling.maxima(x, pooling.window_places(x.shape, kernel, window, ceil_mode))]
        return windows.pool("max_pool2d", x, kernel, window, ceil_mode=ceil_mode)
    padded = bool(site.attrs.get("count_include_pad"))
    if len(kernel) == 3:
        return [resampled(x, pooling.means(x.shape, kernel, window, ceil_mode, padded))]
    attrs = {"ceil_mode": ceil_mode, "count_include_pad": padded}
    return windows.pool("avg_pool2d", x, kernel, window, **attrs)
