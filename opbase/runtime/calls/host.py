"""The host's own work, and named ranges of its time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real

import numpy as np

from hwmodel.system.trace import Span
from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.runtime.arguments import describe
from opbase.runtime.caller import call_site
from opbase.runtime.calls.copies import note_values
from opbase.runtime.device import current_device
from opbase.runtime.launch.launch import touches_of
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor, as_tensor
from opbase.runtime.transfer import is_float

Pinned = Tensor | Buffer


def host_work(
    name: str = "host work",
    duration_us: float | None = None,
    *,
    reads: Sequence[Pinned] = (),
    writes: Sequence[Pinned] = (),
    function: Callable[..., object] | None = None,
) -> None:
    """Keeps the host busy, by default for as long as it takes to read and write the bytes.

    `reads` and `writes` are pinned memory, and are checked for races. With values, `function`
    gets an array for each of them in turn, and changes those of `writes` in place.
    """
    device, source = current_device(), call_site()
    read, written = _pinned(reads, name), _pinned(writes, name)
    if duration_us is None:
        duration_us = sum(t.nbytes for t in read + written) / device.chip.host.memory_bandwidth
    elif not (isinstance(duration_us, Real) and 0 <= float(duration_us) < math.inf):
        raise OpbaseError(f"{name} takes a number of microseconds, not {describe(duration_us)}")
    touches = touches_of(read, written)
    with device.lock:
        device.flush()
        if device.streams.guard is not None:
            device.streams.guard(None, touches, f"the host work '{name}'", source)
        device.streams.check_access(device.host, touches, name, source)
        if function is not None:
            for tensor in written:
                tensor.buffer.note_write(tensor.region)
            if device.values:
                _call(function, read, written)
        device.host.spend(str(name), float(duration_us))


def host_write(target: Pinned, array: Array) -> None:
    """Puts an array's values in a pinned tensor, or its bytes at the start of a pinned buffer."""
    values = given = np.asarray(array)
    if isinstance(target, Buffer):
        values = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        target = as_tensor(target)[: values.size]
    tensor = as_tensor(target, values.shape)
    if (values.shape, values.dtype) != (tensor.shape, tensor.dtype.numpy):
        raise invalid_tensor(
            f"host_write cannot put an array of {list(values.shape)} {values.dtype} in {tensor}"
        )
    host_work("host_write", writes=[tensor], function=lambda into: np.copyto(into, values))
    if not is_float(given):
        note_values(tensor, values)


@contextmanager
def profile_range(name: str) -> Iterator[None]:
    """`with profile_range("layer 0"):` names a stretch of the host's time in the trace."""
    device = current_device()
    start = device.now_us
    yield
    with device.lock:
        end = device.now_us
        device.machine.trace.spans.append(Span("range", str(name), "host", "", start, end))


def _pinned(memories: Sequence[Pinned], name: str) -> list[Tensor]:
    tensors = [as_tensor(m) for m in (memories if isinstance(memories, Sequence) else [memories])]
    for tensor in tensors:
        if tensor.buffer.placement != "pinned":
            raise invalid_tensor(
                f"{name} runs on the host, which cannot reach {tensor} on the device; copy it to "
                "pinned memory"
            )
    return tensors


def _call(function: Callable[..., object], read: list[Tensor], written: list[Tensor]) -> None:
    inputs, outputs = (
        [tensor.buffer.contents.read(*tensor.region) for tensor in tensors]
        for tensors in (read, written)
    )
    for array in inputs:
        array.flags.writeable = False
    function(*inputs, *outputs)
    for tensor, array in zip(written, outputs, strict=True):
        if not tensor.layout.is_plain:
            tensor.buffer.contents.write(*tensor.region, array)
