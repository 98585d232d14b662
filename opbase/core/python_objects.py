"""What a Python object holds, for those who watch a user's program for changes."""

from __future__ import annotations

import builtins
import dis
import os
import sys
import sysconfig
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from contextvars import ContextVar
from functools import cache, cached_property, lru_cache, partial
from numbers import Number
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

OURS = ("opbase", "hwmodel")
PLAIN = (int, float, str, bytes, type(None), range, np.generic, Number)
MISSING = object()
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
# Each of these holds functions that it calls.
_WRAPPERS = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Holding(NamedTuple):
    """Some of what an object holds, and the way to read that again."""

    read: Callable[[], Sequence[Any]]
    name: str = ""  # if it has one of its own
    may_change: bool = True


def holdings(value: Any, packages: Collection[str]) -> Iterator[Holding]:
    """All that code could get at through it, apart from `namespace_of`."""
    if isinstance(value, FunctionType):
        yield from _function_holdings(value, packages)
    elif isinstance(value, type):
        for kind in value.__mro__:
            if is_followed(kind, packages):
                yield Holding(partial(_names_and_values, kind), kind.__name__)
    elif not isinstance(value, ModuleType):
        if (items := contents(value)) is not None:
            is_fixed = isinstance(value, tuple | frozenset)
            yield _fixed(items) if is_fixed else Holding(lambda: contents(value) or ())
        if is_record(value, packages):
            yield from (Holding(partial(_names_and_values, value)), _fixed([type(value)]))
        elif inner := wrapped(value):
            yield _fixed(inner)


def namespace_of(value: Any, packages: Collection[str]) -> Mapping[str, Any]:
    """Of a module or a library's object, where only the entries that the code names count."""
    if isinstance(value, FunctionType | type) or package_of(value) in OURS:
        return {}
    is_held = not isinstance(value, ModuleType) and (is_record(value, packages) or wrapped(value))
    return {} if is_held else getattr(value, "__dict__", {})


def entry(namespace: Mapping[str, Any], name: str) -> tuple[Any]:
    return (namespace.get(name, MISSING),)


def _function_holdings(function: FunctionType, packages: Collection[str]) -> Iterator[Holding]:
    # Any library's closure may hold the user's function, as a decorator's does.
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Holding(partial(_cell_contents, cell), name)
    yield _fixed(wrapped(function))
    if not is_followed(function, packages):
        yield _fixed([function.__code__])
        return
    used, shared = names_in(function.__code__), function.__globals__
    for name in sorted(used.globals - (vars(builtins).keys() - shared.keys())):
        yield Holding(partial(entry, shared, name), name)
    yield Holding(lambda: (function.__code__, function.__defaults__))
    yield _fixed([function.__kwdefaults__, vars(function)])
    for name in sorted(used.modules):  # which it imports, and so are no globals of its own
        yield _fixed([sys.modules.get(name)], name)


def _fixed(values: Sequence[Any], name: str = "") -> Holding:
    return Holding(lambda: values, name, may_change=False)


def _names_and_values(value: Any) -> list[Any]:
    own = attributes(value)
    return [*own, *own.values()]


def contents(value: Any) -> list[Any] | None:
    """What a container now holds, and None for anything else."""
    if isinstance(value, list | tuple | Set | deque):
        return [*value]
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, np.ndarray):
        return [str((value.shape, value.dtype)), value.tobytes()]
    if isinstance(value, bytearray | array):
        return [bytes(value)]
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    return [value.get(MISSING)] if isinstance(value, ContextVar) else None


def wrapped(value: Any) -> list[Any]:
    """What a call of it goes on to use."""
    if type(value) in _WRAPPERS:
        return [getattr(value, name) for name in _WRAPPERS[type(value)]]
    if value is os.getenv:
        return [os.environ]
    own = getattr(value, "__dict__", {})
    return [own["__wrapped__"]] if "__wrapped__" in own else []


def is_followed(definition: type | FunctionType | ModuleType, packages: Collection[str]) -> bool:
    """Whether it is the user's own code or that of `packages`, and not some other library's."""
    return follows_package(package_of(definition), packages)


def follows_package(package: str, packages: Collection[str]) -> bool:
    if package in OURS or package in sys.stdlib_module_names:
        return False
    return package in packages or not _is_installed(package)


def is_record(value: object, packages: Collection[str]) -> bool:
    """Whether all its attributes are the user's. Those of a library's object may be its caches."""
    kind = type(value)
    return kind.__name__ in ("SimpleNamespace", "Namespace") or is_followed(kind, packages)


def package_of(value: object) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name or "builtins").partition(".")[0]


@cache
def _is_installed(package: str) -> bool:
    return str(getattr(sys.modules.get(package), "__file__", "")).startswith(_INSTALLED)


class Names(NamedTuple):
    globals: set[str]
    modules: set[str]
    attributes: set[str]  # with any text that getattr might be given


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    names = Names(set(), set(), set(code.co_names))
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.globals.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            names.modules.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for own, inner in zip(names, names_in(constant), strict=True):
                own |= inner
        elif isinstance(constant, str) and constant.isidentifier():
            names.attributes.add(constant)
    if "globals" in names.globals:
        names.globals.update(names.attributes)
    return names


def _cell_contents(cell: CellType) -> tuple[Any]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return (MISSING,)


def attributes(value: Any) -> dict[str, Any]:
    """Without those that Python keeps for itself or that only cache others."""
    kind: Any = type(value)
    cached, slots = _members(kind)
    own = {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if name not in cached and (name[:2] != "__" or type(item) is FunctionType)
    }
    return own | {name: getattr(value, name, MISSING) for name in slots} if slots else own


@lru_cache(maxsize=1024)
def _members(kind: type) -> tuple[set[str], list[str]]:
    """Its cached properties, and its slots."""
    members = [member for base in kind.__mro__ for member in vars(base).items()]
    cached = {name for name, member in members if isinstance(member, cached_property)}
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    return cached, [name for name in slots if name[:2] != "__"]
