"""Turns what a workload says into numbers, lists and words of the kind that a key needs."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from hwmodel.spec.units import SIZE, TIME, Dimension
from opbase.core.documents import Document, Keys, PlacedError
from opbase.core.errors import OpbaseError
from opbase.core.forms import quoted
from opbase.frontends.workload import expressions
from opbase.frontends.workload.quantities import Quantity

T = TypeVar("T")


class Evaluator:
    """Works out the values in one part of a file. `key` names the one to blame for a fault."""

    def __init__(self, document: Document, params: dict[str, Any], keys: Keys = ()) -> None:
        self.document, self.params, self.keys = document, params, keys

    def error(self, key: str | int, message: str) -> PlacedError:
        return self.document.error((*self.keys, key), f"{key}: {message}")

    def value(self, written: Any, key: str) -> Any:
        """A number, a list or a word."""
        return self._blamed(key, expressions.resolve, written, self.params)

    def number(self, written: Any, key: str) -> float:
        value = self._blamed(key, expressions.evaluate, written, self.params)
        if type(value) not in (int, float) or abs(value) > expressions.MAX_MAGNITUDE:
            raise self.error(key, f"expected a plain number, not {quoted(value)}")
        return float(value)

    def share(self, written: Any, key: str) -> float:
        """A number, which may also be written like `80%` or `1.5x`."""
        match = re.fullmatch(r"(.*[\d.)]) *([%x×])", str(written))
        if match is None:
            return self.number(written, key)
        return self.number(match[1], key) / (100 if match[2] == "%" else 1)

    def integer(self, written: Any, key: str, least: int = 0) -> int:
        value = self._blamed(key, expressions.evaluate, written, self.params)
        return self._whole(value, written, key, least)

    def integers(self, written: Any, key: str, least: int = 0) -> list[int]:
        values = self._blamed(key, expressions.evaluate, written, self.params)
        if not isinstance(values, list):
            raise self.error(key, f"expected a list, like [128, n], not {quoted(values)}")
        return [self._whole(value, written, key, least) for value in values]

    def flag(self, written: Any, key: str) -> bool:
        if written not in ("yes", "no", "on", "off"):
            written = self._blamed(key, expressions.evaluate, written, self.params)
        return self._blamed(key, expressions.truth, written)

    def amount(self, written: Any, key: str, dimension: Dimension) -> float:
        """A quantity in the model's unit."""
        value = self.value(written, key)
        if isinstance(value, Quantity) and value.dimension == dimension:
            return value.amount
        if dimension is not SIZE and isinstance(written, str) and written[:1].isdigit():
            value = written  # so that the message quotes '5 MB', and not its bytes
        elif isinstance(value, str):
            value = self._blamed(key, expressions.evaluate, value, self.params)
        try:
            return dimension.parse(value)
        except ValueError as error:
            raise self.error(key, str(error)) from None

    def duration_us(self, written: Any, key: str) -> float:
        duration = self.amount(written, key, TIME)
        if not 0 <= duration <= expressions.MAX_MAGNITUDE:
            raise self.error(key, f"{quoted(written)} is not a time of zero or more")
        return duration

    def choice(self, written: Any, key: str, read: Callable[[Any], T]) -> T:
        """A word, or a param that holds one, as `read` understands it."""
        return self._blamed(key, read, self.value(written, key))

    def _whole(self, value: Any, written: Any, key: str, least: int) -> int:
        try:
            number = expressions.whole(value)
            if number < least:
                raise OpbaseError(f"must be at least {least}, not {number}")
        except OpbaseError as error:
            used = sorted(self.params.keys() & set(re.findall(r"\w+", str(written))))
            where = ", ".join(f"{name} = {quoted(self.params[name])}" for name in used)
            raise self.error(key, f"{error} ({where})" if used else str(error)) from None
        return number

    def _blamed(self, key: str, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return function(*arguments)
        except PlacedError:
            raise
        except OpbaseError as error:
            raise self.error(key, str(error)) from None
