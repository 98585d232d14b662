"""Convolution and pooling. One spatial axis runs as two, the first of size 1."""

from collections.abc import Sequence
from typing import Any

from opbase.core.layout import Shape, ceil_div
from opbase.frontends.launching import launch, reshaped
from opbase.frontends.onnx.node import Site, converts
from opbase.frontends.onnx.values import Unsupported
from opbase.runtime.memory.tensor import Tensor


def _planar(x: Tensor) -> Tensor:
    if x.ndim not in (3, 4):
        raise Unsupported(f"it has {x.ndim - 2} spatial axes, and only 1 or 2 are supported")
    return x if x.ndim == 4 else reshaped(x, (*x.shape[:2], 1, x.shape[2]))


def _as_input(site: Site, y: Tensor) -> Tensor:
    return y if len(site.shape(0)) == 4 else y[:, :, 0]


def _two(sizes: Sequence[int], first: int = 1) -> Shape:
    return (first, *sizes)[-2:]


def _geometry(site: Site, kernel: Sequence[int]) -> dict[str, Any]:
    """The stride, the dilation, and the padding as top, left, bottom and right."""
    attrs, rank = site.attrs, len(kernel)
    stride, dilation = _two(attrs.get("strides", (1, 1))), _two(attrs.get("dilations", (1, 1)))
    pads = attrs.get("pads", [0] * 2 * rank)
    before, after = _two(pads[:rank], 0), _two(pads[rank:], 0)
    if attrs.get("auto_pad", "").startswith("SAME"):
        axes = zip(_two(site.shape(0)[2:]), _two(kernel), stride, dilation, strict=True)
        totals = [
            max((ceil_div(size, step) - 1) * step + (taps - 1) * gap + 1 - size, 0)
            for size, taps, step, gap in axes
        ]
        before, after = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
        if attrs["auto_pad"] == "SAME_LOWER":
            before, after = after, before
    return {"stride": stride, "dilation": dilation, "padding": before + after}


@converts("Conv")
def conv(site: Site) -> Tensor:
    x, w = _planar(site.tensor(0)), _planar(site.tensor(1))
    geometry, groups = _geometry(site, site.shape(1)[2:]), site.attrs.get("group", 1)
    return _as_input(site, launch("conv2d", x, w, site.optional(2), groups=groups, **geometry))


@converts("ConvTranspose", auto_pad=["NOTSET", "VALID"], output_shape=[])
def conv_transpose(site: Site) -> Tensor:
    x, w = _planar(site.tensor(0)), _planar(site.tensor(1))
    geometry, groups = _geometry(site, site.shape(1)[2:]), site.attrs.get("group", 1)
    extra = _two(site.attrs.get("output_padding", (0, 0)), 0)
    size = [
        (x.shape[2 + n] - 1) * geometry["stride"][n]
        + (w.shape[2 + n] - 1) * geometry["dilation"][n]
        + (1 + extra[n] - sum(geometry["padding"][n::2]))
        for n in range(2)
    ]
    y = launch("conv2d_grad_input", x, w, input_size=size, groups=groups, **geometry)
    if site.has(2):
        y = launch("add", y, reshaped(site.tensor(2), (-1, 1, 1)))
    return _as_input(site, y)


@converts("MaxPool", "AveragePool")
def pool(site: Site) -> Tensor:
    x, kernel = _planar(site.tensor(0)), site.attrs["kernel_shape"]
    attrs = _geometry(site, kernel) | {"ceil_mode": bool(site.attrs.get("ceil_mode"))}
    if site.node.kind == "AveragePool":
        attrs["count_include_pad"] = bool(site.attrs.get("count_include_pad"))
    name = "max_pool2d" if site.node.kind == "MaxPool" else "avg_pool2d"
    return _as_input(site, launch(name, x, kernel_size=_two(kernel), **attrs))
