"""Pinned memory, which copies use while the host goes on, and the host's races with them.

The CPU's operators never reach this back end. So a tensor on pinned memory gets a class of its
own, through which its operators are checked while a copy is in flight.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.core.region import Region
from opbase.frontends.torch.context import has_npu
from opbase.frontends.torch.errors import for_scripts
from opbase.frontends.torch.modules import script_line
from opbase.frontends.torch.signatures import has_parts, in_parts, named_arguments
from opbase.frontends.torch.untraced import untraced
from opbase.runtime.device import Device, device_of
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor

# Methods that read without calling an operator. The first give others the memory itself.
_SHARING = ("numpy", "__array__", "__dlpack__")
_READING = (*_SHARING, "tolist", "__reduce_ex__", "__deepcopy__", "__repr__")
# What follows these cannot be seen, and need not be a read.
_ADDRESSING = ("data_ptr", "untyped_storage", "storage")


class PinnedMemory:
    """What a pinned storage carries."""

    def __init__(self) -> None:
        self.buffer: Buffer | None = None  # stands for it in the latest device's race checks
        self.unchecked_views: WeakValueDictionary[int, Any] = WeakValueDictionary()

    @property
    def is_in_flight(self) -> bool:
        buffer = self.buffer
        return buffer is not None and not device_of(buffer).host.is_after(buffer.history.last_uses)

    def finish_copies(self) -> None:
        """For accesses that are not seen, so that they find no stale values. It orders nothing."""
        if self.buffer is not None and self.is_in_flight:
            device_of(self.buffer).drain()


def pinned_memory(tensor: torch.Tensor) -> PinnedMemory | None:
    with torch._C.DisableTorchFunctionSubclass():
        has_storage = tensor.is_cpu and torch._C._has_storage(tensor)
        return getattr(tensor.untyped_storage(), "pinned", None) if has_storage else None


def is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    return pinned_memory(tensor) is not None


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Marks a new tensor's memory as pinned, so that the host need not stage its copies."""
    if not is_pinned(tensor):
        tensor.untyped_storage().pinned = PinnedMemory()
    watch(tensor, tensor)
    return tensor


def watch(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """For a tensor that has, or is about to get, the memory of `data`."""
    if (memory := pinned_memory(data)) is None or isinstance(tensor, PinnedTensor):
        return
    if type(tensor) in _WATCHED_CLASSES:
        tensor.__class__ = _WATCHED_CLASSES[type(tensor)]
    else:
        memory.unchecked_views[id(tensor)] = tensor
        memory.finish_copies()


def as_transfer_side(tensor: torch.Tensor, device: Device) -> Tensor:
    """The bytes of a contiguous pinned tensor."""
    memory, size = pinned_memory(tensor), tensor.untyped_storage().nbytes()
    assert memory is not None
    if memory.buffer is None or memory.buffer.device is not device or memory.buffer.size < size:
        memory.buffer = Buffer(device, size, "pinned", script_line())
    offset = tensor.storage_offset() * tensor.element_size()
    return Tensor(memory.buffer, Layout.dense((tensor.nbytes,), "uint8"), offset)


def check_host_access(tensor: torch.Tensor, writes: bool, what: str) -> None:
    memory = pinned_memory(tensor)
    if memory is None or memory.buffer is None or not (has_npu() and tensor.numel()):
        return
    width, device = tensor.element_size(), device_of(memory.buffer)
    layout = Layout.dense((*tensor.shape, width), "uint8")
    layout = layout._replace(strides=(*[stride * width for stride in tensor.stride()], 1))
    touch = memory.buffer, Region(tensor.storage_offset() * width, layout), writes
    try:
        with device.lock:
            device.streams.check_access(device.host, [touch], what, script_line())
    except OpbaseError as error:
        raise for_scripts(error) from None


class _HostAccesses(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would take seconds to load

    @untraced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op._opname, kwargs or {}
        if name.startswith(("is_", "_has_", "new_")) or name.endswith("_like"):
            return op(*args, **kwargs)
        if has_parts(op):  # only its parts tell whether it is a view
            with self:
                return in_parts(op, *args, **kwargs)
        given = named_arguments(op, args, kwargs)
        is_transfer = name in ("copy_", "_to_copy") and (
            any(each.is_npu for each in _tensors_in(args))
            or getattr(given.get("device"), "type", "") == "npu"
        )
        if not (op.is_view or torch.Tag.inplace_view in op.tags or is_transfer):
            for argument in op._schema.arguments:
                for tensor in _tensors_in(given.get(argument.name)):
                    check_host_access(tensor, argument.is_write, name)
        return op(*args, **kwargs)


class PinnedTensor(torch.Tensor):
    """During a call it is its plain class again, so that it prints and pickles as that."""

    @classmethod
    @untraced
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        watched = [x for x in _tensors_in([*args, *kwargs.values()]) if type(x) in _PLAIN_CLASSES]
        if not watched:  # it is in a container of another kind
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        memories = [*filter(None, map(pinned_memory, watched))]
        for tensor in watched:
            tensor.__class__ = _PLAIN_CLASSES.get(type(tensor), type(tensor))
        try:
            if name in _READING:
                check_host_access(args[0], False, name)
            for memory in memories if name in _ADDRESSING else ():
                memory.finish_copies()
            is_checked = name not in _READING and any(each.is_in_flight for each in memories)
            with _HostAccesses() if is_checked else nullcontext():
                result = function(*args, **kwargs)
        finally:
            for tensor in watched:
                watch(tensor, tensor)
        for memory in memories if name in _SHARING else ():
            memory.unchecked_views[id(result)] = result if type(result) is np.ndarray else memory
        for tensor in _tensors_in(result):
            watch(tensor, tensor)
        return result


class PinnedParameter(PinnedTensor, torch.nn.Parameter):
    pass


_WATCHED_CLASSES: dict[type, type] = {
    torch.Tensor: PinnedTensor,
    torch.nn.Parameter: PinnedParameter,
}
_PLAIN_CLASSES = {watched: plain for plain, watched in _WATCHED_CLASSES.items()}


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors_in(each)
