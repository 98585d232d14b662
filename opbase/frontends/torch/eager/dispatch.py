"""One call of an operator in the table: arguments in, promotion, results out."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from opbase import ops
from opbase.core.dtypes import DType
from opbase.core.errors import OpbaseError, Status
from opbase.core.garbage import collection_paused
from opbase.core.source import Source
from opbase.frontends.torch.aten.table import ASSERTIONS, Entry
from opbase.frontends.torch.context import begin_call, context_of, note_results, npu, submit_batch
from opbase.frontends.torch.eager.assertions import assert_arguments
from opbase.frontends.torch.eager.fallback import run_on_host
from opbase.frontends.torch.eager.memory_formats import (
    Order,
    elementwise_order,
    inverse,
    is_elementwise,
    result_order,
)
from opbase.frontends.torch.eager.plans import Plan
from opbase.frontends.torch.eager.promotion import kind, result_dtype
from opbase.frontends.torch.eager.translation import Translation
from opbase.frontends.torch.errors import for_scripts
from opbase.frontends.torch.memory.storage import check_device, resize
from opbase.frontends.torch.memory.valueless import assume_first, is_valueless, run_valueless
from opbase.frontends.torch.signatures import Signature
from opbase.frontends.torch.tensors import NPU, TORCH_DTYPES, Unsupported, operand, our_dtype
from opbase.ops.decompositions.calls import expanded
from opbase.runtime.device import Device, device_of
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.stream import Stream

_NUMBER_TYPES = (bool, int, float, complex)  # by `kind`
_MOST_PLANS = 1 << 14
_CHOOSING = ("aten::argmax", "aten::multinomial")
_BAD_ARGUMENTS = (Status.INVALID_PARAM, Status.INVALID_TENSOR)


class Kernel:
    """What PyTorch's dispatcher calls for one overload."""

    def __init__(self, op: Any, entry: Entry) -> None:
        self.op, self.entry, self.signature = op, entry, Signature(op)
        self.name: str = op._schema.name
        self._assertions = ASSERTIONS.get(op._opname, ())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parts: list[Any] = [self, torch.get_default_dtype(), *kwargs]
        slots: dict[Buffer, int] = {}
        is_repeatable = _describe((*args, *kwargs.values()) if kwargs else args, parts, slots)
        buffers, key = [*slots], tuple(parts)
        if not is_repeatable and not buffers and any(map(is_valueless, _leaves(args))):
            return run_valueless(self.op, args, kwargs)
        device = device_of(buffers[0]) if buffers else npu()
        context, arguments = context_of(device), len(buffers)
        with device.lock:
            stream, source = begin_call(device, context, buffers)
            plan = context.plans.get(key) if is_repeatable else None
            if plan is None:
                if not self.entry.pure:
                    submit_batch(device, context)
                try:
                    plan, is_pure = self._plan(device, stream, source, buffers, args, kwargs)
                except Unsupported as why:
                    # The host either has the kernel, or says in PyTorch's own words what is wrong.
                    return run_on_host(self.op, args, kwargs, str(why))
                context.impure_calls += not is_pure
                if is_pure and is_repeatable:
                    if len(context.plans) >= _MOST_PLANS:
                        context.plans.clear()
                    context.plans[key] = plan
            for assertion in self._assertions:
                assert_arguments(assertion, self.op, args, kwargs)
            if device.streams.guard is None and context.batch is None:
                device.host.spend(self.name, context.dispatch_us)
            results = plan.run(device, context, buffers, stream, source)
            note_results(device, context, buffers[arguments:], stream, source)
            if context.assume_zeros and self.name in _CHOOSING and results is not None:
                assume_first(results)
        return results if results is not None else self.signature.returned(args, kwargs)

    def _plan(
        self,
        device: Device,
        stream: Stream,
        source: Source,
        buffers: list[Buffer],
        args: Any,
        kwargs: dict[str, Any],
    ) -> tuple[Plan, bool]:
        """Runs the entry. The flag says whether an equal call would give an equal plan."""
        check_device(kwargs.get("device"))
        targets = self.signature.destinations(args, kwargs)
        shapes, start_us = [target.shape for target in targets], device.machine.host.now_us
        with collection_paused(), Translation(device, stream, source) as translation:
            try:
                if targets:
                    self._store(
                        translation, _leaves([self.translate(args, kwargs)]), targets, buffers
                    )
                results = None if targets else self._results(translation, args, kwargs, buffers)
            except OpbaseError as error:
                has_waited = device.machine.host.now_us != start_us  # so it may be earlier work's
                if error.status not in _BAD_ARGUMENTS or (has_waited and device.values):
                    raise for_scripts(error) from None
                raise Unsupported(str(error)) from None
        plan = Plan(buffers, translation.launches, results)
        is_pure = (
            self.entry.pure
            and device.machine.host.now_us == start_us
            and all(buffer.block is None for buffer in plan.made)
            and shapes == [target.shape for target in targets]
        )
        return plan, is_pure

    def _results(
        self, translation: Translation, args: Any, kwargs: dict[str, Any], arguments: list[Buffer]
    ) -> Any:
        """With the strides that PyTorch gives them, and in memory of their own."""
        operands = args[::-1] if self.name == "aten::rsub" else args
        order = elementwise_order(operands) if is_elementwise(self.op) else ()
        is_permuted = [*order] != sorted(order)
        convert = partial(_in_order, order) if is_permuted else operand
        results, taken = self.translate(args, kwargs, convert), set(arguments)

        def finished(result: Tensor) -> Tensor:
            is_temporary = result.buffer not in taken
            taken.add(result.buffer)
            if not (self.entry.sets_strides and is_temporary):
                stored_order = result_order(self.op, args, result.ndim)
                result = translation.stored(result, stored_order, is_temporary)
            return result.permute(*inverse(order)) if is_permuted else result

        return _mapped(finished, results)

    def translate(self, args: Any, kwargs: dict[str, Any], convert: Any = operand) -> Any:
        entry, bound = self.entry, self.signature.bind(args, kwargs)
        ours = {name: self._argument(name, value, convert) for name, value in bound.items()}
        if promoted := [name for name in entry.promote if name in bound]:
            dtype = result_dtype(_leaves(bound[name] for name in promoted), entry.floats)
            wide = ours.get(entry.wide)
            if isinstance(wide, Tensor) and (wide.shape, wide.dtype) == ((), DType.FLOAT32):
                promoted.remove(entry.wide)
            ours |= {name: _converted(ours[name], dtype) for name in promoted}
        keywords = {name: ours.pop(name) for name in self.signature.keywords if name in ours}
        return entry.function(*ours.values(), **keywords)

    def _argument(self, name: str, value: Any, convert: Any) -> Any:
        if isinstance(value, list):
            return [self._argument(name, each, convert) for each in value]
        if isinstance(value, torch.dtype):
            return our_dtype(value)
        if isinstance(value, complex):
            raise Unsupported("the chip has no complex numbers")
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cpu:
            return convert(value)
        if name == "indices" or (value.ndim == 0 and is_valueless(value)):
            return operand(value.to(NPU))  # as on any accelerator, these may be on the host
        if value.ndim == 0:
            number = self._argument(name, value.item(), convert)
            if name in self.entry.promote:
                return number
            is_double = value.dtype is torch.float64
            dtype = our_dtype(torch.float32 if is_double else value.dtype)
            return ops.fill(shape=(), dtype=dtype, value=number)
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{NPU} and {value.device}! ({name} of {self.name})"
        )

    def _store(
        self,
        translation: Translation,
        results: list[Any],
        targets: list[torch.Tensor],
        arguments: list[Buffer],
    ) -> None:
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
        made = [result.buffer for result in results]
        for result, target in zip(results, targets, strict=True):
            is_temporary = made.count(result.buffer) == 1 and result.buffer not in arguments
            translation.store(result, operand(target), is_temporary)


