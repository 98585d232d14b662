"""Symbolic integers: the indices, sizes and conditions of a traced kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import gcd
from typing import Any, NoReturn

import numpy as np

from opbase.tile.ir.errors import KernelError


def _either(plain: Callable[..., Any], batched: Callable[..., Any]) -> Callable[..., Any]:
    # NumPy's functions are slow on plain integers, and most values are plain.
    def apply(a: Any, b: Any) -> Any:
        return plain(a, b) if type(a) is int and type(b) is int else batched(a, b)

    return apply


def _select(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, np.ndarray):
        return np.where(condition, a, b)
    return a if condition else b


OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    # A divisor may be zero in iterations that a condition leaves out.
    "//": lambda a, b: a // (b + (b == 0)),
    "%": lambda a, b: a % (b + (b == 0)),
    "min": _either(min, np.minimum),
    "max": _either(max, np.maximum),
    "<": lambda a, b: (a < b) * 1,
    "==": lambda a, b: (a == b) * 1,
    "&": operator.and_,
    "|": operator.or_,
    "select": _select,
    "bounded": lambda a: a,
}


class Expr:
    """An integer that depends on loop indices. Conditions are 0 or 1.

    It lies in `low..high` and is a multiple of `step`. `level` is the depth of the innermost loop
    that it depends on, and `levels` has a bit for every such loop.
    """

    __slots__ = ("_derived", "args", "high", "level", "levels", "low", "op", "payload", "step")
    __array_ufunc__ = None
    __hash__ = object.__hash__

    def __init__(
        self,
        op: str,
        args: tuple[Int, ...],
        low: int,
        high: int,
        step: int = 1,
        payload: Any = None,
    ) -> None:
        self.op, self.args, self.low, self.high, self.step = op, args, low, high, step
        self.payload = payload
        self.levels = 1 << payload if op == "index" else 0
        for arg in args:
            if isinstance(arg, Expr):
                self.levels |= arg.levels
        self.level = max(self.levels.bit_length() - 1, 0)
        # Each result comes with its operands, which keeps their ids from being used again.
        self._derived: dict[tuple[Any, ...], tuple[Int, list[Int]]] = {}

    def __bool__(self) -> bool:
        raise KernelError(
            "a kernel is traced once, so Python cannot branch on a loop index or an edge size; "
            "use `with tk.when(condition):`, tk.select, tk.minimum, or & and | for and and or"
        )

    def __index__(self) -> int:
        raise KernelError("this number depends on a loop index; loop over it with tk.loop")

    def __repr__(self) -> str:
        return f"<{self.low}..{self.high}>"

    def __add__(self, other: Int) -> Int:
        return apply("+", self, other)

    def __radd__(self, other: int) -> Int:
        return apply("+", self, other)

    def __sub__(self, other: Int) -> Int:
        return apply("-", self, other)

    def __rsub__(self, other: int) -> Int:
        return apply("-", other, self)

    def __mul__(self, other: Int) -> Int:
        return apply("*", self, other)

    def __rmul__(self, other: int) -> Int:
        return apply("*", self, other)

    def __neg__(self) -> Int:
        return apply("-", 0, self)

    def __floordiv__(self, other: Int) -> Int:
        return apply("//", self, other)

    def __truediv__(self, other: object) -> NoReturn:
        raise KernelError("indices are whole numbers; divide them with // or tk.ceil_div")

    def __rfloordiv__(self, other: int) -> Int:
        return apply("//", other, self)

    def __mod__(self, other: Int) -> Int:
        return apply("%", self, other)

    def __rmod__(self, other: int) -> Int:
        return apply("%", other, self)

    def __lt__(self, other: Int) -> Int:
        return apply("<", self, other)

    def __gt__(self, other: Int) -> Int:
        return apply("<", other, self)

    def __le__(self, other: Int) -> Int:
        return apply("<", self, other + 1)

    def __ge__(self, other: Int) -> Int:
        return apply("<", other - 1, self)

    def __eq__(self, other: Int) -> Int:  # type: ignore[override]
        return apply("==", self, other)

    def __ne__(self, other: Int) -> Int:  # type: ignore[override]
        return 1 - apply("==", self, other)

    def __and__(self, other: Int) -> Int:
        return apply("&", self, other)

    def __rand__(self, other: int) -> Int:
        return apply("&", self, other)

    def __or__(self, other: Int) -> Int:
        return apply("|", self, other)

    def __ror__(self, other: int) -> Int:
        return apply("|", self, other)

    def __invert__(self) -> Int:
        return apply("==", self, 0)


Int = Expr | int


def integer(value: Any, what: str) -> Int:
    """Checks a number that a kernel's author gave."""
    if type(value) is int or isinstance(value, Expr):
        return value
    if not isinstance(value, int | np.integer | np.bool_):
        raise KernelError(
            f"{what} must be a whole number, not {value!r}; divide with // or tk.ceil_div, and "
            "read a number from a tensor with tk.load"
        )
    return int(value)


