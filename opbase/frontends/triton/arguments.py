"""A launch's tensors as flat operands. A pointer may reach all that its tensor spans."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib import import_module
from math import gcd
from typing import Any, NamedTuple

from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from opbase.core.dtypes import DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.frontends.triton.kernel import Address
from opbase.runtime.memory.tensor import Tensor

# The integers of Triton's IR have no sign, and it keeps a bool in a byte.
_STORED_AS = {
    DType.BOOL: DType.INT8,
    DType.UINT8: DType.INT8,
    DType.UINT16: DType.INT16,
    DType.UINT32: DType.INT32,
}


@dataclass
class Pointed:
    """A tensor argument, with what Triton asks of one."""

    tensor: Tensor
    dtype: Any
    is_from_torch: bool = False

    def data_ptr(self) -> int:
        return self.tensor.offset


def pointed(name: str, value: Any) -> Any:
    """The argument with each tensor in it as a `Pointed`."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, tuple):
        parts = [pointed(name, part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if isinstance(value, TensorWrapper):
        base = pointed(name, value.base)
        return Pointed(base.tensor, value.dtype, base.is_from_torch)
    if isinstance(value, TensorDescriptor):
        raise invalid_tensor(
            f"{name} is a descriptor from the host, which opbase cannot translate; "
            "pass its tensor, and use tl.make_tensor_descriptor in the kernel"
        )
    if isinstance(value, Tensor):
        if value.dtype.is_packed or value.format.is_blocked:
            raise invalid_tensor(f"Triton has no pointer to {name}, which is {value}")
        return Pointed(value.fixed(), value.dtype.label)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if value.device.type != "npu":
            raise invalid_tensor(f"{name} is on the {value.device.type}; move it with .npu()")
        tensor = import_module("opbase.frontends.torch.tensors").from_torch(value)
        return Pointed(tensor, tensor.dtype.label, is_from_torch=True)
    return value


class Operands(NamedTuple):
    """Those that are written come last."""

    tensors: list[Tensor]
    names: tuple[str, ...]
    inputs: int
    addresses: dict[str, Address]


def operands_of(tensors: Mapping[str, Tensor], written: Collection[str]) -> Operands:
    """Tensors share an operand if they overlap and the kernel writes one, so the checks see it."""
    groups: list[list[str]] = []
    ends: dict[object, tuple[int, list[str]]] = {}
    for name, tensor in sorted(tensors.items(), key=lambda pair: pair[1].offset):
        end, group = ends.get(tensor.buffer, (0, []))
        if tensor.offset >= end or not tensor.size:
            groups.append(group := [])
        group.append(name)
        if tensor.size:
            ends[tensor.buffer] = max(end, tensor.region.end), group
    outputs = [group for group in groups if any(name in written for name in group)]
    inputs = [[name] for group in groups if group not in outputs for name in group]
    place = [*tensors].index
    groups = [g for each in (inputs, outputs) for g in sorted(each, key=lambda g: place(g[0]))]
    flats = [_flat({name: tensors[name] for name in group}) for group in groups]
    addresses = {
        name: Address(number, (tensors[name].offset - flat.offset) // flat.dtype.itemsize)
        for number, (group, flat) in enumerate(zip(groups, flats, strict=True))
        for name in group
    }
    return Operands(flats, tuple(" or ".join(group) for group in groups), len(inputs), addresses)


def _flat(tensors: Mapping[str, Tensor]) -> Tensor:
    first, *others = tensors.values()
    dtype = _STORED_AS.get(first.dtype, first.dtype)
    if any(other.dtype.bits != dtype.bits for other in others):
        raise invalid_tensor(
            f"{' and '.join(tensors)} overlap, with elements of different sizes, and the kernel "
            "writes there; give each its own memory"
        )
    size = dtype.elements_in(max(each.region.end for each in tensors.values()) - first.offset)
    layout = Layout.dense((size,), dtype)._replace(alignment=gcd(first.offset, 512))
    return Tensor(first.buffer, layout, first.offset)
