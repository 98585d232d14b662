"""An aten overload's arguments, and the in-place and `out=` overloads that go with it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# An entry does not see these.
_PLACEMENT = ("layout", "device", "pin_memory", "memory_format")
_DEFAULT_DTYPES = {4: torch.int64}  # the schema gives an enum's default as its number


def overload(name: str) -> Any:
    """From `add.Tensor`, or `npu::npu_swiglu` outside aten."""
    namespace, _, name = name.rpartition("::")
    packet, _, variant = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), variant or "default")


def has_parts(op: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE))


def in_parts(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the composite that PyTorch has in C++. `op.decompose` may pick one that copies more."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that the call gives."""
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs


class Signature:
    def __init__(self, op: Any) -> None:
        self.op = op

    @cached_property
    def arguments(self) -> Sequence[Any]:
        return [each for each in self.op._schema.arguments if not each.is_out]

    @cached_property
    def outs(self) -> Sequence[str]:
        return [each.name for each in self.op._schema.arguments if each.is_out]

    @cached_property
    def is_in_place(self) -> bool:
        return bool(self.op._schema.name.endswith("_") and self.arguments[0].is_write)

    @cached_property
    def keywords(self) -> Sequence[str]:
        return [each.name for each in self.arguments if each.kwarg_only]

    @cached_property
    def _returns(self) -> bool:
        return bool(self.op._schema.returns)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument by name. PyTorch leaves out those that have their defaults."""
        bound = {}
        for position, each in enumerate(self.arguments):
            if position < len(args):
                bound[each.name] = args[position]
            elif not (each.kwarg_only and each.name in _PLACEMENT):
                default = each.default_value
                if each.name == "dtype" and default is not None:
                    default = _DEFAULT_DTYPES[default]
                bound[each.name] = kwargs.get(each.name, default)
        return bound

    def destinations(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        given = [args[0]] if self.is_in_place else [kwargs[name] for name in self.outs]
        return given[0] if given and isinstance(given[0], list) else given

    def returned(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What an overload that writes to its arguments gives back."""
        if not self._returns:
            return None
        targets = self.destinations(args, kwargs)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def variants(self) -> Iterator[Any]:
        """The overloads that compute the same, but into `self` or `out`."""
        schema = self.op._schema
        namespace, _, name = schema.name.partition("::")
        wanted = _parameters(self)
        for packet_name in () if self.is_in_place else (name, f"{name}_"):
            packet = getattr(getattr(torch.ops, namespace), packet_name, None)
            for variant in packet.overloads() if packet else ():
                other = Signature(getattr(packet, variant))
                is_dispatched = torch._C._dispatch_has_kernel(other.op.name())
                if (
                    (other.outs or other.is_in_place)
                    and is_dispatched
                    and _parameters(other) == wanted
                ):
                    yield other.op


def _parameters(signature: Signature) -> list[tuple[str, str]]:
    arguments = signature.arguments
    return [(each.name, str(each.type)) for each in arguments if each.name not in _PLACEMENT]
