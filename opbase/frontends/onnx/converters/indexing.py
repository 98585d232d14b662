"""Operators that pick elements: slices, gathers, padding and resizing."""

from collections.abc import Callable, Sequence

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.core.layout import dense_strides
from opbase.frontends.launching import launch, reshaped
from opbase.frontends.onnx.converters.shapes import along, listed_axes
from opbase.frontends.onnx.node import Site, converts
from opbase.frontends.onnx.precision import narrowed
from opbase.frontends.onnx.values import Unsupported
from opbase.runtime.memory.tensor import Tensor


def _take(site: Site, x: Tensor, indices: Array, axis: int) -> Tensor:
    return launch("gather", x, site.constant(indices, DType.INT32), axis=axis)


@converts("Slice")
def slice_(site: Site) -> Tensor:
    x, starts, ends = site.tensor(0), site.setting("starts", 1), site.setting("ends", 2)
    axes = listed_axes(site.setting("axes", 3), len(starts), x.ndim)
    steps = site.setting("steps", 4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        part = slice(start, end, step)
        if step > 0:
            x = along(x, axis, part)
        else:
            x = _take(site, x, np.arange(x.shape[axis])[part], axis)
    return x


@converts("Gather")
def gather(site: Site) -> Tensor:
    x, axis = site.tensor(0), site.axis(0)
    if site.shape(1) == () and (index := site.scalar(1)) is not None:
        return x[(*[slice(None)] * axis, index)]
    return launch("gather", x, site.tensor(1), axis=axis)


def _from_start(site: Site, indices: Tensor, sizes: Sequence[int] | int) -> Tensor:
    wrapped = launch("add", indices, site.constant(sizes, indices.dtype))
    return launch("where", launch("less", indices, scalar=0), wrapped, indices)


@converts("GatherElements")
def gather_elements(site: Site) -> Tensor:
    x, axis = site.tensor(0), site.axis(0)
    indices, strides = _from_start(site, site.tensor(1), x.shape[axis]), dense_strides(x.shape)
    grid = np.indices(indices.shape, sparse=True)
    others = sum((grid[a] * strides[a] for a in range(x.ndim) if a != axis), np.array(0))
    scaled = launch("mul", indices, scalar=strides[axis])
    flat = launch("add", scaled, site.constant(others, indices.dtype))
    return launch("gather", reshaped(x, [-1]), flat, axis=0)


def _rows_and_numbers(site: Site) -> tuple[Tensor, Tensor]:
    """The data with its indexed axes joined into one, and the indices into that axis."""
    x, depth = site.tensor(0), site.shape(1)[-1]
    indices = _from_start(site, site.tensor(1), x.shape[:depth])
    scaled = launch("mul", indices, site.constant(dense_strides(x.shape[:depth]), indices.dtype))
    rows = reshaped(x, (-1, *x.shape[depth:]))
    return rows, launch("sum", scaled, axis=-1)


@converts("GatherND", batch_dims=[0])
def gather_nd(site: Site) -> Tensor:
    return launch("gather", *_rows_and_numbers(site), axis=0)


@converts("ScatterND", reduction=["none"])
def scatter_nd(site: Site) -> Tensor:
    rows, numbers = _rows_and_numbers(site)
    updates = reshaped(site.tensor(2), (numbers.size, *rows.shape[1:]))
    scattered = launch("scatter", rows, reshaped(numbers, [-1]), updates, axis=0)
    return reshaped(scattered, site.shape(0))


@converts("ScatterElements", reduction=["none"])
def scatter_elements(site: Site) -> Tensor:
    return launch("scatter", site.tensor(0), site.tensor(1), site.tensor(2), axis=site.axis(0))


@converts("Trilu")
def trilu(site: Site) -> Tensor:
    x, k = site.tensor(0), site.known(1).item() if site.has(1) else 0
    lower = np.tri(x.shape[-2], x.shape[-1], k - site.attrs.get("upper", 1), dtype=bool)
    kept = site.constant(~lower if site.attrs.get("upper", 1) else lower, DType.BOOL)
    return launch("where", kept, x, site.constant(0, x.dtype))


@converts("Pad", mode=["constant", "edge", "reflect", "wrap"])
def pad(site: Site) -> Tensor:
    x, pads, mode = site.tensor(0), site.setting("pads", 1), site.attrs.get("mode", "constant")
    widths = [(0, 0)] * x.ndim
    for n, axis in enumerate(listed_axes(site.setting("axes", 3), x.ndim, x.ndim)):
        widths[axis] = (pads[n], pads[n + len(pads) // 2])
    if mode != "constant":
        x = _cropped(x, widths)
        for axis, width in enumerate(np.maximum(widths, 0)):
            if width.any():
                x = _take(site, x, np.pad(np.arange(x.shape[axis]), width, mode), axis)
        return x
    if np.max(widths) > 0:
        value = narrowed(np.ravel(site.setting("value", 2, 0))[:1], x.dtype).item()
        x = launch("pad", x, pad_width=np.maximum(widths, 0).tolist(), value=value)
    return _cropped(x, widths)


def _cropped(x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
    """Negative padding takes elements away."""
    return x[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in widths)]


# Where each output position falls in the input, given the scale and the input's size.
_COORDINATES: dict[str, Callable[[Array, float, int], Array]] = {
    "half_pixel": lambda at, scale, size: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, size: ((at + 0.5) / scale - 0.5) * (len(at) > 1),
    "align_corners": lambda at, scale, size: at * (size - 1) / max(len(at) - 1, 1),
    "asymmetric": lambda at, scale, size: at / scale,
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@converts(
    "Resize",
    "Upsample",
    mode=["nearest", "linear"],
    coordinate_transformation_mode=_COORDINATES,
    antialias=[0],
    keep_aspect_ratio_policy=["stretch"],
)
def resize(site: Site) -> Tensor:
    x, attrs = site.tensor(0), site.attrs
    if site.opset < 11:
        attrs = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor", **attrs}
    scales, sizes = site.setting("scales", 1 if site.opset < 11 else 2), site.setting("sizes", 3)
    if not (scales or sizes):
        raise Unsupported("it has neither scales nor sizes")
    for n, axis in enumerate(listed_axes(attrs.get("axes"), x.ndim, x.ndim)):
        size = x.shape[axis]
        scale, count = (sizes[n] / size, sizes[n]) if sizes else (scales[n], int(size * scales[n]))
        if scale == 1:
            continue
        locate = _COORDINATES[attrs.get("coordinate_transformation_mode", "half_pixel")]
        at = locate(np.arange(count), scale, size).clip(0, size - 1)
        if attrs.get("mode", "nearest") == "nearest":
            nearest = _ROUNDINGS[attrs.get("nearest_mode", "round_prefer_floor")](at)
            x = _take(site, x, nearest.astype(int), axis)
        else:
            x = _interpolated(site, x, at, axis)
    return x


def _interpolated(site: Site, x: Tensor, at: Array, axis: int) -> Tensor:
    low, high = (_take(site, x, ends.astype(int), axis) for ends in (np.floor(at), np.ceil(at)))
    share = site.constant((at % 1).reshape(-1, *[1] * (x.ndim - axis - 1)), x.dtype)
    return launch("add", low, launch("mul", launch("sub", high, low), share))
