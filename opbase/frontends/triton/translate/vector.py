"""Triton's arithmetic on the vector unit, for tiles of any of its types."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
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


def _quotient_unsigned(a: tk.View, b: tk.View) -> tk.View:
    """Of 64 bits: half of `a` has no sign, and twice its quotient is at most one short."""
    halved = ROUTINES["trunc_div"]((a >> 1) & ~_SIGN_64, b) * tk.cast(b > 0, tk.i64) * 2
    return halved + tk.cast(((a - halved * b) ^ _SIGN_64) >= (b ^ _SIGN_64), tk.i64)


_SIGN_64 = -(2**63)  # with this bit flipped, unsigned numbers have the order of signed ones
_UNSIGNED_64: dict[str, Instruction] = {
    "shrui": _shift_right_unsigned,
    "divui": _quotient_unsigned,
    "remui": lambda a, b: a - _quotient_unsigned(a, b) * b,
    "minui": lambda a, b: tk.minimum(a ^ _SIGN_64, b ^ _SIGN_64) ^ _SIGN_64,
    "maxui": lambda a, b: tk.maximum(a ^ _SIGN_64, b ^ _SIGN_64) ^ _SIGN_64,
}


def _ones(x: tk.View) -> tk.View:
    """Sums of 2, 4 and 8 bits side by side; the product then adds the four bytes."""
    x = x - ((x >> 1) & 0x55555555)
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


def _leading_zeros(x: tk.View) -> tk.View:
    for distance in (1, 2, 4, 8, 16):
        x = x | (x >> distance)
    return _ones(~x)


def _exponent(x: tk.View) -> tk.View:
    """floor(log2 |x|), from the bits, since the logarithm rounds up just below a power of two."""
    size = abs(tk.cast(x, tk.f32))
    is_tiny = size < 2.0**-126
    bits = tk.bitcast(tk.where(is_tiny, size * 2.0**24, size), tk.i32)
    exponent = tk.cast((bits >> 23) - 127, tk.f32) - tk.cast(is_tiny, tk.f32) * 24
    return tk.where(size == 0, -inf, tk.where(size < inf, exponent, size))


def _integer_exponent(x: tk.View) -> tk.View:
    return tk.where(x == x, _saturated("fptosi", _exponent(x), tk.i32), -(2**31))


def _times_power_of_two(x: tk.View, exponent: tk.View) -> tk.View:
    """In three steps, since the power alone may be out of range."""
    exponent = tk.minimum(tk.maximum(tk.cast(exponent, tk.f32), -300.0), 300.0)
    third = tk.floor(exponent / 3)
    factor = ROUTINES["exp2"](third)
    return tk.cast(x, tk.f32) * factor * factor * ROUTINES["exp2"](exponent - third * 2)


def _next_after(x: tk.View, goal: tk.View) -> tk.View:
    step = tk.cast((goal > x) == (x > 0), tk.i32) * 2 - 1
    stepped = tk.bitcast(tk.bitcast(x, tk.i32) + step, tk.f32)
    moved = tk.where(x == 0, ROUTINES["copysign"](x + 2.0**-149, goal), stepped)
    return tk.where((x < goal) | (x > goal), moved, tk.where(x == x, goal, x))


_ROUNDINGS = {"": tk.rint, "_rz": ROUTINES["trunc"], "_rd": tk.floor, "_ru": ROUTINES["ceil"]}
_TO_INTEGERS: dict[str, Instruction] = {
    f"float2{name}{mode}": lambda x, f=rounding, to=dtype: _saturated("fptosi", f(x), to)
    for name, dtype in (("int", tk.i32), ("ll", tk.i64))
    for mode, rounding in _ROUNDINGS.items()
}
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
    **_TO_INTEGERS, "llrint": tk.rint, "llround": ROUTINES["round"],
    **dict.fromkeys(("int2float", "ll2float", "float2half", "half2float"), lambda x: x),
    **dict.fromkeys(("ldexp", "scalbn"), _tile_first(_times_power_of_two)),
    "logb": _exponent, "ilogb": _integer_exponent, "nextafter": _tile_first(_next_after),
    "signbit": lambda x: tk.bitcast(tk.cast(x, tk.f32), tk.i32) < 0,
    "rcbrt": lambda x: 1.0 / ROUTINES["cbrt"](x), "rhypot": lambda *x: 1.0 / ROUTINES["hypot"](*x),
    **dict.fromkeys(("norm3d", "norm4d"), _tile_first(lambda *x: reduce(ROUTINES["hypot"], x))),
    "popc": _ones, "clz": _leading_zeros,
    "mulhi": lambda a, b: tk.mul(widened(a, tk.i64), widened(b, tk.i64)) >> 32,
    **dict.fromkeys(("float_as_int", "float_as_uint"), partial(tk.bitcast, dtype=tk.i32)),
    **dict.fromkeys(("int_as_float", "uint_as_float"), partial(tk.bitcast, dtype=tk.f32)),
}  # fmt: skip


def arithmetic(name: str, operands: Sequence[Any], dtype: DType, result: DType) -> tk.View:
    """At least one operand is a tile."""
    if name in _UNSIGNED_64 and dtype.bits == 64:
        return _tile_first(_UNSIGNED_64[name])(*operands)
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
        ranks = [x ^ _SIGN_64 if dtype.bits == 64 else as_unsigned(x, dtype) for x in operands]
        return COMPARISONS[relation](*ranks)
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
    if name == "truncf_rtz":
        return _towards_zero(tile, target)
    if name.endswith("_saturating"):
        return _saturated(name.removesuffix("_saturating"), tile, target)
    if name == "uitofp" and source.bits == 64:  # halved, with the lost bit kept for the rounding
        doubled = tk.cast(((tile >> 1) & ~_SIGN_64) | (tile & 1), tk.f32) * 2
        return tk.cast(tk.where(tile < 0, doubled, tk.cast(tile, tk.f32)), target)
    if name == "fptoui" and target.bits == 64:
        tile = tk.cast(tile, tk.f32)
        tile = tk.where(tile >= 2.0**63, tile - 2.0**64, tile)
    if name in ("extui", "uitofp", "index_castui") and source is not DType.BOOL:
        tile = as_unsigned(tile, source)
    if name == "trunci" and target is DType.BOOL:
        tile = widened(tile, working_dtype(source)) & 1
    if name == "fptoui" and target.bits < 64:
        tile = tk.cast(tile, tk.i64 if target.bits == 32 else tk.i32)
    if name in ("extsi", "sitofp") and source is DType.BOOL:
        tile = -tk.cast(tile, tk.i32)
    return tk.cast(tile, target)


def _towards_zero(tile: tk.View, target: DType) -> tk.View:
    """Where rounding to nearest went outwards, the bits of the result are one too many."""
    nearest, bits = tk.cast(tile, target), tk.i8 if target.bits == 8 else tk.i16
    is_over = abs(tk.cast(nearest, tk.f32)) > abs(tk.cast(tile, tk.f32))
    stepped = tk.cast(tk.bitcast(nearest, bits), tk.i32) - tk.cast(is_over, tk.i32)
    return tk.bitcast(tk.cast(stepped, bits), target)


def _saturated(name: str, tile: tk.View, target: DType) -> tk.View:
    least = 0 if name == "fptoui" else -(1 << target.bits - 1)
    most = least + (1 << target.bits) - 1
    tile = tk.cast(tile, tk.f32 if tile.dtype.is_float else working_dtype(tile.dtype))
    if not tile.dtype.is_float or target.bits < 32:
        return conversion(name, tk.minimum(tk.maximum(tile, least), most), target)
    # No float32 is the largest such integer.
    inside = conversion(name, tk.maximum(tile, float(least)), target)
    return tk.where(tile >= float(most), scalars.wrapped(most, target), inside)
