"""What is known of a buffer's values without running the device.

Lengths, offsets and routing decide how much work a kernel does, so time needs them even where it
holds no data. They are followed in program order as formulas, which cost nothing until one is read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.core.region import Region
from opbase.runtime.memory.contents import Contents, flags_of

T = TypeVar("T")
MOST_ELEMENTS, MOST_BYTES = 1 << 20, 8 << 20  # of a tensor, and of its buffer
WHAT_IS_KNOWN = (
    f"Only integer and bool tensors of up to {MOST_ELEMENTS:,} elements are known without values: "
    "those from from_numpy, `init` or `file`, and what is copied or computed from them alone"
)


class UnknownValue(OpbaseError):
    """A device that only times was asked for a value that it does not have."""


class Lazy(Generic[T]):
    """`make(*values of needs)`, worked out at most once."""

    __slots__ = ("_make", "_needs", "_value")
    _value: T

    def __init__(self, make: Callable[..., T], needs: Sequence[Lazy[Any]] = ()) -> None:
        self._make: Callable[..., T] | None = make
        self._needs = needs

    def get(self) -> T:
        stack: list[Lazy[Any]] = [self]  # a long loop's chain is too deep for recursion
        while stack:
            top = stack[-1]
            if missing := [need for need in top._needs if need._make is not None]:
                stack += missing
                continue
            if top._make is not None:
                top._value = top._make(*[need._value for need in top._needs])
                top._make, top._needs = None, ()
            stack.pop()
        return self._value


class Known(NamedTuple):
    """One state of a buffer. It never changes: a write makes a new one."""

    contents: Lazy[Contents]
    flags: Array | None = None  # for each byte, whether it is known; None if all are

    def covers(self, region: Region) -> bool:
        return self.flags is None or bool(flags_of(self.flags, region).all())

    def values(self, region: Region) -> Lazy[Array]:
        return Lazy(lambda contents: contents.read(*region), [self.contents])


def is_small(size: int, region: Region) -> bool:
    return size <= MOST_BYTES and region.layout.size <= MOST_ELEMENTS


def after_write(
    old: Known | None, size: int, region: Region, values: Lazy[Array] | None
) -> Known | None:
    """The state of a buffer of `size` bytes once `values`, or unknown ones, are in `region`."""
    is_whole = region.layout.nbytes == size and region.layout.is_contiguous
    if is_whole:
        old = None
    if values is None or not is_small(size, region):
        flags = old and _flags_after(old, size, region, False)
        return Known(old.contents, flags) if old and flags is not None and flags.any() else None

    def write(array: Array, before: Contents | None = None) -> Contents:
        contents = Contents(size) if before is None else before.copy()
        contents.write(*region, array)
        return contents

    contents = Lazy(write, [values, old.contents] if old else [values])
    if is_whole or (old and old.flags is None):
        return Known(contents)
    flags = _flags_after(old, size, region, True)
    return Known(contents, None if flags.all() else flags)


def _flags_after(old: Known | None, size: int, region: Region, is_known: bool) -> Array:
    flags = np.full(size, old is not None) if old is None or old.flags is None else old.flags.copy()
    flags_of(flags, region)[...] = is_known
    return flags


def assumptions_in(spans: Iterable[Any]) -> list[str]:
    """What stood in for unknown data in these spans of a trace, each once."""
    lists = (getattr(span.detail, "assumptions", ()) for span in spans)
    return list(dict.fromkeys(assumption for each in lists for assumption in each))
