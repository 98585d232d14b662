"""Snapshots of Python objects: equal as long as nothing that they lead to has changed."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from opbase.tile.ir.expr import Expr
from opbase.tile.ir.memory import Ref

_PLAIN = (int, float, str, bytes, type(None), range)
_DEEPEST = 8
_MOST_ITEMS = 1 << 12  # a larger container is data, of which only the length is watched


class Snapshots:
    """`of_ir` takes views and symbols. Of `logs`, only what they have now counts."""

    def __init__(self, of_ir: Callable[[Any], Hashable], logs: Iterable[list[Any]] = ()) -> None:
        self._of_ir, self._lengths = of_ir, {id(log): len(log) for log in logs}
        self.met_iterator = False
        self.met_lists: list[list[Any]] = []

    def of(self, value: Any, path: tuple[int, ...] = ()) -> Hashable:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, Ref | Expr):
            return self._of_ir(value)
        if isinstance(value, np.ndarray | np.generic):
            return value.tobytes() if value.size <= _MOST_ITEMS else value.shape
        if isinstance(value, list):
            self.met_lists.append(value)
        self.met_iterator |= isinstance(value, Iterator | np.random.Generator)
        if id(value) in path or len(path) > _DEEPEST:
            return None
        parts = value[: self._lengths[id(value)]] if id(value) in self._lengths else _parts(value)
        if len(parts) > _MOST_ITEMS:
            return len(parts)
        return type(value), *[self.of(part, (*path, id(value))) for part in parts]


def reachable_lists(values: list[Any]) -> list[list[Any]]:
    snapshots = Snapshots(id)
    snapshots.of(values)
    return snapshots.met_lists


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if (
        hasattr(type(value), "__get__")
        and hasattr(value, "__wrapped__")
        and not isinstance(value, FunctionType)
    ):
        return [value.__wrapped__]
    owner = value if isinstance(value, FunctionType | type) else type(value)
    if isinstance(value, ModuleType) or owner.__module__.startswith(("opbase.", "hwmodel.")):
        return [id(value)] if isinstance(value, FunctionType) else ()
    if isinstance(value, FunctionType):
        return _variables_of(value)
    return [getattr(value, "__dict__", None)] if not isinstance(value, type) else [id(value)]


def _variables_of(function: FunctionType) -> list[Any]:
    """Its code, and what that can reach."""
    names = function.__code__.co_names
    parts = [id(function.__code__), *[function.__globals__.get(name) for name in names]]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            parts.append(cell.cell_contents)
    return [*parts, function.__defaults__]
