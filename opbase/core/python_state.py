"""The Python state that a function can reach, and whether it has changed since.

A kernel is traced once, so whatever its Python read then is part of what it means: globals,
closures, defaults, the functions that it calls, and the attributes and items of all those.
"""

from __future__ import annotations

import builtins
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import partial
from operator import is_
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import ref

from opbase.core.python_objects import (
    MISSING,
    OURS,
    PLAIN,
    attributes,
    cell_contents,
    contents,
    is_followed,
    is_record,
    names_in,
    package_of,
    wrapped,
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
                self._watch_names(f"{label}.", namespace, names)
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

    def _watch_names(self, prefix: str, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in sorted(names):
            self._watch(prefix + name, partial(_entry, namespace, name))

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._visit_function(label, value)
        elif isinstance(value, ModuleType):
            if package_of(value) not in OURS:
                self._namespaces.append((label, vars(value), set()))
        elif isinstance(value, type):
            for kind in value.__mro__:
                if is_followed(kind, self._packages):
                    self._watch(kind.__name__, partial(_attributes, kind))
        else:
            self._visit_object(label, value)

    def _visit_function(self, label: str, function: FunctionType) -> None:
        # Any library's closure may hold the user's function, as a decorator's does.
        names = function.__code__.co_freevars
        for name, cell in zip(names, function.__closure__ or (), strict=True):
            self._watch(name, partial(cell_contents, cell))
        self._waiting += [(label, each) for each in wrapped(function)]
        if is_followed(function, self._packages):
            used = names_in(function.__code__)
            self._names |= used.attributes
            shared = function.__globals__
            self._watch_names("", shared, used.globals - (vars(builtins).keys() - shared.keys()))
            self._watch(label, lambda: (function.__code__, function.__defaults__))
            self._waiting += [(label, function.__kwdefaults__), (label, vars(function))]
            # A module that the function imports is no global of its own.
            self._waiting += [(name, sys.modules.get(name)) for name in sorted(used.modules)]

    def _visit_object(self, label: str, value: Any) -> None:
        if isinstance(value, tuple | frozenset):
            self._waiting += [(label, item) for item in value]
        elif contents(value) is not None:
            self._watch(label, lambda: contents(value) or ())
        if is_record(value, self._packages):
            self._watch(label, partial(_attributes, value))
            self._waiting.append((label, type(value)))
        elif inner := wrapped(value):
            self._waiting += [(label, each) for each in inner]
        elif package_of(value) not in OURS and (own := getattr(value, "__dict__", None)):
            self._namespaces.append((label, own, set()))


class _Weak(ref[Any]):
    pass


def _held(value: Any) -> Any:
    """Watching a tensor must not keep its memory in use."""
    is_ours = package_of(type(value)) in OURS and hasattr(value, "__weakref__")
    return _Weak(value) if is_ours and not isinstance(value, Enum) else value


def _entry(namespace: Mapping[str, Any], name: str) -> tuple[Any]:
    return (namespace.get(name, MISSING),)


def _attributes(value: Any) -> list[Any]:
    own = attributes(value)
    return [*own, *own.values()]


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
