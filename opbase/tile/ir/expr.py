"""Symbolic scalars: the indices, sizes, conditions and floats of a traced kernel."""

from __future__ import annotations

from collections.abc import Callable
from math import gcd
from typing import Any, NoReturn

import numpy as np

from opbase.tile.ir.errors import KernelError, here, in_users_code
from opbase.tile.ir.scalar_ops import OPERATIONS

WIDEST = 2**63
# Opcodes whose value is not a function of their arguments. `args` says where and when.
#   argument  a scalar passed at launch
#   load      an element of an operand: its offset, what to assume, and perhaps loop indices
#   read      of a variable or of UB: the same three
#   trips     how often a loop ran before it ended early: the same three
SOURCES = ("argument", "load", "read", "trips")
# Opcodes that some second operands leave undefined. Where a user's may, the payload is its line.
PARTIAL = ("//", "%", "<<", ">>")
_COMPARISONS = ("<", "<=", "==")
_SEE_OVERFLOW = frozenset({"//", "%", ">>", "min", "max", *_COMPARISONS})
_FOR_INTEGERS = ("//", "%", "&", "|", "^", "<<", ">>")
_GIVE_FLOATS = ("/", "**", "float")
_WHOLE_NUMBERS, _FLOATS = (int, np.integer, np.bool_), (float, np.floating)


def _operator(op: str, swapped: bool = False) -> Callable[[Expr, Int], Int]:
    return (lambda a, b: apply(op, b, a)) if swapped else (lambda a, b: apply(op, a, b))


class Truth(int):
    """A condition that is the same in all iterations. As on any condition, `~` negates it."""

    def __invert__(self) -> Truth:
        return Truth(not self)

    def __and__(self, other: Any) -> Any:
        return Truth(int(self) & int(other)) if is_condition(other) is True else int(self) & other

    def __or__(self, other: Any) -> Any:
        return Truth(int(self) | int(other)) if is_condition(other) is True else int(self) | other


