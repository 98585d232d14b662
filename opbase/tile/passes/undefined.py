"""Guards the scalars that have no value.

They are a quotient by zero, a shift by 64 bits or more, and a scalar whose loop has ended. Making
one is harmless, as in `tk.select(n > 0, total // n, 0)`, so only a use of it is an error. As an
operand of a vector instruction it spoils the result, which a mask may yet leave out.
"""

from functools import reduce
from operator import and_, or_

from opbase.core.source import is_ours
from opbase.tile.ir import expr
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.expr import PARTIAL, SOURCES, Expr, Int
from opbase.tile.ir.nodes import (
    Compute,
    Guard,
    Instruction,
    Loop,
    NextSlot,
    Read,
    Statement,
    TracedKernel,
    Undefined,
    When,
    walk,
)
from opbase.tile.ir.terms import parts

_UNPLACED = (When, Read, NextSlot)
_BY_ZERO = (
    "a scalar is divided by zero, and the result is used; divide only where the divisor is not "
    "zero, or by its maximum with 1"
)
_TOO_FAR = "a scalar is shifted by {} bits, and the result is used; shift by 0 to 63"


def guard_undefined_scalars(kernel: TracedKernel) -> None:
    statements = [each for stage in kernel.stages for each in walk([stage])]
    if all(is_ours(each.source.file) for each in statements if isinstance(each, Instruction)):
        return
    used = [part for stage in kernel.stages for part in _checked_parts(stage, set())]
    if any(map(_is_partial, used)):
        for block in statements:
            if isinstance(block, Loop | When):
                block.body[:] = [new for each in block.body for new in (*_guards(each), each)]


def _checked_parts(loop: Loop, indices: set[Int]) -> list[Expr]:
    """The scalars in a loop, which may depend on no index but its own and the outer ones."""
    indices, own, found = indices | {loop.index}, [*loop.body], []
    for statement in own:  # which grows
        if isinstance(statement, When):
            own += statement.body
        elif isinstance(statement, Loop):
            found += _checked_parts(statement, indices)
    used = parts([number for statement in own for number in _numbers(statement)])
    for index in (part for part in used if part.op == "index" and part not in indices):
        user = next(statement for statement in own if index in parts(_numbers(statement)))
        sources = (each.source for each in walk([user, loop]) if not isinstance(each, _UNPLACED))
        raise KernelError(
            "this uses the index of a loop that has ended, or a scalar from inside it; carry a "
            "scalar out of a loop with tk.var",
            source=next(sources),
        )
    return [*found, *used]


def _numbers(statement: Statement) -> list[Int]:
    match statement:
        case Instruction():
            return [*statement.places, *statement.sizes, *statement.scalars]
        case Loop():
            return [statement.early_exit.limit if statement.early_exit else statement.count]
        case When():
            return [statement.condition]
        case Guard():
            return [statement.index, statement.size]
    return []


def _is_partial(value: Expr) -> bool:
    return value.op in PARTIAL and value.payload is not None


def _guards(statement: Statement) -> list[Guard]:
    numbers = _numbers(statement)
    sizes = statement.sizes if isinstance(statement, Instruction) else ()
    if isinstance(statement, Compute) and statement.route is None:
        numbers, statement.undefined = [*statement.places, *sizes], _undefined_operands(statement)
    guards = []
    for operation in filter(_is_partial, parts(numbers)):
        spoils = _Spoils(operation)
        runs = reduce(and_, [spoils(size) | (size > 0) for size in sizes], 1)
        if not expr.is_constant(fails := runs & reduce(or_, map(spoils, numbers)), 0):
            guards.append(Guard(operation.payload, fails, 1, "", *_complaint(operation)))
    return guards


def _undefined_operands(compute: Compute) -> tuple[Undefined, ...]:
    return tuple(
        Undefined(number, _Spoils(operation)(operand), operation.payload, *_complaint(operation))
        for number, operand in enumerate(compute.operands)
        if isinstance(operand, Expr)
        for operation in filter(_is_partial, parts([operand]))
    )


def _complaint(operation: Expr) -> tuple[str, Int]:
    """The message, and what it quotes."""
    return _BY_ZERO if operation.op in ("//", "%") else _TOO_FAR, operation.args[1]


class _Spoils:
    """The condition under which a value depends on an undefined result of one operation."""

    def __init__(self, operation: Expr) -> None:
        self._operation = operation
        self._known: dict[Expr, Int] = {}

    def __call__(self, value: Int) -> Int:
        if not isinstance(value, Expr):
            return 0
        if value not in self._known:
            self._known[value] = self._find(value)
        return self._known[value]

    def _find(self, value: Expr) -> Int:
        if value is self._operation:
            second = value.args[1]
            return second == 0 if value.op in ("//", "%") else (second < 0) | (second > 63)
        spoiled = [] if value.op in SOURCES else [*map(self, value.args)]
        if all(expr.is_constant(each, 0) for each in spoiled):
            return 0
        if value.op == "select":
            return spoiled[0] | expr.select(value.args[0], *spoiled[1:])
        either = reduce(or_, spoiled)
        if value.op in ("&", "*") or (value.op == "|" and expr.is_condition(value)):
            # A sound zero decides a product or an `and`, and a sound one an `or`.
            for operand, is_spoiled in zip(value.args, spoiled, strict=True):
                either = either & (is_spoiled | (operand != int(value.op == "|")))
        return either
