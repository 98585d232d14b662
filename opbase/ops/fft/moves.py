"""Moves complex numbers between layouts on the vector unit, and multiplies them on the way.

The first axis of every view runs over the real and the imaginary part.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

import opbase.tile as tk
from opbase.core.layout import Shape, ceil_div
from opbase.ops.templates.boxes import without_repeats
from opbase.ops.templates.transfers import load_float32

_ELEMENTS = 2048
_LEAST_RUN = 32


def move(source: tk.View, target: tk.View, factor: tk.View | None = None) -> None:
    """A stage for `target = source * factor`. Without a factor, both may be real."""
    axes = [axis for axis in _by_stride(target) if target.dims[axis] > 1] or [1]
    if factor is not None:
        factor = _kept(factor.broadcast_to(2, *target.dims[1:]), axes)
    source, target = _kept(source, axes), _kept(target, axes)
    box = _box(target.dims[1:], _by_stride(source)[-1] - 1)
    counts = [ceil_div(size, part) for size, part in zip(target.dims[1:], box, strict=True)]
    for point in tk.grid(prod(counts)):
        at = (0, *tk.unravel(point, counts))
        tile = _load(source.tiles(2, *box)[at])
        if factor is not None:
            once = without_repeats(factor.tiles(2, *box)[at])
            tile = _times(tile, tk.copy(once[:1], tk.UB(2)), tk.copy(once[1:], tk.UB(2)))
        _store(tile, target.tiles(2, *box)[at])
    tk.barrier()


def _by_stride(view: tk.View) -> list[int]:
    """The axes after the first, from the outermost in memory to the innermost."""
    return sorted(range(1, view.ndim), key=lambda axis: -view.strides[axis])


def _kept(view: tk.View, axes: Sequence[int]) -> tk.View:
    dropped = [axis for axis in range(1, view.ndim) if axis not in axes]
    return view.permute(*dropped, 0, *axes)[(0,) * len(dropped)]


def _box(shape: Shape, inner_of_source: int) -> list[int]:
    """A box with long runs in both the source and the target, whose innermost axis is the last."""
    box = [1] * len(shape)
    box[inner_of_source] = min(shape[inner_of_source], _LEAST_RUN)
    for axis in (len(shape) - 1, inner_of_source, *reversed(range(len(shape) - 1))):
        box[axis] = min(shape[axis], _ELEMENTS // (prod(box) // box[axis]))
    return box


def _is_paired(view: tk.View) -> bool:
    return view.dims[0] == 2 and view.strides[0] == 1 and min(view.strides[1:]) == 2


def _joined_pairs(view: tk.View) -> tk.View:
    return view.reshape(*view.shape[:-2], view.shape[-2] * 2)


def _load(view: tk.View) -> tk.View:
    order = [*_by_stride(view), 0] if _is_paired(view) else [0, *_by_stride(view)]
    stored = view.permute(*order)
    tile = load_float32(_joined_pairs(stored) if order[0] else stored)
    if order == sorted(order):
        return tile
    return tk.transpose(tile.reshape(*stored.shape), *np.argsort(order).tolist())


def _store(tile: tk.View, view: tk.View) -> None:
    if _is_paired(view):
        stored = view.permute(*range(1, view.ndim), 0)
        view = _joined_pairs(stored)
        pairs = tk.alloc(tk.UB(), view.shape, tile.dtype)
        parts = pairs.reshape(*stored.shape).permute(tile.ndim - 1, *range(tile.ndim - 1))
        tk.transpose(tile.T, out=parts)
        tile = pairs
    tk.copy(tk.buffered(tk.cast(tile, view.dtype), 2), view)


def _times(tile: tk.View, real: tk.View, imaginary: tk.View) -> tk.View:
    if tile.dims[0] == 1:
        result = tk.alloc(tk.UB(), (2, *tile.shape[1:]), tk.f32)
        tk.mul(tile, real, out=result[:1])
        tk.mul(tile, imaginary, out=result[1:])
        return result
    result, crossed = tile * real, tile * imaginary
    tk.sub(result[0], crossed[1], out=result[0])
    tk.add(result[1], crossed[0], out=result[1])
    return result
