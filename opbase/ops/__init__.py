"""The operator libraries. `ob.ops.NAME(*inputs, out=, tiling=, stream=, **attrs)` launches any."""

from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from numbers import Real
from typing import Any

from opbase.core.errors import OpbaseError
from opbase.ops.templates.optional import OptionalInputs, without_gaps
from opbase.runtime.calls.operators import call_operator
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.operator import Operator, Tiling
from opbase.runtime.operators.registry import make_operator, operator_class
from opbase.runtime.stream import Stream

# `ops.fft` is the operator, not the library that shares its name.
import_module(f"{__name__}.fft")
del globals()["fft"]

_LISTS = (list, tuple)


def __getattr__(name: str) -> Any:
    if name.isidentifier() and name != "fft" and find_spec(f"{__name__}.{name}"):  # a library
        return import_module(f"{__name__}.{name}")
    try:
        documented = operator_class(name)
    except OpbaseError as error:
        raise AttributeError(str(error)) from None
    optional = _optional_inputs(documented).keys()
    takes_scalar = "scalar" in signature(documented.init).parameters
    has_gaps = issubclass(documented, OptionalInputs)

    def launch(
        *inputs: Any,
        out: Any = None,
        tiling: Tiling | None = None,
        stream: Stream | None = None,
        **attrs: Any,
    ) -> Any:
        outputs = () if out is None else out if isinstance(out, _LISTS) else (out,)
        if len(inputs) == 1 and isinstance(inputs[0], _LISTS):  # as in concat([a, b])
            inputs = tuple(inputs[0])
        if (
            takes_scalar
            and len(inputs) == 2
            and type(inputs[1]) is not Tensor
            and isinstance(inputs[1], Real)
        ):
            attrs["scalar"] = inputs[1]
            inputs = inputs[:1]
        if has_gaps:
            inputs = without_gaps(documented, inputs, attrs)
        elif not optional.isdisjoint(attrs) or (inputs and inputs[-1] is None):
            inputs = _with_optional(documented, inputs, attrs)
        results = call_operator(make_operator(name, attrs), inputs, outputs, tiling, stream)
        return results[0] if len(results) == 1 else tuple(results)

    launch.__name__, launch.__doc__ = name, documented.__doc__
    globals()[name] = launch
    return launch


def _optional_inputs(operator: type[Operator]) -> dict[str, int]:
    """The position of each, such as a bias or a mask."""
    _, *parameters = signature(operator.infer).parameters.values()
    return {p.name: n for n, p in enumerate(parameters) if p.default is None}


def _with_optional(
    operator: type[Operator], inputs: tuple[Any, ...], attrs: dict[str, Any]
) -> tuple[Any, ...]:
    """As in PyTorch, an optional input may be None, or be given by name among the attributes."""
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    for key, position in _optional_inputs(operator).items():
        if (tensor := attrs.pop(key, None)) is None:
            continue
        if position != len(inputs):
            raise OpbaseError(
                f"{operator.name}: {key} needs exactly {position} inputs before it, not "
                f"{len(inputs)}"
            )
        inputs = (*inputs, tensor)
    return inputs
