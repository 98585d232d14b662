"""PyTorch's tensors as ours, and back.

An `npu` tensor is a plain `torch.Tensor`. Its storage has a size and an address but no data, and
carries our buffer, so views, `.data`, tied weights and autograd are all PyTorch's own.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import gcd

import torch

from opbase.core.dtypes import DType, Format
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape, dense_strides
from opbase.core.region import Region
from opbase.runtime.device import Device, device_of
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor

torch.utils.rename_privateuse1_backend("npu")
NPU = torch.device("npu", 0)

TORCH_DTYPES = {
    dtype: getattr(torch, dtype.label)
    for dtype in DType
    if hasattr(torch, dtype.label) and not dtype.is_packed
}
DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
# Types that the chip lacks are still stored and moved, as one of the same width.
_BY_WIDTH = {1: DType.UINT8, 2: DType.FLOAT16, 4: DType.INT32, 8: DType.INT64}

CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_new_storage = torch._C._construct_storage_from_data_pointer
_new_tensor = torch._C._acc.create_empty_tensor
_next_address = 1 << 60  # never reused, and valid in no process


class Unsupported(Exception):
    """No kernel takes these arguments, so the operator runs on the host. The message says why."""


def our_dtype(dtype: torch.dtype) -> DType:
    try:
        return DTYPES[dtype]
    except KeyError:
        raise Unsupported(f"the chip has no {dtype}") from None


def buffer_of(tensor: torch.Tensor) -> Buffer:
    buffer: Buffer = tensor.untyped_storage().buffer
    return buffer


def owner_of(tensor: torch.Tensor) -> Device:
    return device_of(buffer_of(tensor))


def from_torch(tensor: torch.Tensor) -> Tensor:
    """The same memory as an opbase tensor."""
    if not isinstance(tensor, torch.Tensor) or tensor.device != NPU:
        raise invalid_tensor("from_torch takes a PyTorch tensor on the npu; move it with .npu()")
    if tensor.dtype not in DTYPES:
        raise invalid_tensor(f"the chip has no {tensor.dtype}; convert the tensor with .to")
    return operand(tensor.resolve_neg())


def operand(tensor: torch.Tensor) -> Tensor:
    region = region_of(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)
    buffer = buffer_of(tensor)
    if region.layout.size and region.offset + region.layout.span_bytes > buffer.size:
        raise RuntimeError(f"the tensor's storage has been resized to {buffer.size} bytes")
    return Tensor(buffer, region.layout, region.offset, region)


@lru_cache(maxsize=1 << 14)
def region_of(shape: Sequence[int], strides: Shape, start: int, dtype: torch.dtype) -> Region:
    shape, offset = tuple(shape), 0 if 0 in shape else start * dtype.itemsize
    layout = Layout(shape, our_dtype(dtype), strides, Format.ND, gcd(offset, 512))
    if layout.is_contiguous:  # PyTorch leaves any stride on an axis of one element
        layout = layout._replace(strides=dense_strides(shape))
    return Region(offset, layout)


def stored_bits(tensor: torch.Tensor) -> Tensor:
    """As `operand`, for copies, which take any dtype."""
    if tensor.dtype in DTYPES:
        return operand(tensor)
    shape, strides, start = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    width = tensor.element_size()
    if width not in _BY_WIDTH:  # complex128
        shape, strides = (*shape, 2), (*[2 * stride for stride in strides], 1)
        start, width = 2 * start, width // 2
    region = region_of(shape, strides, start, TORCH_DTYPES[_BY_WIDTH[width]])
    return Tensor(buffer_of(tensor), region.layout, region.offset, region)


def to_torch(tensor: Tensor) -> torch.Tensor:
    """The same memory as a PyTorch tensor on the `npu`."""
    layout = tensor.layout
    if not layout.is_plain or tensor.buffer.placement == "pinned":
        raise invalid_tensor(
            f"PyTorch's npu tensors are strided and on the device, unlike {tensor}"
        )
    dtype = TORCH_DTYPES[layout.dtype]
    start = tensor.offset // dtype.itemsize
    return tensor_on(storage_for(tensor.buffer), dtype, layout.shape, layout.strides, start)


def storage_for(buffer: Buffer) -> torch.UntypedStorage:
    global _next_address
    storage = _new_storage(_next_address if buffer.size else 0, NPU, buffer.size)
    _next_address += buffer.size + -buffer.size % 512
    storage.buffer = buffer
    return storage


def tensor_filling(buffer: Buffer, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """The usual result: contiguous, and not empty. This way takes half the time of `tensor_on`."""
    tensor = _new_tensor(shape, dtype)
    storage = tensor.untyped_storage()
    storage._swap_data_ptr_(storage_for(buffer))
    storage.buffer = buffer
    return tensor


def tensor_on(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    start: int = 0,
) -> torch.Tensor:
    tensor = _new_tensor((), dtype)
    _set_storage(CPU_KERNELS, tensor, storage, start, shape, strides)
    return tensor
