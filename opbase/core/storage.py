"""Between a tensor's values and the bytes that hold them."""

from math import prod

import numpy as np

from opbase.core.dtypes import Array, Format
from opbase.core.layout import Layout, ceil_div


def read(raw: Array, layout: Layout) -> Array:
    """The values in the bytes that a tensor spans. A plain tensor's share their memory."""
    return _values(elements(raw, layout), layout)


def write(raw: Array, layout: Layout, values: Array) -> None:
    flat = elements(raw, layout)
    if layout.format.is_blocked:
        blocks = _in_logical_order(flat, layout)
        padded = np.zeros(_padded_shape(blocks, layout), flat.dtype)
        padded[tuple(map(slice, layout.shape))] = values
        blocks[...] = padded.reshape(blocks.shape)
    else:
        _values(flat, layout)[...] = values
    if layout.dtype.is_packed:
        raw[:] = pack(flat.view(np.uint8))


def elements(raw: Array, layout: Layout) -> Array:
    """Every element in the order of memory. Packed ones are a copy."""
    return (unpack(raw) if layout.dtype.is_packed else raw).view(layout.dtype.numpy)


def unpack(raw: Array) -> Array:
    """A byte for each four bits along the last axis, the low four first."""
    return np.stack([raw & 0xF, raw >> 4], -1).reshape(*raw.shape[:-1], -1)


def pack(nibbles: Array) -> Array:
    return nibbles[..., ::2] & 0xF | nibbles[..., 1::2] << 4


def strided(flat: Array, layout: Layout) -> Array:
    """The elements that the layout's strides pick from a flat array."""
    strides = [stride * flat.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, flat.dtype, flat.view(np.uint8), 0, strides)


def _values(flat: Array, layout: Layout) -> Array:
    if not layout.format.is_blocked:
        return strided(flat, layout)
    blocks = _in_logical_order(flat, layout)
    return blocks.reshape(_padded_shape(blocks, layout))[tuple(map(slice, layout.shape))].copy()


def _in_logical_order(flat: Array, layout: Layout) -> Array:
    """A view with the logical axes, of which the blocked one is split into blocks and C0."""
    *outer, c0 = layout.storage_shape
    if layout.format is Format.NC1HWC0:  # N, C1, H, W, C0
        return np.moveaxis(flat.reshape(*outer, c0), -1, 2)
    rows = prod(outer[-2:])
    if layout.format is Format.NZ:  # ..., N1, M, C0
        return np.moveaxis(flat.reshape(*outer[:-2], rows, c0), -2, -3)
    _, channels, height, width = layout.shape  # C1, H, W, N, C0
    return flat.reshape(ceil_div(channels, c0), height, width, rows, c0).transpose(3, 0, 4, 1, 2)


def _padded_shape(blocks: Array, layout: Layout) -> tuple[int, ...]:
    axis, shape = layout.format.channel_axis or layout.ndim - 1, blocks.shape
    return (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
