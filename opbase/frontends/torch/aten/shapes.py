"""Joining, repeating, padding and resizing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.frontends.torch.aten.arguments import as_number, axes_of, axis_of, require
from opbase.frontends.torch.aten.table import entry
from opbase.ops.decompositions import indexing, resampling
from opbase.ops.decompositions.calls import along, launch, reshaped
from opbase.ops.decompositions.resampling import Positions, resampled, resampled_grad
from opbase.runtime.memory.tensor import Tensor


@entry("cat", promote="tensors")
def concat(tensors: list[Tensor], dim: int) -> Tensor:
    require(tensors and all(isinstance(each, Tensor) for each in tensors), "it needs tensors")
    kept = [each for each in tensors if each.shape != (0,)]  # those go with any shape
    return launch("concat", *kept, axis=dim) if kept else tensors[0]


entry("flip")(lambda x, dims: resampling.flipped(x, axes_of(x, dims) if dims else []))
entry("repeat")(indexing.repeated)
entry("tril")(lambda x, diagonal: launch("triangle", x, diagonal=diagonal))
entry("triu")(lambda x, diagonal: launch("triangle", x, diagonal=diagonal, upper=True))


def _widths(rank: int, pads: Sequence[int]) -> indexing.Widths:
    """PyTorch lists them from the last axis."""
    require(len(pads) % 2 == 0 and len(pads) <= 2 * rank, "the padding does not fit")
    pairs = [*zip(pads[::2], pads[1::2], strict=True)]
    return [(0, 0)] * (rank - len(pairs)) + pairs[::-1]


@entry("constant_pad_nd")
def pad(x: Tensor, pads: Sequence[int], value: float) -> Tensor:
    widths = _widths(x.ndim, pads)
    for size, (before, after) in zip(x.shape, widths, strict=True):
        require(size + min(before, 0) + min(after, 0) >= 0, "it crops more than there is")
    return indexing.padded(x, widths, as_number(value, x.dtype))


def _border(mode: str, rank: int, shape: Sequence[int], pads: Sequence[int]) -> Positions:
    require(len(shape) - rank in (1, 2) and len(pads) == 2 * rank, "the padding does not fit")
    widths = _widths(len(shape), pads)
    for size, pair in zip(shape[-rank:], widths[-rank:], strict=True):
        fits = size + sum(pair) > 0
        require(fits and (mode == "edge" or max(pair) < size), "the padding does not fit")
    return resampling.border(shape, widths, mode)


def _register_border(name: str, border: Callable[..., Positions]) -> None:
    entry(name)(lambda x, pads: resampled(x, border(x.shape, pads)))
    entry(f"{name}_backward")(lambda g, x, pads: resampled_grad(g, x.shape, border(x.shape, pads)))


def _sources(
    kind: str, shape: Sequence[int], sizes: Sequence[int], *options: float | bool | None
) -> Positions:
    """Where each output lies in the input. PyTorch works that out in float32."""
    corners, scales = (
        (options[0], options[1:]) if kind not in ("nearest", "exact") else (False, options)
    )
    require(len(shape) == len(sizes) + 2 and min(*shape[1:], *sizes) > 0, "the sizes do not fit")
    positions: dict[int, Any] = {}
    for axis, (size, count, scale) in enumerate(zip(shape[2:], sizes, scales, strict=True), 2):
        at: Array = np.arange(count, dtype=np.float32)
        step = np.float32(1 / scale) if scale else np.float32(size) / np.float32(count)
        if corners:
            step = np.float32(size - 1) / np.float32(count - 1) if count > 1 else np.float32(0)
        if kind.startswith("smooth"):
            if count != size:
                positions[axis] = resampling.antialiased(count, size, float(step), "cubic" in kind)
            continue
        if kind == "nearest":
            at = at // (count // size) if count in (size, 2 * size) else np.floor(at * step)
        elif kind == "exact":
            at = np.floor((at + 0.5) * step)
        elif corners:
            at = at * step
        elif count != size or kind == "cubic":
            at = (at + 0.5) * step - 0.5
        positions[axis] = resampling.cubic(at, size) if kind == "cubic" else at.clip(0, size - 1)
    return positions


def _register_resize(name: str, kind: str) -> None:
    @entry(name)
    def resize(x: Tensor, sizes: Sequence[int], *options: float | bool | None) -> Tensor:
        require(x.dtype.is_float or x.dtype is DType.UINT8, f"it does not take {x.dtype}")
        return resampled(x, _sources(kind, x.shape, sizes, *options))

    @entry(f"{name}_backward")
    def backward(
        grad: Tensor, sizes: Sequence[int], shape: Sequence[int], *options: float | bool | None
    ) -> Tensor:
        return resampled_grad(grad, shape, _sources(kind, shape, sizes, *options))


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register_border(f"reflection_pad{_rank}d", partial(_border, "reflect", _rank))
    _register_border(f"replication_pad{_rank}d", partial(_border, "edge", _rank))
    _register_resize(f"upsample_nearest{_rank}d", "nearest")
    _register_resize(f"_upsample_nearest_exact{_rank}d", "exact")
    _register_resize(f"upsample_{_linear}{_rank}d", "linear")
_register_resize("upsample_bicubic2d", "cubic")
_register_resize("_upsample_bilinear2d_aa", "smooth linear")
_register_resize("_upsample_bicubic2d_aa", "smooth cubic")


@entry("roll")
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    require(len(shifts) == max(len(dims), 1), "it needs a shift for each axis")
    y = x if dims and x.ndim else reshaped(x, [x.size])
    for shift, dim in zip(shifts, dims or [0], strict=True) if x.size else ():
        axis = axis_of(y, dim)
        cut = -shift % y.shape[axis]
        y = launch(
            "concat", along(y, axis, slice(cut, None)), along(y, axis, slice(cut)), axis=axis
        )
    return reshaped(y, x.shape)
