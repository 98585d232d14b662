"""`copy_`, `clone` and `.to`: within the device, and to and from the host."""

from collections.abc import Callable
from typing import Any

import torch

from opbase import ops
from opbase.core.dtypes import DType
from opbase.frontends.torch.aten.table import Entry
from opbase.frontends.torch.eager.dispatch import Kernel, check_no_repeats
from opbase.frontends.torch.eager.fallback import run_on_host
from opbase.frontends.torch.memory.pinned import check_host_access, pinned
from opbase.frontends.torch.memory.storage import check_device
from opbase.frontends.torch.memory.transfers import download, download_into, is_direct, upload
from opbase.frontends.torch.memory.valueless import drop_values, is_valueless, known, valueless
from opbase.frontends.torch.tensors import DTYPES, NPU, stored_bits, to_torch
from opbase.runtime.memory.tensor import Tensor

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd
_ROW_MAJOR = (None, torch.preserve_format, torch.contiguous_format)


def _converted(source: Tensor, dtype: DType | None = None, out: Tensor | None = None) -> Tensor:
    is_same = dtype is None or dtype is source.dtype
    result: Tensor = (
        ops.copy(source, out=out) if is_same else ops.cast(source, dtype=dtype, out=out)
    )
    return result


def _copied(target: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    is_itself = source.buffer is target.buffer and source.region == target.region
    return target if is_itself else _converted(source, target.dtype, target)


_copy_into = Kernel(aten.copy_.default, Entry(_copied))
_convert = Kernel(aten._to_copy.default, Entry(lambda x, dtype, **_: _converted(x, dtype)))
_clone = Kernel(aten.clone.default, Entry(_converted))


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_npu and tensor.dtype in DTYPES and not tensor.is_neg()


def clone(tensor: torch.Tensor, *, memory_format: torch.memory_format | None = None) -> Any:
    is_row_major = memory_format is torch.contiguous_format or (
        memory_format in _ROW_MAJOR and tensor.is_contiguous()
    )
    if is_row_major and _is_plain(tensor):
        return _clone(tensor)
    return to_copy(tensor, memory_format=memory_format)


def to_copy(tensor: torch.Tensor, **options: Any) -> Any:
    dtype, device = options.get("dtype") or tensor.dtype, options.get("device")
    memory_format = options.get("memory_format") or torch.preserve_format
    stays = device is None or device == NPU
    is_row_major = memory_format in _ROW_MAJOR and tensor.is_contiguous()
    if stays and is_row_major and _is_plain(tensor) and dtype in DTYPES:
        return _convert(tensor, dtype=dtype)
    check_device(device := device or tensor.device)
    if device.type != "cpu":
        return aten._to_copy.default._op_dk(_COMPOSITE, tensor, **options)
    strides = torch.empty_like(tensor, device="meta", memory_format=memory_format).stride()
    if tensor.is_npu and options.get("non_blocking"):
        with torch._C.DisableTorchFunctionSubclass():
            target = torch.empty_strided(tensor.shape, strides, dtype=dtype, device=device)
            return copy(pinned(target), tensor, True)
    values = download(tensor) if tensor.is_npu else tensor
    if is_valueless(values):
        return valueless(tensor.shape, dtype, strides)
    if (values.dtype, values.stride()) == (dtype, strides):
        return values
    return torch.empty_strided(tensor.shape, strides, dtype=dtype, device=device).copy_(values)


def copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    check_no_repeats(target)
    if not target.is_npu:
        return _copy_to_host(target, source, non_blocking)
    if not source.is_npu:
        upload(target, source, non_blocking)
        return target
    source = source if source.shape == target.shape else source.expand(target.shape)
    if (source.is_conj(), source.is_neg()) != (target.is_conj(), target.is_neg()):
        run_on_host(aten.copy_.default, (target, source), {}, "the chip has no complex numbers")
    elif source.dtype is target.dtype and source.dtype not in DTYPES:
        _copy_into(to_torch(stored_bits(target)), to_torch(stored_bits(source)))
    else:
        _copy_into(target, source)
    return target


def _copy_to_host(target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> torch.Tensor:
    if source.is_npu and is_direct(target, source):
        if download_into(target, source, non_blocking):
            return target
        source = valueless(source.shape, source.dtype)
    elif source.is_npu:
        source = download(source)
        check_host_access(target, True, "copy_")
    source = source.expand(target.shape)
    if is_valueless(target) or (is_valueless(source) and drop_values(target)):
        return target
    return target.copy_(known(source))


KERNELS: dict[Any, Callable[..., Any]] = {
    aten.copy_.default: copy,
    aten._to_copy.default: to_copy,
    aten.clone.default: clone,
}
