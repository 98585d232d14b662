"""Arithmetic over params. Python parses it and this module walks the tree, so no code runs."""

import ast
import math
import operator
import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from opbase.core.errors import OpbaseError, unknown
from opbase.core.forms import quoted
from opbase.frontends.workload.quantities import Quantity, combine, is_unit, quantity

MAX_LENGTH = 400
MAX_MAGNITUDE = 1e100
Names = Mapping[str, Any]

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.Pow: operator.pow, ast.LShift: operator.lshift, ast.RShift: operator.rshift,
}  # fmt: skip
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min, "max": max, "abs": abs, "len": len, "sqrt": math.sqrt, "log2": math.log2,
    "ceil": math.ceil, "floor": math.floor, "round": lambda number: round(number),
}  # fmt: skip
_CONSTANTS = {"true": True, "false": False, "inf": math.inf, "pi": math.pi}
_WITH_UNIT = re.compile(r"(?<![\w.'\"])(\d[\d_]*\.?\d*(?:[eE][-+]?\d+)?)\s*([^\W\d_]+(?:/s\b)?)")
_QUANTITY_CALL = "_quantity"


@lru_cache(maxsize=1 << 16)
def parse(text: str) -> ast.expr | None:
    """None if the text is no expression."""
    if len(text) > MAX_LENGTH:
        raise OpbaseError(
            f"{quoted(text)} is over the limit of {MAX_LENGTH} characters; split it into params"
        )
    source = _WITH_UNIT.sub(_as_call, unicodedata.normalize("NFKC", text).strip())
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return None


def _as_call(match: re.Match[str]) -> str:
    return f"{_QUANTITY_CALL}('{match[1]}', '{match[2]}')" if is_unit(match[2]) else match[0]


@lru_cache(maxsize=1 << 16)
def names_in(text: str) -> frozenset[str]:
    """The names that the text would look up, were it an expression."""
    tree = parse(text)
    found = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} if tree else set()
    return frozenset(found)


def evaluate(value: Any, names: Names) -> Any:
    """For places that take no words: all text is an expression."""
    if isinstance(value, list):
        return [evaluate(item, names) for item in value]
    if not isinstance(value, str):
        return value
    tree = parse(value)
    if tree is None and value.isdecimal():
        raise OpbaseError(f"{quoted(value)} starts with 0; write thousands like 4096 or 4_096")
    if tree is None:
        raise OpbaseError(
            f"{quoted(value)} is neither a number nor arithmetic over params, such as '2 * n'"
        )
    return evaluate_tree(tree, names, value)


def resolve(value: Any, names: Names) -> Any:
    """For places that also take words, such as `float16`: text that uses no param stays text."""
    if isinstance(value, list):
        return [resolve(item, names) for item in value]
    if isinstance(value, dict):
        return {key: resolve(item, names) for key, item in value.items()}
    if not isinstance(value, str) or (tree := parse(value)) is None:
        return value
    if isinstance(tree, ast.Name):
        return names.get(tree.id, _CONSTANTS.get(tree.id, value))
    used = names_in(value) - {*_FUNCTIONS, *_CONSTANTS, _QUANTITY_CALL}
    is_word = re.fullmatch(r"[\w./-]+", value) and used and not any(n in names for n in used)
    if is_word or isinstance(tree, ast.Attribute):
        return value
    return evaluate_tree(tree, names, value)


def evaluate_tree(tree: ast.expr, names: Names, text: str) -> Any:
    try:
        return _walk(tree, names)
    except (ArithmeticError, TypeError, ValueError, IndexError, RecursionError) as error:
        raise OpbaseError(f"cannot work out {quoted(text)}: {error}") from None


def _walk(node: ast.expr, names: Names) -> Any:
    match node:
        case ast.Name(id=name):
            if name not in names and name not in _CONSTANTS:
                raise OpbaseError(unknown("param", name, names))
            return names[name] if name in names else _CONSTANTS[name]
        case ast.Constant(value=int() | float() | str() | None as value):
            return value
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return _arithmetic(_ARITHMETIC[type(op)], _walk(left, names), _walk(right, names))
        case ast.UnaryOp(ast.USub() | ast.UAdd() as op, operand):
            sign = -1 if isinstance(op, ast.USub) else 1
            return _arithmetic(operator.mul, sign, _walk(operand, names))
        case ast.UnaryOp(ast.Not(), operand):
            return not truth(_walk(operand, names))
        case ast.BoolOp(op, values):
            test = all if isinstance(op, ast.And) else any
            return test(truth(_walk(value, names)) for value in values)
        case ast.Compare(left, ops, others) if all(type(op) in _COMPARISONS for op in ops):
            sides = [_walk(side, names) for side in (left, *others)]
            return all(_COMPARISONS[type(op)](*sides[n : n + 2]) for n, op in enumerate(ops))
        case ast.IfExp(condition, body, otherwise):
            return _walk(body if truth(_walk(condition, names)) else otherwise, names)
        case ast.List(items) | ast.Tuple(items):
            return [_walk(item, names) for item in items]
        case ast.Subscript(items, index):
            return _walk(items, names)[whole(_walk(index, names))]
        case ast.Call(ast.Name(id=name), arguments, []):
            return _call(name, [_walk(argument, names) for argument in arguments])
    hint = "; write ** for a power" if "^" in ast.unparse(node) else ""
    raise ValueError(f"{quoted(ast.unparse(node))} is not arithmetic{hint}")


def _call(name: str, arguments: list[Any]) -> Any:
    if name == _QUANTITY_CALL and len(arguments) == 2 and is_unit(str(arguments[1])):
        return quantity(*arguments)
    if name not in _FUNCTIONS:
        raise OpbaseError(unknown("function", name, _FUNCTIONS))
    return _FUNCTIONS[name](*arguments)


def _arithmetic(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    for side in (left, right):
        if not isinstance(side, int | float | Quantity):
            raise TypeError(f"{quoted(side)} is not a number")
    if isinstance(left, Quantity) or isinstance(right, Quantity):
        return combine(operation, left, right)
    explodes = operation in (operator.pow, operator.lshift) and right > 400 and left != 0
    result = math.nan if explodes else operation(left, right)
    if isinstance(result, complex):
        raise ValueError("the result is not a real number")
    if not abs(result) <= MAX_MAGNITUDE and math.inf not in (abs(left), abs(right)):
        raise OverflowError(f"the result is over the limit of {MAX_MAGNITUDE:g}")
    return result


def whole(value: Any) -> int:
    """`1e3` and `n / 2` are fine, as long as they come out whole."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int:
        hint = "; // divides and rounds down" if isinstance(value, float) else ""
        raise OpbaseError(f"expected a whole number, not {quoted(value)}{hint}")
    if abs(value) >= 1 << 63:
        raise OpbaseError(f"{value:.3g} is too large; whole numbers have 64 bits")
    return value


def truth(value: Any) -> bool:
    if isinstance(value, str) and value.lower() in ("yes", "no", "on", "off"):
        return value.lower() in ("yes", "on")
    if not isinstance(value, int | float):
        raise OpbaseError(f"expected true or false, not {quoted(value)}")
    return bool(value)
