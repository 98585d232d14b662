"""Faults in kernels, each with the line that has it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from opbase.core.dtypes import DType
from opbase.core.errors import OpbaseError, Status
from opbase.core.source import Source, caller_outside, is_ours

_LANGUAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_blamed: ContextVar[Source | None] = ContextVar("line being translated", default=None)


class KernelError(OpbaseError):
    """A fault in a kernel or its tiling, with the line that has it."""

    def __init__(
        self, message: str, status: Status = Status.INVALID_PARAM, source: Source | None = None
    ) -> None:
        super().__init__(message, status)
        self.source = source or here()

    def __str__(self) -> str:
        return f"{self.args[0]} (at {self.source})"


class CubeLacksDtype(KernelError):
    """The kernel is sound, but this chip's cube unit cannot multiply that dtype."""


class VectorLacksDtype(KernelError):
    """The vector unit only converts this dtype, so the kernel would have to cast it first."""

    def __init__(self, message: str, dtype: DType) -> None:
        super().__init__(message, Status.INVALID_TENSOR)
        self.dtype = dtype


class StaleDataWarning(UserWarning):
    """A result depends on what an earlier iteration left in a buffer, as it would on hardware."""


def unwritten_read(name: str, space: str, reader: Source, user: Source) -> KernelError:
    remedy = (
        "make the tile with tk.full, start an accumulator with init=, or work only on the part "
        "that was copied"
    )
    if space == "GM":
        remedy = "tk.scratch starts as garbage, so fill it first, with a tk.barrier() after that"
    return KernelError(
        f"uninitialised read: {reader} reads a part of '{name}' that nothing has written, and the "
        f"result at {user} depends on it; {remedy}",
        Status.INVALID_TENSOR,
        reader,
    )


def here() -> Source:
    return _blamed.get() or caller_outside(_LANGUAGE_FOLDER, 2)


def in_users_code() -> bool:
    """The built-in operators are spared the checks of what an author may have meant."""
    return not is_ours(here().file)


@contextmanager
def blamed_on(source: Source) -> Iterator[None]:
    """For a front end: what it emits in the block comes from that line of its user's program."""
    token = _blamed.set(source)
    try:
        yield
    finally:
        _blamed.reset(token)
