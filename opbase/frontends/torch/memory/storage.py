"""The operators that only allocate memory, or change how a tensor views it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opbase.core.errors import OpbaseError
from opbase.core.layout import dense_strides
from opbase.frontends.torch.context import begin_call, context_of, follows_reuse, npu
from opbase.frontends.torch.errors import for_scripts
from opbase.frontends.torch.memory.pinned import watch
from opbase.frontends.torch.memory.valueless import is_valueless, valueless
from opbase.frontends.torch.signatures import in_parts
from opbase.frontends.torch.tensors import (
    CPU_KERNELS,
    NPU,
    buffer_of,
    owner_of,
    storage_for,
    tensor_on,
)
from opbase.runtime.device import Device
from opbase.runtime.memory.buffer import Buffer

aten = torch.ops.aten
# The CPU's kernels for these read no data.
_VIEWS = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.is_set_to.default,
)


def allocate(size: int, device: Device | None = None) -> torch.UntypedStorage:
    device = device or npu()
    with device.lock:
        context = context_of(device)
        stream, source = begin_call(device, context)
        buffer = Buffer(device, size, "ddr", source)
        if follows_reuse(device, context):
            context.reuse.note_allocations([buffer], stream)
        if device.streams.guard is None:  # a graph plans its own memory
            try:
                device.memory.place(buffer, stream)
            except OpbaseError as error:
                raise for_scripts(error) from None
    return storage_for(buffer)


def check_device(device: torch.device | None) -> None:
    if device is not None and device.type == NPU.type and device.index:
        raise OpbaseError(f"there is no {device}: a PyTorch script has one simulated chip, npu:0")


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    if min(shape, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension: {list(shape)}")
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def _strides(shape: Sequence[int], memory_format: torch.memory_format | None) -> Sequence[int]:
    if memory_format in (None, torch.contiguous_format) and 0 not in shape:
        return dense_strides(tuple(shape))
    return tuple(torch.empty(shape, device="meta", memory_format=memory_format).stride())


def empty_strided(
    shape: Sequence[int],
    strides: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: Any,
) -> torch.Tensor:
    check_device(device)
    dtype = dtype or torch.get_default_dtype()
    return tensor_on(allocate(_span(shape, strides) * dtype.itemsize), dtype, shape, strides)


def empty(
    shape: Sequence[int], *, memory_format: torch.memory_format | None = None, **options: Any
) -> torch.Tensor:
    return empty_strided(shape, _strides(shape, memory_format), **options)


def set_storage(
    tensor: torch.Tensor,
    storage: torch.UntypedStorage,
    start: int = 0,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] = (),
) -> torch.Tensor:
    shape = (storage.nbytes() // tensor.element_size(),) if shape is None else shape
    strides = strides or _strides(shape, None)
    if not tensor.is_npu:
        return _set_on_host(tensor, storage, start, shape, strides)
    span = _span(shape, strides)
    if span and (start + span) * tensor.element_size() > storage.nbytes():
        resize_storage(storage, (start + span) * tensor.element_size())
    set_ = aten.set_.source_Storage_storage_offset
    return set_.redispatch(CPU_KERNELS, tensor, storage, start, shape, strides)


def _set_on_host(
    tensor: torch.Tensor,
    storage: torch.UntypedStorage,
    start: int,
    shape: Sequence[int],
    strides: Sequence[int],
) -> torch.Tensor:
    """For a tensor with no values. It has them again if the storage does."""
    if not getattr(storage, "is_valueless", False):
        tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
            storage, start, shape, strides
        )
    else:
        tensor.data = valueless(shape, tensor.dtype, strides)
    return tensor


def resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    """In place, so that all tensors on it still share their memory."""
    device = storage.buffer.device
    resized = allocate(size, device)
    if kept := min(storage.nbytes(), size):
        as_bytes(resized)[:kept].copy_(as_bytes(storage)[:kept])
    storage._swap_data_ptr_(allocate(0, device))  # only an empty one swaps with another size
    storage._swap_data_ptr_(resized)
    storage.buffer = resized.buffer
    return storage


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return tensor_on(storage, torch.uint8, (storage.nbytes(),), (1,))


def resize(
    tensor: torch.Tensor, shape: Sequence[int], *, memory_format: torch.memory_format | None = None
) -> torch.Tensor:
    if tuple(shape) == tensor.shape and memory_format is None:
        return tensor
    strides = _strides(shape, memory_format)
    return set_storage(tensor, tensor.untyped_storage(), tensor.storage_offset(), shape, strides)


def _set_to(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    storage = other.untyped_storage()
    return set_storage(tensor, storage, other.storage_offset(), other.shape, other.stride())


def _can_take_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """PyTorch asks this before `tensor.data = data`."""
    is_python = torch._C.DispatchKey.Python
    with torch._C.DisableTorchFunctionSubclass():
        watch(tensor, data)
        if not (is_valueless(tensor) or is_valueless(data) or tensor.is_npu or data.is_npu):
            return bool(in_parts(aten._has_compatible_shallow_copy_type.default, tensor, data))
        return all(
            (each.is_cpu or each.is_npu)
            and each.layout is torch.strided
            and not torch._C._dispatch_keys(each).has(is_python)
            for each in (tensor, data)
        )


def _record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    context_of(owner_of(tensor)).reuse.record_stream(buffer_of(tensor), stream.stream_id)


HOST_AUTOGRAD_KERNELS = {aten._has_compatible_shallow_copy_type.default: _can_take_data}
KERNELS: dict[Any, Callable[..., Any]] = {
    **{view: partial(view._handle.redispatch_boxed, CPU_KERNELS) for view in _VIEWS},
    aten.empty.memory_format: empty,
    aten.empty_strided.default: empty_strided,
    aten.resize_.default: resize,
    aten.set_.default: lambda tensor: set_storage(tensor, allocate(0, owner_of(tensor))),
    aten.set_.source_Storage: set_storage,
    aten.set_.source_Storage_storage_offset: set_storage,
    aten.set_.source_Tensor: _set_to,
    # So that `module.to` keeps each parameter's identity, which ties weights and optimisers.
    aten._has_compatible_shallow_copy_type.default: _can_take_data,
    aten.record_stream.default: _record_stream,
}
