"""Checks attributes and tilings from a file against the types that the operator declares."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, get_type_hints

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from opbase.core.errors import OpbaseError
from opbase.core.forms import problem, quoted
from opbase.frontends.workload.quantities import Quantity


def conformed(function: Callable[..., Any], key: str, value: Any) -> Any:
    """The value as the parameter `key` takes it: 1e3 may become 1000, and `no` false."""
    if isinstance(value, Quantity):
        raise OpbaseError(f"expected a plain number, not {quoted(value)}")
    adapter = _adapter(function, key)
    if adapter is None or value is None:
        return value
    try:
        converted = adapter.validate_python(value)
    except ValidationError as error:
        faults: list[Mapping[str, Any]] = list(error.errors())
        raise OpbaseError(problem(max(faults, key=lambda fault: len(fault["loc"])))) from None
    # A whole number stays exact where a float would do.
    return value if type(value) is int and isinstance(converted, float) else converted


@cache
def _adapter(function: Callable[..., Any], key: str) -> TypeAdapter[Any] | None:
    """None for a parameter with no annotation that can be checked."""
    try:
        hint = get_type_hints(function)[key]
        return TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True))
    except (KeyError, NameError, TypeError, PydanticUserError):
        return None
