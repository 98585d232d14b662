"""The Python state that a function can reach, and whether it has changed since.

A kernel is traced once, so whatever its Python read then is part of what it means: globals,
closures, defaults, the functions that it calls, and the attributes and items of all those.
"""

from __future__ import annotations

import dis
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from enum import Enum
from functools import cache, cached_property, lru_cache, partial
from operator import is_
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

_OURS = ("opbase", "hwmodel")
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic)
_MISSING = object()
# Each of these holds functions that it calls.
_WRAPPERS = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Snapshot:
    """All that can be reached from `roots`, which are named for `changed` to report.

    It follows the user's own code and that of the roots' packages, and not that of other libraries.
    Of modules and of libraries' objects it takes only the attributes that the code names.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._watched: list[tuple[str, Callable[[], Sequence[Any]], Sequence[Any]]] = []
        self._packages = {_package(root) for root in roots.values()}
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
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._visit_function(label, value)
        elif isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] not in _OURS:
                self._namespaces.append((label, vars(value), set()))
        elif isinstance(value, type):
            for kind in filter(self._is_followed, value.__mro__):
                self._watch(kind.__name__, partial(_attributes, kind))
        elif type(value) in _WRAPPERS:
            self._waiting += [(label, getattr(value, name)) for name in _WRAPPERS[type(value)]]
        else:
            self._visit_object(label, value)

    def _visit_function(self, label: str, function: FunctionType) -> None:
        # Any library's closure may hold the user's function, as a decorator's does.
        names = function.__code__.co_freevars
        for name, cell in zip(names, function.__closure__ or (), strict=True):
            self._watch(name, partial(_cell, cell))
        if self._is_followed(function):
            used = _names_in(function.__code__)
            self._names |= used.attributes
            self._watch_names("", function.__globals__, used.globals & function.__globals__.keys())
            self._watch(label, lambda: (function.__code__, function.__defaults__))
            self._waiting += [(label, function.__kwdefaults__), (label, vars(function))]
            # A module that the function imports is no global of its own.
            self._waiting += [(name, sys.modules.get(name)) for name in sorted(used.modules)]

    def _visit_object(self, label: str, value: Any) -> None:
        kind = type(value)
        if isinstance(value, np.ndarray):
            self._watch(label, lambda: (str((value.shape, value.dtype)), value.tobytes()))
        elif isinstance(value, Mapping):
            self._watch(label, lambda: [*value.keys(), *value.values()])
        elif isinstance(value, tuple | frozenset):
            self._waiting += [(label, item) for item in value]
        elif isinstance(value, list | Set | deque | bytearray):
            self._watch(label, lambda: [*value])
        attributes = getattr(value, "__dict__", {})
        if self._is_followed(kind) or isinstance(value, SimpleNamespace):
            self._watch(label, partial(_attributes, value))
            self._waiting.append((label, kind))
        elif "__wrapped__" in attributes:
            self._waiting.append((label, attributes["__wrapped__"]))
        elif attributes and _package(value) not in _OURS:
            self._namespaces.append((label, attributes, set()))

    def _is_followed(self, definition: type | FunctionType) -> bool:
        package = _package(definition)
        if package in _OURS or package in sys.stdlib_module_names:
            return False
        return package in self._packages or not _is_installed(package)


class _Weak(ref[Any]):
    pass


def _held(value: Any) -> Any:
    """Watching a tensor must not keep its memory in use."""
    is_ours = _package(type(value)) in _OURS and hasattr(value, "__weakref__")
    return _Weak(value) if is_ours and not isinstance(value, Enum) else value


def _package(value: object) -> str:
    return str(getattr(value, "__module__", None) or "builtins").partition(".")[0]


@cache
def _is_installed(package: str) -> bool:
    return str(getattr(sys.modules.get(package), "__file__", "")).startswith(_INSTALLED)


class _Names(NamedTuple):
    globals: set[str]
    modules: set[str]
    attributes: set[str]  # with any text that getattr might be given


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    names = _Names(set(), set(), set(code.co_names))
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.globals.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            names.modules.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for own, inner in zip(names, _names_in(constant), strict=True):
                own |= inner
        elif isinstance(constant, str) and constant.isidentifier():
            names.attributes.add(constant)
    if "globals" in names.globals:
        names.globals.update(names.attributes)
    return names


def _entry(namespace: Mapping[str, Any], name: str) -> tuple[Any]:
    return (namespace.get(name, _MISSING),)


def _cell(cell: CellType) -> tuple[Any]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return (_MISSING,)


def _attributes(value: Any) -> list[Any]:
    """Names and values, without those that Python keeps for itself or that only cache others."""
    kind: Any = type(value)
    cached, slots = _members(kind)
    own = {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if name not in cached and (name[:2] != "__" or type(item) is FunctionType)
    }
    return [*own, *own.values(), *[getattr(value, name, _MISSING) for name in slots]]


@lru_cache(maxsize=1024)
def _members(kind: type) -> tuple[set[str], list[str]]:
    """Its cached properties, and its slots."""
    members = [member for base in kind.__mro__ for member in vars(base).items()]
    cached = {name for name, member in members if isinstance(member, cached_property)}
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    return cached, [name for name in slots if name[:2] != "__"]


def _text(value: Any) -> str:
    if isinstance(value, CodeType):
        return _text((value.co_code, value.co_names, value.co_consts))
    if isinstance(value, tuple | frozenset):
        parts = map(_text, value)
        return f"({', '.join(parts if isinstance(value, tuple) else sorted(parts))})"
    return repr(value) if isinstance(value, (*_PLAIN, Enum)) else type(value).__name__


def _same(now: Any, before: Any) -> bool:
    """Tells apart what Python holds equal, such as 1 and 1.0, and the two zeros."""
    if type(before) is _Weak:
        return now is not None and now is before()
    if now is before or type(now) is not type(before) or not isinstance(now, _PLAIN):
        return now is before
    return bool(now == before) if isinstance(now, str | bytes) else repr(now) == repr(before)
