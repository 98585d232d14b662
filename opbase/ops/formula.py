"""Makes an elementwise operator from a function of tiles."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter, Signature, signature
from typing import Any, ClassVar, TypeVar

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout, Shape
from opbase.ops.elementwise import Elementwise
from opbase.ops.templates.vector import FLOATS, is_fraction
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel

Function = TypeVar("Function", bound=Callable[..., tk.View])


class Formula(Elementwise):
    function: ClassVar[Callable[..., tk.View]]
    expected: ClassVar[Callable[..., Any]]
    result: ClassVar[DType | None]
    example_attrs: ClassVar[Mapping[str, float]]
    keys: ClassVar[Sequence[str]]

    @property
    def numbers(self) -> dict[str, float]:
        return {key: vars(self)[key] for key in self.keys}

    def output_dtype(self, *inputs: Layout) -> DType:
        dtype = self.input_dtype(*inputs)
        for key, value in self.numbers.items():
            if dtype.is_float or key != "nan":  # which integers never meet
                self.check_holds(tk.f32 if dtype.is_float else dtype, key, value)
        return dtype if self.result is None else self.result

    def apply(self, *tiles: tk.View) -> tk.View:
        return type(self).function(*tiles, **self.numbers)

    def reference(self, *inputs: Array) -> Any:
        return type(self).expected(*inputs, **self.numbers)

    @classmethod
    def example(cls, rng: np.random.Generator, *inputs: Array | Shape) -> Example:
        return Example(inputs, cls.example_attrs)


def formula(
    reference: Callable[..., Any],
    *,
    dtypes: Iterable[DType] = FLOATS,
    result: DType | None = None,
    temporaries: int = 3,
    ulps: float = 8,
    example: Mapping[str, float] = {},
    varying: Sequence[str] = (),
) -> Callable[[Function], Function]:
    """Registers the function under its name. Floats reach it in float32.

    Its positional parameters are the inputs, and its keywords are attributes, all numbers.
    `reference` takes the same, with arrays. The function stays usable in other kernels.
    One kernel serves all fractions in the attributes that are `varying`.
    """

    def register(function: Function) -> Function:
        parameters = signature(function).parameters.values()
        inputs = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]

        def init(self: Formula, **attrs: float) -> None:
            given = {p.name: attrs.get(p.name, p.default) for p in keywords}
            vars(self).update({key: self.number(key, value) for key, value in given.items()})
            self.launch_scalars = tuple(key for key in varying if is_fraction(given[key]))  # type: ignore[misc]

        own = Parameter("self", Parameter.POSITIONAL_ONLY)
        init.__signature__ = Signature([own, *keywords])  # type: ignore[attr-defined]
        members = {
            "__doc__": function.__doc__, "__module__": function.__module__, "init": init,
            "function": function, "expected": reference, "result": result, "ulps": ulps,
            "arity": len(inputs), "input_names": inputs, "dtypes": tuple(dtypes),
            "temporaries": temporaries, "example_attrs": example,
            "keys": [p.name for p in keywords],
        }  # fmt: skip
        title = function.__name__.title().replace("_", "")
        register_kernel(function.__name__)(type(title, (Formula,), members))
        return function

    return register
