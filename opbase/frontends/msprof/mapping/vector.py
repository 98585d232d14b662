"""Elementwise operators, reductions and norms."""

from functools import partial
from itertools import combinations
from math import prod

from opbase.core.dtypes import DType
from opbase.core.layout import Layout, Shape
from opbase.frontends.msprof.mapping.rules import Call, call, family, rule
from opbase.frontends.msprof.rows import Row, Slot

# Each operator, with the CANN types that do the same work or near enough.
_UNARY = {
    "abs": "Abs Sign", "cos": "Cos", "erf": "Erf", "exp": "Exp Expm1", "log": "Log Log1p",
    "mish": "Mish", "neg": "Neg Square", "relu": "Relu Relu6 LeakyRelu", "rsqrt": "Rsqrt",
    "sigmoid": "Sigmoid", "silu": "Swish Silu FastGelu", "sin": "Sin", "sqrt": "Sqrt Reciprocal",
    "tanh": "Tanh", "floor": "Floor Ceil", "round": "Round", "logical_not": "LogicalNot",
}  # fmt: skip
_BINARY = {
    "add": "Add Adds Axpy AssignAdd BiasAdd", "div": "Div Divs RealDiv DivNoNan",
    "equal": "Equal", "greater": "Greater", "greater_equal": "GreaterEqual", "less": "Less",
    "less_equal": "LessEqual", "maximum": "Maximum Maxs", "minimum": "Minimum Mins",
    "mul": "Mul Muls ReluGrad LeakyReluGrad SigmoidGrad TanhGrad", "not_equal": "NotEqual",
    "pow": "Pow Pows Power", "sub": "Sub Subs", "logical_and": "LogicalAnd",
    "logical_or": "LogicalOr", "silu_grad": "SiluGrad SwishGrad GeluGrad FastGeluGrad",
}  # fmt: skip
_REDUCTIONS = {
    "argmax": "ArgMax ArgMin", "max": "ReduceMax ReduceAny ArgMaxWithValue",
    "mean": "ReduceMean", "min": "ReduceMin ReduceAll ArgMinWithValue",
    "sum": "ReduceSum LpNorm LpNormReduce SquareSum",
}  # fmt: skip
_OPERATORS = {
    family(op_type): operator
    for operator, op_types in (_UNARY | _BINARY | _REDUCTIONS).items()
    for op_type in op_types.split()
}


def _operator(row: Row) -> str:
    return _OPERATORS.get(family(row.op_type), "")


@rule(" ".join(_UNARY.values()))
def _unary(row: Row) -> Call:
    return call(_operator(row), row.input(0).layout)


@rule("Gelu")
def _gelu(row: Row) -> Call:
    """Measurements take the time of the tanh form, whichever form was asked for."""
    return call("gelu", row.input(0).layout, approximate="tanh")


@rule("DropOutDoMask")
def _dropout(row: Row) -> Call:
    """The mask has one bit for each element, so scaling the tensor is nearly all the work."""
    return call("mul", row.input(0).layout, scalar=2)


@rule(" ".join(_BINARY.values()))
def _binary(row: Row) -> Call:
    wide, narrow = sorted(
        (row.input(0), row.input(1)), key=lambda s: (-s.size, -len(s.shape), -s.dtype.itemsize)
    )
    if not narrow.shape:
        return call(_operator(row), (wide if wide.shape else row.input(0)).layout, scalar=2)
    if (_operator(row), wide.dtype, narrow.dtype.itemsize, wide.shape) == (
        "add", DType.FLOAT32, 2, narrow.shape,
    ):  # fmt: skip
        return call("accumulate_grad", wide.layout, narrow.layout)
    return call(_operator(row), *[wide.shaped(*slot.shape) for slot in row.inputs[:2]])


