"""Snapshots of Python objects: equal as long as nothing that they lead to has changed.

They compare by value, since each iteration of a loop makes its objects anew.
"""

import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Set
from random import Random
from types import BuiltinMethodType, FunctionType, ModuleType
from typing import Any

import numpy as np

from opbase.core.python_objects import (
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
from opbase.tile.ir.expr import Expr
from opbase.tile.ir.memory import Ref
from opbase.tile.ir.nodes import Variable

_DEEPEST = 32


class Snapshots:
    """`of_ir` takes views and symbols. Of libraries' objects, only the attributes `names` count."""

    def __init__(
        self, of_ir: Callable[[Any], Hashable], packages: Collection[str], names: Set[str]
    ) -> None:
        self._of_ir, self._packages, self._names = of_ir, packages, names
        self._logs: dict[int, tuple[list[Any], int]] = {}
        self._seen: dict[int, tuple[object, Hashable]] = {}
        self._numbers: dict[Hashable, int] = {}
        self.met_iterator = False

    def of(self, value: Any) -> Hashable:
        self._seen = {}
        return self._of(value, self._names, 0)

    def take_as_logs(self, values: list[Any]) -> None:
        """From now on, appending to a list that these lead to is no change."""
        self.of(values)
        lists = [each for each, _ in self._seen.values() if isinstance(each, list)]
        self._logs = {id(log): (log, len(log)) for log in lists}

    def grown_logs(self) -> list[tuple[list[Any], int]]:
        return [(log, len(log)) for log, length in self._logs.values() if len(log) > length]

    def _of(self, value: Any, names: Set[str], depth: int) -> Hashable:
        if isinstance(value, Ref | Expr | Variable):
            return self._of_ir(value)
        if isinstance(value, PLAIN):
            return value if type(value) in (str, bytes) else (repr(value),)
        if isinstance(value, ModuleType) and not is_followed(value, self._packages):
            return self._of_library(value, names, depth)
        if id(value) not in self._seen and depth < _DEEPEST:
            self._seen[id(value)] = value, None
            if isinstance(value, FunctionType) and is_followed(value, self._packages):
                names = names_in(value.__code__).attributes
            parts = [self._of(part, names, depth + 1) for part in self._parts(value, names)]
            self._seen[id(value)] = value, self._number((type(value), *parts))
        return self._seen.get(id(value), (value, None))[1]

    def _number(self, form: Hashable) -> int:
        return self._numbers.setdefault(form, len(self._numbers))

    def _of_library(self, module: ModuleType, names: Set[str], depth: int) -> Hashable:
        """Its names come as it loads its parts, so it is searched only for random generators."""
        if package_of(module) not in OURS:
            for name in vars(module).keys() & names:
                self._of(vars(module)[name], names - {name}, depth + 1)
        return id(module)

    def _parts(self, value: Any, names: Set[str]) -> list[Any]:
        if id(value) in self._logs:
            return [*value[: self._logs[id(value)][1]]]
        self.met_iterator |= isinstance(value, Iterator | Random) or _is_numpy_generator(value)
        if isinstance(value, FunctionType):
            return [*self._variables_of(value), *wrapped(value)]
        if isinstance(value, ModuleType):
            return [attributes(value)]
        if isinstance(value, type):
            bases = [base for base in value.__mro__ if is_followed(base, self._packages)]
            return [value.__qualname__, *map(attributes, bases)]
        items = contents(value)
        if is_record(value, self._packages):
            return [*(items or ()), attributes(value), type(value)]
        if items is not None:
            return items
        if inner := wrapped(value):
            return inner
        if package_of(value) in OURS:
            return [attributes(value) if _is_of_language(value) else id(value)]
        if isinstance(value, BuiltinMethodType):
            return [value.__name__, value.__self__]
        own = getattr(value, "__dict__", {})
        return [id(value), *[own[name] for name in sorted(own.keys() & names)]]

    def _variables_of(self, function: FunctionType) -> list[Any]:
        """Its code, and what that can reach."""
        if package_of(function) in OURS:
            return [id(function)]
        parts: list[Any] = [id(function.__code__), *map(cell_contents, function.__closure__ or ())]
        if is_followed(function, self._packages):
            used = names_in(function.__code__)
            parts += [function.__globals__.get(name) for name in sorted(used.globals)]
            parts += [function.__defaults__, function.__kwdefaults__, vars(function)]
        return parts


def _is_of_language(value: object) -> bool:
    """Such as a tk.var, a space or the tiles of a view, which a loop's body may make."""
    return type(value).__module__.startswith("opbase.tile.language")


def _is_numpy_generator(value: object) -> bool:
    kinds = (np.random.Generator, np.random.RandomState) if "numpy.random" in sys.modules else ()
    return isinstance(value, kinds)
