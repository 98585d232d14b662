"""Keeps a kernel to what its Python says, although a loop's body is traced only once.

Python's own state cannot follow a traced loop or branch. If a loop changes any, its body is traced
again, and must come out the same. A branch may change nothing that is read after it. The built-in
operators are not watched, since their tests hold them to their references.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from opbase.core.python_objects import names_in
from opbase.core.source import PACKAGE_FOLDER, Source
from opbase.tile.ir import expr
from opbase.tile.ir.equivalence import Canonical
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.expr import Expr
from opbase.tile.ir.memory import Ref
from opbase.tile.ir.nodes import Loop
from opbase.tile.language.bytecode import code_of
from opbase.tile.language.snapshots import Snapshots

# A state that keeps changing is followed through this many iterations, and then refused.
_MOST_PASSES = 16


def call_watched(
    kernel: Callable[..., object], views: Sequence[Ref], tiling: Mapping[str, Any]
) -> object:
    """The frames of a kernel's Python are those above this call."""
    try:
        return kernel(*views, **tiling)
    finally:
        _hash_symbols_by(object.__hash__)


def passes(loop: Loop) -> Iterator[bool]:
    """Yields for each time that the loop's body has to be traced, with whether it is a repeat."""
    count = loop.count
    watch = None if expr.is_constant(count, 1) else _watch()
    yield False
    if watch is None:
        return
    if expr.low(count) <= 0:
        watch.refuse_changes("a tk.loop that may not run at all", after_loop=True)
    changed, logs = watch.changed(), watch.grown_logs()
    if expr.high(count) == 1 or not (changed or logs or watch.may_hide_state):
        return
    body = watch.forms.of_body(loop)
    for _ in range(1, min(expr.high(count), _MOST_PASSES)):
        watch.retake()
        yield True
        for log, length in logs:
            del log[length:]
        if watch.forms.of_body(loop) != body:
            raise watch.carried(changed, loop)
        if not (changing := watch.changed()):
            return
    if isinstance(count, Expr) or count > _MOST_PASSES:
        raise watch.carried(changing, loop)


def watch_branch() -> Watch | None:
    return _watch()