@rule("ForeachAddList ForeachMulList ForeachSubList ForeachAddScalar ForeachMulScalar")
def _for_each(row: Row) -> Call:
    """The tensors of each list, end to end."""
    kind = family(row.op_type).removeprefix("foreach")
    total = sum(slot.size for slot in row.inputs if slot.shape)
    if kind.endswith("list"):
        return call(kind[:3], *[row.input(0).shaped(total // 2)] * 2)
    return call(kind[:3], row.input(0).shaped(total), scalar=2)


@rule("Select")
def _select(row: Row) -> Call:
    return call("where", *[slot.layout for slot in row.inputs[:3]])


@rule("MaskedFill")
def _masked_fill(row: Row) -> Call:
    x, mask = row.inputs[:2]
    return call("where", mask.layout, x.shaped(), x.layout)


@rule("ClipByValue")
def _clip(row: Row) -> Call:
    return call("clip", row.input(0).layout, min=0, max=1)


def _reduced_axes(before: Shape, after: Shape) -> tuple[int, ...]:
    """The innermost axes that leave the output's sizes."""
    kept = [size for size in after if size != 1]
    axes = [axis for axis, size in enumerate(before) if size != 1]
    for staying in combinations(axes, len(kept)):
        if [before[axis] for axis in staying] == kept:
            return tuple(axis for axis in axes if axis not in staying) or (len(before) - 1,)
    raise ValueError(f"no reduction takes {list(before)} to {list(after)}")


@rule(" ".join(_REDUCTIONS.values()))
def _reduction(row: Row) -> Call:
    x = row.input(0)
    axes = row.attr("dim", "axis", "axes", "dimension")
    if axes is None:
        axes = _reduced_axes(x.shape, row.output().shape)
    axes = (axes,) if isinstance(axes, int) else axes
    return call(_operator(row), x.layout, axis=axes[0] if len(axes) == 1 else axes)


@rule("Softmax LogSoftmax Cumsum ScaledMaskedSoftmax")
def _along_axis(row: Row) -> Call:
    axis = row.attr("dim", "axis", "axes", default=-1)
    operator = {"logsoftmax": "log_softmax", "cumsum": "cumsum"}.get(family(row.op_type), "softmax")
    return call(operator, row.input(0).layout, axis=axis if isinstance(axis, int) else axis[0])


@rule("SoftmaxGrad LogSoftmaxGrad ScaledMaskedSoftmaxGrad")
def _softmax_grad(row: Row) -> Call:
    operator = "log_softmax_grad" if family(row.op_type).startswith("log") else "softmax_grad"
    return call(operator, *[row.input(0).layout] * 2)


@rule("CrossEntropyLoss SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(row: Row) -> Call:
    """It saves a tensor as large as the scores for the backward pass."""
    return call("log_softmax", row.input(0).layout)


def _rows_and_weight(row: Row, weight: int) -> tuple[Layout, Layout]:
    """The first input as rows as long as a norm's weight, and that weight."""
    x = row.input(0)
    width = row.input(weight).size if row.input(weight).shape else x.shape[-1]
    return x.shaped(x.size // width, width), x.shaped(width)


@rule("RmsNorm GemmaRmsNorm")
def _rms_norm(row: Row) -> Call:
    return call("rms_norm", *_rows_and_weight(row, 1))


def _norm_of_two(operator: str, weight_number: int, row: Row) -> Call:
    x, weight = _rows_and_weight(row, weight_number)
    return call(operator, x, x, weight)


rule("RmsNormGrad")(partial(_norm_of_two, "rms_norm_grad", 3))
rule("LayerNormGrad LayerNormXBackprop")(partial(_norm_of_two, "rms_norm_grad", 4))
rule("AddRmsNormDynamicQuant AddRmsNormQuant")(partial(_norm_of_two, "add_rms_norm_quant", 2))
rule("AddRmsNorm InplaceAddRmsNorm AddRmsNormCast AddRmsNormBias AddLayerNorm")(
    partial(_norm_of_two, "add_rms_norm", 2)
)


@rule("LayerNorm")
def _layer_norm(row: Row) -> Call:
    weights = [n for n, s in enumerate(row.inputs) if n and s.shape and s.dtype.is_float]
    x, weight = _rows_and_weight(row, weights[0] if weights else len(row.inputs))
    return call("layer_norm", x, *[weight] * len(weights[:2]))


@rule("LayerNormBetaGammaBackprop")
def _layer_norm_weight_grad(row: Row) -> Call:
    x, width = row.input(0), row.output().size
    return call("add_reduce", *[x.shaped(x.size // width, width)] * 2, axis=0)


@rule("GroupNorm GroupNormSilu GroupNormSwish")
def _group_norm(row: Row) -> Call:
    x = row.input(0)
    groups = row.attr("num_groups", "group", default=max(row.output(1).size // x.shape[0], 1))
    return call("group_norm", x.layout, *[x.shaped(x.shape[1])] * 2, num_groups=groups)


def _by_channel(x: Slot, channels: int) -> Layout:
    return x.shaped(x.shape[0], channels, prod(x.shape[1:]) // channels)


@rule("BatchNorm BNInfer BNTrainingUpdate")
def _batch_norm(row: Row) -> Call:
    x, channels = row.input(0), row.input(1).size
    return call("batch_norm", _by_channel(x, channels), *[x.shaped(channels)] * 4)


@rule("BNTrainingReduce")
def _channel_sums(row: Row) -> Call:
    return call("sum", _by_channel(row.input(0), row.output().size), axis=(0, 2))


@rule("BNTrainingUpdateGrad")
def _channel_sums_of_two(row: Row) -> Call:
    return call("add_reduce", *[_by_channel(row.input(0), row.output().size)] * 2, axis=(0, 2))


@rule("DynamicQuant")
def _dynamic_quant(row: Row) -> Call:
    return call("dynamic_quant", row.input(0).layout)


def _gated(row: Row, number: int, half: Shape) -> Layout:
    """An input as rows whose halves are the gate and what it gates."""
    x = row.input(number)
    halved = [axis for axis, size in enumerate(half) if size != x.shape[axis]]
    width = prod(x.shape[row.attr("dim", default=halved[0] if halved else -1) :])
    return x.shaped(x.size // width, max(width - width % 2, 2))


@rule("SwiGlu GeGlu")
def _swiglu(row: Row) -> Call:
    return call("swiglu", _gated(row, 0, row.output().shape))


@rule("SwiGluGrad GeGluGrad")
def _swiglu_grad(row: Row) -> Call:
    x = _gated(row, 1, row.input(0).shape)
    return call("swiglu_grad", row.input(0).shaped(x.shape[0], x.shape[1] // 2), x)


@rule("ApplyAdamW ApplyAdam")
def _adamw(row: Row) -> Call:
    return call("adamw", *[row.input(0).shaped(row.input(0).size)] * 4)


@rule("TopK")
def _top_k(row: Row) -> Call:
    return call("top_k", row.input(0).layout, k=row.attr("k") or row.output().shape[-1])
