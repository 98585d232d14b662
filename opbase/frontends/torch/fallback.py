"""Operators with no kernel run on the host, and are charged their copies."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from opbase.frontends.torch.context import context_of, npu
from opbase.frontends.torch.storage import empty, resize
from opbase.frontends.torch.tensors import NPU, owner_of
from opbase.frontends.torch.transfers import download, upload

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
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    outputs = _on_device([given[each.name] for each in schema.arguments if each.is_out])
    inputs = _on_device([given.get(each.name) for each in schema.arguments if not each.is_out])
    written = _on_device([given.get(each.name) for each in schema.arguments if each.is_write])
    # Batch norm updates its running statistics, though its schema does not say so.
    if given.get("training") and "batch_norm" in schema.name and "backward" not in schema.name:
        written += _on_device([given.get("running_mean"), given.get("running_var")])

    if schema.name in _OVERWRITING:
        outputs.append(inputs.pop(0))

    copies = {id(tensor): torch.empty_like(tensor, device=_CPU) for tensor in outputs}
    copies |= {id(tensor): download(tensor) for tensor in inputs}

    def to_host(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == NPU.type:
            return _CPU
        return copies.get(id(value), value)

    results = op(*tree_map(to_host, args), **tree_map(to_host, kwargs))

    operands = inputs + outputs
    context = context_of(owner_of(operands[0]) if operands else npu())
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
        result = empty(value.shape, dtype=value.dtype)
        upload(result, value)
        return result

    return tree_map(to_device, results)


def _on_device(values: Any) -> list[torch.Tensor]:
    return [v for v in tree_leaves(values) if isinstance(v, torch.Tensor) and v.device == NPU]
