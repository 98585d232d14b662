"""The table of rules. A rule reads a row, and raises ValueError if its shapes make no sense."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from opbase.core.layout import Layout
from opbase.frontends.msprof.rows import Row
from opbase.runtime.operators.registry import Frozen, freeze


class Call(NamedTuple):
    operator: str
    inputs: tuple[Layout, ...]
    attrs: Frozen = ()
    tiling: Frozen = ()

    def tiled(self, **tiling: Any) -> "Call":
        """For a type whose kernel is cut more finely than the operator's default."""
        return self._replace(tiling=freeze(tiling))


Rule = Callable[[Row], Call]
_rules: dict[str, Rule] = {}


def call(operator: str, *inputs: Layout, **attrs: Any) -> Call:
    """Attributes that are None or False keep the operator's defaults."""
    given = {key: value for key, value in attrs.items() if value is not None and value is not False}
    return Call(operator, inputs, freeze(given))


def family(op_type: str) -> str:
    """`MatMulV3` is a `matmul`, and `ConcatD`, with its constants compiled in, a `concat`."""
    return re.sub(r"(?<=[a-z])(V\d+)?D?(V\d+)?$|(?<=\dD)V\d+$|_", "", op_type).lower()


def rule(op_types: str) -> Callable[[Rule], Rule]:
    """Registers a rule for the types in a list that spaces separate, in all their versions."""

    def register(function: Rule) -> Rule:
        _rules.update(dict.fromkeys(map(family, op_types.split()), function))
        return function

    return register


def call_for(row: Row) -> Call:
    found = _rules.get(family(row.op_type)) or _rules.get(re.sub(r"v\d+$", "", family(row.op_type)))
    if found is None:
        raise ValueError(f"no kernel stands for {row.op_type}")
    return found(row)
