"""How a vendor's call is defined, so that no argument is ever ignored."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch

from opbase.core.errors import OpbaseError
from opbase.frontends.torch.modules import script_line
from opbase.frontends.torch.signatures import Signature, overload

NAMES: dict[str, None] = {}
# A dtype reaches an `int` argument as its number in c10::ScalarType.
_DTYPES = {1: torch.int8, 3: torch.int32, 5: torch.float16, 6: torch.float32, 15: torch.bfloat16}
_library = torch.library.Library("npu", "DEF")


class Refused(Exception):
    """Says what is not supported. The call adds its name and the script's line."""


def vendor(*schemas: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function names the arguments that it supports. Others must keep their defaults."""

    def define(function: Callable[..., Any]) -> Callable[..., Any]:
        supported = signature(function).parameters
        for schema in schemas:
            NAMES[_library.define(" ".join(schema.split()))] = None
            name = schema.partition("(")[0]
            call = _Call(Signature(overload(f"npu::{name}")), function, set(supported))
            _library.impl(name, call, "CompositeImplicitAutograd")
        return function

    return define


class _Call:
    def __init__(self, schema: Signature, function: Callable[..., Any], supported: set[str]):
        self._schema, self._function, self._supported = schema, function, supported

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = self._schema.bind(args, kwargs)
        try:
            for each in self._schema.arguments:
                value = bound[each.name]
                is_tensor = isinstance(value, torch.Tensor)
                if each.name not in self._supported:
                    if is_tensor or value not in (each.default_value, []):
                        raise Refused(f"the argument {each.name}")
                elif is_tensor and value.is_cpu:
                    raise RuntimeError(f"{self._name}: {each.name} must be on the npu")
            return self._function(**{n: v for n, v in bound.items() if n in self._supported})
        except Refused as what:
            raise OpbaseError(
                f"{self._name} at {script_line()}: opbase does not support {what}"
            ) from None

    @property
    def _name(self) -> str:
        return str(self._schema.op._opname)


def dtype_argument(
    name: str, value: int | torch.dtype | None, *allowed: torch.dtype
) -> torch.dtype:
    """The first of `allowed` is the default."""
    dtype = allowed[0] if value is None else _DTYPES.get(value, value)
    if dtype not in allowed:
        raise Refused(f"{name}={dtype} here, only {', '.join(map(str, allowed))}")
    return dtype
