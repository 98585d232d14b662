"""The Python state that a function can reach, and whether it has changed since.

A kernel is traced once, so whatever its Python read then is part of what it means: globals,
closures, defaults, the functions that it calls, and the attributes and items of all those.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial
from operator import is_
from types import CodeType, FunctionType
from typing import Any
from weakref import ref

from opbase.core.python_objects import (
    OURS,
    PLAIN,
    entry,
    holdings,
    is_followed,
    names_in,
    namespace_of,
    package_of,
)


class Snapshot:
    """All that can be reached from `roots`, which are named for `changed` to report.

    It follows the user's own code and that of the roots' packages, and not that of other libraries.
    Of modules and of libraries' objects it takes only the attributes that the code names.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._watched: list[tuple[str, Callable[[], Sequence[Any]], Sequence[Any]]] = []
        self._packages = {package_of(root) for root in roots.values()}
        self._waiting = deque(roots.items())
        self._seen: dict[int, object] = {}
        self._names: set[str] = set()
        self._namespaces: list[tuple[str, Mapping[str, Any], set[str]]] = []
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.popleft())
            for label, namespace, taken in self._namespaces:
                names = (self._names & namespace.keys()) - taken
                for name in sorted(names):
                    self._watch(f"{label}.{name}", partial(entry, namespace, name))
                taken |= names
        del self._seen, self._namespaces

    def changed(self) -> str | None:
        """The name of something that is no longer as it was, if there is any."""
        for label, read, before in self._watched:
            now = read()
            if len(now) != len(before):
                return label
            if not all(map(is_, now, before)) and not all(map(_same, now, before)):
                return label
        return None

    def describe(self) -> list[str]:
        """The state as text that is the same in every process, to compare with a later one's."""
        return [f"{label} {_text(tuple(values))}" for label, _, values in self._watched]

    def _watch(self, label: str, read: Callable[[], Sequence[Any]]) -> None:
        values = read()
        self._watched.append((label, read, [*map(_held, values)]))
        self._waiting += [(label, value) for value in values]

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType) and is_followed(value, self._packages):
            self._names |= names_in(value.__code__).attributes
        for read, name, may_change in holdings(value, self._packages):
            if may_change:
                self._watch(name or label, read)
            else:
                self._waiting += [(name or label, each) for each in read()]
        if namespace := namespace_of(value, self._packages):
            self._namespaces.append((label, namespace, set()))


class _Weak(ref[Any]):
    pass


def _held(value: Any) -> Any:
    """Watching a tensor must not keep its memory in use."""
    is_ours = package_of(type(value)) in OURS and hasattr(value, "__weakref__")
    return _Weak(value) if is_ours and not isinstance(value, Enum) else value


def _text(value: Any) -> str:
    if isinstance(value, CodeType):
        return _text((value.co_code, value.co_names, value.co_consts))
    if isinstance(value, tuple | frozenset):
        parts = map(_text, value)
        return f"({', '.join(parts if isinstance(value, tuple) else sorted(parts))})"
    return repr(value) if isinstance(value, (*PLAIN, Enum)) else type(value).__name__


def _same(now: Any, before: Any) -> bool:
    """Tells apart what Python holds equal, such as 1 and 1.0, and the two zeros."""
    if type(before) is _Weak:
        return now is not None and now is before()
    if now is before or type(now) is not type(before) or not isinstance(now, PLAIN):
        return now is before
    return bool(now == before) if isinstance(now, str | bytes) else repr(now) == repr(before)
