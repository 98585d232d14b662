"""`tl.dot` on the cube: operands by way of L1 and L0, and accumulators that stay in L0C."""

from __future__ import annotations

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.core.layout import FRACTAL_ROWS, Shape, block_elements, round_up
from opbase.frontends.triton.translate.analysis import Key
from opbase.frontends.triton.translate.elementwise import arithmetic
from opbase.frontends.triton.translate.translator import Translator, translates
from opbase.frontends.triton.translate.values import Scalar, Tensor, Value
from opbase.frontends.triton.ttir import Op
from opbase.tile.ir import expr


@translates("tt.dot")
def _dot(t: Translator, op: Op, a: Tensor, b: Tensor, addend: Tensor) -> Value:
    hf32 = op.attribute("inputPrecision") in ("hf32", "tf32")
    if op in t.accumulators:
        acc, starts = t.accumulators[op]
        _matmul(acc, _in_l1(t, a), _in_l1(t, b), starts, hf32)
        return None
    if len(a.shape) == 2:
        result = _in_l0c(_new_matmul(_in_l1(t, a), _in_l1(t, b), hf32), addend.dtype)
    else:
        left, right, out = _in_l1(t, a), _in_l1(t, b), tk.alloc(tk.UB(), addend.shape, addend.dtype)
        for batch in tk.loop(a.shape[0]):
            tk.copy(_new_matmul(left[batch], right[batch], hf32), out[batch])
        result = Tensor.of(out)
    return result if _is_zero(addend) else t.result(op, _plus(result, addend).make(), addend.shape)


class Accumulation:
    """A value that a loop carries only to add matmuls to it. It stays in L0C until the end."""

    def __init__(self, t: Translator, dots: list[Op], first: Tensor) -> None:
        self._t, self._dots, self._first = t, dots, first
        self._acc = tk.alloc(tk.L0C(), first.shape, tk.accumulator_dtype(first.dtype))

    @classmethod
    def of(cls, t: Translator, key: Key, last: Key, first: Value) -> Accumulation | None:
        dots: list[Op] = []
        while len(users := t.uses.users[key]) == 1 and key != last:
            (dot,) = users
            if (
                dot.name != "tt.dot"
                or t.uses.inputs[dot][2] != key
                or t.uses.block_of[dot] is not t.uses.block_of[key[0]]
            ):
                return None
            dots.append(dot)
            key = (dot, 0)
        is_chain = dots and key == last and len(users) == 1
        return cls(t, dots, first) if is_chain and len(first.shape) == 2 else None

    def continue_at(self, index: Scalar) -> Value:
        """Inside the loop it has no value, since only its matmuls use it."""
        for number, dot in enumerate(self._dots):
            self._t.accumulators[dot] = self._acc, (index == 0) if number == 0 else 0

    def total(self, trips: Scalar) -> Tensor:
        result = _in_l0c(self._acc, self._first.dtype)
        if expr.low(trips) <= 0:
            tile = tk.alloc(tk.UB(), result.shape, result.dtype)
            with tk.when(trips > 0):
                tk.copy(self._acc, tile)
            with tk.when(trips <= 0):
                tk.fill(tile, 0)
            result = Tensor.of(tile)
        return result if _is_zero(self._first) else Tensor.of(_plus(result, self._first).make())


def _in_l1(t: Translator, operand: Tensor) -> tk.View:
    """A tile is handed over where it was made, and once for all the matmuls that use it."""
    if operand.in_l1 is not None:
        return operand.in_l1

    def hand_over() -> tk.View:
        if operand.in_l0c is not None:  # which also goes through global memory
            return tk.copy(_passed(operand.in_l0c, operand.dtype), tk.L1())
        return tk.copy(_passed(operand.whole(), operand.dtype), tk.L1())

    return t.handed_over.setdefault(operand, operand.made_by(hand_over)).tile()


def _passed(tile: tk.View, dtype: DType) -> tk.View:
    """Through a workspace with one slot, so that the two sides take turns."""
    return (
        tk.copy(tile, tk.Workspace(), dtype=dtype)
        if tile.space == "L0C"
        else tk.copy(tile, tk.Workspace())
    )


def _in_l0c(acc: tk.View, dtype: DType) -> Tensor:
    return Tensor(acc.dims, dtype, lambda: tk.copy(_passed(acc, dtype), tk.UB()), in_l0c=acc)


def _new_matmul(a: tk.View, b: tk.View, hf32: bool) -> tk.View:
    acc = tk.alloc(tk.L0C(), (a.dims[0], b.dims[1]), tk.accumulator_dtype(a.dtype))
    _matmul(acc, a, b, 1, hf32)
    return acc


def _matmul(acc: tk.View, a: tk.View, b: tk.View, starts: Scalar, hf32: bool) -> None:
    """K goes through L0A and L0B in pieces, two of which fit at once."""
    depth, slots = _piece((a.dims[0], b.dims[1]), a.dims[1], a.dtype)
    rows, columns = a.tiles(a.dims[0], depth), b.tiles(depth, b.dims[1])
    for k in tk.loop(rows.cols):
        a0, b0 = tk.copy(rows[0, k], tk.L0A(slots)), tk.copy(columns[k, 0], tk.L0B(slots))
        tk.mmad(acc, a0, b0, init=(k == 0) & starts, hf32=hf32)


def _piece(sides: Shape, depth: int, dtype: DType) -> tuple[int, int]:
    buffers, least = tk.chip().buffers, block_elements(dtype)
    rooms = zip((buffers.l0a, buffers.l0b), sides, strict=True)
    fitting = min(dtype.elements_in(room) // round_up(side, FRACTAL_ROWS) for room, side in rooms)
    unit = max(least, FRACTAL_ROWS)
    return min(depth, max(fitting // 2 // unit, 1) * unit), 2 if fitting >= 2 * unit else 1


def _is_zero(tensor: Tensor) -> bool:
    return isinstance(tensor.uniform, int | float) and tensor.uniform == 0


def _plus(a: Tensor, b: Tensor) -> Tensor:
    total: Tensor = arithmetic("addf" if a.dtype.is_float else "addi", [a, b], a.dtype)
    return total