class Expr:
    """A scalar that depends on loop indices or on data. Conditions are 0 or 1.

    An integer lies in `low..high` and is a multiple of `step`. `level` is the depth of the
    innermost loop that it depends on, and `levels` has a bit for every such loop.
    """

    __slots__ = (
        "_derived", "args", "high", "is_float", "level", "levels", "low", "op", "payload", "step",
    )  # fmt: skip
    __array_ufunc__ = None
    __hash__ = object.__hash__

    def __init__(
        self,
        op: str,
        args: tuple[Int, ...],
        low: int = -WIDEST,
        high: int = WIDEST - 1,
        step: int = 1,
        payload: Any = None,
        is_float: bool = False,
    ) -> None:
        self.op, self.args, self.low, self.high, self.step = op, args, low, high, step
        self.payload, self.is_float = payload, is_float
        levels = 1 << payload if op == "index" else 0
        for arg in args:
            if isinstance(arg, Expr):
                levels |= arg.levels
        self.levels: int = levels
        self.level: int = (levels >> 1).bit_length()
        # Each result comes with its operands, which keeps their ids from being used again.
        self._derived: dict[tuple[Any, ...], tuple[Int, tuple[Int, ...]]] = {}

    def __bool__(self) -> bool:
        raise KernelError(
            "a kernel is traced once, so Python cannot branch on a loop index, an edge size or a "
            "scalar that comes later; use `with tk.when(condition):`, tk.select, tk.minimum, or & "
            "and | for and and or"
        )

    def __index__(self) -> int:
        raise KernelError(
            "Python needs this number now, but it is known only when the kernel runs; loop over it "
            "with tk.loop, index a list with tk.lookup, or convert it with tk.to_int or tk.to_float"
        )

    def __round__(self, digits: int | None = None) -> int:
        return self.__index__()

    def __trunc__(self) -> int:
        return self.__index__()

    def __repr__(self) -> str:
        return "<float>" if self.is_float else f"<{self.low}..{self.high}>"

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", swapped=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", swapped=True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", swapped=True)
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __xor__ = __rxor__ = _operator("^")
    __lt__, __gt__ = _operator("<"), _operator("<", swapped=True)
    __le__, __ge__ = _operator("<="), _operator("<=", swapped=True)

    def __eq__(self, other: Int) -> Int:  # type: ignore[override]
        return apply("==", self, other)

    def __ne__(self, other: Int) -> Int:  # type: ignore[override]
        equal = apply("==", self, other)
        return equal if equal is NotImplemented else ~equal

    def __invert__(self) -> Int:
        return apply("==", self, 0) if is_condition(self) else apply("-", -1, self)

    def __neg__(self) -> Int:
        return apply("*", self, -1.0) if self.is_float else apply("-", 0, self)

    def __pos__(self) -> Int:
        return self

    def __abs__(self) -> Int:
        size = apply("max", self, -self)
        return size if self.is_float else bounded(size, 0, high(size))

    def __divmod__(self, other: Int) -> tuple[Int, Int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[Int, Int]:
        return other // self, other % self

    def __pow__(self, exponent: Any) -> Int:
        if self.is_float or is_float(exponent):
            return apply("**", self, exponent)
        if not isinstance(exponent, int) or not 0 <= exponent < 64:
            return _no_power()
        return self * self ** (exponent - 1) if exponent else 1

    def __rpow__(self, base: Any) -> Int:
        if self.is_float or is_float(base):
            return apply("**", base, self)
        return 1 << self if base == 2 and self.low >= 0 else _no_power()


Int = Expr | int


def _no_power() -> NoReturn:
    raise KernelError("the scalar unit has no such power of integers; use tk.to_float or tk.lookup")


def is_float(value: object) -> bool:
    return value.is_float if isinstance(value, Expr) else isinstance(value, _FLOATS)


def is_condition(value: object) -> int:
    """True for a plain truth value, and 1 for a symbolic one."""
    if not isinstance(value, Expr):
        return isinstance(value, Truth | bool)
    if value.op in SOURCES:
        return int(value.op != "trips" and (value.low, value.high) == (0, 1))  # a loaded bool
    combines = value.op in ("&", "|", "^") and value.low >= 0 and value.high <= 1
    return int(value.op in _COMPARISONS or (combines and all(map(_is_truth, value.args))))


def _is_truth(operand: Int) -> int:
    return is_condition(operand) if isinstance(operand, Expr) else operand in (0, 1)


def integer(value: Any, what: str) -> Int:
    """Checks a number that a kernel's author gave."""
    if type(value) is int or (isinstance(value, Expr) and not value.is_float):
        return value
    if not isinstance(value, _WHOLE_NUMBERS):
        raise KernelError(
            f"{what} must be a whole number, not {value!r}; divide with // or tk.ceil_div, and "
            "read a number from a tensor with tk.load"
        )
    return int(value)


def integers(given: tuple[Any, ...], what: str) -> tuple[Any, ...]:
    """The same for several, which come one by one or as a single list."""
    if len(given) == 1 and isinstance(given[0], (tuple, list)):
        given = tuple(given[0])
    for value in given:
        if type(value) is not int and (type(value) is not Expr or value.is_float):
            return tuple([integer(value, what) for value in given])
    return given


def low(value: Int) -> int:
    return value.low if isinstance(value, Expr) else value


def high(value: Int) -> int:
    return value.high if isinstance(value, Expr) else value


def step(value: Int) -> int:
    """A number that divides every value; 0 for zero itself."""
    return value.step if isinstance(value, Expr) else abs(value)


def is_constant(value: Int, constant: int) -> bool:
    return not isinstance(value, Expr) and value == constant


def argument(name: str, is_float: bool) -> Expr:
    """A scalar that is passed at launch. Until there is one, it is taken to be zero."""
    zero: Any = 0.0 if is_float else 0
    return Expr("argument", (zero,), -WIDEST, 2 * WIDEST, 1, name, is_float)


def loop_index(level: int, count: Int) -> Int:
    return Expr("index", (), 0, high(count) - 1, payload=level) if high(count) > 1 else 0


def apply(op: str, *operands: Any) -> Int:
    """Equal expressions are one object, so each is worked out once."""
    if len(operands) == 2:
        a, b = operands
        if type(a) is Expr:
            if type(b) is int:
                return _derived(a, (op, (id(a),), b), operands, a.is_float)
            if type(b) is Expr:
                return _derived(a, (op, (id(a),), (id(b),)), operands, a.is_float or b.is_float)
        elif type(a) is int:
            if type(b) is int:
                return OPERATIONS[op](a, b)  # type: ignore[no-any-return]
            if type(b) is Expr:
                return _derived(b, (op, a, (id(b),)), operands, b.is_float)
    key: list[Any] = [op]
    owner, args, floats = None, [], False
    for operand in operands:
        if isinstance(operand, Expr):
            owner = operand if owner is None else owner
            floats |= operand.is_float
            key.append((id(operand),))
        elif isinstance(operand, _WHOLE_NUMBERS):
            operand = int(operand)
            key.append(operand)
        elif isinstance(operand, _FLOATS):
            operand, floats = float(operand), True
            key.append(repr(operand))
        else:
            return NotImplemented  # type: ignore[no-any-return]
        args.append(operand)
    if owner is None:
        return OPERATIONS[op](*args)  # type: ignore[no-any-return]
    return _derived(owner, tuple(key), tuple(args), floats)


def _derived(owner: Expr, key: tuple[Any, ...], args: tuple[Int, ...], has_floats: bool) -> Int:
    known = owner._derived.get(key)
    if known is None:
        make = _on_floats if has_floats or key[0] in _GIVE_FLOATS else _on_integers
        known = owner._derived[key] = make(key[0], args), args
    return known[0]


def _on_integers(op: str, args: tuple[Int, ...]) -> Int:
    if op in _SEE_OVERFLOW and any(map(_may_overflow, args)) and in_users_code():
        args = tuple(apply("wrap", arg, WIDEST) if _may_overflow(arg) else arg for arg in args)
    if op in PARTIAL and _may_be_undefined(op, args[1]) and in_users_code():
        least, most, multiple = _range(op, *args)
        # With a single value it would be folded away, and its guard with it.
        return Expr(op, args, least, max(most, least + 1), multiple, here())
    result = _simplified(op, *args)
    if result is None:
        least, most, multiple = _range(op, *args)
        if least != most:
            return Expr(op, args, least, most, multiple)
        return Truth(least) if op in _COMPARISONS or all(map(_is_truth, args)) else least
    return result


def _may_overflow(value: Int) -> bool:
    """Python's integers grow past 64 bits, and the scalar unit's wrap."""
    if not isinstance(value, Expr) or value.op == "argument":
        return False
    return value.low < -WIDEST or value.high >= WIDEST


def _may_be_undefined(op: str, second: Int) -> bool:
    if op in ("//", "%"):
        return low(second) <= 0 <= high(second)
    return low(second) < 0 or high(second) > 63


def _on_floats(op: str, args: tuple[Int, ...]) -> Int:
    if op in _FOR_INTEGERS:
        raise KernelError(f"'{op}' on scalars needs whole numbers; convert with tk.to_int")
    if op in _COMPARISONS:
        return Expr(op, args, 0, 1)
    if op == "int":
        return Expr(op, args)
    result = Expr(op, args, is_float=True)
    # The host works out what follows from launch scalars in float64; the chip has float32.
    return result if _is_on_host(result) else Expr("float32", (result,), is_float=True)


def _is_on_host(value: Int) -> bool:
    if not isinstance(value, Expr) or value.op == "argument":
        return True
    return value.op not in ("index", "float32", *SOURCES) and all(map(_is_on_host, value.args))


def _simplified(op: str, a: Int, b: Int, c: Int = 0) -> Int | None:
    if op == "select":
        return b if low(a) > 0 else c if high(a) == low(a) == 0 else None
    if op == "wrap":
        return a if -low(b) <= low(a) and high(a) < low(b) else None
    if op in ("min", "max"):
        if a is b or high(a) <= low(b):
            return a if op == "min" else b
        return (b if op == "min" else a) if high(b) <= low(a) else None
    if isinstance(b, Expr):
        swaps = op in ("+", "*", "&", "|") and not isinstance(a, Expr)
        return _simplified(op, b, a) if swaps else 0 if op == "-" and a is b else None
    if (b == 0 and op in ("+", "-", "|")) or (b == 1 and op in ("*", "//")):
        return a
    if b == 0 and op in ("//", "%"):
        raise KernelError("a scalar is divided by zero")
    if op == "%" and b > 0:
        return a if low(a) >= 0 and high(a) < b else 0 if step(a) % b == 0 else None
    return a if op == "&" and b == 1 and low(a) >= 0 and high(a) <= 1 else None


def _range(op: str, a: Int, b: Int, c: Int = 0) -> tuple[int, int, int]:
    """The least and the greatest result, and a number that divides them all."""
    al, ah, a_step = (a.low, a.high, a.step) if isinstance(a, Expr) else (a, a, abs(a))
    bl, bh, b_step = (b.low, b.high, b.step) if isinstance(b, Expr) else (b, b, abs(b))
    common = gcd(a_step, b_step)
    match op:
        case "+":
            return al + bl, ah + bh, common
        case "-":
            return al - bh, ah - bl, common
        case "*":
            corners = (al * bl, al * bh, ah * bl, ah * bh)
            return min(corners), max(corners), a_step * b_step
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
        case "<=":
            return int(ah <= bl), int(al <= bh), 1
        case "==":
            return 0, int(al <= bh and bl <= ah), 1
        case "&" if max(al, bl) >= 0:
            return 0, min(ah if al >= 0 else bh, bh if bl >= 0 else ah), 1
        case "^" if min(al, bl) >= 0:
            return 0, (1 << max(ah, bh).bit_length()) - 1, 1
        case "<<" if bl >= 0 and bh < 64:
            return min(al << bl, al << bh), max(ah << bl, ah << bh), a_step << bl
        case ">>":
            return min(al, 0), max(ah >> min(max(bl, 0), 63), 0), 1
        case "//":
            return -max(-al, ah), max(-al, ah), 1
        case "%":
            return bl, max(bh, 0), 1
        case "|" if min(al, bl) >= 0:
            return max(al, bl), (1 << max(ah, bh).bit_length()) - 1, 1
        case "wrap":
            return -bl, bl - 1, common
        case "select":
            return min(bl, low(c)), max(bh, high(c)), gcd(b_step, step(c))
    return -WIDEST, WIDEST - 1, 1


def minimum(a: Int, b: Int) -> Int:
    return apply("min", a, b)


def maximum(a: Int, b: Int) -> Int:
    return apply("max", a, b)


def select(condition: Int, if_true: Int, if_false: Int) -> Int:
    chosen = apply("select", truth(condition), if_true, if_false)
    if chosen is NotImplemented:
        raise KernelError("tk.select chooses between scalars; choose between tiles with tk.where")
    return chosen


def truth(condition: Any) -> Int:
    """A condition that a kernel's author gave, as an integer that is zero where it fails."""
    if isinstance(condition, Expr):
        if _is_inverted_number(condition):
            raise KernelError(
                "~ flips the bits of a number, such as the value of a tk.var, so this always "
                "holds; write `number == 0` for its opposite"
            )
        return condition != 0 if condition.is_float else condition
    if not isinstance(condition, int | float | np.generic):
        raise KernelError(
            f"expected a condition on scalars, not {condition!r}; choose by a tile with tk.where, "
            "or read one of its elements with tk.load"
        )
    if condition == ~1:
        raise KernelError(
            "this condition is the plain number -2, which is what Python's ~ makes of True; write "
            "`condition == 0` for its opposite, or `!= 0` after a number"
        )
    return int(bool(condition))


def _is_inverted_number(value: Int) -> bool:
    if not isinstance(value, Expr) or value.op not in ("-", "|", "&"):
        return False
    if value.op == "-":
        return is_constant(value.args[0], -1)
    return (any if value.op == "|" else all)(map(_is_inverted_number, value.args))


def to_float(value: Int | float) -> Any:
    return value if is_float(value) else apply("float", value)


def to_int(value: Int | float) -> Int:
    """Rounds towards zero."""
    return apply("int", value) if is_float(value) else integer(value, "the operand of tk.to_int")


def ceil_div(size: Int, part: Int) -> Int:
    return (size + (part - 1)) // part


def bounded(value: Int, least: int, most: int) -> Int:
    """States a range that the kernel's author knows and interval arithmetic cannot see."""
    if not isinstance(value, Expr) or (value.low >= least and value.high <= most):
        return value
    least, most = max(least, value.low), min(most, value.high)
    return least if least == most else Expr("bounded", (value,), least, most, value.step)
