"""Elementwise operators that the library has, with gated units, quantisation and optimisers."""

from math import prod
from typing import Any

from opbase.core.dtypes import DType
from opbase.core.layout import Layout, Shape, ceil_div
from opbase.frontends.msprof.mapping.rules import (
    Call,
    call,
    call_for,
    floats,
    operators_of,
    rule,
    rule_for,
)
from opbase.frontends.msprof.rows import Row, Slot, family

_UNARY = {
    "abs": "Abs", "ceil": "Ceil", "clip": "ClipByValue Relu6 ReLU6 Hardtanh", "cos": "Cos",
    "elu": "Elu / Selu", "erf": "Erf", "exp": "Exp", "expm1": "Expm1", "floor": "Floor",
    "gelu": "Gelu GeLU GeluForward", "hardsigmoid": "HardSigmoid HSigmoid",
    "hardswish": "HardSwish HSwish", "is_finite": "IsFinite / IsNan", "is_inf": "IsInf",
    "leaky_relu": "LeakyRelu", "log": "Log", "log1p": "Log1p", "logical_not": "LogicalNot",
    "mish": "Mish", "neg": "Neg", "nan_to_num": "NanToNum", "reciprocal": "Reciprocal Inv",
    "relu": "Relu ReLU", "round": "Round", "rsqrt": "Rsqrt", "sigmoid": "Sigmoid", "sign": "Sign",
    "silu": "Swish Silu SiLU FastGelu FastGeLU FasterGeluForward", "sin": "Sin",
    "softplus": "Softplus", "sqrt": "Sqrt", "tanh": "Tanh",
}  # fmt: skip
_BINARY = {
    "add": "Add Adds AssignAdd BiasAdd TensorAdd", "equal": "Equal", "greater": "Greater",
    "div": "Div Divs RealDiv / DivNoNan", "greater_equal": "GreaterEqual", "less": "Less",
    "less_equal": "LessEqual", "maximum": "Maximum Maxs", "minimum": "Minimum Mins",
    "mul": "Mul Muls Square", "not_equal": "NotEqual", "pow": "Pow Pows Power",
    "sub": "Sub Subs AssignSub", "logical_and": "LogicalAnd", "logical_or": "LogicalOr",
    "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "floor_divide": "FloorDiv",
    "remainder": "FloorMod / Mod",
}  # fmt: skip
_GRADIENTS = {
    "clip_grad": "Relu6Grad ReLU6Grad HardtanhGrad HardSigmoidGrad HSigmoidGrad",
    "gelu_tanh_grad": "GeluGrad GeLUGrad", "hardswish_grad": "HardSwishGrad HSwishGrad",
    "leaky_relu_grad": "LeakyReluGrad", "relu_grad": "ReluGrad ThresholdGrad",
    "sigmoid_grad": "SigmoidGrad", "silu_grad": "SiluGrad SwishGrad FastGeluGrad FastGeLUGrad",
    "tanh_grad": "TanhGrad",
}  # fmt: skip
_COMBINATIONS = {
    "addcdiv": "Addcdiv", "addcmul": "Addcmul", "axpy": "Axpy", "lerp": "Lerp",
    "squared_error": "SquaredDifference",
}  # fmt: skip
_OPERATORS = operators_of(_UNARY | _BINARY | _GRADIENTS | _COMBINATIONS)
# Measurements of Gelu take the time of the tanh form, whichever was asked for. The numbers are
# not in a profile, and do not change the time.
_ATTRS: dict[str, dict[str, Any]] = {
    "gelu": {"approximate": "tanh"}, "clip": {"min": 0, "max": 6}, "axpy": {"alpha": 2},
    "clip_grad": {"min": 0, "max": 6}, "lerp": {"weight": 0.25},
}  # fmt: skip
# The types of one tensor that do the work of a type on lists.
_SINGLE_TYPES = {"copy": "TensorMove", "zero": "ZerosLike", "nonfinitecheckandunscale": "Mul"}


def elementwise_operator(op_type: str) -> tuple[str, dict[str, Any]] | None:
    """The library's operator for one step of a fused kernel, and its attributes."""
    name = _OPERATORS.get(family(op_type))
    return None if name is None else (name, _ATTRS.get(name, {}))


def _operator(row: Row) -> str:
    return _OPERATORS[family(row.op_type)]


def _on_like_tensors(row: Row, count: int) -> Call:
    x = max(row.inputs[:count], key=lambda slot: slot.size)
    return call(_operator(row), *[x.layout] * count, **_ATTRS.get(_operator(row), {}))


