"""Buffers: runs of bytes on the device, or in pinned host memory."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from opbase.core.dtypes import Array, DType, Format
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout, from_nz, to_nz
from opbase.core.source import Source
from opbase.runtime.pool import Block

if TYPE_CHECKING:
    from opbase.runtime.device import Device
    from opbase.runtime.ordering import History

Placement = Literal["ddr", "sram", "pinned"]


class Contents:
    """A buffer's values. The host pays for them only once they are touched."""

    def __init__(self, size: int) -> None:
        self._size = size

    @cached_property
    def raw(self) -> Array:
        return np.zeros(self._size, np.uint8)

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
        self.contents = Contents(size)
        self.history: History = {}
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

    @property
    def layout(self) -> Layout:
        return Layout.dense((self.size,), DType.UINT8)
