"""One call of an operator in the table: arguments in, promotion, results out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from opbase import ops
from opbase.core.errors import OpbaseError
from opbase.frontends.torch.aten.table import Entry
from opbase.frontends.torch.context import npu, script_line
from opbase.frontends.torch.eager import EagerCall
from opbase.frontends.torch.fallback import run_on_host
from opbase.frontends.torch.promotion import kind, result_dtype
from opbase.frontends.torch.signatures import Signature
from opbase.frontends.torch.storage import resize
from opbase.frontends.torch.tensors import (
    NPU,
    TORCH_DTYPES,
    Unsupported,
    buffer_of,
    operand,
    our_dtype,
    to_torch,
)
from opbase.runtime.device import device_of
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor

_NUMBER_TYPES = (bool, int, float, complex)  # by `kind`


class Kernel:
    """What PyTorch's dispatcher calls for one overload."""

    def __init__(self, op: Any, entry: Entry) -> None:
        self.op, self.entry, self.signature = op, entry, Signature(op)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature = self.signature
        bound, targets = signature.bind(args, kwargs), signature.destinations(args, kwargs)
        buffers = [buffer_of(t) for t in _leaves(bound.values()) if _is_on_device(t)]
        device = device_of(buffers[0]) if buffers else npu()
        with device.lock, EagerCall(device, script_line()) as call:
            try:
                results = self._translate(bound)
                if targets:
                    self._store(call, _leaves([results]), targets)
                else:
                    results = _owned(results, set(buffers))
            except (Unsupported, OpbaseError) as error:
                reason = str(error)
            else:
                device.flush()
                if not targets:
                    return _returned(results)
                if signature.returns_nothing:
                    return None
                return targets[0] if len(targets) == 1 else tuple(targets)
        # The host either has the kernel, or says in PyTorch's own words what is wrong.
        return run_on_host(self.op, args, kwargs, reason)

    def _translate(self, bound: dict[str, Any]) -> Any:
        entry = self.entry
        ours = {name: self._argument(name, value) for name, value in bound.items()}
        if promoted := [name for name in entry.promote if name in bound]:
            dtype = result_dtype(_leaves(bound[name] for name in promoted), entry.floats)
            ours |= {name: _converted(ours[name], dtype) for name in promoted}
        keywords = {name: ours.pop(name) for name in self.signature.keywords if name in ours}
        return entry.function(*ours.values(), **keywords)

    def _argument(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._argument(name, each) for each in value]
        if isinstance(value, torch.dtype):
            return our_dtype(value)
        if isinstance(value, complex):
            raise Unsupported("the chip has no complex numbers")
        if not isinstance(value, torch.Tensor):
            return value
        if value.device == NPU:
            return operand(value)
        if name == "indices":  # as on any accelerator, these alone may be on the host
            return operand(value.to(NPU))
        if value.ndim == 0:
            number = self._argument(name, value.item())
            if name in self.entry.promote:
                return number
            return ops.fill(shape=(), dtype=our_dtype(value.dtype), value=number)
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{NPU} and {value.device}! ({name} of {self.op._schema.name})"
        )

    def _store(self, call: EagerCall, results: list[Any], targets: list[torch.Tensor]) -> None:
        for result, target in zip(results, targets, strict=True):
            if target.device != NPU:
                raise RuntimeError(
                    f"Expected out tensor to have device {NPU}, but got {target.device} instead"
                )
            if not torch.can_cast(TORCH_DTYPES[result.dtype], target.dtype):
                raise Unsupported(f"{result.dtype} does not go into {target.dtype}")
            if self.signature.is_in_place and result.shape != target.shape:
                raise Unsupported(f"{list(result.shape)} does not go into {list(target.shape)}")
            check_no_repeats(resize(target, result.shape))
        for result, target in zip(results, targets, strict=True):
            is_only_use = sum(other.buffer is result.buffer for other in results) == 1
            call.store(result, operand(target), is_only_use)


def check_no_repeats(target: torch.Tensor) -> None:
    if any(
        size > 1 and not stride for size, stride in zip(target.shape, target.stride(), strict=True)
    ):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )


def _is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device == NPU


def _leaves(values: Any) -> list[Any]:
    leaves: list[Any] = []
    for value in values:
        leaves += _leaves(value) if isinstance(value, list | tuple) else [value]
    return leaves


def _converted(value: Any, dtype: torch.dtype) -> Any:
    ours = our_dtype(dtype)
    if isinstance(value, list):
        return [_converted(each, dtype) for each in value]
    if isinstance(value, Tensor):
        return value if value.dtype is ours else ops.cast(value, dtype=ours)
    return None if value is None else _NUMBER_TYPES[kind(dtype)](value)


def _owned(results: Any, taken: set[Buffer]) -> Any:
    """A result shares memory with no argument and no other result, nor among its elements."""
    if isinstance(results, list | tuple):
        return type(results)(_owned(each, taken) for each in results)
    if not isinstance(results, Tensor):
        return results
    if results.buffer in taken or results.nbytes > results.layout.span_bytes:
        return ops.copy(results)
    taken.add(results.buffer)
    return results


def _returned(results: Any) -> Any:
    if isinstance(results, Sequence):
        return type(results)(map(_returned, results))
    return to_torch(results) if isinstance(results, Tensor) else results