@rule_for(_UNARY)
def _unary(row: Row) -> Call:
    return _on_like_tensors(row, 1)


@rule_for(_COMBINATIONS)
def _combination(row: Row) -> Call:
    return _on_like_tensors(row, 3 if _operator(row).startswith("addc") else 2)


@rule_for(_GRADIENTS)
def _gradient(row: Row) -> Call:
    """ReluGradV2 has a mask of bits in place of the activations."""
    if (grad := row.input(0)).size > row.input(1).size:
        bits = Layout.dense((ceil_div(grad.size, 8),), DType.UINT8)
        return call("dropout_do_mask", grad.shaped(grad.size), bits)
    return _on_like_tensors(row, 2)


@rule_for(_BINARY)
def _binary(row: Row) -> Call:
    wide, narrow = sorted(
        (row.input(0), row.input(1)), key=lambda s: (-s.size, -len(s.shape), -s.dtype.itemsize)
    )
    if not narrow.shape:
        x = wide if wide.shape else row.input(0)
        if x.dtype is DType.BOOL:
            return call(_operator(row), x.layout, x.shaped())
        return call(_operator(row), x.layout, scalar=2)
    if (_operator(row), wide.dtype, narrow.dtype.itemsize, wide.shape) == (
        "add", DType.FLOAT32, 2, narrow.shape,
    ):  # fmt: skip
        return call("accumulate_grad", wide.layout, narrow.layout)
    shapes = [slot.shape for slot in row.inputs[:2]]
    if wide.format != narrow.format and len(wide.shape) > 3 and wide.size != narrow.size:
        shapes = [wide.shape, wide.shape[-1:]]  # a plain row, against each block of the other
    return call(_operator(row), *[wide.shaped(*shape) for shape in shapes])


@rule("Select")
def _select(row: Row) -> Call:
    return call("where", *[slot.layout for slot in row.inputs[:3]])


@rule("MaskedFill")
def _masked_fill(row: Row) -> Call:
    x, mask = row.inputs[:2]
    return call("where", mask.layout, x.shaped(), x.layout)


@rule("Foreach*")
def _for_each(row: Row) -> Call:
    """The tensors of each list, end to end."""
    kind = family(row.op_type).removeprefix("foreach").removesuffix("inplace")
    name = kind.removesuffix("list").removesuffix("scalar")
    lists = 3 if name.startswith("addc") else 1 + (kind.endswith("list") and "scalar" not in kind)
    lists = 2 if name in ("lerp", "copy") else lists
    total = sum(slot.size for slot in row.inputs if slot.shape) // lists
    x = Slot((total,), row.input(0).dtype)
    if name == "norm":
        return call("norm", x.layout)
    found = call_for(Row(_SINGLE_TYPES.get(name, name), (x,) * lists, (x,)))
    return found.standing_in(name.startswith("nonfinite"))


@rule("AscendQuant Quantize AtbQuantPerChannel QuantF16")
def _quantize(row: Row) -> Call:
    x, scale = row.input(0), row.input(1)
    return call("quantize", x.layout, x.shaped(*x.shape[-1:] if scale.size > 1 else ()))


@rule("DynamicQuant")
def _dynamic_quant(row: Row) -> Call:
    return call("dynamic_quant", row.input(0).layout)


def _gated(row: Row, number: int, half: Shape) -> Layout:
    """An input as rows whose halves are the gate and what it gates."""
    x = row.input(number)
    halved = [axis for axis, size in enumerate(half) if size != x.shape[axis]]
    width = prod(x.shape[row.attr("dim", default=halved[0] if halved else -1) :])
    return x.shaped(x.size // width, max(width - width % 2, 2))


@rule("SwiGlu SwiGluForward", like="GeGlu ClippedSwiglu GeluMul SiluMul _swiglustep")
def _swiglu(row: Row) -> Call:
    return call("swiglu", _gated(row, 0, row.output().shape))


@rule("SwiGluGrad SwiGluBackward", like="GeGluGrad")
def _swiglu_grad(row: Row) -> Call:
    x = _gated(row, 1, row.input(0).shape)
    return call("swiglu_grad", row.input(0).shaped(x.shape[0], x.shape[1] // 2), x)


@rule("ApplyAdamW ApplyAdam Adam AdamWeightDecay")
def _adamw(row: Row) -> Call:
    return call("adamw", *[row.input(0).shaped(row.input(0).size)] * 4)


@rule("SGD")
def _sgd(row: Row) -> Call:
    x = row.input(0).shaped(row.input(0).size)
    return call("fused_sgd", x, x, x, floats(), momentum=0.9)