def integers(given: tuple[Any, ...], what: str) -> tuple[Any, ...]:
    """The same for several, which come one by one or as a single list."""
    if len(given) == 1 and isinstance(given[0], tuple | list):
        given = tuple(given[0])
    return tuple([integer(value, what) for value in given])


def low(value: Int) -> int:
    return value.low if isinstance(value, Expr) else value


def high(value: Int) -> int:
    return value.high if isinstance(value, Expr) else value


def step(value: Int) -> int:
    """A number that divides every value; 0 for zero itself."""
    return value.step if isinstance(value, Expr) else abs(value)


def is_constant(value: Int, constant: int) -> bool:
    return not isinstance(value, Expr) and value == constant


def loop_index(level: int, count: Int) -> Int:
    return Expr("index", (), 0, high(count) - 1, payload=level) if high(count) > 1 else 0


def apply(op: str, *operands: Any) -> Int:
    """Equal expressions are one object, so each is worked out once."""
    key: list[Any] = [op]
    owner, args = None, []
    for operand in operands:
        if isinstance(operand, Expr):
            owner = operand if owner is None else owner
            key.append((id(operand),))
        elif type(operand) is int:
            key.append(operand)
        elif isinstance(operand, int | np.integer | np.bool_):
            operand = int(operand)
            key.append(operand)
        else:
            return NotImplemented  # type: ignore[no-any-return]
        args.append(operand)
    if owner is None:
        return int(OPERATIONS[op](*args))
    if known := owner._derived.get(tuple(key)):
        return known[0]
    result = _simplified(op, *args)
    if result is None:
        least, most, multiple = _range(op, *args)
        result = least if least == most else Expr(op, tuple(args), least, most, multiple)
    owner._derived[tuple(key)] = result, args
    return result


def _simplified(op: str, a: Int, b: Int, c: Int = 0) -> Int | None:
    if op == "select":
        return b if low(a) > 0 else c if high(a) == low(a) == 0 else None
    if op in ("min", "max"):
        if a is b or high(a) <= low(b):
            return a if op == "min" else b
        return (b if op == "min" else a) if high(b) <= low(a) else None
    if isinstance(b, Expr):
        swaps = op in ("+", "*", "&", "|") and not isinstance(a, Expr)
        return _simplified(op, b, a) if swaps else 0 if op == "-" and a is b else None
    if (b == 0 and op in ("+", "-", "|")) or (b == 1 and op in ("*", "//")):
        return a
    if op == "%" and b > 0:
        return a if low(a) >= 0 and high(a) < b else 0 if step(a) % b == 0 else None
    return a if op == "&" and b == 1 and low(a) >= 0 and high(a) <= 1 else None


def _range(op: str, a: Int, b: Int, c: Int = 0) -> tuple[int, int, int]:
    """The least and the greatest result, and a number that divides them all."""
    al, ah, bl, bh, common = low(a), high(a), low(b), high(b), gcd(step(a), step(b))
    match op:
        case "+":
            return al + bl, ah + bh, common
        case "-":
            return al - bh, ah - bl, common
        case "*":
            corners = (al * bl, al * bh, ah * bl, ah * bh)
            return min(corners), max(corners), step(a) * step(b)
        case "//" if bl >= 0:
            bl, bh = max(bl, 1), max(bh, 1)
            return min(al // bl, al // bh), max(ah // bl, ah // bh), 1
        case "%" if bl >= 0:
            return 0, min(max(bh, 1) - 1, ah) if al >= 0 else max(bh, 1) - 1, common
        case "min":
            return min(al, bl), min(ah, bh), common
        case "max":
            return max(al, bl), max(ah, bh), common
        case "<":
            return int(ah < bl), int(al < bh), 1
        case "==":
            return 0, int(al <= bh and bl <= ah), 1
        case "&" if min(al, bl) >= 0:
            return 0, min(ah, bh), 1
        case "|" if min(al, bl) >= 0:
            return max(al, bl), (1 << max(ah, bh).bit_length()) - 1, 1
        case "select":
            return min(bl, low(c)), max(bh, high(c)), gcd(step(b), step(c))
    raise KernelError(f"'{op}' on indices needs operands that cannot be negative")


def minimum(a: Int, b: Int) -> Int:
    return apply("min", a, b)


def maximum(a: Int, b: Int) -> Int:
    return apply("max", a, b)


def select(condition: Int, if_true: Int, if_false: Int) -> Int:
    return apply("select", condition, if_true, if_false)


def ceil_div(size: Int, part: Int) -> Int:
    return (size + (part - 1)) // part


def bounded(value: Int, least: int, most: int) -> Int:
    """States a range that the kernel's author knows and interval arithmetic cannot see."""
    if not isinstance(value, Expr) or (value.low >= least and value.high <= most):
        return value
    least, most = max(least, value.low), min(most, value.high)
    return least if least == most else Expr("bounded", (value,), least, most, value.step)
