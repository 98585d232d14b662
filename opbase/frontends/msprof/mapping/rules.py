"""The table of rules. A rule reads a row, and raises if its shapes make no sense."""

from collections.abc import Callable
from typing import Any, NamedTuple

from opbase.core.dtypes import DType
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.frontends.msprof.rows import Row, family
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import Frozen, freeze


class Call(NamedTuple):
    operator: str | type[Operator]  # the library's by name, or one that only replay has
    inputs: tuple[Layout, ...]
    attrs: Frozen = ()
    tiling: Frozen = ()
    blocks: int = 0  # the equal parts of the vendor's kernel, if it has a fixed number
    is_stand_in: bool = False  # the operator only resembles the row's
    guess: str = ""  # what the row does not tell, and what is taken for it
    # What the vendor's kernel was seen to have on one kind of core.
    split_tiling: Frozen = ()
    coupled_tiling: Frozen = ()

    def standing_in(self, is_stand_in: bool = True) -> "Call":
        return self._replace(is_stand_in=self.is_stand_in or is_stand_in)

    def guessing(self, guess: str) -> "Call":
        return self._replace(guess=guess)

    def tiled(self, **tiling: Any) -> "Call":
        """For a type whose kernel is cut more finely than the operator's default."""
        return self._replace(tiling=freeze(dict(self.tiling) | tiling))


Rule = Callable[[Row], Call]
_rules: dict[str, Rule] = {}


def call(operator: str | type[Operator], *inputs: Layout, **attrs: Any) -> Call:
    """Attributes that are None or False keep the operator's defaults."""
    given = {key: value for key, value in attrs.items() if value is not None and value is not False}
    return Call(operator, inputs, freeze(given))


def rule(op_types: str = "", like: str = "") -> Callable[[Rule], Rule]:
    """Registers a rule for the types in a list that spaces separate, in all their versions.

    For the types in `like`, its call is a stand-in. A type that ends in * is a prefix.
    ATB's types, and those of Triton kernels, are listed without the `Kernel` that they end in.
    """

    def register(function: Rule) -> Rule:
        added = dict.fromkeys(map(family, op_types.split()), function)
        for op_type in like.split():
            added[family(op_type)] = lambda row: function(row).standing_in()
        assert added.keys().isdisjoint(_rules), f"two rules for {added.keys() & _rules.keys()}"
        _rules.update(added)
        return function

    return register


def rule_for(table: dict[str, str]) -> Callable[[Rule], Rule]:
    """For a table of operators, each with its types and, after a slash, those that resemble it."""
    parts = [op_types.partition("/") for op_types in table.values()]
    return rule(" ".join(part[0] for part in parts), like=" ".join(part[2] for part in parts))


def operators_of(table: dict[str, str]) -> dict[str, str]:
    return {family(each): name for name, op_types in table.items() for each in op_types.split()}


def call_for(row: Row) -> Call:
    name = family(row.op_type)
    prefixes = [key for key in _rules if key.endswith("*") and name.startswith(key[:-1])]
    for key in (name, *sorted(prefixes, key=len, reverse=True)):
        if key in _rules:
            return _rules[key](row)
    raise OpbaseError(f"no kernel stands for {row.op_type}")


def indices(*shape: int) -> Layout:
    return Layout.dense(shape, DType.INT32)


def floats(*shape: int) -> Layout:
    return Layout.dense(shape, DType.FLOAT32)
