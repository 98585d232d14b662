"""Copies between the host and the device."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hwmodel.system.tasks import Direction
from opbase.core.dtypes import Array, Format, as_dtype
from opbase.core.errors import invalid_tensor
from opbase.runtime.arguments import describe
from opbase.runtime.calls.memory import create_tensor
from opbase.runtime.calls.streams import stream_or_default
from opbase.runtime.device import Device, active, current_device, device_of
from opbase.runtime.memory.buffer import Buffer, Placement
from opbase.runtime.memory.known import Lazy, is_small
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.stream import Stream
from opbase.runtime.transfer import Memory, pageable_like, transfer


def _device_of(*sides: Memory) -> Device:
    owners = [device_of(side) for side in sides if isinstance(side, Buffer | Tensor)]
    return owners[0] if owners else current_device()


def _blocking(direction: Direction) -> Callable[..., None]:
    def memcpy(dst: Memory, src: Memory, size: int | None = None) -> None:
        """Copies `size` bytes, by default the whole source. It waits for no stream."""
        transfer(
            direction, dst, src, size, _device_of(dst, src).streams.blocking_copies, blocks=True
        )

    return memcpy


def _queued(direction: Direction) -> Callable[..., None]:
    def memcpy_async(
        dst: Memory, src: Memory, size: int | None = None, stream: Stream | None = None
    ) -> None:
        """Queues the copy on a stream. With a pageable array it returns only after the copy."""
        stream = stream_or_default(stream or active.stream or _device_of(dst, src).default_stream)
        transfer(direction, dst, src, size, stream, blocks=False)

    return memcpy_async


memcpy_h2d, memcpy_h2d_async = _blocking("h2d"), _queued("h2d")
memcpy_d2h, memcpy_d2h_async = _blocking("d2h"), _queued("d2h")
memcpy_d2d, memcpy_d2d_async = _blocking("d2d"), _queued("d2d")


def from_numpy(array: Array, format: Format | str = "ND", *, memory: Placement = "ddr") -> Tensor:
    """A new tensor with the array's values. It returns when they are there."""
    if isinstance(array, Tensor | Buffer):
        raise invalid_tensor(f"from_numpy takes a NumPy array, not {array}")
    try:
        array = np.asarray(array)
    except ValueError as error:
        raise invalid_tensor(f"{describe(array)} is not an array: {error}") from None
    if array.dtype == np.float64:
        raise invalid_tensor("the chip has no float64; convert with .astype(np.float32)")
    tensor = create_tensor(array.shape, as_dtype(array.dtype), format, memory=memory)
    if memory != "pinned":
        transfer(
            "h2d",
            tensor,
            pageable_like(tensor),
            None,
            device_of(tensor).streams.blocking_copies,
            blocks=True,
            moves=False,
        )
    initialize(tensor, array)
    return tensor


def initialize(tensor: Tensor, values: Array | Callable[[], Array]) -> None:
    """Sets a tensor's values at no cost in time, as if they had always been there.

    A device that only times calls a function for them only if something reads them.
    """
    known, buffer = note_values(tensor, values), tensor.buffer
    if tensor.device.values:
        array = known.get() if known else values() if callable(values) else values
        buffer.contents.write(*tensor.region, array)
        buffer.contents.mark_written(tensor.region)


def note_values(tensor: Tensor, values: Array | Callable[[], Array]) -> Lazy[Array] | None:
    """Keeps the values that the host has given a tensor, if they are such as may steer work."""
    known: Lazy[Array] | None = None
    if not tensor.dtype.is_float and is_small(tensor.buffer.size, tensor.region):
        if callable(values):
            known = Lazy(values)
        elif device_of(tensor).host.knows(values):
            snapshot = values.copy()
            known = Lazy(lambda: snapshot)
    tensor.buffer.note_write(tensor.region, known)
    return known
