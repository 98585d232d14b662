"""Keeps a kernel to what its Python says, although a loop's body is traced only once.

Python's own state cannot follow a traced loop or branch. If a loop changes any, its body is traced
again, and must come out the same. A branch may change nothing that is read after it. The built-in
operators are not watched, since their tests hold them to their references.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, GeneratorType
from typing import Any

from opbase.core.python_objects import names_in
from opbase.core.source import Source, is_ours
from opbase.tile.ir import expr
from opbase.tile.ir.equivalence import Canonical
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.expr import Expr
from opbase.tile.ir.memory import Ref
from opbase.tile.ir.nodes import Loop
from opbase.tile.language.watch.bytecode import code_of
from opbase.tile.language.watch.snapshots import Snapshots
from opbase.tile.language.watch.symbols import (
    package_of_frame,
    refuse_identities,
    refuse_literal_identities,
    variable,
    watch_symbols,
)
from opbase.tile.language.watch.syntax import drops_comprehension, has_else

# A state that keeps changing is followed through this many iterations, and then refused.
_MOST_PASSES = 16


def passes(loop: Loop) -> Iterator[bool]:
    """Yields for each time that the loop's body has to be traced, with whether it is a repeat."""
    count = loop.count
    watch = None if expr.is_constant(count, 1) else start_watch()
    is_wrapped = watch is not None and _is_wrapped(sys._getframe(), watch.kernel)
    yield False
    if watch is None:
        return
    watch.refuse_identities()
    if expr.low(count) <= 0:
        watch.refuse_changes("a tk.loop that may not run at all", after_loop=True)
    changed, logs = watch.changed(), watch.grown_logs()
    if expr.high(count) == 1 or not (changed or logs or is_wrapped or watch.has_iterators):
        return
    body = watch.forms.of_body(loop)
    for _ in range(1, min(expr.high(count), _MOST_PASSES)):
        watch.retake()
        yield True
        for log, length in logs:
            del log[length:]
        if watch.forms.of_body(loop) != body:
            raise watch.carried(changed, loop)
        if not ((changing := watch.changed()) or is_wrapped or watch.has_advanced()):
            return
    if isinstance(count, Expr) or count > _MOST_PASSES:
        raise watch.carried(changing, loop)


def refuse_else(loop: Source) -> None:
    """For a loop with a tk.break_."""
    if not is_ours(loop.file) and has_else(loop):
        raise KernelError(
            "Python does not see a tk.break_(), so this loop's `else` would always run; set a "
            "tk.var before the tk.break_(), and test it with tk.when",
            source=loop,
        )


def start_watch() -> Watch | None:
    return Watch(frames) if (frames := watch_symbols()) else None


class Watch:
    """The variables of the user's frames, as they were when a loop or a branch began."""

    def __init__(self, frames: list[FrameType]) -> None:
        self._starts = {frame: frame.f_lasti for frame in frames}
        self._lines = {frame: frame.f_lineno for frame in frames}
        self.forms = Canonical()
        packages = {*map(package_of_frame, frames)}
        names = {name for frame in frames for name in names_in(frame.f_code).attributes}
        self._snapshots = Snapshots(self.forms.of, packages, names)
        # Appending to a list from outside the kernel is mostly logging, as it outlives the trace.
        kernel = frames[-1]
        self.kernel = kernel.f_code
        outside = [*kernel.f_code.co_freevars, *kernel.f_code.co_names, "self"]
        self._snapshots.codes.update(frame.f_code for frame in frames)
        self._snapshots.take_as_logs({name: variable(kernel, name) for name in outside})
        self.retake()
        refuse_literal_identities(self._snapshots.codes)
        self._first = self._before

    def retake(self) -> None:
        self._before = {
            frame: {name: self._snapshots.of(value) for name, value in _variables(frame).items()}
            for frame in self._starts
        }
        iterators = [*self._snapshots.iterators.values()]
        self._progress = [(each, self._snapshots.progress(each)) for each in iterators]

    def grown_logs(self) -> list[tuple[list[Any], int]]:
        """With their lengths. Only tracing again shows whether the body also reads them."""
        return self._snapshots.grown_logs()

    @property
    def has_iterators(self) -> bool:
        return bool(self._snapshots.iterators)

    def has_advanced(self) -> bool:
        """Whether an iterator or a random generator has."""
        return any(self._snapshots.progress(each) != before for each, before in self._progress)

    def refuse_identities(self) -> None:
        for frame in self._starts:
            refuse_identities(frame)

    def changed(self, after_loop: bool = False) -> list[tuple[FrameType, str]]:
        """The variables that are different now, and that the kernel goes on to read."""
        return [
            (frame, name)
            for frame, before in self._before.items()
            for name, value in _variables(frame).items()
            if self._is_read(frame, name, after_loop)
            and before.get(name) != self._snapshots.of(value)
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
        self.refuse_identities()
        self.refuse_changes("a tk.when")
        if self.has_advanced():
            frame, line = next(iter(self._lines.items()))
            raise KernelError(
                "a kernel is traced once, so an iterator or a random generator that advances in a "
                "tk.when would always advance; take its value before the tk.when",
                source=Source(frame.f_code.co_filename, line),
            )

    def refuse_changes(self, where: str, after_loop: bool = False) -> None:
        for frame, name in self.changed(after_loop):
            value = variable(frame, name)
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
        value = variable(frame, name)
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

    def _is_read(self, frame: FrameType, name: str, after_loop: bool) -> bool:
        code = code_of(frame.f_code)
        is_shared = name in frame.f_code.co_freevars or name not in frame.f_locals
        return is_shared or code.reads_later(frame.f_lasti, name, after_loop)

    def _source(self, frame: FrameType, name: str) -> Source:
        line = code_of(frame.f_code).line_of_store(self._starts[frame], name)
        return Source(frame.f_code.co_filename, line or self._lines[frame])


def _variables(frame: FrameType) -> dict[str, object]:
    used, shared = sorted(names_in(frame.f_code).globals), frame.f_globals
    return {name: shared[name] for name in used if name in shared} | {**frame.f_locals}


def _is_wrapped(frame: FrameType, kernel: CodeType) -> bool:
    """Whether the loop whose generator this is goes through an iterator, such as `enumerate`.

    In the end a `for` statement has to take its rounds, or they would be counted or collected.
    """
    is_wrapped = False
    while frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back is not None:
        frame = frame.f_back
        if is_ours(frame.f_code.co_filename):
            continue
        code, line = code_of(frame.f_code), Source(frame.f_code.co_filename, frame.f_lineno)
        if not (code.is_in_for_statement(frame.f_lasti) or drops_comprehension(line, kernel)):
            raise KernelError(
                "a loop is traced once, so Python cannot count or collect its rounds, as with "
                "list(), sum() or a comprehension; write a `for` statement, and use the loop's own "
                "count, a tk.var, or range() to unroll it",
                source=line,
            )
        for name in code.header_name(frame.f_lasti)[:1]:
            is_wrapped |= _wraps(variable(frame, name) or frame.f_builtins.get(name))
    return is_wrapped


def _wraps(value: object) -> bool:
    """Whether it is, or makes, an iterator whose state no frame shows."""
    kind = value if isinstance(value, type) else type(value)
    return value is itertools or (issubclass(kind, Iterator) and kind is not GeneratorType)
