"""Completes and checks an operator's tiling, and traces its kernel with it."""

from collections.abc import Sequence
from typing import Any

from hwmodel.spec.chip import Chip
from opbase.core.errors import OpbaseError, unknown
from opbase.core.layout import Layout
from opbase.runtime.arguments import whole_number
from opbase.runtime.operators.operator import Operator, Tiling
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.nodes import TracedKernel
from opbase.tile.language.tracing import trace

Layouts = tuple[Layout, ...]
_COUNTS = ("tile", "buffers", "cores")  # tiling keys that mean the same to every operator


def trace_operator(
    operator: Operator, chip: Chip, inputs: Layouts, outputs: Layouts, tiling: dict[str, Any]
) -> TracedKernel:
    names = operator.operand_names(len(inputs), len(outputs))
    bypassed = _operand_numbers(tiling.pop("bypass", ()), names)
    operands = dict(zip(names, inputs + outputs, strict=True))
    # A translated kernel may only print or assert.
    has_work = operator.is_translated or any(layout.size for layout in outputs)
    compute = operator.trace_into if has_work else _nothing
    try:
        kernel = trace(
            operator.name,
            compute,
            chip,
            operands,
            tiling,
            len(inputs),
            bool(operator.launch_scalars),
        )
    except TypeError:
        operator.check_operands(len(inputs), len(outputs), tiling)
        raise
    for number in kernel.written.keys() & range(len(inputs)):
        raise KernelError(
            f"{operator.name} writes its input {names[number]}; write an output instead, and to "
            "work in place, launch with one tensor as both",
            source=kernel.written[number].source,
        )
    kernel.bypass |= bypassed
    return kernel


def chosen_tiling(operator: Operator, chip: Chip, inputs: Layouts, given: Tiling) -> Tiling:
    """An operator's own complaint about a value comes first, since it knows more."""
    defaults = {**operator.tiling_defaults, "bypass": ()}
    for key in given:
        if key not in defaults:
            hint = (
                ""
                if operator.tiling_defaults
                else "; a kernel's tiling follows a * in its parameters"
            )
            raise OpbaseError(f"{operator.name}: {unknown('tiling key', key, defaults)}{hint}")
    try:
        tiling = operator.choose_tiling(chip, inputs, given)
    except (TypeError, ValueError, ArithmeticError):
        _check_numbers(operator.name, given, defaults)
        raise
    _check_numbers(operator.name, given, defaults)
    return tiling


def _check_numbers(name: str, given: Tiling, defaults: Tiling) -> None:
    for key, value in given.items():
        is_count = key in _COUNTS and (value is not None or defaults[key] is not None)
        if (is_count or type(defaults[key]) is int) and not isinstance(value, tuple):
            whole_number(value, f"{name}: the tiling's {key}", int(is_count))


def _nothing(*operands: Any, **tiling: Any) -> None:
    pass


def _operand_numbers(wanted: Sequence[str | int] | str | int, names: list[str]) -> set[int]:
    numbers = set()
    for operand in [wanted] if isinstance(wanted, str | int) else wanted:
        if operand not in names and operand not in range(len(names)):
            raise OpbaseError(f"bypass: {unknown('operand', operand, names)}")
        numbers.add(operand if isinstance(operand, int) else names.index(operand))
    return numbers
