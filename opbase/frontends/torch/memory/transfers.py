"""Copies between the host and the device, on the current stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError, Status
from opbase.core.region import Region
from opbase.core.source import Source
from opbase.frontends.torch.context import begin_call, context_of, submit_batch
from opbase.frontends.torch.errors import for_scripts
from opbase.frontends.torch.memory.pinned import (
    as_transfer_side,
    check_host_access,
    is_pinned,
    pinned,
    pinned_memory,
)
from opbase.frontends.torch.memory.valueless import is_valueless, known, valueless
from opbase.frontends.torch.tensors import stored_bits
from opbase.runtime.caller import call_site, called_from
from opbase.runtime.calls.copies import note_values
from opbase.runtime.device import device_of
from opbase.runtime.memory.contents import Contents
from opbase.runtime.memory.known import is_small
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.memory.unwritten import check_written
from opbase.runtime.stream import Stream
from opbase.runtime.transfer import pageable_like, transfer

aten = torch.ops.aten


def _as_array(tensor: torch.Tensor, like: Tensor) -> Array:
    """The memory of a contiguous tensor on the host."""
    start = tensor.storage_offset() * tensor.element_size()
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    part = whole[start : start + tensor.nbytes]
    if is_pinned(tensor):  # a copy uses it later, and `numpy` forbids resizing it for good
        raw: Array = part.numpy()
    else:
        interface = {"data": (part.data_ptr(), False), "shape": (len(part),), "typestr": "u1"}
        raw = np.asarray(SimpleNamespace(__array_interface__=interface, owner=part))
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


def is_direct(on_host: torch.Tensor, on_device: torch.Tensor) -> bool:
    """Whether a copy uses the host's tensor itself. Otherwise the host stages it, and waits."""
    forms = {(x.shape, x.dtype, x.is_conj(), x.is_neg()) for x in (on_host, on_device)}
    return len(forms) == 1 and on_host.is_contiguous() and is_pinned(on_host)


def upload(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    """The host converts and broadcasts, as it does on hardware."""
    bits, staged, array = stored_bits(target), source.expand(target.shape), None
    if not bits.size:
        return
    device, is_in_place = device_of(bits), is_direct(source, target)
    if not is_in_place:
        check_host_access(source, False, "copy_")
    may_steer = not bits.dtype.is_float and is_small(bits.buffer.size, bits.region)
    if device.values or (may_steer and not is_valueless(source)):
        staged = known(staged).to(target.dtype).resolve_conj().resolve_neg().contiguous()
        array = _as_array(source if is_in_place else _signed_as(target, staged), bits)
    with _copying(bits) as stream:
        host = as_transfer_side(source, device) if is_in_place else pageable_like(bits)
        # An earlier copy may have yet to fill the pinned memory.
        is_awaited = (
            device.values
            and isinstance(host, Tensor)
            and not device.host.is_after(host.buffer.history.last_writes)
        )
        effect = None
        if device.values and array is not None:
            as_given = array.copy() if is_in_place and non_blocking and not is_awaited else None
            write = partial(bits.buffer.contents.write, *bits.region)
            effect = partial(_arrive, write, array, as_given, call_site())
        transfer("h2d", bits, host, None, stream, blocks=False, moves=False, effect=effect)
        if array is None or is_awaited:
            bits.buffer.note_write(bits.region, None)
        else:
            note_values(bits, array)
        if not non_blocking:
            stream.table.wait_until(stream.position())


def _arrive(
    write: Callable[[Array], None], array: Array, as_given: Array | None, source: Source
) -> None:
    """A write through NumPy passes no check, but shows in the bytes."""
    if as_given is not None and array.tobytes() != as_given.tobytes():
        raise OpbaseError(
            f"write-after-read race: the host changed pinned memory while the copy at {source} "
            "was in flight; synchronize its stream first, or copy without non_blocking",
            Status.RACE,
        )
    write(array)


def download(source: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor on the host."""
    staged = torch.empty(source.shape, dtype=source.dtype, device="cpu")
    if not download_into(staged, source):
        return valueless(source.shape, source.dtype)
    return _signed_as(source, staged)


def download_into(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> bool:
    """Copies the stored bits to a contiguous tensor. It gives false if they are not known."""
    bits, memory = stored_bits(source), pinned_memory(target)
    if not bits.size:
        return True
    device = device_of(bits)
    with _copying(bits) as stream:
        if device.streams.guard is not None:
            raise OpbaseError(f"{call_site()} copies to the host")
        check_written(bits, "a copy to the host", call_site())
        host = pageable_like(bits) if memory is None else as_transfer_side(target, device)
        effect = None
        if device.values:
            array, contents, region = _as_array(target, bits), bits.buffer.contents, bits.region
            effect = partial(_read_into, array, contents, region)
        transfer("d2h", host, bits, None, stream, blocks=False, moves=False, effect=effect)
        if not non_blocking:
            stream.table.wait_until(stream.position())
        elif memory is not None and memory.unchecked_views:
            memory.finish_copies()
        values = None if device.values else bits.buffer.known_values(bits.region)
        if values is not None and not is_valueless(target):
            _as_array(target, bits)[...] = values.get()
    return device.values or values is not None


def _read_into(array: Array, contents: Contents, region: Region) -> None:
    array[...] = contents.read(*region)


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
