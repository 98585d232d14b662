"""The public calls that allocate and free memory, and that make tensors and views."""

import builtins
from collections.abc import Sequence
from math import prod
from typing import Any

from opbase.core.dtypes import DTypeLike, Format, as_dtype
from opbase.core.errors import OpbaseError, Status, invalid_tensor, unknown
from opbase.core.layout import Layout, ceil_div, dense_strides
from opbase.core.region import Region
from opbase.runtime.arguments import as_indices, as_shape, expect, whole_number
from opbase.runtime.caller import call_site
from opbase.runtime.calls.streams import stream_or_default
from opbase.runtime.device import active, current_device, device_of
from opbase.runtime.memory.buffer import Buffer, Placement
from opbase.runtime.memory.descriptions import Ranges, TensorDesc
from opbase.runtime.memory.dynamic import DynamicTensor
from opbase.runtime.memory.pool import GRANULE, SEGMENT_ALIGNMENT
from opbase.runtime.memory.tensor import Tensor, as_tensor
from opbase.runtime.stream import Stream
from opbase.tile import scratch
from opbase.tile.language import builder


def malloc(size: int, *, memory: Placement = "ddr", pooled: bool = True) -> Buffer:
    """A buffer that stays until it is freed. `pooled=False` goes straight to the driver."""
    buffer = _allocate(whole_number(size, "the size of an allocation", 1), memory, pooled)
    device_of(buffer).memory.unfreed[buffer] = None
    return buffer


def alloc_aligned(size: int, alignment: int = 128, *, memory: Placement = "ddr") -> Buffer:
    """A buffer whose address is a multiple of `alignment`, which is a power of two."""
    alignment = whole_number(alignment, "an alignment", 1)
    if alignment.bit_count() > 1 or alignment > SEGMENT_ALIGNMENT:
        raise OpbaseError(
            f"an alignment is a power of two up to {SEGMENT_ALIGNMENT:,}, not {alignment:,}"
        )
    # The pool's blocks are aligned to its granule; the driver's segments to much more.
    return malloc(size, memory=memory, pooled=alignment <= GRANULE)


def alloc_buffer(size: int, dtype: DTypeLike = "uint8") -> Any:
    """`size` bytes of scratch memory, which are freed when their operator ends.

    In an operator's `compute` it gives a flat view of `dtype`. Anywhere else it gives a buffer
    that belongs to the next operator launched.
    """
    size = whole_number(size, "the size of an allocation", 1)
    if builder.active.get() is not None:
        return scratch([ceil_div(8 * size, as_dtype(dtype).bits)], dtype)
    buffer = malloc(size)
    device_of(buffer).launches.scratch.append(buffer)
    return buffer


def malloc_host(size: int) -> Buffer:
    """Pinned host memory, which DMA engines reach without the host's help."""
    return malloc(size, memory="pinned")


def free(memory: Buffer | Tensor, stream: Stream | None = None) -> None:
    """Frees in the order of one stream, by default that of `launch_op`.

    Any other stream that uses the memory must be done with it, or be waited for by that one.
    """
    if type(memory) is Tensor and memory.layout.span_bytes < memory.buffer.size:
        raise invalid_tensor(f"{memory} is a view into {memory.buffer}; free the whole instead")
    buffer = memory.buffer if isinstance(memory, Tensor) else memory
    device, source = device_of(expect(buffer, Buffer, "a buffer or a tensor to free")), call_site()
    stream = stream_or_default(stream or active.stream or device.default_stream)
    with device.lock:
        if buffer.freed_at is not None:
            raise OpbaseError(
                f"double free: {buffer} is freed at {source}, and was at {buffer.freed_at}; "
                "remove one",
                Status.RACE,
            )
        device.flush()
        stream.prepare([(buffer, Region(0, buffer.layout), True)], "free", source)
        device.memory.release(buffer, source)


def create_tensor(
    shape: Sequence[int] | TensorDesc,
    dtype: DTypeLike | None = None,
    format: Format | str = "ND",
    *,
    memory: Placement = "ddr",
    ranges: Ranges = None,
    buffer: Buffer | None = None,
) -> Tensor:
    """An uninitialised tensor, which is freed when nothing refers to it any more.

    A size of -1 is dynamic, within its entry of `ranges`. With `buffer` it lies at the start of
    that memory, and shows what is there.
    """
    if isinstance(shape, TensorDesc):
        desc = shape
    elif dtype is None:
        raise OpbaseError("create_tensor takes a shape and a dtype, or a TensorDesc")
    else:
        desc = TensorDesc(shape, dtype, format, ranges)
    layout = Layout.dense(desc.largest, desc.dtype, desc.format)
    if buffer is None:
        buffer = _allocate(layout.nbytes, memory, True)
    elif layout.nbytes > expect(buffer, Buffer, "a buffer from malloc").size:
        raise invalid_tensor(f"{desc} needs {layout.nbytes:,} bytes, which is more than {buffer}")
    return DynamicTensor(buffer, desc) if desc.is_dynamic else Tensor(buffer, layout)


def create_view(tensor: Tensor, offset: int, shape: Sequence[int]) -> Tensor:
    """`offset` counts elements of the flat tensor."""
    tensor, dims = as_tensor(tensor), as_shape(shape)
    offset = whole_number(offset, "the offset of a view")
    if not tensor.layout.is_contiguous:
        raise invalid_tensor(f"{tensor} is strided, so it has no flat order to take a view of")
    if offset + prod(dims) > tensor.size:
        raise invalid_tensor(f"a view of {list(dims)} at offset {offset} reaches outside {tensor}")
    return tensor.strided(dims, dense_strides(dims), offset)


def slice(tensor: Tensor, start: Sequence[int], end: Sequence[int]) -> Tensor:
    """A view from `start` up to, and not including, `end` on each axis."""
    tensor, start, end = as_tensor(tensor), as_indices(start), as_indices(end)
    fits = len(start) == len(end) == tensor.ndim and all(
        0 <= first <= last <= size
        for first, last, size in zip(start, end, tensor.shape, strict=True)
    )
    if not fits:
        raise invalid_tensor(f"the slice from {list(start)} to {list(end)} does not fit {tensor}")
    return tensor[tuple(map(builtins.slice, start, end))]


def _allocate(size: int, memory: Placement, pooled: bool) -> Buffer:
    if memory not in ("ddr", "sram", "pinned"):
        raise OpbaseError(unknown("memory", memory, ("ddr", "sram", "pinned")))
    device = current_device()
    with device.lock:
        buffer = Buffer(device, size, memory, call_site())
        buffer.pooled = pooled
        try:
            device.memory.place(buffer)
        except OpbaseError as error:
            if error.status is not Status.OUT_OF_MEMORY:
                raise
            # Queued launches may hold tensors that the program has dropped.
            device.flush()
            device.memory.place(buffer)
        return buffer
