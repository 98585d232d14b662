"""Tensors on the host that hold no values, for a device that only times.

Such a tensor says that it is on the CPU, but has the npu's dispatch keys, so every operator on it
comes here and gives another like it. Weights become such tensors as modules register them.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from opbase.frontends.torch.context import context_of, has_npu, npu
from opbase.frontends.torch.modules import script_line
from opbase.frontends.torch.signatures import named_arguments
from opbase.frontends.torch.tensors import NPU, operand, stored_bits
from opbase.runtime.calls.copies import initialize
from opbase.runtime.memory.known import UnknownValue

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SMALLEST_WEIGHT = 1 << 16  # elements; those below it cost little, and may steer the script


def valueless(
    shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
) -> torch.Tensor:
    """Its pages are never touched, so the operating system never provides them."""
    strides = strides or torch.empty(shape, device="meta").stride()
    blank = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    tensor = torch.Tensor._make_subclass(torch.Tensor, blank, False, device_for_backend_keys=NPU)
    tensor.untyped_storage().is_valueless = True
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def is_valueless(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_cpu
        and torch._C._dispatch_keys(value).has(torch._C.DispatchKey.PrivateUse1)
    )


def drop_values(tensor: torch.Tensor) -> bool:
    """For a tensor that is given unknown values. It fails if another tensor shows its memory."""
    if is_valueless(tensor):
        return True
    holders = [tensor] if tensor._base is None else [tensor, tensor._base]
    storage = tensor.untyped_storage()  # which counts as one more use
    if torch._C._storage_Use_Count(storage._cdata) > len(holders) + 1:
        return False
    for each in holders:
        each.data = _without_values(each)
        vars(each.untyped_storage()).update(vars(storage))  # it stays pinned
    return True


def assume_or_refuse() -> None:
    context, line = context_of(npu()), script_line()
    if not context.assume_zeros:
        raise UnknownValue(
            f"{line} reads a value that is unknown, since this run only times. Compute "
            "values, or take such values to be zero with --assume-zeros (from Python, "
            "opbase.torch.configure(assume_zeros=True))"
        )
    context.assumed_at[line] = None


def assume_first(choices: torch.Tensor) -> None:
    """Unknown tokens become token 0, so that a loop which generates them can see its end."""
    tensor = operand(choices)
    if not tensor.is_known:
        assume_or_refuse()
        initialize(tensor, np.zeros(tensor.shape, tensor.dtype.numpy))


def known(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the host whose values the script may read."""
    if not is_valueless(tensor):
        return tensor
    assume_or_refuse()
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")


def run_valueless(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operator on the host, of which some argument has no values."""
    schema = op._schema
    given = named_arguments(op, args, kwargs)
    written = tree_leaves([given.get(each.name) for each in schema.arguments if each.is_write])
    if not all(tensor is None or drop_values(tensor) for tensor in written):
        return _run_on_zeros(op, args, kwargs)
    if written and schema.name.endswith("_"):
        return args[0] if schema.returns else None
    metas = {id(each): _on_meta(each) for each in tree_leaves(given)}
    try:
        results = op(*tree_map(lambda v: metas[id(v)], args), **tree_map(_on_meta, kwargs))
    except (NotImplementedError, RuntimeError):  # the result's shape depends on the values
        return _run_on_zeros(op, args, kwargs)
    if written:
        outputs = zip(written, tree_leaves(results), strict=True)
        results = tuple(tensor.resize_(result.shape) for tensor, result in outputs)
        return results[0] if len(results) == 1 else results
    return tree_map(_without_values, results)


def _run_on_zeros(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map(lambda v: known(v) if is_valueless(v) else v, (args, kwargs))
    return op(*args, **kwargs)


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _without_values(value: Any) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    return valueless(value.shape, value.dtype, value.stride()) if is_tensor else value


def _drop_weight(module: torch.nn.Module, name: str, parameter: Any) -> None:
    if type(parameter) is not torch.nn.Parameter or not has_npu() or npu().values:
        return
    is_large = parameter.is_cpu and parameter.numel() >= _SMALLEST_WEIGHT
    if is_large and parameter.layout is torch.strided and not is_valueless(parameter):
        parameter.data = _without_values(parameter)


def _saving(method: Callable[..., Any], on_device: bool) -> Callable[..., Any]:
    """For methods that hand a tensor's memory on. Zeros must never replace a real checkpoint."""

    @wraps(method)
    def save(tensor: torch.Tensor, *args: Any) -> Any:
        if type(tensor) in _PLAIN and (
            is_valueless(tensor)
            or (on_device and tensor.is_npu and not stored_bits(tensor).is_known)
        ):
            raise UnknownValue(
                f"{script_line()} saves tensors or takes their address, and this run only times, "
                "so they have no values; compute values, or leave that out"
            )
        return method(tensor, *args)

    return save


def _reading(method: Callable[..., Any], copies: bool) -> Callable[..., Any]:
    """For methods that read the CPU's memory without calling an operator."""

    @wraps(method)
    def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(tensor) in _PLAIN:
            is_copied = tensor.is_npu and (copies or kwargs.get("force"))
            tensor = known(tensor.cpu() if is_copied else tensor)
        return method(tensor, *args, **kwargs)

    return read


def install() -> None:
    torch.nn.modules.module.register_module_parameter_registration_hook(_drop_weight)
    torch.Tensor._reduce_ex_internal = _saving(torch.Tensor._reduce_ex_internal, on_device=True)
    torch.Tensor.data_ptr = _saving(torch.Tensor.data_ptr, on_device=False)
    torch.Tensor.tolist = _reading(torch.Tensor.tolist, copies=True)
    torch.Tensor.numpy = _reading(torch.Tensor.numpy, copies=False)
    # This initialiser draws again until the values are in range.
    truncated_normal = torch.nn.init._no_grad_trunc_normal_

    def unless_unknown(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_unknown = is_valueless(tensor) or (tensor.is_npu and not npu().values)
        return tensor if is_unknown else truncated_normal(tensor, *args, **kwargs)

    torch.nn.init._no_grad_trunc_normal_ = unless_unknown
