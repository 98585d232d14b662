"""What each scalar opcode computes, on plain numbers or on an array of them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np


# NumPy's functions are slow on plain integers, and most values are plain.
def _minimum(a: Any, b: Any) -> Any:
    return (a if a < b else b) if type(a) is int and type(b) is int else np.minimum(a, b)


def _maximum(a: Any, b: Any) -> Any:
    return (a if a > b else b) if type(a) is int and type(b) is int else np.maximum(a, b)


def _select(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, np.ndarray):
        return np.where(condition, a, b)
    return a if condition else b


def _wrap(a: Any, half: int) -> Any:
    is_wrapped = half == 2**63 and not isinstance(a, int)  # as NumPy's integers always are
    return a if is_wrapped else ((a + half) & (2 * half - 1)) - half


def in_register(value: Any) -> Any:
    """Wraps one of Python's integers that has outgrown 64 bits."""
    return _wrap(value, 2**63) if type(value) is int and not -(2**63) <= value < 2**63 else value


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives infinity or NaN where Python would raise, and a Python number for one element."""

    def apply(*operands: Any) -> Any:
        with np.errstate(all="ignore"):
            result = function(*[np.asarray(operand, np.float64) for operand in operands])
        return result if result.ndim else result.item()

    return apply


OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    # A divisor may be zero where the result is not used. `passes/undefined.py` guards the uses.
    "//": lambda a, b: a // (b + (b == 0)),
    "%": lambda a, b: a % (b + (b == 0)),
    "min": _minimum,
    "max": _maximum,
    "<": lambda a, b: (a < b) * 1,
    "<=": lambda a, b: (a <= b) * 1,
    "==": lambda a, b: (a == b) * 1,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda a, b: a << (b & 63),
    ">>": lambda a, b: a >> (b & 63),
    "select": _select,
    "bounded": lambda a: a,
    "wrap": _wrap,
    "/": _plain(np.divide),
    "**": _plain(np.power),
    "float": _plain(lambda a: a),
    "float32": _plain(lambda a: a.astype(np.float32).astype(np.float64)),
    "int": _plain(lambda a: np.nan_to_num(a).clip(-(2.0**62), 2.0**62).astype(np.int64)),
}
