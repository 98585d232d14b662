"""Elementwise vector instructions.

Each takes tiles in UB or numbers, and returns a new tile. `out` is a tile to write to instead, or
a space such as `tk.UB(2)` for a result that needs more than one slot.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from hwmodel.spec.chip import IntegerWork
from opbase.core.dtypes import DType, DTypeLike, as_dtype
from opbase.core.errors import Status
from opbase.tile.ir import expr
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.expr import Int
from opbase.tile.language.arithmetic import INSTRUCTIONS
from opbase.tile.language.buffers import Space, new_buffer
from opbase.tile.language.builder import current
from opbase.tile.language.compute import (
    Operand,
    Target,
    check_dtype,
    elementwise,
    emit,
    integer_passes,
)
from opbase.tile.language.view import View

_SAME_INSTRUCTION = {DType.UINT16: DType.INT16, DType.UINT32: DType.INT32}


class Elementwise:
    """`passes` names the class of each hardware instruction behind it.

    Where there are several it is a library routine, like those of Ascend C, and needs scratch.
    """

    def __init__(
        self,
        name: str,
        arity: int,
        passes: str = "basic",
        kinds: str = "fi",  # of float, integer and bool
        result: DType | None = None,
        on_integers: IntegerWork | None = None,  # which a chip's vector unit may lack
    ) -> None:
        self.name, self.kinds, self.result, self.on_integers = name, kinds, result, on_integers
        self.passes, self.arity = passes.split(), arity
        INSTRUCTIONS[name] = self

    def __call__(self, *operands: Operand, out: Target = None) -> View:
        if len(operands) != self.arity:
            raise KernelError(
                f"{self.name} takes {self.arity} operand{'s' * (self.arity > 1)}, not "
                f"{len(operands)}; it returns its result, or writes it to out="
            )
        dtype = _common_dtype(self.name, operands)
        check_dtype(self.name, dtype)
        if ("f" if dtype.is_float else "b" if dtype is DType.BOOL else "i") not in self.kinds:
            wanted = DType.FLOAT32 if "f" in self.kinds else DType.INT32
            remedy = f"tk.cast to {wanted} first"
            if dtype.is_float and self.on_integers == "divide":
                remedy = "build it from tk.floor(a / b)"
            raise KernelError(
                f"there is no {self.name} for {dtype}; {remedy}", Status.INVALID_TENSOR
            )
        passes: Sequence[str] = self.passes
        # A shift by one number is a vector instruction everywhere.
        is_plain = self.on_integers == "shift_by_tile" and not isinstance(operands[1], View)
        if self.on_integers and not (dtype.is_float or is_plain):
            passes = integer_passes(self.on_integers, passes)
        return elementwise(
            self.name, operands, out,
            dtype=dtype if self.result is None else self.result,
            passes=passes, scratch_tiles=int(len(passes) > 2),
        )  # fmt: skip


def _common_dtype(name: str, operands: Sequence[Operand]) -> DType:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, View)}
    if len(dtypes) != 1:
        found = " and ".join(sorted(map(str, dtypes))) or "only numbers"
        raise KernelError(
            f"{name} needs tiles of one dtype, not {found}; use tk.cast", Status.INVALID_TENSOR
        )
    dtype = dtypes.pop()
    for operand in operands:
        if not isinstance(operand, View):
            check_number(name, operand, dtype)
    return dtype


def check_number(name: str, number: object, dtype: DType) -> None:
    if not isinstance(number, expr.Expr | int | float | np.generic):
        raise KernelError(
            f"{name} takes tiles and numbers, not a {type(number).__name__}; pass an array as an "
            "input, or through tk.constant"
        )
    if isinstance(number, float | np.floating) and not dtype.is_float and number % 1:
        raise KernelError(
            f"{name}: {number} is no {dtype} value; tk.cast the tile to a float first"
        )
    # A bound or a filler beyond a float's range is as good as infinity; a term or a factor is not.
    may_overflow = dtype.is_float and name not in ("add", "sub", "mul", "div", "power")
    if isinstance(number, expr.Expr) or may_overflow:
        return
    # These wrap around, so a mask or a hash's factor may be written signed or unsigned.
    is_bits = name in ("and", "or", "xor", "add", "sub", "mul") and not dtype.is_float
    if not (_holds(dtype, number) or (is_bits and -(2**dtype.bits) // 2 <= number < 2**dtype.bits)):
        raise KernelError(f"{name}: {dtype} cannot hold {number}; tk.cast to a dtype that can")


def _holds(dtype: DType, number: Any) -> bool:
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return not np.isfinite(float(number)) or np.isfinite(dtype.numpy.type(float(number)))
    return dtype is DType.BOOL or bool(dtype.iinfo.min <= number <= dtype.iinfo.max)


def polynomial(terms: int) -> str:
    return " basic" * (2 * terms)


add = Elementwise("add", 2)
sub = Elementwise("sub", 2)
mul = Elementwise("mul", 2)
div = Elementwise("div", 2, "div", "f")
# As in NumPy, the quotient rounds down.
floor_divide = Elementwise("floor_div", 2, "div", "i", on_integers="divide")
remainder = Elementwise("remainder", 2, "div basic basic", "i", on_integers="divide")
neg = Elementwise("neg", 1)
absolute = Elementwise("abs", 1)
relu = Elementwise("relu", 1)
exp = Elementwise("exp", 1, "exp", "f")
log = Elementwise("log", 1, "exp", "f")
sqrt = Elementwise("sqrt", 1, "exp", "f")
rsqrt = Elementwise("rsqrt", 1, "exp div", "f")
floor = Elementwise("floor", 1, "cast", "f")
rint = Elementwise("rint", 1, "cast", "f")
bitwise_and = Elementwise("and", 2, kinds="ib")
bitwise_or = Elementwise("or", 2, kinds="ib")
bitwise_xor = Elementwise("xor", 2, kinds="ib")
bitwise_not = Elementwise("not", 1, kinds="ib")
shift_left = Elementwise("shift_left", 2, kinds="i", on_integers="shift_by_tile")
shift_right = Elementwise("shift_right", 2, kinds="i", on_integers="shift_by_tile")
equal = Elementwise("equal", 2, kinds="fib", result=DType.BOOL)
not_equal = Elementwise("not_equal", 2, kinds="fib", result=DType.BOOL)
less = Elementwise("less", 2, result=DType.BOOL, on_integers="compare")
less_equal = Elementwise("less_equal", 2, result=DType.BOOL, on_integers="compare")
greater = Elementwise("greater", 2, result=DType.BOOL, on_integers="compare")
greater_equal = Elementwise("greater_equal", 2, result=DType.BOOL, on_integers="compare")

# Near zero the quotient of exponentials cancels, so a polynomial is chosen there.
_TANH = "basic basic basic exp basic basic div" + polynomial(4) + " basic basic select"
tanh = Elementwise("tanh", 1, _TANH, "f")
erf = Elementwise("erf", 1, "basic basic" + polynomial(8) + " div", "f")
sin = Elementwise("sin", 1, "basic cast" + polynomial(7), "f")
cos = Elementwise("cos", 1, "basic cast" + polynomial(7), "f")
power = Elementwise("power", 2, "basic exp basic exp cast basic select select", "f")

_maximum = Elementwise("maximum", 2, kinds="fib")
_minimum = Elementwise("minimum", 2, kinds="fib")


def maximum(a: Any, b: Any, *, out: Target = None) -> Any:
    """The larger of two tiles, or of two indices."""
    is_tile = isinstance(a, View) or isinstance(b, View)
    return _maximum(a, b, out=out) if is_tile else expr.maximum(a, b)


def minimum(a: Any, b: Any, *, out: Target = None) -> Any:
    """The smaller of two tiles, or of two indices."""
    is_tile = isinstance(a, View) or isinstance(b, View)
    return _minimum(a, b, out=out) if is_tile else expr.minimum(a, b)


def where(mask: View, if_true: Operand, if_false: Operand, *, out: Target = None) -> View:
    dtype = _common_dtype("where", (if_true, if_false))
    check_dtype("where", dtype, moves_only=True)
    if not isinstance(mask, View) or mask.dtype is not DType.BOOL:
        raise KernelError(f"where needs a bool tile, as from < or tk.equal, not {mask}")
    return elementwise("where", (mask, if_true, if_false), out, dtype=dtype, passes=["select"])


def cast(tile: View, dtype: DTypeLike, *, out: Target = None) -> View:
    """Converts as NumPy does: floats round to nearest even, and to integers towards zero."""
    target = as_dtype(dtype)
    if target is tile.dtype and out is None:
        return tile
    for each in (tile.dtype, target):
        check_dtype("cast", each, moves_only=True)
    steps = pairwise([tile.dtype, *_cast_stops(tile.dtype, target), target])
    widths = tuple(max(old.nbytes(1), new.nbytes(1)) for old, new in steps)
    return elementwise(
        "cast", (tile,), out, dtype=target, passes=["cast"] * len(widths), attrs=widths
    )


def _cast_stops(source: DType, target: DType) -> list[DType]:
    """The fewest dtypes that a conversion passes through on this chip."""
    if DType.BOOL in (source, target):  # a comparison, or a selection
        return []
    casts = current().chip.vector.casts
    start, end = (_SAME_INSTRUCTION.get(dtype, dtype).label for dtype in (source, target))
    unlisted = () if end in casts else (end,)
    paths = [[start]]
    for path in paths:
        reached = casts.get(path[-1], ("float32",)) + unlisted * (path[-1] == "float32")
        if end in (path[-1], *reached):
            return [*map(as_dtype, path[1:])]
        paths += [[*path, each] for each in reached if each not in path]
    raise KernelError(f"{current().chip.name} cannot cast {source} to {target}")


def bitcast(tile: View, dtype: DTypeLike) -> View:
    """A new tile with the same bits. If the widths differ, the rows' length changes to match."""
    target, width = as_dtype(dtype), tile.shape[-1] if tile.ndim else 1
    bits = width * tile.dtype.bits
    if DType.BOOL in (tile.dtype, target) or expr.high(bits) % target.bits:
        raise KernelError(f"the rows of {tile} are no whole number of {target} values")
    shape = (
        tile.shape if target.bits == tile.dtype.bits else (*tile.shape[:-1], bits // target.bits)
    )
    return emit("bitcast", (tile,), None, shape=shape, dtype=target, passes=[])


def fill(tile: View, value: Int | float) -> View:
    check_dtype("fill", tile.dtype, moves_only=True)
    check_number("fill", value, tile.dtype)
    return emit("fill", (value,), tile, shape=tile.shape, dtype=tile.dtype, passes=["basic"])


def full(space: Space, shape: Sequence[Int], value: Int | float, dtype: DTypeLike) -> View:
    """A new tile with one value throughout."""
    return fill(new_buffer(space, shape, as_dtype(dtype), "full"), value)


def arange(length: Int, dtype: DTypeLike, start: Int = 0, *, out: Target = None) -> View:
    """The row `start, start + 1, ...`."""
    target = as_dtype(dtype)
    check_dtype("arange", target)
    check_number("arange", start, target)
    if isinstance(length, int) and not (isinstance(start, expr.Expr) or target.is_float):
        check_number("arange", start + max(length - 1, 0), target)
    return emit("arange", (start, length), out, shape=(length,), dtype=target, passes=["basic"] * 2)
