"""Arithmetic, comparisons, logic and functions of each element."""

from collections.abc import Callable
from functools import partial
from math import isnan

from opbase.core.dtypes import DType
from opbase.frontends.torch.aten.arguments import as_number, require, rounded
from opbase.frontends.torch.aten.table import entry
from opbase.ops.decompositions.calls import (
    Operand,
    as_tensor,
    binary,
    cast,
    expanded,
    filled,
    launch,
)
from opbase.runtime.memory.tensor import Tensor

_BOTH = "self other"
_ON_BOOLS = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "mul": "bitwise_and",
    "minimum": "bitwise_and",
}


def _dtype(*operands: Operand) -> DType:
    dtypes = [each.dtype for each in operands if isinstance(each, Tensor)]
    require(dtypes, "no operand is on the device")
    return dtypes[0]


def _tensors(*operands: Operand) -> list[Tensor]:
    return [as_tensor(each, _dtype(*operands)) for each in operands]


def arithmetic(name: str, a: Operand, b: Operand) -> Tensor:
    return binary(_ON_BOOLS.get(name, name) if _dtype(a, b) is DType.BOOL else name, a, b)


def _sum(name: str, a: Operand, b: Operand, alpha: float) -> Tensor:
    if alpha == 1:
        return arithmetic(name, a, b)
    require(_dtype(a, b).is_float or type(alpha) is int, "alpha must be an integer")
    if not isinstance(b, Tensor):
        return binary(name, a, b * alpha)
    return launch("axpy", *_tensors(a, b), alpha=alpha if name == "add" else -alpha)


entry("add.Tensor", "add.Scalar", promote=_BOTH)(partial(_sum, "add"))
entry("sub.Tensor", "sub.Scalar", promote=_BOTH)(partial(_sum, "sub"))
entry("rsub.Tensor", "rsub.Scalar", promote=_BOTH)(lambda a, b, alpha: _sum("sub", b, a, alpha))
entry("div.Tensor", "div.Scalar", promote=_BOTH, floats=True, wide="other")(partial(binary, "div"))
entry("mul.Tensor", "mul.Scalar", promote=_BOTH, wide="other")(partial(arithmetic, "mul"))
for _name, _overloads in {
    "maximum": "maximum",
    "minimum": "minimum",
    "floor_divide": "floor_divide floor_divide.Scalar",
    **{
        f"bitwise_{kind}": f"bitwise_{kind}.Tensor bitwise_{kind}.Scalar"
        for kind in ("and", "or", "xor")
    },
    **{
        f"shift_{side}": f"bitwise_{side}_shift.Tensor bitwise_{side}_shift.Tensor_Scalar "
        f"__{side[0]}shift__.Tensor __{side[0]}shift__.Scalar"
        for side in ("left", "right")
    },
}.items():
    entry(*_overloads.split(), promote=_BOTH)(partial(arithmetic, _name))


@entry("div.Tensor_mode", "div.Scalar_mode", promote=_BOTH)
def divide(a: Operand, b: Operand, rounding_mode: str | None) -> Tensor:
    if rounding_mode is None:
        require(_dtype(a, b).is_float, "true division of integers is `div` without a mode")
        return binary("div", a, b)
    require(rounding_mode in ("floor", "trunc"), f"{rounding_mode!r} is no rounding mode")
    if rounding_mode == "trunc" and isinstance(b, Tensor) and b.dtype.is_float:
        return launch("trunc", binary("div", a, b))  # PyTorch rounds the quotient first
    return binary(f"{rounding_mode}_divide", a, b)


def _modulo(name: str, *operands: Operand) -> Tensor:
    """PyTorch rounds a number to the tensor's dtype, and the quotient multiplies that error."""
    dtype = _dtype(*operands)
    return binary(name, *[x if isinstance(x, Tensor) else rounded(x, dtype) for x in operands])


entry("fmod.Tensor", "fmod.Scalar", promote=_BOTH)(partial(_modulo, "fmod"))
entry("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor", promote=_BOTH)(
    partial(_modulo, "remainder")
)


@entry("pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar", promote="self exponent")
def power(a: Operand, b: Operand) -> Tensor:
    if isinstance(a, Tensor) and not isinstance(b, Tensor):
        require(a.dtype.is_float or b >= 0, "integers have no negative powers")
        if a.dtype.is_float and b in (0.5, -0.5):
            return launch("sqrt" if b > 0 else "rsqrt", a)
    return binary("pow", a, b)


def compared(name: str, a: Operand, b: Operand) -> Tensor:
    b = b if isinstance(b, Tensor) else rounded(b, _dtype(a))
    if _dtype(a, b) is DType.BOOL and name not in ("equal", "not_equal"):
        a, b = (cast(x, DType.UINT8) if isinstance(x, Tensor) else int(x) for x in (a, b))
    return binary(name, a, b)


for _short, _name in {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}.items():
    entry(f"{_short}.Tensor", f"{_short}.Scalar", promote=_BOTH)(partial(compared, _name))


def _logical(name: str, *inputs: Tensor) -> Tensor:
    return launch(name, *[cast(each, DType.BOOL) for each in inputs])


for _name in ("logical_and", "logical_or", "logical_not"):
    entry(_name)(partial(_logical, _name))
