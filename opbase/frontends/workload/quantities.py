"""Numbers with units inside expressions. A size is simply its number of bytes."""

from collections.abc import Callable
from operator import add, mul, sub, truediv
from typing import Any, NamedTuple

from hwmodel.spec import units
from opbase.core.errors import OpbaseError

_DIMENSIONS = (units.SIZE, units.TIME, units.BANDWIDTH, units.FREQUENCY)
_BY_UNIT = {unit.lower(): dimension for dimension in _DIMENSIONS for unit in dimension.scales}


class Quantity(NamedTuple):
    amount: float  # in the model's unit
    dimension: units.Dimension

    def __repr__(self) -> str:
        unit = self.dimension.example.split()[1]
        return f"{self.amount / self.dimension.scales[unit]:.12g} {unit}"


def is_unit(word: str) -> bool:
    # `4b` is more often 4 times a param, or bits, than 4 bytes.
    return word != "b" and word.lower().replace("μ", "u") in _BY_UNIT


def quantity(number: str, unit: str) -> Quantity | int:
    dimension = _BY_UNIT[unit.lower().replace("μ", "u")]
    try:
        amount = dimension.parse(f"{number} {unit}")
    except ValueError as error:
        raise OpbaseError(str(error)) from None
    return round(amount) if dimension is units.SIZE else Quantity(amount, dimension)


def combine(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Arithmetic with a quantity on either side. Raises TypeError where the units do not fit."""
    if isinstance(left, Quantity) and isinstance(right, Quantity):
        if left.dimension == right.dimension and operation in (add, sub, truediv):
            amount = operation(left.amount, right.amount)
            return amount if operation is truediv else Quantity(amount, left.dimension)
    elif isinstance(left, Quantity):
        if operation in (mul, truediv):
            return Quantity(operation(left.amount, right), left.dimension)
    elif operation is mul:
        return Quantity(left * right.amount, right.dimension)
    elif operation is truediv and right.dimension == units.BANDWIDTH:
        return Quantity(left / right.amount, units.TIME)
    raise TypeError("the units do not fit")
