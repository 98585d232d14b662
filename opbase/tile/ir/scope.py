"""Works out symbolic scalars, for one iteration or for many at once."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.tile.ir.expr import SOURCES, Expr, Int
from opbase.tile.ir.scalar_ops import OPERATIONS
from opbase.tile.ir.terms import sources_in

# What is known of one launch. An operand's number gives its flat contents, a launch scalar's name
# its value, `key_of(scalar)` a Recording, and a gather or scatter the elements that it touched.
Data = Mapping[Any, Any]


def key_of(scalar: Expr) -> object:
    """A scalar keeps its key when a pass shifts its loop indices."""
    return (scalar.op, scalar.payload)


class Recording:
    """The value that a scalar had in each iteration of the loops around it."""

    def __init__(self, indices: Sequence[Array], values: Array, is_exact: bool) -> None:
        self.is_exact = is_exact  # or else it rests on an assumption
        self._shape = tuple(int(index.max(initial=0)) + 1 for index in indices)
        codes = np.broadcast_to(self._codes(indices), values.shape)
        order = codes.argsort()
        self._codes_in_order, self._values = codes[order], values[order]

    def at(self, indices: Sequence[Any]) -> Any:
        return _pick(self._values, self._codes_in_order.searchsorted(self._codes(indices)))

    def _codes(self, indices: Sequence[Any]) -> Any:
        code = 0
        for index, size in zip(indices, self._shape, strict=True):
            code = code * size + index
        return code


class Scope:
    """The current index of each loop: a number, or an array with an entry for each iteration.

    A scalar that `data` does not decide has its assumed value.
    """

    def __init__(self, data: Data) -> None:
        self._data = data
        self._known: list[dict[Expr, Any]] = [{}]

    def enter(
        self, level: int, index: Int, value: Any, known: Mapping[Expr, Any] | None = None
    ) -> None:
        values = dict(known) if known else {}
        if type(index) is Expr:
            values.setdefault(index, value)
        while len(self._known) < level:
            self._known.append({})
        self._known[level:] = (values,)

    def __call__(self, value: Int) -> Any:
        return self._value(value) if type(value) is Expr else value

    def each(self, values: Iterable[Int]) -> tuple[Any, ...]:
        found = []
        for value in values:
            found.append(self._value(value) if type(value) is Expr else value)
        return tuple(found)

    def _value(self, value: Expr) -> Any:
        try:
            known = self._known[value.level]
        except IndexError:
            raise _escaped() from None
        result = known.get(value)
        if result is not None:
            return result
        operation, args = OPERATIONS.get(value.op), value.args
        if operation is None:
            result = self._look_up(value)
        elif len(args) == 2:
            a, b = args
            result = operation(
                self._value(a) if type(a) is Expr else a, self._value(b) if type(b) is Expr else b
            )
        else:
            result = operation(*self.each(args))
        known[value] = result
        return result

    def define(self, scalar: Expr, value: Any) -> None:
        """Gives a scalar the value that it has now, and forgets what followed from an older one."""
        if scalar in self._known[scalar.level]:
            self._known = [
                {v: n for v, n in known.items() if v.op == "index" or v.op in SOURCES}
                for known in self._known
            ]
        self._known[scalar.level][scalar] = value

    def decides(self, values: Iterable[Int]) -> bool:
        """Whether the values need no assumption."""
        return all(map(self._is_exact, sources_in(values)))

    def _is_exact(self, scalar: Expr) -> bool:
        if (recording := self._data.get(key_of(scalar))) is not None:
            return bool(recording.is_exact)
        return _origin(scalar) in self._data

    def _look_up(self, value: Expr) -> Any:
        if value.op == "lookup":
            return _pick(value.payload, self(value.args[0]))
        if value.op == "index":
            raise _escaped()
        if value.op == "argument":
            return self._data.get(value.payload, value.args[0])
        offset, assumed, *indices = value.args
        if (recording := self._data.get(key_of(value))) is not None:
            return recording.at([self(index) for index in indices])
        contents = self._data.get(_origin(value))
        return self(assumed) if contents is None else _pick(contents, self(offset))


def _origin(scalar: Expr) -> object:
    """The key of the data that a scalar is simply taken from, if there is any."""
    if scalar.op == "load":
        return scalar.payload.operand
    return scalar.payload if scalar.op == "argument" else None


def _pick(table: Array, position: Any) -> Any:
    # Iterations that a condition leaves out may point anywhere.
    picked = table.take(position, mode="clip") if len(table) else np.zeros_like(position)
    return as_scalars(picked)


def as_scalars(values: Any) -> Any:
    """Elements of any dtype as the scalar unit holds them."""
    wide = np.asarray(values, np.int64 if values.dtype.kind in "biu" else np.float64)
    return wide if wide.ndim else wide.item()


def _escaped() -> OpbaseError:
    return OpbaseError(
        "a loop index is used after its loop has ended; carry a scalar out of a loop with tk.var"
    )
