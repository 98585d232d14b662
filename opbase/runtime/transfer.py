"""One DMA transfer. Each side is a buffer, a tensor or a host array."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hwmodel.program.addresses import Range
from hwmodel.system.tasks import CopyTask, Direction
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.runtime.arguments import describe, whole_number
from opbase.runtime.caller import call_site
from opbase.runtime.host import Host
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.known import MOST_ELEMENTS, Lazy
from opbase.runtime.memory.tensor import Tensor, as_tensor
from opbase.runtime.memory.unwritten import check_written
from opbase.runtime.stream import Stream

Memory = Buffer | Tensor | Array
_PACKED = {dtype.label for dtype in DType if dtype.is_packed}


class _Side:
    """The first `size` bytes of one end of a copy, in the order of its elements."""

    def __init__(self, memory: Memory, size: int | None, role: str, name: str) -> None:
        if isinstance(memory, Buffer | Tensor):
            memory = as_tensor(memory)
        elif isinstance(memory, bytes | bytearray | memoryview):
            memory = np.asarray(memoryview(memory))
        if not isinstance(memory, Tensor | np.ndarray):
            raise OpbaseError(
                f"the {role} of {name} is a buffer, a tensor or an array, not {describe(memory)}"
            )
        if isinstance(memory, np.ndarray):
            _check_array(memory, role, name)
        self.size = memory.nbytes if size is None else whole_number(size, f"the size of {name}")
        if self.size > memory.nbytes:
            origin = f" from {memory.buffer.source}" if isinstance(memory, Tensor) else ""
            raise OpbaseError(
                f"{name} at {call_site()} is out of bounds: {self.size:,} bytes do not fit the "
                f"{role} of {memory.nbytes:,}{origin}; copy fewer, or make it larger"
            )
        is_dense = (
            memory.layout.is_contiguous if isinstance(memory, Tensor) else memory.flags.c_contiguous
        )
        self.is_whole = self.size == memory.nbytes
        if not (is_dense or self.is_whole):
            raise OpbaseError(f"the {role} of {name} is strided, so it can only be copied whole")
        # Of host arrays, only small ones of integers are worth a copy that nobody may read.
        self.is_bulk = memory.size > MOST_ELEMENTS or is_float(memory)
        self.array = memory if isinstance(memory, np.ndarray) else None
        self.tensor = memory if isinstance(memory, Tensor) else None
        if self.tensor is not None and is_dense:
            raw = Layout.dense((self.size,), DType.UINT8)
            self.tensor = Tensor(self.tensor.buffer, raw, self.tensor.offset)
        elif self.array is not None and is_dense:
            self.array = self.array.reshape(-1).view(np.uint8)[: self.size]

    @property
    def on_device(self) -> bool:
        return self.tensor is not None and self.tensor.buffer.placement != "pinned"

    def values(self) -> Callable[[], Array]:
        """It holds no buffer, so that a queued copy does not keep device memory alive."""
        if self.tensor is None:
            return lambda: np.asarray(self.array)
        contents, region = self.tensor.buffer.contents, self.tensor.region
        return lambda: contents.read(*region)

    def known(self, host: Host) -> Lazy[Array] | None:
        if self.tensor is not None:
            return self.tensor.buffer.known_values(self.tensor.region)
        assert self.array is not None
        if self.is_bulk or not host.knows(self.array):
            return None
        snapshot = self.array.copy()
        return Lazy(lambda: snapshot)

    def learn(self, values: Lazy[Array] | None, host: Host, has_values: bool) -> None:
        """As the destination, takes what is known of the source."""
        if self.tensor is not None:
            layout = self.tensor.layout
            typed = values and Lazy(partial(_as, layout.dtype.numpy, layout.shape), [values])
            self.tensor.buffer.note_write(self.tensor.region, typed)
        elif self.array is not None and not has_values:
            if values is None or not host.knows(self.array):
                host.forget(self.array)
            else:
                self.array[...] = _as(self.array.dtype, self.array.shape, values.get())


def is_float(memory: Tensor | Array) -> bool:
    return memory.dtype.is_float if isinstance(memory, Tensor) else memory.dtype.kind not in "biu"


def _as(dtype: np.dtype[Any], shape: Shape, values: Array) -> Array:
    """The same bytes, in the order of their elements."""
    return np.ascontiguousarray(values).reshape(-1).view(dtype).reshape(shape)


def copy_known(dst: Memory, src: Memory, host: Host, has_values: bool) -> None:
    """Notes that the host has copied all of `src`, without moving any bulk data."""
    source = _Side(src, None, "source", "a copy")
    _Side(dst, source.size, "destination", "a copy").learn(source.known(host), host, has_values)


def _check_array(array: Array, role: str, name: str) -> None:
    if role == "destination" and not array.flags.writeable:
        raise OpbaseError(f"the destination of {name} is read-only; pass an array of your own")
    if array.dtype.hasobject or not array.dtype.isnative:
        raise OpbaseError(
            f"{name} copies bytes, and the chip cannot read those of an array of {array.dtype}; "
            "convert it with .astype"
        )


def _check_packing(memory: Memory, name: str) -> None:
    """NumPy gives a byte to each element, where the chip packs two into one."""
    if isinstance(memory, np.ndarray) and memory.dtype.name in _PACKED:
        raise OpbaseError(
            f"{name} copies bytes, and an array of {memory.dtype} is not packed; use from_numpy, "
            "numpy() or host_write"
        )
    if not (isinstance(memory, Tensor) and memory.dtype.is_packed):
        return
    if not memory.layout.is_contiguous or memory.size % 2:
        raise OpbaseError(f"{name} copies whole bytes, which {memory} is not; use ops.copy")


def check_same_dtype(dst: Memory, src: Memory, name: str) -> None:
    """A buffer has no dtype. Nor has uint8, where it stands for the bytes of wider elements."""
    if not (isinstance(dst, Tensor | np.ndarray) and isinstance(src, Tensor | np.ndarray)):
        return
    to, of = (x.dtype.numpy if isinstance(x, Tensor) else x.dtype for x in (dst, src))
    is_bytes = np.uint8 in (to, of) and dst.size * src.nbytes != src.size * dst.nbytes
    if to != of and dst.size and not (is_bytes and dst.size != src.size):
        raise invalid_tensor(
            f"{name} at {call_site()} would take the bytes of {of} values for {to}; give both "
            "sides one dtype, or cast first. To copy raw bytes, make one side a buffer"
        )


def _sides(
    direction: Direction, dst: Memory, src: Memory, size: int | None, name: str
) -> tuple[_Side, _Side]:
    source = _Side(src, size, "source", name)
    if isinstance(dst, Tensor) and isinstance(src, Tensor | np.ndarray) and source.is_whole:
        dst.bind(src.shape)
    target = _Side(dst, source.size, "destination", name)
    actual = "2".join("d" if side.on_device else "h" for side in (source, target))
    if actual != direction:
        places = [f"the {'device' if side.on_device else 'host'}" for side in (source, target)]
        remedy = "host_write" if actual == "h2h" else f"memcpy_{actual}"
        raise OpbaseError(
            f"{name} at {call_site()} would copy from {places[0]} to {places[1]}; the destination "
            f"comes first, and that direction needs {remedy}"
        )
    return source, target


def transfer(
    direction: Direction,
    dst: Memory,
    src: Memory,
    size: int | None,
    stream: Stream,
    blocks: bool,
    moves: bool = True,
    effect: Callable[[], None] | None = None,
) -> None:
    """Without `moves` it only takes the time, for callers that convert the layout themselves.

    They may do that in `effect`, which runs when the simulated copy ends.
    """
    device, streams, host, where = stream.device, stream.table, stream.table.host, call_site()
    name = f"memcpy_{direction}" + ("" if blocks else "_async")
    with device.lock:
        device.flush()
        for side in (dst, src) if moves else ():
            _check_packing(side, name)
        source, target = _sides(direction, dst, src, size, name)
        if moves:
            check_same_dtype(dst, src, name)
        touches = [
            (s.tensor.buffer, s.tensor.region, s is target)
            for s in (source, target)
            if s.tensor is not None
        ]
        if blocks:
            streams.check_access(host, touches, name, where)
        stream.prepare(touches, name, where)
        if source.tensor is not None:
            check_written(source.tensor, name if moves else "numpy()", where)
        written = None
        if target.tensor is not None and target.on_device and target.size:
            written = Range(
                target.tensor.address, target.tensor.address + target.tensor.layout.span_bytes
            )
        task = CopyTask(name, direction, source.size, written)
        task.detail, task.effect = where, effect
        if device.values and moves:
            task.effect = _mover(target.values(), source.values())
        staging_us = source.size / device.chip.host.memory_bandwidth
        host.spend(name, device.chip.host.call)
        if source.array is not None:
            host.spend("stage pageable memory", staging_us)
        known = source.known(host) if moves else None
        stream.submit(task, touches, where)
        if moves:
            target.learn(known, host, device.values)
        # The driver stages pageable memory itself, so such a copy returns only when it is over.
        if blocks or source.array is not None or target.array is not None:
            streams.wait_until(stream.position())
        if target.array is not None:
            host.spend("stage pageable memory", staging_us)


def _mover(target: Callable[[], Array], source: Callable[[], Array]) -> Callable[[], None]:
    def move() -> None:
        into = target()
        into[...] = _as(into.dtype, into.shape, source())

    return move


def pageable_like(tensor: Tensor) -> Array:
    """A pageable array of the tensor's size, which takes no memory."""
    return np.ndarray((tensor.nbytes,), np.uint8, bytearray(1), strides=(0,))