entry("logical_xor")(partial(_logical, "not_equal"))

for _name in (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "erf", "erfc", "erfinv", "sigmoid"),
):
    entry(_name, promote="self", floats=True)(partial(launch, _name))
for _name in ("neg", "abs", "bitwise_not"):
    entry(_name)(partial(launch, _name))


def _of_floats(name: str, otherwise: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return launch(name, x) if x.dtype.is_float else otherwise(x)


def _whole(x: Tensor) -> Tensor:
    require(x.dtype is not DType.BOOL, "bools are not rounded")
    return x


def _never(x: Tensor) -> Tensor:
    return filled(x.shape, 0, DType.BOOL)


for _name in ("floor", "ceil", "round", "trunc"):
    entry(_name)(partial(_of_floats, _name, _whole))
entry("isinf")(partial(_of_floats, "is_inf", _never))
entry("signbit")(partial(_of_floats, "signbit", lambda x: compared("less", x, 0)))
entry("isnan")(lambda x: launch("not_equal", x, x))
for _name, _infinity in (("isposinf", float("inf")), ("isneginf", float("-inf"))):
    entry(_name)(lambda x, y=_infinity: binary("equal", x, y) if x.dtype.is_float else _never(x))


def _of_tensors(name: str, *operands: Operand, **attrs: float) -> Tensor:
    return launch(name, *_tensors(*operands), **attrs)


entry("atan2", promote=_BOTH, floats=True)(partial(_of_tensors, "atan2"))
entry("copysign.Tensor", "copysign.Scalar", promote=_BOTH, floats=True)(
    partial(_of_tensors, "copysign")
)
for _name in ("hypot", "logaddexp"):
    entry(_name, promote=_BOTH)(partial(_of_tensors, _name))
for _name in ("addcmul", "addcdiv"):
    entry(_name, promote="self tensor1 tensor2")(partial(_of_tensors, _name))


@entry("sign", "sgn")
def sign(x: Tensor) -> Tensor:
    """That of NaN is 0."""
    if not x.dtype.is_float:
        return x if x.dtype is DType.BOOL else launch("sign", x)
    return launch("sign", x, nan=0)


@entry("frac")
def fraction(x: Tensor) -> Tensor:
    return launch("sub", x, launch("trunc", x))


@entry("nan_to_num")
def nan_to_num(x: Tensor, nan: float | None, posinf: float | None, neginf: float | None) -> Tensor:
    if not x.dtype.is_float:
        return x
    most = float(x.dtype.finfo.max)
    posinf, neginf = most if posinf is None else posinf, -most if neginf is None else neginf
    return launch("nan_to_num", x, nan=nan or 0, posinf=posinf, neginf=neginf)


def _ignoring_nan(name: str, a: Operand, b: Operand) -> Tensor:
    a, b = _tensors(a, b)
    if not a.dtype.is_float:
        return arithmetic(name, a, b)
    numbers = [launch("where", launch("equal", x, x), x, y) for x, y in ((a, b), (b, a))]
    return launch(name, *numbers)


entry("fmax", promote=_BOTH)(partial(_ignoring_nan, "maximum"))
entry("fmin", promote=_BOTH)(partial(_ignoring_nan, "minimum"))


@entry("clamp", "clamp.Tensor", promote="self min max")
def clamp(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    require(low is not None or high is not None, "it has no bound")
    require(x.dtype is not DType.BOOL, "bools are not clamped")
    if not any(isinstance(each, Tensor) or isnan(each or 0) for each in (low, high)):
        return launch("clip", x, min=low, max=high)
    x = x if low is None else binary("maximum", x, low)
    return x if high is None else binary("minimum", x, high)


entry("clamp_min", "clamp_min.Tensor", promote="self min")(lambda x, low: clamp(x, low, None))
entry("clamp_max", "clamp_max.Tensor", promote="self max")(lambda x, high: clamp(x, None, high))


@entry("where.self", promote=_BOTH)
def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    if isinstance(b, Tensor) and not isinstance(a, Tensor):
        return launch("masked_fill", condition, b, value=a)
    return launch("where", condition, *_tensors(a, b))


@entry("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    if not isinstance(value, Tensor):
        return launch("masked_fill", mask, x, value=as_number(value, x.dtype))
    require(not value.ndim, "the value has axes")
    return launch("where", mask, cast(value, x.dtype), x)


@entry("fill_.Scalar", "fill_.Tensor")
def fill(x: Tensor, value: Operand) -> Tensor:
    if not isinstance(value, Tensor):
        return filled(x.shape, as_number(value, x.dtype), x.dtype)
    require(not value.ndim, "the value has axes")
    return launch("cast", expanded(value, x.shape), dtype=x.dtype)


entry("zero_")(lambda x: fill(x, 0))


@entry("lerp.Scalar", "lerp.Tensor")
def lerp(a: Tensor, b: Tensor, weight: Operand) -> Tensor:
    if not isinstance(weight, Tensor):
        return launch("lerp", a, b, weight=weight)
    return launch("lerp_by", a, b, weight if weight.ndim else cast(weight, a.dtype))


@entry("equal", pure=False)
def equal(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not a.size:
        return a.shape == b.shape
    return bool(launch("min", launch("equal", a, b)).numpy())
