"""Operators whose optional inputs may be given in any combination."""

from collections.abc import Callable, Sequence
from typing import Any

from opbase.core.errors import OpbaseError, unknown
from opbase.core.layout import Layout
from opbase.runtime.operators.operator import Operator


class OptionalInputs(Operator):
    """The attribute `omit` names the optional inputs that are left out before one that is given.

    `ob.ops` fills it in. `infer` and `reference` get None for those, and `compute` calls `spelled`.
    """

    def __init__(self, **attrs: Any) -> None:
        optional = [p.name for p in self.input_parameters() if p.default is None]
        omit = attrs.get("omit", ())
        self._omit = omit if isinstance(omit, list | tuple) else (omit,)
        for name in self._omit:
            if name not in optional:
                raise OpbaseError(f"{self.name}: {unknown('optional input', name, optional)}")
        super().__init__(**attrs)

    def spelled(self, inputs: Sequence[Any]) -> list[Any]:
        """A value for each input of `infer`, with None for those that are not given."""
        given = iter(inputs)
        names = [p.name for p in self.input_parameters()]
        return [None if name in self._omit else next(given, None) for name in names] + [*given]

    def outputs_for(self, inputs: Sequence[Layout]) -> tuple[Layout, ...]:
        required = sum(p.default is p.empty for p in self.input_parameters())
        return super().outputs_for(self.spelled(inputs) if len(inputs) >= required else inputs)

    def reference_for(self, inputs: Sequence[Layout]) -> Callable[..., Any]:
        return lambda *arrays: self.reference(*self.spelled(arrays))

    def operand_names(self, inputs: int, outputs: int) -> list[str]:
        names = super().operand_names(inputs + len(self._omit), outputs)
        return [name for name in names if name not in self._omit]


def without_gaps(
    operator: type[Operator], inputs: Sequence[Any], attrs: dict[str, Any]
) -> tuple[Any, ...]:
    """The inputs that are given, by position or among `attrs`, in which `omit` gets the gaps."""
    parameters = operator.input_parameters()
    every = [*inputs, *[attrs.pop(p.name, None) for p in parameters[len(inputs) :]]]
    while every and every[-1] is None:
        every.pop()
    gaps = [p.name for p, x in zip(parameters, every, strict=False) if x is None]
    if gaps:
        attrs["omit"] = tuple(gaps)
    return tuple(x for x in every if x is not None)
