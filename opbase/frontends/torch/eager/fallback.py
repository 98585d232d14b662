"""Operators with no kernel run on the host, and are charged their copies."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from opbase.core.errors import OpbaseError
from opbase.frontends.torch.context import context_of, npu
from opbase.frontends.torch.eager.memory_formats import elementwise_order, inverse
from opbase.frontends.torch.errors import NoKernel
from opbase.frontends.torch.memory.storage import check_device, resize
from opbase.frontends.torch.memory.transfers import download, upload
from opbase.frontends.torch.memory.valueless import is_valueless, run_valueless, valueless
from opbase.frontends.torch.signatures import named_arguments
from opbase.frontends.torch.tensors import NPU, owner_of

_CPU = torch.device("cpu")
# These never read `self`, which may be uninitialised.
_OVERWRITING = {
    f"aten::{name}_"
    for name in (
        *("copy", "fill", "zero", "normal", "uniform", "random", "bernoulli"),
        *("exponential", "cauchy", "geometric", "log_normal"),
    )
}


def run_on_host(op: Any, args: Any, kwargs: dict[str, Any], reason: str) -> Any:
    schema = op._schema
    if schema.name.startswith("opbase::"):
        raise NoKernel(reason)
    args = _numbers_as_tensors(op, args)
    given = named_arguments(op, args, kwargs)
    check_device(given.get("device"))
    outputs = _on_device([given[each.name] for each in schema.arguments if each.is_out])
    inputs = _on_device([given.get(each.name) for each in schema.arguments if not each.is_out])
    if not (inputs or outputs) and any(map(is_valueless, tree_leaves(given))):
        return run_valueless(op, args, kwargs)
    written = _on_device([given.get(each.name) for each in schema.arguments if each.is_write])
    # Batch norm updates its running statistics, though its schema does not say so.
    if given.get("training") and "batch_norm" in schema.name and "backward" not in schema.name:
        written += _on_device([given.get("running_mean"), given.get("running_var")])
    if schema.name in _OVERWRITING:
        outputs.append(inputs.pop(0))
    device = owner_of((inputs + outputs)[0]) if inputs or outputs else npu()
    context = context_of(device)

    copies = {id(tensor): torch.empty_like(tensor, device=_CPU) for tensor in outputs}
    copies |= {id(tensor): _on_host(tensor) for tensor in inputs}
    if any(map(is_valueless, copies.values())):
        copies |= {id(tensor): valueless(tensor.shape, tensor.dtype) for tensor in written}

    def to_host(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == NPU.type:
            return _CPU
        return copies.get(id(value), value)

    args, kwargs = tree_map(to_host, (args, kwargs))
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with _drawing_from(context.generator) if is_random else nullcontext():
        results = op(*args, **kwargs)
    context.fallback_calls[schema.name] += 1
    context.fallback_reasons.setdefault(schema.name, reason)

    for tensor in written:
        upload(resize(tensor, copies[id(tensor)].shape), copies[id(tensor)])
    originals = {id(copies[id(tensor)]): tensor for tensor in written}

    def to_device(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in originals:
            return originals[id(value)]
        if value.layout is not torch.strided or value.is_quantized:
            raise OpbaseError(f"{schema.name} gives a kind of tensor that the npu does not hold")
        with device.current():
            result = torch.empty_like(value, device=NPU)
        upload(result, value)
        return result

    return tree_map(to_device, results)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """With its order of axes, which the results may follow."""
    order = tuple(elementwise_order([tensor]))
    return download(tensor.permute(order)).permute(inverse(order))


@contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    """The device's random numbers follow its own seed, wherever they are drawn."""
    host_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _numbers_as_tensors(op: Any, args: Any) -> Any:
    """The dispatcher hands over a number that PyTorch had wrapped in a tensor unwrapped."""
    if torch._C._should_allow_numbers_as_tensors(op._opname):
        return args
    first = next((each for each in args if isinstance(each, torch.Tensor)), None)
    return [
        torch.tensor(
            value, dtype=first if first is None else torch.result_type(first, value), device=_CPU
        )
        if isinstance(value, int | float | complex) and isinstance(each.type, torch.TensorType)
        else value
        for value, each in zip(args, op._schema.arguments, strict=False)
    ]


def _on_device(values: Any) -> list[torch.Tensor]:
    return [v for v in tree_leaves(values) if isinstance(v, torch.Tensor) and v.is_npu]
