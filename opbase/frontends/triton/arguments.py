"""A launch's tensors as flat operands. A pointer may reach all that its tensor spans."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from math import gcd
from typing import Any, NamedTuple

from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from opbase.core.dtypes import DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout
from opbase.frontends.triton.addresses import address_of, reachable
from opbase.frontends.triton.compiler import Binding
from opbase.frontends.triton.kernel import Address
from opbase.frontends.triton.translate.analysis import Accessed, uses_of
from opbase.frontends.triton.translate.translator import Place
from opbase.frontends.triton.translate.values import DTYPES
from opbase.frontends.triton.ttir import Op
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
    original: Any = None  # PyTorch's tensor, if it is one

    @property
    def is_from_torch(self) -> bool:
        return self.original is not None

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
        return Pointed(base.tensor, value.dtype, base.original)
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
        if value.dtype is torch.uint64:
            return Pointed(pointed(name, value.view(torch.int64)).tensor, "uint64", value)
        if value.device.type != "npu":
            raise invalid_tensor(f"{name} is on the {value.device.type}; move it with .npu()")
        tensor = import_module("opbase.frontends.torch.tensors").from_torch(value)
        return Pointed(tensor, tensor.dtype.label, value)
    return value


class Operands(NamedTuple):
    """Those that are written come last."""

    tensors: list[Tensor]
    names: tuple[str, ...]
    inputs: int
    addresses: dict[str, Address]


class Use(NamedTuple):
    """A tensor, with the type that the kernel's accesses to it have."""

    tensor: Tensor
    dtype: DType
    is_written: bool = False


def operands_for(binding: Binding, owner: object) -> tuple[Operands, tuple[Place, ...]]:
    """Those of the arguments, and of the tensors that the kernel reaches by their addresses."""
    uses, values = uses_of(binding.module), [*binding.values.values()]
    used = {
        name: _use(name, value.tensor, uses.accesses.get((uses.entry, number)))
        for number, (name, value) in enumerate(binding.values.items())
        if isinstance(value, Pointed)
    }
    if not uses.has_addresses:
        return _operands_of(used), ()
    for value in values:
        if isinstance(value, Pointed) and value.is_from_torch:
            value.original.data_ptr()  # so that the kernel sees the address that the script would
    casts: dict[str, Op] = {}
    for cast, arguments in uses.address_sources.items():
        sources = [
            _address_source(values[n], (uses.entry, n) in uses.cast_to_integers) for n in arguments
        ]
        for tensor in reachable([each for each in sources if each is not None], owner):
            name = f"the tensor at {address_of(tensor):#x}"
            casts[key := f"{name}|{len(casts)}"] = cast
            used[key] = _use(name, tensor, uses.accesses.get((cast, 0)))
    operands = _operands_of(used)
    return operands, tuple(
        Place(
            address_of(tensor) if tensor.size else 0,
            frozenset(op for key, op in casts.items() if operands.addresses[key].operand == n),
        )
        for n, tensor in enumerate(operands.tensors)
    )


def _address_source(value: Any, is_cast: bool) -> Tensor | int | None:
    """An integer, a pointer that the kernel makes one, or a table of addresses."""
    if not isinstance(value, Pointed):
        return value if isinstance(value, int) else None
    if is_cast:
        return address_of(value.tensor)
    return value.tensor if value.tensor.dtype is DType.INT64 else None


def _use(name: str, tensor: Tensor, accessed: Accessed | None) -> Use:
    own = _STORED_AS.get(tensor.dtype, tensor.dtype)
    if accessed is None:
        return Use(tensor, own)
    dtypes = [_STORED_AS.get(DTYPES[element], DTYPES[element]) for element in accessed.elements]
    if len({dtype.bits for dtype in dtypes}) > 1:
        raise OpbaseError(
            f"the kernel accesses {name} with elements of several sizes, which opbase cannot "
            "translate; pass a view of it for each size"
        )
    return Use(tensor, own if own.bits == dtypes[0].bits else dtypes[0], accessed.is_written)


def _operands_of(used: Mapping[str, Use]) -> Operands:
    """Tensors share an operand if they overlap and the kernel writes one, so the checks see it."""
    groups: list[list[str]] = []
    ends: dict[object, tuple[int, list[str]]] = {}
    for name, (tensor, *_) in sorted(used.items(), key=lambda pair: pair[1].tensor.offset):
        end, group = ends.get(tensor.buffer, (0, []))
        if tensor.offset >= end or not tensor.size:
            groups.append(group := [])
        group.append(name)
        if tensor.size:
            ends[tensor.buffer] = max(end, tensor.region.end), group
    outputs = [group for group in groups if any(used[name].is_written for name in group)]
    inputs = [[name] for group in groups if group not in outputs for name in group]
    place = [*used].index
    groups = [g for each in (inputs, outputs) for g in sorted(each, key=lambda g: place(g[0]))]
    names = tuple(" or ".join(dict.fromkeys(n.partition("|")[0] for n in g)) for g in groups)
    flats = [_flat(name, [used[n] for n in g]) for name, g in zip(names, groups, strict=True)]
    addresses = {
        name: Address(number, (tensor.offset - flat.offset) // tensor.dtype.itemsize)
        for number, (group, flat) in enumerate(zip(groups, flats, strict=True))
        for name, tensor in ((name, used[name].tensor) for name in group)
    }
    return Operands(flats, names, len(inputs), addresses)


def _flat(name: str, used: list[Use]) -> Tensor:
    first, dtype, _ = used[0]
    if any(each.dtype.bits != dtype.bits for each in used):
        raise invalid_tensor(
            f"{name.replace(' or ', ' and ')} overlap, with elements of different sizes, and the "
            "kernel writes there; give each its own memory"
        )
    widest = max(dtype.itemsize, *[each.tensor.dtype.itemsize for each in used])
    start = first.offset // widest * widest
    size = dtype.elements_in(max(each.tensor.region.end for each in used) - start)
    layout = Layout.dense((size,), dtype)._replace(alignment=gcd(start, 512))
    return Tensor(first.buffer, layout, start)
