"""The process-wide table of operators."""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from opbase.core.errors import OpbaseError, unknown
from opbase.runtime.operator import Operator

Frozen = tuple[tuple[str, Any], ...]
OperatorClass = TypeVar("OperatorClass", bound=type[Operator])
_BUILT_IN_PROVIDER = "opbase.ops"
_operators: dict[str, type[Operator]] = {}


def register_kernel(name: str) -> Callable[[OperatorClass], OperatorClass]:
    """Makes an Operator subclass available by name, to Python and to workloads."""

    def register(operator: OperatorClass) -> OperatorClass:
        if not (isinstance(operator, type) and issubclass(operator, Operator)):
            raise OpbaseError(f"register_kernel needs a subclass of Operator, not {operator!r}")
        operator.name = name
        _operators[_spelling(name)] = operator
        _instance.cache_clear()
        return operator

    return register


def operator_classes() -> dict[str, type[Operator]]:
    _load_providers()
    return {operator.name: operator for _, operator in sorted(_operators.items())}


def operator_class(name: str) -> type[Operator]:
    """`MatMul`, `matmul` and `mat_mul` are one name."""
    _load_providers()
    if _spelling(name) not in _operators:
        raise OpbaseError(unknown("operator", name, operator_classes()))
    return _operators[_spelling(name)]


def make_operator(name: str, attrs: Mapping[str, Any]) -> Operator:
    return _instance(name, freeze(attrs) if attrs else ())


def freeze(settings: Mapping[str, Any]) -> Frozen:
    """Attributes or a tiling as a dictionary key. Lists become tuples."""
    return tuple(sorted((key, _hashable(value)) for key, value in settings.items()))


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return freeze(value) if isinstance(value, dict) else value


@lru_cache(maxsize=4096)
def _instance(name: str, attrs: Frozen) -> Operator:
    return operator_class(name)(**dict(attrs))


def _spelling(name: str) -> str:
    return str(name).lower().replace("_", "")


@cache
def _load_providers() -> None:
    import_module(_BUILT_IN_PROVIDER)
