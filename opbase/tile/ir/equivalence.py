"""Compares pieces of IR, whatever the names of what they make themselves."""

from collections.abc import Hashable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from opbase.tile.ir.expr import Expr
from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import Assign, Definition, Loop, Read, ScalarLoad, Variable, walk


class Canonical:
    """Gives equal forms for equivalent parts of the bodies that one loop has had."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._forms: dict[int, tuple[Expr, int]] = {}
        self._own: dict[object, int] = {}

    def of_body(self, loop: Loop) -> Hashable:
        """From now on, what this body makes is known by its position in it."""
        made: list[object] = [*loop.buffers]
        for statement in walk(loop.body):
            if isinstance(statement, Loop):
                made += statement.buffers
                made += (
                    [statement.count.payload]
                    if statement.early_exit and isinstance(statement.count, Expr)
                    else []
                )
            elif isinstance(statement, Read | ScalarLoad):
                made.append(statement.value.payload)
            elif isinstance(statement, Assign) and statement.variable.owner.level >= loop.level:
                made.append(statement.variable)
        self._own, self._forms = {each: number for number, each in enumerate(made)}, {}
        buffers = [(each.shape, each.dtype, each.slots) for each in loop.buffers]
        return self.of(loop.body), self.of(buffers)

    def of(self, part: Any) -> Any:
        if isinstance(part, Expr):
            if id(part) not in self._forms:
                form = (part.op, self.of(part.args), self.of(part.payload))
                self._forms[id(part)] = part, self._numbers.setdefault(form, len(self._numbers))
            return Expr, self._forms[id(part)][1]
        if isinstance(part, Storage) and part.space == "GM":
            return Storage, part.operand
        if isinstance(part, Storage | Variable | Definition):
            return type(part), self._own.get(part, part)
        if isinstance(part, list | tuple):
            return tuple(map(self.of, part))
        if is_dataclass(part):
            return type(part), *[self.of(getattr(part, field.name)) for field in fields(part)]
        return part.tobytes() if isinstance(part, np.ndarray) else repr(part)
