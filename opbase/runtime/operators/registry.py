"""The process-wide table of operators."""

import re
from collections.abc import Callable, Hashable, Mapping
from functools import cache, lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from opbase.core.errors import OpbaseError, unknown
from opbase.core.log import log
from opbase.runtime.arguments import describe
from opbase.runtime.operators.instances import Instance
from opbase.runtime.operators.operator import Operator

Frozen = tuple[tuple[str, Any], ...]
OperatorClass = TypeVar("OperatorClass", bound=type[Operator])
ENTRY_POINTS = "opbase.operators"
_LIBRARY = "opbase.ops"
_PLAIN = frozenset({int, float, bool, str})
_REGISTRATION = re.compile(rb'\n@(?:register_kernel\("|formula\(.*?\ndef )(\w+)', re.DOTALL)
_built_in: dict[str, type[Operator]] = {}  # those whose modules have been imported
_operators: dict[str, type[Operator]] = {}  # users' own, which win


def register_kernel(name: str) -> Callable[[OperatorClass], OperatorClass]:
    """Makes an Operator subclass available by name, to Python and to workloads."""

    if not isinstance(name, str) or not name.isidentifier():
        raise OpbaseError(f'register_kernel takes a name, as in ("my_op"), not {describe(name)}')

    def register(operator: OperatorClass) -> OperatorClass:
        if not (isinstance(operator, type) and issubclass(operator, Operator)):
            raise OpbaseError(
                f"register_kernel needs a subclass of Operator, not {describe(operator)}; a bare "
                "kernel goes to launch_kernel, or is the `compute` of such a class"
            )
        spelled = _spelling(name)
        if operator.__module__.startswith(f"{_LIBRARY}.") and spelled not in _built_in:
            operator.name, _built_in[spelled] = name, operator
            operator.copies_scattered_views = True
            return operator
        if spelled in _operators or _library_class(spelled):
            log.warning("the operator '%s' is replaced by one from %s", name, operator.__module__)
        operator.name = name
        _operators[spelled] = operator
        _instance.cache_clear()
        _plain_instance.cache_clear()
        return operator

    return register


def operator_classes() -> dict[str, type[Operator]]:
    _load_library()
    _load_installed()
    return {operator.name: operator for _, operator in sorted((_built_in | _operators).items())}


def users_operators() -> dict[str, type[Operator]]:
    """All but those of the library, which stays unloaded."""
    _load_installed()
    own = [operator for _, operator in sorted(_operators.items())]
    return {each.name: each for each in own if not each.__module__.startswith("opbase.")}


def operator_class(name: str) -> type[Operator]:
    """`MatMul`, `matmul` and `mat_mul` are one name."""
    spelled = _spelling(name)
    if found := _operators.get(spelled) or _library_class(spelled):
        return found
    failures = _load_installed()
    if spelled not in _operators:
        raise OpbaseError("; ".join([unknown("operator", name, operator_classes()), *failures]))
    return _operators[spelled]


def make_operator(name: str, attrs: Mapping[str, Any]) -> Operator:
    if not isinstance(name, str):
        raise OpbaseError(f"an operator's name is text, not {describe(name)}")
    if not attrs:
        return _instance(name, ()).current()
    for key, value in attrs.items():
        # The key of a typed cache tells 1 from 1.0 and True, but not one zero from the other.
        if (
            type(key) is not str
            or type(value) not in _PLAIN
            or (type(value) is float and not value)
        ):
            return _instance(name, freeze(attrs)).current()
    return _plain_instance(name, **attrs).current()


def freeze(settings: Mapping[str, Any]) -> Frozen:
    """Attributes or a tiling as a dictionary key. Lists become tuples."""
    if not isinstance(settings, Mapping) or not all(isinstance(key, str) for key in settings):
        raise OpbaseError(f"a tiling maps names to values, which {describe(settings)} does not")
    return _Exact(sorted(zip(settings, map(_hashable, settings.values()), strict=True)))


class _Exact(Frozen):
    """Tells apart what Python holds equal: 1, 1.0 and True, and the two zeros."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and repr(self) == repr(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _hashable(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, Mapping):
        return tuple(sorted((key, _hashable(each)) for key, each in value.items()))
    if not isinstance(value, Hashable):
        raise OpbaseError(f"{describe(value)} cannot be an attribute or a tiling; use a list")
    return value


@lru_cache(maxsize=4096)
def _instance(name: str, attrs: Frozen) -> Instance:
    return Instance(partial(operator_class(name), **dict(attrs)))


@lru_cache(maxsize=4096, typed=True)
def _plain_instance(name: str, /, **attrs: Any) -> Instance:
    """Quicker to look up, since it needs no `freeze`."""
    return _instance(name, freeze(attrs))


def _spelling(name: str) -> str:
    return str(name).lower().replace("_", "")


def _library_class(spelled: str) -> type[Operator] | None:
    """Importing the whole library is slow, and a program needs little of it."""
    if spelled not in _built_in and spelled in _library_modules():
        import_module(_library_modules()[spelled])
    if spelled not in _built_in:
        _load_library()
    return _built_in.get(spelled)


@cache
def _library_modules() -> dict[str, str]:
    """The module of each operator that is registered in the usual way, from reading the source."""
    folder = Path(import_module(_LIBRARY).__path__[0])
    return {
        _spelling(name.decode()): ".".join(
            [_LIBRARY, *file.relative_to(folder).with_suffix("").parts]
        )
        for file in folder.rglob("*.py")
        for name in _REGISTRATION.findall(file.read_bytes())
    }


@cache
def _load_library() -> None:
    from pkgutil import walk_packages

    for module in walk_packages(import_module(_LIBRARY).__path__, f"{_LIBRARY}."):
        import_module(module.name)


@cache
def _load_installed() -> list[str]:
    """Imports the operators of other packages, which is slow. Returns what went wrong, if any."""
    from importlib.metadata import entry_points

    failures = []
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            provided = entry.load()
            if isinstance(provided, type) and provided not in _operators.values():
                register_kernel(entry.name)(provided)
        except Exception as error:
            failures.append(f"the installed operators '{entry.value}' failed to load: {error}")
            log.warning(failures[-1])
    return failures
