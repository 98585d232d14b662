"""Checks of the arguments of public calls."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Shape

Kind = TypeVar("Kind")
MAX_AXES = 32


def expect(value: object, kind: type[Kind], what: str) -> Kind:
    """`what` says where such a thing comes from, as in "an event from create_event"."""
    if not isinstance(value, kind):
        raise OpbaseError(f"expected {what}, not {describe(value)}")
    return value


def whole_number(value: Any, what: str, least: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise OpbaseError(f"{what} must be a whole number, not {describe(value)}") from None
    if number < least:
        raise OpbaseError(f"{what} must be at least {least}, not {number}")
    return number


def check_counts(what: str, counts: Any, length: int, most: int) -> None:
    is_list = isinstance(counts, Sequence) and len(counts) == length
    if not is_list or not all(isinstance(n, int) and 0 <= n <= most for n in counts):
        raise OpbaseError(
            f"{what} needs {length} whole numbers from 0 to {most}, not {describe(counts)}"
        )


def as_indices(numbers: Sequence[int] | int) -> Shape:
    """One number stands for a list of one."""
    try:
        return tuple(map(operator.index, numbers if isinstance(numbers, Iterable) else [numbers]))
    except TypeError:
        raise invalid_tensor(f"expected a list of whole numbers, not {describe(numbers)}") from None


def as_shape(shape: Sequence[int] | int, least: int = 0) -> Shape:
    dims = as_indices(shape)
    if min(dims, default=0) < least:
        raise invalid_tensor(f"shape {list(dims)} has a negative size")
    if len(dims) > MAX_AXES:
        raise invalid_tensor(f"a tensor has at most {MAX_AXES} axes, not {len(dims)}")
    return dims


def describe(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 and "\n" not in text else f"a {type(value).__name__}"
