"""Copies between the host and the device, on the current stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.frontends.torch.context import begin_call, context_of, submit_batch
from opbase.frontends.torch.errors import for_scripts
from opbase.frontends.torch.memory.valueless import is_valueless, known, valueless
from opbase.frontends.torch.tensors import stored_bits
from opbase.runtime.caller import call_site, called_from
from opbase.runtime.calls.copies import note_values
from opbase.runtime.device import device_of
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.known import is_small
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.memory.unwritten import check_written
from opbase.runtime.stream import Stream
from opbase.runtime.transfer import pageable_like, transfer

aten = torch.ops.aten


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Marks a tensor's memory as pinned, so that the host need not stage its copies."""
    tensor.untyped_storage().is_pinned_for_npu = True
    return tensor


def is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    return tensor.is_cpu and getattr(tensor.untyped_storage(), "is_pinned_for_npu", False)


def _as_array(tensor: torch.Tensor, like: Tensor) -> Array:
    """The memory of a contiguous tensor on the host."""
    raw: Array = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
    return raw.view(like.dtype.numpy).reshape(like.shape)


@contextmanager
def _copying(tensor: Tensor) -> Iterator[Stream]:
    device = device_of(tensor)
    context = context_of(device)
    with device.lock:
        submit_batch(device, context)
        stream, source = begin_call(device, context, [tensor.buffer])
        if context.npu_graph_draws is not None:
            raise OpbaseError(
                f"{source} copies between the host and the npu, which a graph cannot replay; "
                "move it out of the graph"
            )
        if device.streams.guard is not None:  # a graph may upload constants
            stream, context.impure_calls = device.streams.blocking_copies, context.impure_calls + 1
        if tensor.buffer.block is None:
            device.memory.place(tensor.buffer, stream)
        try:
            with called_from(source):
                yield stream
        except OpbaseError as error:
            raise for_scripts(error) from None


def _pinned_like(tensor: Tensor) -> Tensor:
    """Stands for the script's pinned memory in one copy."""
    buffer = Buffer(tensor.device, tensor.nbytes, "pinned", call_site())
    return Tensor(buffer, Layout.dense((tensor.nbytes,), "uint8"))


def upload(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    """The host converts and broadcasts, as it does on hardware."""
    bits, staged, array = stored_bits(target), source.expand(target.shape), None
    if not bits.size:
        return
    has_values = device_of(bits).values
    may_steer = not bits.dtype.is_float and is_small(bits.buffer.size, bits.region)
    if has_values or (may_steer and not is_valueless(source)):
        staged = known(staged).to(target.dtype).resolve_conj().resolve_neg().contiguous()
        array = _as_array(_signed_as(target, staged), bits)
        # The script may fill pinned memory again before the simulated copy has run.
        array = array.copy() if is_pinned(source) else array
    with _copying(bits) as stream:
        host = _pinned_like(bits) if is_pinned(source) else pageable_like(bits)
        effect = None
        if has_values and array is not None:
            effect = partial(bits.buffer.contents.write, *bits.region, array)
        transfer("h2d", bits, host, None, stream, blocks=False, moves=False, effect=effect)
        if array is None:
            bits.buffer.note_write(bits.region, None)
        else:
            note_values(bits, array)
        if not non_blocking:
            stream.table.wait_until(stream.position())


def download(source: torch.Tensor, to_pinned: bool = False, waits: bool = True) -> torch.Tensor:
    """A contiguous tensor on the host. One with values is given only when they are there."""
    bits = stored_bits(source)
    staged = torch.empty(source.shape, dtype=source.dtype, device="cpu")
    if not bits.size:
        return staged
    with _copying(bits) as stream:
        check_written(bits, "a copy to the host", call_site())
        host = _pinned_like(bits) if to_pinned else pageable_like(bits)
        transfer("d2h", host, bits, None, stream, blocks=False, moves=False)
        has_values = device_of(bits).values
        if waits or has_values:
            stream.table.wait_until(stream.position())
        if has_values:
            _as_array(staged, bits)[...] = bits.buffer.contents.read(*bits.region)
        elif (values := bits.buffer.known_values(bits.region)) is not None:
            _as_array(staged, bits)[...] = values.get()
        else:
            return valueless(source.shape, source.dtype)
    return _signed_as(source, staged)


def _signed_as(view: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A view may show its storage conjugated or negated. Each of those undoes itself."""
    values = values.conj_physical() if view.is_conj() else values
    return values.neg() if view.is_neg() else values


def _item(tensor: torch.Tensor) -> Any:
    return known(download(tensor) if tensor.is_npu else tensor).item()


KERNELS: dict[Any, Callable[..., Any]] = {aten._local_scalar_dense.default: _item}
HOST_KERNELS: dict[Any, Callable[..., Any]] = {
    aten._pin_memory.default: lambda tensor, device=None: pinned(tensor.clone()),
    aten.is_pinned.default: is_pinned,
}
