"""Buffers: runs of bytes on the device, or in pinned host memory."""

from __future__ import annotations

import threading
from typing import Literal, Protocol

from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType, DTypeLike, as_dtype
from opbase.core.errors import OpbaseError, Status
from opbase.core.layout import Layout
from opbase.core.region import Region
from opbase.core.source import Source
from opbase.runtime.hazards.history import UNUSED
from opbase.runtime.hazards.timeline import Timeline
from opbase.runtime.memory.contents import Contents
from opbase.runtime.memory.known import Known, Lazy, after_write
from opbase.runtime.memory.pool import Block

Placement = Literal["ddr", "sram", "pinned"]


class Observer(Protocol):
    """A graph that is being captured."""

    def on_allocation(self, buffer: Buffer) -> None: ...
    def on_dynamic_shape(self, tensor: object, binds: bool) -> None: ...


class Heap(Protocol):
    observer: Observer | None

    def place(self, buffer: Buffer, owner: Timeline | None = None) -> None: ...
    def abandon(self, buffer: Buffer) -> None: ...


class Owner(Protocol):
    """A device, as its buffers and streams see it. `device_of` gives the whole of it."""

    chip: Chip
    values: bool
    sanitize: bool
    lock: threading.RLock

    @property
    def memory(self) -> Heap: ...
    @property
    def now_us(self) -> float: ...
    def flush(self, awaited: bool = False) -> None: ...
    def download(self, buffer: Buffer, region: Region) -> Array: ...


_NO_CONTENTS = Contents(0)


class Buffer:
    """An operator's result gets its `block` only when the operator is scheduled."""

    __slots__ = (
        "__weakref__",
        "block",
        "contents",
        "device",
        "freed_at",
        "history",
        "known",
        "made_up",
        "placement",
        "pooled",
        "size",
        "source",
    )

    def __init__(self, device: Owner, size: int, placement: Placement, source: Source) -> None:
        self.device, self.size, self.placement, self.source = device, size, placement, source
        self.block: Block | None = None
        self.pooled = True
        self.contents = Contents(size) if device.values else _NO_CONTENTS
        self.known: Known | None = None
        self.made_up = False  # it started with values that the user left to chance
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
        dtype = as_dtype(dtype)
        layout = Layout.dense((dtype.elements_in(self.size),), dtype)
        return self.device.download(self, Region(0, layout))

    @property
    def layout(self) -> Layout:
        return Layout.dense((self.size,), DType.UINT8)

    def take_over(self, other: Buffer) -> None:
        """Takes the memory of one that will not be used again, with its values and accesses."""
        self.block, other.block = other.block, None
        self.contents, self.known, self.history = other.contents, other.known, other.history

    def known_values(self, region: Region) -> Lazy[Array] | None:
        """What the region holds after all the work that streams have got, if that is known."""
        return self.known.values(region) if self.known and self.known.covers(region) else None

    def note_write(self, region: Region, values: Lazy[Array] | None = None) -> None:
        self.known = after_write(self.known, self.size, region, values)

    def check_usable(self, device: Owner, what: str, source: Source) -> None:
        if self.freed_at is not None:
            raise OpbaseError(
                f"use after free: {what} at {source} uses {self}, which was freed at "
                f"{self.freed_at}; free it after its last use",
                Status.RACE,
            )
        if self.device is not device:
            raise OpbaseError(
                f"{what} at {source} uses {self}, which is on another device; copy it through the "
                "host, or use a collective"
            )


Touch = tuple[Buffer, Region, bool]  # the flag says whether it writes
