"""A chip without its speeds. Chips that differ only in those share their traced kernels."""

from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from hwmodel.spec.chip import Chip


class KeyedChip:
    """A chip that equals those with the same key, and is quick to hash."""

    __slots__ = ("chip", "key")

    def __init__(self, chip: Chip, key: str) -> None:
        self.chip, self.key = chip, key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeyedChip) and self.key == other.key


@lru_cache(maxsize=256)
def without_speeds(keyed: KeyedChip) -> KeyedChip:
    """The key has all that its chip has: reading a time or a rate raises AttributeError."""
    structure = _stripped(keyed.chip)
    return KeyedChip(structure, repr(structure))


def _stripped(part: Any) -> Any:
    """Sizes and counts are integers; times, rates and efficiencies are floats."""
    if isinstance(part, dict):
        return {key: _stripped(value) for key, value in part.items()}
    if not isinstance(part, BaseModel):
        return part
    fields, copy = type(part).model_fields, part.model_copy()
    vars(copy).clear()
    for name, field in fields.items():
        if field.annotation not in (float, float | None):
            vars(copy)[name] = _stripped(getattr(part, name))
    return copy
