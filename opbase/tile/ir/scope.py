"""Works out symbolic integers, for one iteration or for many at once."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.tile.ir.expr import OPERATIONS, Expr, Int


class Scope:
    """The current index of each loop: a number, or an array with an entry for each iteration.

    `memory` has the flat contents of operands. A load from any other gives its assumed value.
    """

    def __init__(self, memory: Mapping[int, Array]) -> None:
        self._memory = memory
        self._known: list[dict[Expr, Any]] = [{}]

    def enter(
        self, level: int, index: Int, value: Any, known: Mapping[Expr, Any] | None = None
    ) -> None:
        values = dict(known) if known else {}
        if isinstance(index, Expr):
            values.setdefault(index, value)
        del self._known[level:]
        while len(self._known) < level:
            self._known.append({})
        self._known.append(values)

    def __call__(self, value: Int) -> Any:
        if not isinstance(value, Expr):
            return value
        try:
            known = self._known[value.level]
        except IndexError:
            raise _escaped() from None
        result = known.get(value)
        if result is None:
            result = known[value] = self._work_out(value)
        return result

    def reload(self, load: Expr) -> None:
        """Reads a scalar now, and forgets all that may follow from an older value of it."""
        self._known = [
            {v: n for v, n in known.items() if v.op in ("index", "load") and v is not load}
            for known in self._known
        ]
        self(load)

    def _work_out(self, value: Expr) -> Any:
        if operation := OPERATIONS.get(value.op):
            if len(value.args) != 2:
                return operation(*map(self, value.args))
            # Lowering spends much of its time here, and half the operands are plain numbers.
            a, b = value.args
            return operation(a if type(a) is int else self(a), b if type(b) is int else self(b))
        if value.op == "lookup":
            return _pick(value.payload, self(value.args[0]))
        if value.op == "load":
            offset, assumed = value.args
            contents = self._memory.get(value.payload)
            return self(assumed) if contents is None else _pick(contents, self(offset))
        raise _escaped()  # the index of a loop that is not running


def _pick(table: Array, position: Any) -> Any:
    # Iterations that a condition leaves out may point anywhere.
    picked = table.take(position, mode="clip") if len(table) else np.zeros_like(position)
    return picked.astype(np.int64) if np.ndim(picked) else int(picked)


def _escaped() -> OpbaseError:
    return OpbaseError("a loop index is used after its loop has ended")
