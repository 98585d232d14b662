"""Buffers: runs of bytes on the device, or in pinned host memory."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from hwmodel.spec.units import format_size
from opbase.core.dtypes import Array, DType, DTypeLike, Format, as_dtype
from opbase.core.errors import OpbaseError, Status
from opbase.core.layout import Layout, from_nz, to_nz
from opbase.core.region import Region
from opbase.core.source import Source
from opbase.runtime.hazards.history import UNUSED
from opbase.runtime.memory.pool import Block

if TYPE_CHECKING:
    from opbase.runtime.device import Device

Placement = Literal["ddr", "sram", "pinned"]


class Contents:
    """A buffer's values. The host pays for them only once they are touched."""

    # Whether all bytes have been written, or none; in between, a flag for each.
    _written: bool | Array = False

    def __init__(self, size: int) -> None:
        self._size = size

    @property
    def is_blank(self) -> bool:
        return self._written is False

    def mark_written(self, region: Region) -> None:
        if self._written is True:
            return
        if region.layout.nbytes == self._size and region.layout.is_contiguous:
            self._written = True
            return
        if self._written is False:
            self._written = np.zeros(self._size, bool)
        _flags_of(self._written, region)[...] = True

    def first_unwritten(self, region: Region) -> int | None:
        """The offset of a byte of the region that nothing has written, if there is one."""
        if self._written is True or not region.layout.size:
            return None
        if self._written is False:
            return region.offset
        flags = _flags_of(self._written, region)
        if flags.all():
            return None
        first = np.unravel_index(flags.argmin(), flags.shape)
        return region.offset + int(np.dot(first, flags.strides))

    @cached_property
    def raw(self) -> Array:
        try:
            return np.zeros(self._size, np.uint8)
        except MemoryError:
            raise OpbaseError(
                f"this computer has no room for the values of {format_size(self._size)}; "
                "use values=False or --timing-only",
                Status.OUT_OF_MEMORY,
            ) from None

    def flat(self, offset: int, layout: Layout) -> Array:
        """Every element from a tensor's first to its last, as stored."""
        return self.raw[offset : offset + layout.span_bytes].view(layout.dtype.numpy)

    def read(self, offset: int, layout: Layout) -> Array:
        """The tensor's values. They may share memory with the buffer."""
        flat = self.flat(offset, layout)
        if layout.format is Format.NZ:
            return from_nz(flat, layout)
        strides = [stride * flat.itemsize for stride in layout.strides]
        return np.ndarray(layout.shape, flat.dtype, flat.view(np.uint8), 0, strides)

    def write(self, offset: int, layout: Layout, values: Array) -> None:
        if layout.format is Format.NZ:
            self.flat(offset, layout)[:] = to_nz(values, layout).ravel()
        else:
            self.read(offset, layout)[...] = values


_NO_CONTENTS = Contents(0)


def _flags_of(written: Array, region: Region) -> Array:
    shape, strides = region.byte_axes()
    return np.ndarray(shape, bool, written, region.offset, strides)


class Buffer:
    """An operator's result gets its `block` only when the operator is scheduled."""

    __slots__ = (
        "__weakref__",
        "block",
        "contents",
        "device",
        "freed_at",
        "history",
        "placement",
        "pooled",
        "size",
        "source",
    )

    def __init__(self, device: Device, size: int, placement: Placement, source: Source) -> None:
        self.device, self.size, self.placement, self.source = device, size, placement, source
        self.block: Block | None = None
        self.pooled = True
        self.contents = Contents(size) if device.values else _NO_CONTENTS
        self.history = UNUSED
        self.freed_at: Source | None = None

    def __del__(self) -> None:
        if self.block is not None:
            self.device.memory.abandon(self)

    def __repr__(self) -> str:
        return f"the buffer of {self.size:,} bytes from {self.source}"

    @property
    def address(self) -> int:
        if self.block is None:
            self.device.flush()
        if self.block is None:
            raise OpbaseError(f"{self} has no memory: it is empty, or it was freed")
        return self.block.address

    def numpy(self, dtype: DTypeLike = "uint8") -> Array:
        """As a tensor's, with the bytes taken as a flat array of `dtype`."""
        from opbase.runtime.memory.tensor import Tensor  # which is built on buffers

        dtype = as_dtype(dtype)
        return Tensor(self, Layout.dense((self.size // dtype.itemsize,), dtype)).numpy()

    @property
    def layout(self) -> Layout:
        return Layout.dense((self.size,), DType.UINT8)
