"""Operators that pick elements: slices, gathers, padding and resizing."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.frontends.onnx.converters.shapes import listed_axes
from opbase.frontends.onnx.node import Site, converts
from opbase.frontends.onnx.precision import narrowed
from opbase.frontends.onnx.values import Unsupported
from opbase.ops.decompositions import indexing, resampling
from opbase.ops.decompositions.calls import along, cast, launch
from opbase.runtime.memory.tensor import Tensor


@converts("Slice")
def slice_(site: Site) -> Tensor:
    x, starts, ends = site.tensor(0), site.setting("starts", 1), site.setting("ends", 2)
    axes = listed_axes(site.setting("axes", 3), len(starts), x.ndim)
    steps = site.setting("steps", 4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        part = slice(max(start, -x.shape[axis]), end, step)  # backwards too, it starts inside
        if step > 0:
            x = along(x, axis, part)
        else:
            x = resampling.resampled(x, {axis: range(x.shape[axis])[part]})
    return x


@converts("Gather")
def gather(site: Site) -> Tensor:
    x, axis = site.tensor(0), site.axis(0)
    if site.shape(1) == () and (index := site.scalar(1)) is not None:
        return along(x, axis, index)
    return launch("gather", x, site.tensor(1), axis=axis)


@converts("GatherElements")
def gather_elements(site: Site) -> Tensor:
    return launch("gather_elements", site.tensor(0), site.tensor(1), axis=site.axis(0))


def _coordinates(site: Site) -> list[Tensor | None]:
    indices = site.tensor(1)
    return [indices[..., axis] for axis in range(indices.shape[-1])]


@converts("GatherND", batch_dims=[0])
def gather_nd(site: Site) -> Tensor:
    return indexing.index(site.tensor(0), _coordinates(site))


@converts("ScatterND", reduction=["none", "add"])
def scatter_nd(site: Site) -> Tensor:
    adds = site.attrs.get("reduction") == "add"
    return indexing.index_put(site.tensor(0), _coordinates(site), site.tensor(2), adds)


@converts("ScatterElements", reduction=["none", "add"])
def scatter_elements(site: Site) -> Tensor:
    x, indices, updates = map(site.tensor, range(3))
    return indexing.scatter(x, indices, updates, site.axis(0), site.attrs.get("reduction") == "add")


@converts("Trilu")
def trilu(site: Site) -> Tensor:
    diagonal, upper = site.known(1).item() if site.has(1) else 0, bool(site.attrs.get("upper", 1))
    return launch("triangle", site.tensor(0), diagonal=diagonal, upper=upper)


@converts("Range")
def range_(site: Site) -> Tensor:
    """With bounds that are given as inputs. One with constants is folded."""
    start, limit, step = (site.known(position).item() for position in range(3))
    count = max(int(-((start - limit) // step)), 0)
    return launch("arange", count=count, start=start, step=step, dtype=site.dtype(0))


@converts("Pad", mode=["constant", "edge", "reflect", "wrap"])
def pad(site: Site) -> Tensor:
    x, pads, mode = site.tensor(0), site.setting("pads", 1), site.attrs.get("mode", "constant")
    widths = [(0, 0)] * x.ndim
    for n, axis in enumerate(listed_axes(site.setting("axes", 3), x.ndim, x.ndim)):
        widths[axis] = (pads[n], pads[n + len(pads) // 2])
    if mode == "constant":
        value = narrowed(np.ravel(site.setting("value", 2, 0))[:1], x.dtype).item()
        return indexing.padded(x, widths, value)
    x, added = indexing.cropped(x, widths), np.maximum(widths, 0).tolist()
    return resampling.resampled(x, resampling.border(x.shape, added, mode))


# Where each output position falls in the input, given the scale and the input's size.
_COORDINATES: dict[str, Callable[[Array, Any, int], Array]] = {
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
    mode=["nearest", "linear", "cubic"],
    exclude_outside=[0],
    coordinate_transformation_mode=_COORDINATES,
    antialias=[0],
    keep_aspect_ratio_policy=["stretch"],
)
def resize(site: Site) -> Tensor:
    x, attrs = site.tensor(0), site.attrs
    if site.opset < 11:
        attrs = {"coordinate_transformation_mode": "asymmetric", **attrs}
    scales, sizes = site.setting("scales", 1 if site.opset < 11 else 2), site.setting("sizes", 3)
    if not (scales or sizes):
        raise Unsupported("it has neither scales nor sizes")
    positions: dict[int, Any] = {}
    for n, axis in enumerate(listed_axes(attrs.get("axes"), x.ndim, x.ndim)):
        size = x.shape[axis]
        # In float32, as onnxruntime: 10 × 0.7 is then 7, and rounding picks the same neighbours.
        scale = np.float32(sizes[n]) / size if sizes else np.float32(scales[n])
        count = sizes[n] if sizes else int(size * scale)
        if scale == 1:
            continue
        locate = _COORDINATES[attrs.get("coordinate_transformation_mode", "half_pixel")]
        at = locate(np.arange(count, dtype=np.float32), scale, size)
        if attrs.get("mode") == "cubic":
            positions[axis] = resampling.cubic(at, size, attrs.get("cubic_coeff_a", -0.75))
            continue
        at = at.clip(0, size - 1)
        if attrs.get("mode", "nearest") == "nearest":
            usual = "round_prefer_floor" if site.opset >= 11 else "ceil" if scale < 1 else "floor"
            at = _ROUNDINGS[attrs.get("nearest_mode", usual)](at).astype(int)
        positions[axis] = at
    if attrs.get("mode") == "linear" and not x.dtype.is_float:
        return _interpolated_integers(site, x, positions)
    return resampling.resampled(x, positions) if positions else x


def _interpolated_integers(site: Site, x: Tensor, positions: dict[int, Array]) -> Tensor:
    """The result is cut to an integer, so its last bit counts: this adds as onnxruntime does."""
    choices = []
    for axis, at in positions.items():
        low = at.astype(int)
        high = np.minimum(low + 1, x.shape[axis] - 1)
        shares = [
            np.where(low == high, 0.5, abs(at - end.astype(np.float32))) for end in (high, low)
        ]
        shape = (-1, *[1] * (x.ndim - axis - 1))
        choices.append(
            [(ends, w.reshape(shape)) for ends, w in zip((low, high), shares, strict=True)]
        )
    wide, terms = cast(x, DType.FLOAT32), []
    for corner in product(*choices):
        share = prod((w for _, w in reversed(corner)), start=np.ones((), np.float32))
        values = resampling.resampled(
            wide, dict(zip(positions, [at for at, _ in corner], strict=True))
        )
        terms.append(launch("mul", values, site.constant(share, DType.FLOAT32)))
    return cast(reduce(partial(launch, "add"), terms), x.dtype)
