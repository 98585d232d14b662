"""Where a tensor's elements lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import index
from typing import NamedTuple

import numpy as np

from hwmodel.spec.blocks import BLOCK_BYTES as BLOCK_BYTES
from hwmodel.spec.blocks import FRACTAL_ROWS as FRACTAL_ROWS
from opbase.core.dtypes import DType, DTypeLike, Format, as_dtype

Shape = tuple[int, ...]
# A copy pays for a run that ends inside a block about as much as for this many bytes more.
SHORT_ROW_BYTES = 256


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def block_elements(dtype: DType) -> int:
    return dtype.elements_in(BLOCK_BYTES)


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
    def is_plain(self) -> bool:
        """Whether NumPy can show its elements where they lie."""
        return not (self.format.is_blocked or self.dtype.is_packed)

    @property
    def storage_shape(self) -> Shape:
        """The shape in memory. C0 is the number of elements in 32 bytes."""
        c0 = block_elements(self.dtype)
        match self.format, self.shape:
            case Format.NZ, (*batch, m, n):
                return (*batch, ceil_div(n, c0), ceil_div(m, FRACTAL_ROWS), FRACTAL_ROWS, c0)
            case Format.NC1HWC0, (n, c, h, w):
                return n, ceil_div(c, c0), h, w, c0
            case Format.FRACTAL_Z, (n, c, h, w):
                return ceil_div(c, c0) * h * w, ceil_div(n, FRACTAL_ROWS), FRACTAL_ROWS, c0
        return self.shape

    def as_stored(self) -> Layout:
        """The shape and the format that a profile shows. A view of NHWC as NCHW is NHWC again."""
        if self.format is Format.NCHW and self.strides[1] == 1 and not self.is_contiguous:
            batch, channels, height, width = self.shape
            return Layout.dense((batch, height, width, channels), self.dtype, Format.NHWC)
        return Layout.dense(self.storage_shape, self.dtype, self.format)

    def stored_stride(self, stride: int) -> int:
        """How far a logical step through an image or a filter goes in memory, inside one block."""
        if self.format not in (Format.NC1HWC0, Format.FRACTAL_Z) or not self.size:
            return stride
        (n, c, h, w), c0 = self.shape, block_elements(self.dtype)
        is_filter = self.format is Format.FRACTAL_Z
        if stride >= c * h * w:
            return stride // (c * h * w) * (c0 if is_filter else round_up(c, c0) * h * w)
        if stride >= h * w:
            return stride // (h * w)
        return stride * c0 * (round_up(n, FRACTAL_ROWS) if is_filter else 1)

    @property
    @lru_cache(maxsize=4096)  # noqa: B019
    def nbytes(self) -> int:
        return self.dtype.nbytes(prod(self.storage_shape))

    @property
    @lru_cache(maxsize=4096)  # noqa: B019
    def span_bytes(self) -> int:
        """From the first element to the end of the last."""
        if self.format.is_blocked or not self.size:
            return self.nbytes
        last = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return self.dtype.nbytes(last + 1)

    @property
    @lru_cache(maxsize=4096)  # noqa: B019
    def is_contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return not self.size or all(size == 1 or stride == dense for size, stride, dense in pairs)


@lru_cache(maxsize=4096)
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