def _describe(values: Iterable[Any], key: list[Any], slots: dict[Buffer, int]) -> bool:
    """Adds all that an entry can see of the arguments to `key`, and numbers their buffers.

    It gives false if they hold more than that: a tensor on the host.
    """
    is_complete = True
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.is_cpu:
                is_number = value.ndim == 0 and not is_valueless(value)
                key.append((value.dtype, repr(value.item()) if is_number else None))
                is_complete &= is_number
            else:
                buffer = value.untyped_storage().buffer
                slot = slots.setdefault(buffer, len(slots)), not buffer.size  # freed by `resize_`
                key.append((slot, value.shape, value.stride(), value.storage_offset(), value.dtype))
        elif type(value) is list:
            key.append((list, len(value)))
            is_complete &= _describe(value, key, slots)
        else:  # 1, 1.0 and True are equal, and so are 0.0 and -0.0
            key.append(value if value is None or type(value) is int else repr(value))
    return is_complete


def check_no_repeats(target: torch.Tensor) -> None:
    axes = zip(target.shape, target.stride(), strict=True)
    if target.numel() and any(size > 1 and not stride for size, stride in axes):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )


def _leaves(values: Any) -> list[Any]:
    leaves: list[Any] = []
    for value in values:
        leaves += _leaves(value) if isinstance(value, list | tuple) else [value]
    return leaves


def _mapped(function: Callable[[Tensor], Tensor], results: Any) -> Any:
    if isinstance(results, list | tuple):
        return type(results)([_mapped(function, each) for each in results])
    return function(results) if isinstance(results, Tensor) else results


def _converted(value: Any, dtype: torch.dtype) -> Any:
    ours = our_dtype(dtype)
    if isinstance(value, list):
        return [_converted(each, dtype) for each in value]
    if isinstance(value, Tensor):
        return value if value.dtype is ours else ops.cast(value, dtype=ours)
    return None if value is None else _NUMBER_TYPES[kind(dtype)](value)


def _in_order(order: Order, tensor: torch.Tensor) -> Tensor:
    """An operand of an elementwise operator, with its axes as they will lie in the result."""
    x = operand(tensor)
    return expanded(x, (*[1] * (len(order) - x.ndim), *x.shape)).permute(*order) if x.ndim else x
