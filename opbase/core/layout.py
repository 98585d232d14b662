"""Where a tensor's elements lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import index
from typing import NamedTuple

import numpy as np

from opbase.core.dtypes import Array, DType, DTypeLike, Format, as_dtype

Shape = tuple[int, ...]
BLOCK_BYTES = 32
FRACTAL_ROWS = 16


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


@lru_cache(maxsize=4096)
def dense_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Layout(NamedTuple):
    """All that a kernel may know of a tensor. Strides count elements."""

    shape: Shape
    dtype: DType
    strides: Shape
    format: Format = Format.ND
    alignment: int = 512  # bytes that the first element's address is a multiple of

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: DTypeLike, format: Format = Format.ND) -> Layout:
        dims = tuple(map(index, shape))
        return cls(dims, as_dtype(dtype), dense_strides(dims), format)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def storage_shape(self) -> Shape:
        """The shape in memory: (..., N1, M1, 16, C0) for NZ, and the plain shape otherwise."""
        if self.format is not Format.NZ:
            return self.shape
        *batch, rows, cols = self.shape
        c0 = BLOCK_BYTES // self.dtype.itemsize
        return (*batch, ceil_div(cols, c0), ceil_div(rows, FRACTAL_ROWS), FRACTAL_ROWS, c0)

    @property
    @lru_cache(maxsize=4096)  # noqa: B019
    def nbytes(self) -> int:
        return prod(self.storage_shape) * self.dtype.itemsize

    @property
    @lru_cache(maxsize=4096)  # noqa: B019
    def span_bytes(self) -> int:
        """From the first element to the end of the last."""
        if self.format is Format.NZ or not self.size:
            return self.nbytes
        last = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return (last + 1) * self.dtype.itemsize

    @property
    @lru_cache(maxsize=4096)  # noqa: B019
    def is_contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return not self.size or all(size == 1 or stride == dense for size, stride, dense in pairs)


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Strides that show the same elements in a new shape, or None if that needs a copy."""
    if not prod(shape):
        return dense_strides(new_shape)
    # NumPy knows the rule; the array is never read.
    ghost = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides)
    try:
        return np.reshape(ghost, new_shape, copy=False).strides
    except ValueError:
        return None


def to_nz(values: Array, layout: Layout) -> Array:
    *batch, n1, m1, _, c0 = layout.storage_shape
    padded = np.zeros((*batch, m1 * FRACTAL_ROWS, n1 * c0), values.dtype)
    padded[..., : layout.shape[-2], : layout.shape[-1]] = values
    return np.moveaxis(padded.reshape(*batch, m1, FRACTAL_ROWS, n1, c0), -2, -4)


def from_nz(stored: Array, layout: Layout) -> Array:
    *batch, n1, m1, _, c0 = layout.storage_shape
    rows = np.moveaxis(stored.reshape(layout.storage_shape), -4, -2)
    padded = rows.reshape(*batch, m1 * FRACTAL_ROWS, n1 * c0)
    return padded[..., : layout.shape[-2], : layout.shape[-1]].copy()
