"""Triton's arithmetic on the scalar unit. Integers wrap at their width, and division truncates."""

import operator
from collections.abc import Callable

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.frontends.triton.translate.values import Scalar
from opbase.tile.ir import expr

COMPARISONS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def wrapped(value: Scalar, dtype: DType) -> Scalar:
    if dtype is DType.BOOL:
        return value & 1
    return expr.apply("wrap", value, 1 << dtype.bits - 1)


def unsigned(value: Scalar, dtype: DType) -> Scalar:
    return value if expr.low(value) >= 0 or dtype.bits == 64 else value % (1 << dtype.bits)


def rounded(value: Scalar, dtype: DType) -> Scalar:
    """A plain number as the type holds it."""
    if not dtype.is_float or isinstance(value, expr.Expr):
        return value
    with np.errstate(over="ignore"):
        return float(dtype.numpy.type(value))


def _divisor(b: Scalar) -> Scalar:
    """Its size. A plain zero becomes a symbol, so that only a use of the quotient is an error."""
    if expr.is_constant(b, 0):
        return expr.Expr("bounded", (0,), 0, 1)
    return b if expr.low(b) >= 0 else abs(b)


def _quotient(a: Scalar, b: Scalar) -> Scalar:
    if expr.low(a) >= 0 and expr.low(b) >= 0:
        return expr.apply("//", a, _divisor(b))
    size = expr.apply("//", abs(a), _divisor(b))
    return tk.select((a < 0) != (b < 0), -size, size)


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    size = expr.apply("%", abs(a), _divisor(b))
    return tk.select(a < 0, -size, size)


def _extreme(pick: Callable[[Scalar, Scalar], Scalar]) -> Callable[[Scalar, Scalar], Scalar]:
    """Of a number and NaN it gives the number."""
    return lambda a, b: tk.select(a != a, b, tk.select(b != b, a, pick(a, b)))


_ON_INTEGERS: dict[str, Callable[..., Scalar]] = {
    "addi": operator.add, "subi": operator.sub, "muli": operator.mul, "absi": abs,
    "divsi": _quotient, "remsi": _remainder, "ceildivsi": tk.ceil_div,
    "minsi": tk.minimum, "maxsi": tk.maximum,
    "andi": operator.and_, "ori": operator.or_, "xori": operator.xor,
    "shli": lambda a, b: expr.apply("<<", a, b), "shrsi": lambda a, b: expr.apply(">>", a, b),
}  # fmt: skip
_ON_FLOATS: dict[str, Callable[..., Scalar]] = {
    "addf": operator.add, "subf": operator.sub, "mulf": operator.mul, "negf": operator.neg,
    "divf": lambda a, b: expr.apply("/", a, b), "absf": abs,
    "maxnumf": _extreme(tk.maximum), "minnumf": _extreme(tk.minimum),
}  # fmt: skip
AS_UNSIGNED = {
    "divui": "divsi",
    "remui": "remsi",
    "minui": "minsi",
    "maxui": "maxsi",
    "shrui": "shrsi",
}


def arithmetic(name: str, operands: list[Scalar], dtype: DType) -> Scalar | None:
    """The result, unless it takes the vector unit."""
    if dtype.is_float:
        is_exact = dtype is DType.FLOAT32 or not any(isinstance(x, expr.Expr) for x in operands)
        return (
            rounded(_ON_FLOATS[name](*operands), dtype) if name in _ON_FLOATS and is_exact else None
        )
    if name in AS_UNSIGNED and dtype.bits < 64:
        operands, name = [unsigned(x, dtype) for x in operands], AS_UNSIGNED[name]
    if name in AS_UNSIGNED and min(map(expr.low, operands)) >= 0:
        name = AS_UNSIGNED[name]
    return wrapped(_ON_INTEGERS[name](*operands), dtype) if name in _ON_INTEGERS else None


def conversion(name: str, value: Scalar, source: DType, target: DType) -> Scalar | None:
    is_plain = not isinstance(value, expr.Expr)
    is_too_wide = (name, 64) in (("uitofp", source.bits), ("fptoui", target.bits))
    if is_too_wide or name.endswith(("_rtz", "_saturating")):
        return None
    if name in ("extui", "uitofp", "index_castui"):
        value = unsigned(value, source)
    elif name == "extsi" and source is DType.BOOL:
        return -value
    if name == "bitcast":
        return np.array(value, source.numpy).view(target.numpy).item() if is_plain else None
    if not target.is_float:
        return wrapped(tk.to_int(value), target)
    return rounded(tk.to_float(value), target) if is_plain or target is DType.FLOAT32 else None
