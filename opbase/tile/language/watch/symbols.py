"""Refuses what Python would do with a symbol without asking for its value.

It would hash it, spell it as text or test its identity, and get one answer for all iterations.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Number
from types import CodeType, FrameType
from typing import Any

from opbase.core.python_objects import follows_package
from opbase.core.source import Source, is_ours
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.expr import Expr, Truth
from opbase.tile.ir.memory import Ref
from opbase.tile.language.watch.bytecode import code_of

# Calls whose text only a person reads.
_SHOWING = frozenset(
    {"raise", "print", "pprint", "write", "require", "warn", "log"}
    | {"debug", "info", "warning", "error", "exception", "critical"}
)
_UNCHECKED: dict[str, Any] = {"__hash__": Expr.__hash__, "__repr__": Expr.__repr__}


def call_watched(
    kernel: Callable[..., object],
    views: Sequence[Ref],
    tiling: Mapping[str, Any],
    has_launch_scalars: bool,
) -> object:
    """The frames of a kernel's Python are those above this call."""
    try:
        if has_launch_scalars:
            _give_symbols(_CHECKED)
        return kernel(*views, **tiling)
    finally:
        _give_symbols(_UNCHECKED)


def watch_symbols() -> list[FrameType]:
    """For calls that make a symbol. Gives the user's frames, the innermost first."""
    if frames := _user_frames():
        _give_symbols(_CHECKED)
        refuse_literal_identities(frame.f_code for frame in frames)
    return frames


def refuse_literal_identities(codes: Iterable[CodeType]) -> None:
    for code in codes:
        for test in code_of(code).identity_tests:
            if test.has_number:
                raise _identity_error(code, test.line)


def refuse_identities(frame: FrameType) -> None:
    """Looks at what the variables in each of the frame's `is` hold now."""
    for test in code_of(frame.f_code).identity_tests:
        values = [variable(frame, name) for name in test.names]
        if any(isinstance(value, Expr | Truth) for value in values) and all(
            isinstance(value, Expr | Number) for value in values
        ):
            raise _identity_error(frame.f_code, test.line)


def variable(frame: FrameType, name: str) -> object:
    return frame.f_locals.get(name, frame.f_globals.get(name))


def package_of_frame(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _identity_error(code: CodeType, line: int) -> KernelError:
    return KernelError(
        "`is` asks for the same object, which a loop index or a loaded scalar never is; compare "
        "numbers with == and !=, and branch with tk.when",
        source=Source(code.co_filename, line),
    )


def _user_frames() -> list[FrameType]:
    frames, frame = [], sys._getframe(1).f_back
    while frame is not None and frame.f_code is not call_watched.__code__:
        if not is_ours(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return [] if frame is None else frames


def _give_symbols(methods: Mapping[str, Any]) -> None:
    """All else looks symbols up far too often to pay for a check, so it is there only meanwhile."""
    if vars(Expr)["__hash__"] is not methods["__hash__"]:
        for name, method in methods.items():
            setattr(Expr, name, method)


def _checked_hash(symbol: Expr) -> int:
    """A set or a dictionary would never find a symbol, whatever its value in some iteration."""
    caller = sys._getframe(1).f_code
    if not is_ours(caller.co_filename) and caller.co_name != "__hash__":
        raise KernelError(
            "a kernel is traced once, so Python cannot look up a loop index in a set or a "
            "dictionary; compare it with == and |, or use tk.lookup"
        )
    return object.__hash__(symbol)


def _checked_repr(symbol: Expr) -> str:
    """Other libraries, such as a debugger or `logging`, only show it."""
    caller = sys._getframe(1)
    frames = [] if is_ours(caller.f_code.co_filename) else _user_frames()
    if frames and follows_package(package_of_frame(caller), [package_of_frame(frames[-1])]):
        calls = (code_of(frame.f_code).calls_around(frame.f_lasti) for frame in frames)
        if all(map(_SHOWING.isdisjoint, calls)):
            raise KernelError(
                "a kernel is traced once, so a loop index or a loaded scalar has no digits to make "
                "text of; use arithmetic or tk.lookup, and format one only inside print() or a "
                "logging call, which show its range"
            )
    text: str = _UNCHECKED["__repr__"](symbol)
    return text


_CHECKED = {"__hash__": _checked_hash, "__repr__": _checked_repr}
