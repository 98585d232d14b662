"""Instances of operators. One stands for all launches while the Python that it reads is unchanged.

All that is compiled is keyed on the instance, so a new instance is all that a change takes.
"""

from collections.abc import Callable

from opbase.core.python_state import Snapshot
from opbase.runtime.operators.operator import Operator

_OURS = ("opbase.ops", "opbase.graph")
_PLAIN = (int, float, str, type(None))


class Instance:
    def __init__(self, make: Callable[[], Operator]) -> None:
        self._make = make
        self._renew()

    def current(self) -> Operator:
        if self._state is not None and self._state.changed():
            self._renew()
        return self._operator

    def _renew(self) -> None:
        self._operator = self._make()
        self._state = state_of(self._operator)


def is_built_in(operator: Operator) -> bool:
    return type(operator).__module__.startswith(_OURS)


def is_trusted(operator: Operator) -> bool:
    """Whether it runs only the library's code, which needs none of the checks that cost time."""
    return is_built_in(operator) and all(map(is_trusted, operator.fused_operators))


def state_of(operator: Operator) -> Snapshot | None:
    """What the user's Python could change of its meaning, if anything."""
    attrs = {key: value for key, value in operator.attrs.items() if not isinstance(value, _PLAIN)}
    if not (is_built_in(operator) or operator.is_translated):
        return Snapshot({"self": operator, "compute": operator.compute, **attrs})
    calls = {key: value for key, value in attrs.items() if callable(value)}
    return Snapshot(calls) if calls else None
