"""Takes symbolic integers apart: to cancel their terms, replace an index, or find their inputs."""

from collections.abc import Iterable, Sequence
from math import prod

from opbase.tile.ir.expr import SOURCES, Expr, Int, apply


def cancelled(old: Sequence[Int], new: Sequence[Int]) -> tuple[Int, Int]:
    """The products of two lists of sizes, without the symbols that are in both."""
    left, unmatched = list(old), []
    for size in new:
        at = next((n for n, own in enumerate(left) if own is size and isinstance(size, Expr)), None)
        if at is None:
            unmatched.append(size)
        else:
            del left[at]
    return prod(left), prod(unmatched)


def difference(a: Int, b: Int) -> Int:
    """`a - b`, as a plain number wherever their linear terms cancel."""
    terms: dict[Expr | None, int] = {}
    _collect(a, 1, terms)
    _collect(b, -1, terms)
    total: Int = terms.pop(None, 0)
    for term, factor in terms.items():
        if term is not None and factor:
            total = total + term * factor
    return total


def linear_terms(value: Int) -> dict[Expr | None, int]:
    """The value as Σ term * factor, with None for the constant's term."""
    terms: dict[Expr | None, int] = {}
    _collect(value, 1, terms)
    return terms


def _collect(value: Int, factor: int, terms: dict[Expr | None, int]) -> None:
    if not isinstance(value, Expr):
        terms[None] = terms.get(None, 0) + factor * value
    elif value.op in ("+", "-"):
        _collect(value.args[0], factor, terms)
        _collect(value.args[1], factor if value.op == "+" else -factor, terms)
    elif value.op == "*" and not isinstance(value.args[1], Expr):
        _collect(value.args[0], factor * value.args[1], terms)
    else:
        terms[value] = terms.get(value, 0) + factor


def substitute(
    value: Int, index: Expr, replacement: Int, done: dict[Expr, Int] | None = None
) -> Int:
    """Calls that share `done` give one object for each scalar that a statement defines."""
    if value is index:
        return replacement
    if not isinstance(value, Expr) or not value.levels & index.levels:
        return value
    done = {} if done is None else done
    if value not in done:
        args = tuple(substitute(arg, index, replacement, done) for arg in value.args)
        if value.op in ("bounded", "float32", "lookup", *SOURCES):
            limits = (value.low, value.high, value.step)
            done[value] = Expr(value.op, args, *limits, value.payload, value.is_float)
        else:
            done[value] = apply(value.op, *args)
    return done[value]


def level_of(value: Int) -> int:
    return value.level if isinstance(value, Expr) else 0


def levels_in(values: Iterable[Int]) -> int:
    """A bit for each loop that the values depend on."""
    levels = 0
    for value in values:
        if isinstance(value, Expr):
            levels |= value.levels
    return levels


def outer_parts(values: Iterable[Int], level: int) -> dict[Expr, None]:
    """The largest parts of the values that no loop deeper than `level` changes, in order."""
    return {part: None for part in parts(values, level) if part.level <= level}


def sources_in(values: Iterable[Int]) -> list[Expr]:
    """Every scalar that the values depend on, and that is known only when the kernel runs."""
    return [part for part in parts(values) if part.op in SOURCES]


def parts(values: Iterable[Int], whole_up_to: int = -1) -> dict[Expr, None]:
    """Each expression in the values, once. Those of that level or less are not taken apart."""
    seen: dict[Expr, None] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        if type(value) is Expr and value not in seen:
            seen[value] = None
            if value.level > whole_up_to:
                pending += value.args
    return seen
