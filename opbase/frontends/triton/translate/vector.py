"""Triton's arithmetic on the vector unit, for tiles of any of its types."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, log2, pi
from typing import Any

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.frontends.triton.translate import scalars
from opbase.tile.language.library import ROUTINES

Instruction = Callable[..., tk.View]
COMPARISONS: dict[str, Instruction] = {
    "eq": tk.equal, "ne": tk.not_equal, "lt": tk.less, "le": tk.less_equal, "gt": tk.greater,
    "ge": tk.greater_equal,
}  # fmt: skip


def working_dtype(dtype: DType) -> DType:
    """What the vector unit computes that type in."""
    if dtype.label in tk.chip().vector.dtypes or dtype is DType.INT64:
        return dtype
    return DType.FLOAT32 if dtype.is_float else DType.INT32


def widened(operand: Any, dtype: DType) -> Any:
    return tk.cast(operand, dtype) if isinstance(operand, tk.View) else operand


def as_unsigned(operand: Any, dtype: DType) -> Any:
    """In a signed type that is wide enough. 64 bits stay as they are."""
    if not isinstance(operand, tk.View):
        return scalars.unsigned(operand, dtype)
    if dtype.bits == 32:
        return tk.bitcast(operand, tk.u32)
    return operand if dtype.bits == 64 else tk.cast(operand, tk.i32) & (1 << dtype.bits) - 1


def _tile_first(instruction: Instruction) -> Instruction:
    """For formulas that do arithmetic of their own on each operand."""

    def apply(*operands: Any) -> tk.View:
        like = next(each for each in operands if isinstance(each, tk.View))
        one = (1,) * like.ndim
        tiles = [
            x if isinstance(x, tk.View) else tk.full(tk.UB(), one, x, like.dtype) for x in operands
        ]
        return instruction(*tiles)

    return apply


def _high_half(a: Any, b: Any) -> tk.View:
    wide = [widened(as_unsigned(x, tk.i32), tk.i64) for x in (a, b)]
    return tk.cast(tk.mul(*wide) >> 32, tk.i32)


def _shift_right_unsigned(a: tk.View, b: tk.View) -> tk.View:
    """Of 64 bits: the copies of the sign are masked off."""
    return (a >> b) & ~(-1 << (63 - b) << 1)


# By the name after the dialect, or that of the libdevice function.
INSTRUCTIONS: dict[str, Instruction] = {
    **ROUTINES,
    "addf": tk.add, "addi": tk.add, "subf": tk.sub, "subi": tk.sub, "mulf": tk.mul, "muli": tk.mul,
    "divf": tk.div, "precise_divf": tk.div, "div": tk.div, "divide": tk.div, "negf": tk.neg,
    "add": tk.add, "sub": tk.sub, "mul": tk.mul, "absf": tk.absolute, "absi": tk.absolute,
    "abs": tk.absolute, "divsi": ROUTINES["trunc_div"], "remsi": ROUTINES["trunc_rem"],
    "remf": ROUTINES["fmod"], "ceildivsi": _tile_first(lambda a, b: -(-a // b)),
    "maximumf": tk.maximum, "maxsi": tk.maximum, "max": tk.maximum, "maxnumf": ROUTINES["fmax"],
    "minimumf": tk.minimum, "minsi": tk.minimum, "min": tk.minimum, "minnumf": ROUTINES["fmin"],
    "andi": tk.bitwise_and, "ori": tk.bitwise_or, "xori": tk.bitwise_xor, "shli": tk.shift_left,
    "shrsi": tk.shift_right, "mulhiui": _high_half, "umulhi": _high_half,
    "exp": tk.exp, "log": tk.log, "sqrt": tk.sqrt, "precise_sqrt": tk.sqrt, "rsqrt": tk.rsqrt,
    "sin": tk.sin, "cos": tk.cos, "tanh": tk.tanh, "erf": tk.erf, "floor": tk.floor,
    "relu": tk.relu, "pow": tk.power, "powf": tk.power, "rint": tk.rint, "nearbyint": tk.rint,
    "roundeven": tk.rint, "recip": partial(tk.div, 1.0), "rcp": partial(tk.div, 1.0),
    "reciprocal": partial(tk.div, 1.0),
    "fma": _tile_first(lambda a, b, c: a * b + c),
    "clampf": _tile_first(lambda x, low, high: tk.minimum(tk.maximum(x, low), high)),
    "saturate": lambda x: tk.minimum(tk.relu(x), 1.0),
    "exp10": lambda x: ROUTINES["exp2"](x * log2(10)),
    "sinpi": lambda x: tk.sin(x * pi), "cospi": lambda x: tk.cos(x * pi),
    "fdim": lambda a, b: tk.relu(tk.sub(a, b)),
    "normcdf": lambda x: ROUTINES["erfc"](x * -(0.5**0.5)) * 0.5,
    "isnan": lambda x: x != x, "isinf": lambda x: abs(x) == inf, "finite": lambda x: abs(x) < inf,
    **dict.fromkeys(("float_as_int", "float_as_uint"), partial(tk.bitcast, dtype=tk.i32)),
    **dict.fromkeys(("int_as_float", "uint_as_float"), partial(tk.bitcast, dtype=tk.f32)),
}  # fmt: skip


def arithmetic(name: str, operands: Sequence[Any], dtype: DType, result: DType) -> tk.View:
    """At least one operand is a tile."""
    if name == "shrui" and dtype.bits == 64:
        return _tile_first(_shift_right_unsigned)(*operands)
    if name in scalars.AS_UNSIGNED:
        tile = INSTRUCTIONS[scalars.AS_UNSIGNED[name]](*[as_unsigned(x, dtype) for x in operands])
        return tk.bitcast(tile, result) if dtype.bits == 32 else tk.cast(tile, result)
    is_logic = name in ("andi", "ori", "xori")
    work = DType.INT32 if dtype is DType.BOOL and not is_logic else working_dtype(dtype)
    tile = INSTRUCTIONS[name](*[widened(operand, work) for operand in operands])
    if result is DType.BOOL and tile.dtype is not DType.BOOL and dtype is DType.BOOL:
        tile = tile & 1
    return tk.cast(tile, result)


def comparison(predicate: str, operands: Sequence[Any], dtype: DType) -> tk.View:
    """Integers are compared as signed (s) or unsigned (u); floats fail (o) or pass (u) on NaN."""
    relation = predicate[-2:]
    if not dtype.is_float and predicate[0] == "u" and dtype is not DType.BOOL:
        return COMPARISONS[relation](*[as_unsigned(x, dtype) for x in operands])
    work = (
        DType.INT32
        if dtype is DType.BOOL and relation not in ("eq", "ne")
        else working_dtype(dtype)
    )
    a, b = (widened(operand, work) for operand in operands)
    if not dtype.is_float or predicate in ("oeq", "une", "olt", "ole", "ogt", "oge"):
        return COMPARISONS[relation](a, b)
    if predicate in ("ord", "uno"):
        ordered = _tile_first(lambda a, b: (a == a) & (b == b))(a, b)
        return ordered if predicate == "ord" else ~ordered
    if relation in ("eq", "ne"):
        differ = tk.less(a, b) | tk.greater(a, b)
        return differ if relation == "ne" else ~differ
    return ~COMPARISONS[{"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}[relation]](a, b)


def conversion(name: str, tile: tk.View, target: DType) -> tk.View:
    source = tile.dtype
    if name == "bitcast":
        return tk.bitcast(tile, target)
    if name in ("extui", "uitofp", "index_castui") and source is not DType.BOOL:
        tile = as_unsigned(tile, source)
    if name == "trunci" and target is DType.BOOL:
        tile = widened(tile, working_dtype(source)) & 1
    if name == "fptoui" and target.bits < 64:
        tile = tk.cast(tile, tk.i64 if target.bits == 32 else tk.i32)
    if name in ("extsi", "sitofp") and source is DType.BOOL:
        tile = -tk.cast(tile, tk.i32)
    return tk.cast(tile, target)
