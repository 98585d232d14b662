"""Scalars that are passed at launch: operators that differ only in them share one kernel."""

import inspect
from collections.abc import Hashable
from copy import copy
from functools import cached_property, lru_cache
from numbers import Integral, Real
from typing import Any

from opbase.core.errors import OpbaseError
from opbase.runtime.operators.instances import Instance
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import freeze
from opbase.tile.ir.expr import argument

Scalars = dict[str, int | float]


def scalars_of(operator: Operator) -> Scalars:
    fields = vars(operator)
    for name in set(operator.launch_scalars) - fields.keys() - operator.attrs.keys():
        if name not in inspect.signature(operator.init).parameters:
            raise OpbaseError(f"{operator.name} has no attribute {name!r} for its launch_scalars")
    return {
        name: int(value) if isinstance(value, Integral) else float(value)
        for name in operator.launch_scalars
        if isinstance(value := fields.get(name), Real)
    }


def generic(operator: Operator, scalars: Scalars) -> Operator:
    """The operator with a symbol for each of its scalars.

    All that its `init` has left counts, so a field that follows from a scalar is never stale.
    """
    kind: Any = type(operator)
    attrs = {key: v for key, v in operator.attrs.items() if key not in operator.launch_scalars}
    fields = {
        name: type(scalars[name]) if name in scalars else value
        for name, value in vars(operator).items()
        if name != "attrs" and not isinstance(getattr(kind, name, None), cached_property)
    }
    try:
        instances = _instances((kind, freeze(attrs), freeze(fields)))
    except (OpbaseError, TypeError):  # a field that cannot be compared
        return operator

    def with_symbols() -> Operator:
        shared = copy(operator)
        symbols = {name: argument(name, isinstance(v, float)) for name, v in scalars.items()}
        vars(shared).update(symbols, attrs=attrs)
        return shared

    if not instances:
        instances.append(Instance(with_symbols))
    return instances[0].current()


@lru_cache(maxsize=4096)
def _instances(key: Hashable) -> list[Instance]:
    """A place for the one that all equal operators share."""
    return []
