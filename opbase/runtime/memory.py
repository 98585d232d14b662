"""The public calls that allocate and free memory, and that make tensors and views."""

import builtins
import operator
from collections.abc import Sequence
from math import prod

from opbase.core.dtypes import DTypeLike, Format, as_dtype, as_format
from opbase.core.errors import OpbaseError, Status, invalid_tensor, unknown
from opbase.core.layout import Layout, Shape, dense_strides
from opbase.runtime import ordering
from opbase.runtime.buffer import Buffer, Placement
from opbase.runtime.device import call_site, current_device
from opbase.runtime.tensor import Tensor


def malloc(size: int, *, memory: Placement = "ddr", pooled: bool = True) -> Buffer:
    """`pooled=False` goes straight to the driver."""
    if size <= 0:
        raise OpbaseError(f"cannot allocate {size} bytes; the size must be positive")
    return _allocate(size, memory, pooled)


def malloc_host(size: int) -> Buffer:
    """Pinned host memory, which DMA engines reach without the host's help."""
    return malloc(size, memory="pinned")


def free(memory: Buffer | Tensor) -> None:
    """Frees at once. Work from `launch_op` is safe; work on other streams must be over."""
    buffer = memory.buffer if isinstance(memory, Tensor) else memory
    if not isinstance(buffer, Buffer):
        raise OpbaseError(f"free needs a buffer or a tensor, not {memory!r}")
    device, source = buffer.device, call_site()
    with device.lock:
        if buffer.freed_at is not None:
            raise OpbaseError(
                f"double free: {buffer} is freed at {source}, and was at {buffer.freed_at}; "
                f"remove one",
                Status.RACE,
            )
        device.flush()
        if device.sanitize:
            whole = ordering.Region(0, buffer.layout)
            device.default_stream.prepare([(buffer, whole, True)], "free", source)
        device.memory.release(buffer)
        buffer.freed_at = source


def create_tensor(
    shape: Sequence[int],
    dtype: DTypeLike,
    format: Format | str = "ND",
    *,
    memory: Placement = "ddr",
) -> Tensor:
    """An uninitialised tensor. It is freed when nothing refers to it any more."""
    layout = Layout.dense(_checked_shape(shape), as_dtype(dtype), as_format(format))
    if layout.format is Format.NZ and layout.ndim < 2:
        raise invalid_tensor(f"NZ needs two or more axes, not shape {list(shape)}")
    if layout.format in (Format.NCHW, Format.NHWC) and layout.ndim != 4:
        raise invalid_tensor(f"{layout.format} needs four axes, not shape {list(shape)}")
    return Tensor(_allocate(layout.nbytes, memory, True), layout)


def create_view(tensor: Tensor, offset: int, shape: Sequence[int]) -> Tensor:
    """`offset` counts elements of the flat tensor."""
    dims = _checked_shape(shape)
    if not tensor.layout.is_contiguous:
        raise invalid_tensor(f"{tensor} is strided, so it has no flat order to take a view of")
    if offset < 0 or offset + prod(dims) > tensor.size:
        raise invalid_tensor(f"a view of {list(dims)} at offset {offset} reaches outside {tensor}")
    return tensor.strided(dims, dense_strides(dims), offset)


def slice(tensor: Tensor, start: Sequence[int], end: Sequence[int]) -> Tensor:
    """A view from `start` up to, and not including, `end` on each axis."""
    fits = len(start) == len(end) == tensor.ndim and all(
        0 <= first <= last <= size
        for first, last, size in zip(start, end, tensor.shape, strict=True)
    )
    if not fits:
        raise invalid_tensor(f"the slice from {list(start)} to {list(end)} does not fit {tensor}")
    return tensor[tuple(map(builtins.slice, start, end))]


def _checked_shape(shape: Sequence[int]) -> Shape:
    try:
        dims = tuple(map(operator.index, shape))
    except TypeError:
        raise invalid_tensor(f"a shape is a list of whole numbers, not {shape!r}") from None
    if min(dims, default=0) < 0:
        raise invalid_tensor(f"shape {list(dims)} has a negative size")
    return dims


def _allocate(size: int, memory: Placement, pooled: bool) -> Buffer:
    if memory not in ("ddr", "sram", "pinned"):
        raise OpbaseError(unknown("memory", memory, ("ddr", "sram", "pinned")))
    device = current_device()
    with device.lock:
        buffer = Buffer(device, size, memory, call_site())
        buffer.pooled = pooled
        device.memory.place(buffer, device.host)
        return buffer
