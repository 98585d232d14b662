"""Snapshots of Python objects: equal as long as nothing that they lead to has changed.

They compare by value, since each iteration of a loop makes its objects anew.
"""

import gc
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Set
from io import IOBase
from itertools import count
from operator import length_hint
from random import Random, SystemRandom
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from opbase.core.python_objects import (
    OURS,
    PLAIN,
    attributes,
    contents,
    holdings,
    is_followed,
    is_record,
    names_in,
    namespace_of,
    package_of,
)
from opbase.core.source import is_ours
from opbase.tile.ir.expr import Expr
from opbase.tile.ir.memory import Ref
from opbase.tile.ir.nodes import Variable
from opbase.tile.language.watch.bytecode import code_of

_DEEPEST = 32
_OF_IR = (Ref, Expr, Variable)


class Snapshots:
    """`of_ir` takes views and symbols. Of libraries' objects, only the attributes `names` count."""

    def __init__(
        self, of_ir: Callable[[Any], Hashable], packages: Collection[str], names: Set[str]
    ) -> None:
        self._of_ir, self._packages, self._names = of_ir, packages, names
        self._logs: dict[int, tuple[list[Any], int]] = {}
        self._seen: dict[int, tuple[object, Hashable]] = {}
        self._numbers: dict[Hashable, int] = {}
        self.codes: set[CodeType] = set()  # of the user's functions that it has met
        self.iterators: dict[int, object] = {}  # that it has met, and random generators

    def of(self, value: Any) -> Hashable:
        self._seen = {}
        return self._of(value, self._names, 0)

    def progress(self, iterator: Any) -> Hashable:
        """How far it has got."""
        return self.of(_state_of(iterator))

    def take_as_logs(self, variables: Mapping[str, Any]) -> None:
        """From now on, appending to a list that these lead to is no change.

        A list is no log if the code does anything else with a name that it goes by.
        """
        self.of(variables)
        found = [each for each, _ in self._seen.values()]
        used = set[str]().union(*[code_of(code).used_beyond_appending for code in self.codes])
        spaces = [variables, *[getattr(each, "__dict__", {}) for each in found]]
        read = {id(space[name]) for space in spaces for name in used & space.keys()}
        logs = [each for each in found if isinstance(each, list) and id(each) not in read]
        self._logs = {id(log): (log, len(log)) for log in logs}

    def grown_logs(self) -> list[tuple[list[Any], int]]:
        return [(log, len(log)) for log, length in self._logs.values() if len(log) > length]

    def _of(self, value: Any, names: Set[str], depth: int) -> Hashable:
        if isinstance(value, _OF_IR):
            return self._of_ir(value)
        if isinstance(value, PLAIN):
            return value if type(value) in (str, bytes) else (repr(value),)
        if isinstance(value, ModuleType) and not is_followed(value, self._packages):
            return self._of_library(value, names, depth)
        if id(value) not in self._seen and depth < _DEEPEST:
            self._seen[id(value)] = value, None
            if isinstance(value, FunctionType) and is_followed(value, self._packages):
                names = names_in(value.__code__).attributes
                self.codes.add(value.__code__)
            parts = [self._of(part, names, depth + 1) for part in self._parts(value, names)]
            self._seen[id(value)] = value, self._number((type(value), *parts))
        return self._seen.get(id(value), (value, None))[1]

    def _number(self, form: Hashable) -> int:
        return self._numbers.setdefault(form, len(self._numbers))

    def _of_library(self, module: ModuleType, names: Set[str], depth: int) -> Hashable:
        """Its names come as it loads its parts, so it is searched only for random generators."""
        if package_of(module) not in OURS:
            for name in vars(module).keys() & names:
                if not callable(part := vars(module)[name]) or hasattr(part, "__self__"):
                    self._of(part, names - {name}, depth + 1)
        return id(module)

    def _parts(self, value: Any, names: Set[str]) -> list[Any]:
        if id(value) in self._logs:
            return [*value[: self._logs[id(value)][1]]]
        if isinstance(value, Iterator | Random) or _is_numpy_generator(value):
            self.iterators[id(value)] = value
        if isinstance(value, BuiltinMethodType):
            return [value.__name__, value.__self__]
        if isinstance(value, ModuleType) or _is_of_language(value):
            return [attributes(value)]
        if isinstance(value, FunctionType) and package_of(value) in OURS:
            return [id(value)]
        held = [part for holding in holdings(value, self._packages) for part in holding.read()]
        if isinstance(value, FunctionType | type):
            return [value.__qualname__, *held]
        if held or contents(value) is not None or is_record(value, self._packages):
            return held
        own = namespace_of(value, self._packages)
        return [id(value), *[own[name] for name in sorted(own.keys() & names)]]


def _state_of(iterator: Any) -> Any:
    match iterator:
        case IOBase() | SystemRandom():
            return None
        case Random():
            return repr(iterator.getstate())
        case count():
            return repr(iterator)
        case GeneratorType(gi_frame=FrameType() as frame):
            is_idle = not iterator.gi_running and not is_ours(frame.f_code.co_filename)
            return [frame.f_lasti, _inner_states(iterator)] if is_idle else None
        case Iterator():
            return [length_hint(iterator), _inner_states(iterator)]
    is_legacy = isinstance(iterator, np.random.RandomState)
    return iterator.get_state(legacy=False) if is_legacy else iterator.bit_generator.state


def _inner_states(iterator: Iterator[Any]) -> list[Any]:
    """One iterator may wrap others, as `zip` does, and only the collector can see those."""
    inner = gc.get_referents(iterator)
    inner += [item for each in inner if type(each) is tuple for item in each]
    return [_state_of(each) if isinstance(each, Iterator) else each for each in inner]


def _is_of_language(value: object) -> bool:
    """Such as a tk.var, a space or the tiles of a view, which a loop's body may make."""
    return str(type(value).__module__).startswith("opbase.tile.language")


def _is_numpy_generator(value: object) -> bool:
    kinds = (np.random.Generator, np.random.RandomState) if "numpy.random" in sys.modules else ()
    return isinstance(value, kinds)