class Watch:
    """The variables of the user's frames, as they were when a loop or a branch began."""

    def __init__(self, frames: list[FrameType]) -> None:
        self._starts = {frame: frame.f_lasti for frame in frames}
        self._lines = {frame: frame.f_lineno for frame in frames}
        self.forms = Canonical()
        packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
        names = {name for frame in frames for name in names_in(frame.f_code).attributes}
        self._snapshots = Snapshots(self.forms.of, packages, names)
        # Appending to a list from outside the kernel is mostly logging, as it outlives the trace.
        kernel = frames[-1]
        outside = [*kernel.f_code.co_freevars, *kernel.f_code.co_names, "self"]
        self._snapshots.take_as_logs([_value(kernel, name) for name in outside])
        self.retake()
        self._first = self._before

    def retake(self) -> None:
        self._before = {frame: self._variables(frame) for frame in self._starts}

    def grown_logs(self) -> list[tuple[list[Any], int]]:
        """With their lengths. Only tracing again shows whether the body also reads them."""
        return self._snapshots.grown_logs()

    @property
    def may_hide_state(self) -> bool:
        """An iterator does not show how far it has got, as in `enumerate(tk.loop(n))`."""
        return self._snapshots.met_iterator or any(
            _makes_iterators(frame.f_globals.get(name) or frame.f_builtins.get(name))
            for frame, start in self._starts.items()
            for name in code_of(frame.f_code).header_names(start)
        )

    def changed(self, after_loop: bool = False) -> list[tuple[FrameType, str]]:
        """The variables that are different now, and that the kernel goes on to read."""
        return [
            (frame, name)
            for frame, before in self._before.items()
            for name, state in self._variables(frame).items()
            if before.get(name) != state and self._is_read(frame, name, after_loop)
        ]

    def check(self) -> None:
        """At the end of a branch."""
        for frame, start in self._starts.items():
            if code_of(frame.f_code).jumps_out(start, frame.f_lasti):
                raise KernelError(
                    "a kernel is traced once, so Python's continue, break or return under a "
                    "tk.when would leave in every iteration; use tk.continue_() or tk.break_(), or "
                    "put the rest under the opposite tk.when",
                    source=Source(frame.f_code.co_filename, self._lines[frame]),
                )
        self.refuse_changes("a tk.when")

    def refuse_changes(self, where: str, after_loop: bool = False) -> None:
        for frame, name in self.changed(after_loop):
            value = _value(frame, name)
            is_tile = isinstance(value, Ref) and value.space != "GM"
            if is_tile and name not in self._before[frame]:
                continue  # unwritten where the block did not run, which the sanitiser follows
            remedy = "choose with tk.select, or assign the .value of a tk.var"
            if is_tile:
                remedy = f"write to the tile with out={name} or tk.copy"
            raise KernelError(
                f"a kernel is traced once, so a change to `{name}` in {where} would always "
                f"count; {remedy}",
                source=self._source(frame, name),
            )

    def carried(self, changed: list[tuple[FrameType, str]], loop: Loop) -> KernelError:
        if not changed:
            return KernelError(
                "a loop is traced once, so an iterator, a random generator or a growing list "
                "cannot advance with it, as in next(), enumerate() or zip(); use the loop's own "
                "index, and tk.lookup for a list",
                source=loop.source,
            )
        # A name that the loop made anew is only its result.
        frame, name = min(changed, key=lambda each: each[1] not in self._first[each[0]])
        value = _value(frame, name)
        remedy = "work it out from the loop's index, or carry a scalar in a tk.var"
        if isinstance(value, Ref) and value.space == "GM":
            remedy = "index the view with the loop's index"
        elif isinstance(value, Ref):
            remedy = f"update the tile with +=, out={name} or tk.copy, or use tile.earlier()"
        return KernelError(
            f"a loop is traced once, so a change to `{name}` does not reach the next iteration; "
            f"{remedy}",
            source=self._source(frame, name),
        )

    def _variables(self, frame: FrameType) -> dict[str, Hashable]:
        used = sorted(names_in(frame.f_code).globals)
        named = {name: frame.f_globals[name] for name in used if name in frame.f_globals}
        return {n: self._snapshots.of(value) for n, value in (named | {**frame.f_locals}).items()}

    def _is_read(self, frame: FrameType, name: str, after_loop: bool) -> bool:
        code = code_of(frame.f_code)
        is_shared = name in frame.f_code.co_freevars or name not in frame.f_locals
        return is_shared or code.reads_later(frame.f_lasti, name, after_loop)

    def _source(self, frame: FrameType, name: str) -> Source:
        line = code_of(frame.f_code).line_of_store(self._starts[frame], name)
        return Source(frame.f_code.co_filename, line or self._lines[frame])


def _watch() -> Watch | None:
    frames, frame = [], sys._getframe(1).f_back
    while frame is not None and frame.f_code is not call_watched.__code__:
        if not frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            frames.append(frame)
        frame = frame.f_back
    if not frames or frame is None:
        return None
    _hash_symbols_by(_checked_hash)
    return Watch(frames)


def _hash_symbols_by(function: Callable[[Any], int]) -> None:
    """All else looks symbols up far too often to pay for a check, so it is there only meanwhile."""
    if vars(Expr)["__hash__"] is not function:
        Expr.__hash__ = function  # type: ignore[method-assign, assignment]


def _checked_hash(symbol: Expr) -> int:
    """A set or a dictionary would never find a symbol, whatever its value in some iteration."""
    caller = sys._getframe(1).f_code
    if not caller.co_filename.startswith(PACKAGE_FOLDER) and caller.co_name != "__hash__":
        raise KernelError(
            "a kernel is traced once, so Python cannot look up a loop index in a set or a "
            "dictionary; compare it with == and |, or use tk.lookup"
        )
    return object.__hash__(symbol)


def _value(frame: FrameType, name: str) -> object:
    return frame.f_locals.get(name, frame.f_globals.get(name))


def _makes_iterators(value: object) -> bool:
    return value is itertools or (isinstance(value, type) and issubclass(value, Iterator))
