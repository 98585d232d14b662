"""Wrappers for the methods of `UntypedStorage` that would touch an npu storage's address."""

from collections.abc import Callable
from typing import Any

import torch

from opbase.frontends.torch.memory.storage import allocate, as_bytes, resize_storage
from opbase.frontends.torch.memory.valueless import valueless
from opbase.frontends.torch.tensors import NPU

Function = Callable[..., Any]


def _new(original: Function) -> Function:
    def new(cls: type, *args: Any, **options: Any) -> Any:
        if torch.device(options.get("device") or "cpu").type != NPU.type:
            return original(cls, *args, **options)
        (size,) = args or (0,)
        return allocate(size) if isinstance(size, int) else _copied_to_npu(original(cls, size))

    return new


def _write(original: Function) -> Function:
    return lambda storage, *args: original(
        storage.cpu() if storage.device == NPU else storage, *args
    )


def _read(original: Function) -> Function:
    """For pickles, and checkpoints in the old format."""

    def read(storage: Any, *args: Any) -> Any:
        if storage.device != NPU:
            return original(storage, *args)
        storage.copy_(original(torch.UntypedStorage(storage.nbytes()), *args))
        return storage

    return read


def _to(original: Function) -> Function:
    def to(storage: Any, *, device: Any, non_blocking: bool = False) -> Any:
        if torch.device(device).type != NPU.type or storage.device == NPU:
            return original(storage, device=device, non_blocking=non_blocking)
        return _copied_to_npu(storage)

    return to


def _clone(original: Function) -> Function:
    def clone(storage: Any) -> Any:
        if getattr(storage, "is_valueless", False):
            return valueless((storage.nbytes(),), torch.uint8).untyped_storage()
        return _copied_to_npu(storage) if storage.device == NPU else original(storage)

    return clone


def _resize(original: Function) -> Function:
    return lambda storage, size: (resize_storage if storage.device == NPU else original)(
        storage, size
    )


def _copied_to_npu(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    copy = allocate(storage.nbytes())
    source = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    as_bytes(copy).copy_(source)
    return copy


WRAPPERS = {
    "__new__": _new,
    "_write_file": _write,
    "_set_from_file": _read,
    "to": _to,
    "clone": _clone,
    "resize_": _resize,
}
