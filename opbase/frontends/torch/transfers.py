"""Copies between the host and the device, on the current stream."""

from collections.abc import Callable
from typing import Any

import torch

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.frontends.torch.context import script_line, stream_of
from opbase.frontends.torch.tensors import stored_bits
from opbase.runtime.caller import called_from
from opbase.runtime.calls.copies import memcpy_d2h_async, memcpy_h2d_async
from opbase.runtime.device import device_of

aten = torch.ops.aten


def _bytes_of(tensor: torch.Tensor) -> Array:
    array: Array = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
    return array


def upload(target: torch.Tensor, source: torch.Tensor) -> None:
    """The host converts and broadcasts, as it does on hardware."""
    bits = stored_bits(target)
    staged = source
    is_plain = source.is_contiguous() and not (source.is_conj() or source.is_neg())
    if not is_plain or (source.shape, source.dtype) != (target.shape, target.dtype):
        staged = torch.empty(target.shape, dtype=target.dtype, device="cpu").copy_(source)
    staged = _signed_as(target, staged)
    if bits.size:
        with called_from(script_line()):
            memcpy_h2d_async(bits, _bytes_of(staged), stream=stream_of(device_of(bits)))


def download(source: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor on the host. It returns when the values are there."""
    bits, line = stored_bits(source), script_line()
    staged = torch.empty(source.shape, dtype=source.dtype, device="cpu")
    if not bits.size:
        return staged
    if not device_of(bits).values:
        raise OpbaseError(f"{line} reads a value, and this device only times")
    with called_from(line):
        memcpy_d2h_async(_bytes_of(staged), bits, stream=stream_of(device_of(bits)))
    return _signed_as(source, staged)


def _signed_as(view: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A view may show its storage conjugated or negated. Each of those undoes itself."""
    values = values.conj_physical() if view.is_conj() else values
    return values.neg() if view.is_neg() else values


KERNELS: dict[Any, Callable[..., Any]] = {
    aten._local_scalar_dense.default: lambda tensor: download(tensor).item(),
}
