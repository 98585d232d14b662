"""Reductions, norms and the other operators that work along rows."""

from functools import partial
from itertools import combinations
from math import prod

from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout, Shape
from opbase.frontends.msprof.mapping.matmul import matrix
from opbase.frontends.msprof.mapping.rules import Call, call, floats, operators_of, rule, rule_for
from opbase.frontends.msprof.mapping.stages import in_stages
from opbase.frontends.msprof.rows import Row, Slot, family

_REDUCTIONS = {
    "argmax": "ArgMax Argmax / ArgMaxWithValue", "argmin": "ArgMin / ArgMinWithValue",
    "max": "ReduceMax / ReduceAny", "mean": "ReduceMean", "min": "ReduceMin / ReduceAll",
    "norm": "LpNorm LpNormReduce SquareSum L2Loss", "sum": "ReduceSum", "prod": "ReduceProd",
}  # fmt: skip
_OPERATORS = operators_of(_REDUCTIONS)
_MOST_TOP_K = 1024


def _reduced_axes(before: Shape, after: Shape) -> tuple[int, ...]:
    """The innermost axes that leave the output's sizes."""
    kept = [size for size in after if size != 1]
    axes = [axis for axis, size in enumerate(before) if size != 1]
    for staying in combinations(axes, len(kept)):
        if [before[axis] for axis in staying] == kept:
            return tuple(axis for axis in axes if axis not in staying) or (len(before) - 1,)
    raise OpbaseError(f"no reduction takes {list(before)} to {list(after)}")


@rule_for(_REDUCTIONS)
def _reduction(row: Row) -> Call:
    x = row.input(0)._replace(shape=row.input(0).shape or (1,))
    axes = row.attr("dim", "axis", "axes", "dimension")
    if axes is None:
        axes = _reduced_axes(x.shape, row.output().shape)
    axes = (axes,) if isinstance(axes, int) else axes
    operator, axis = _OPERATORS[family(row.op_type)], axes[0] if len(axes) == 1 else axes
    if family(row.op_type) == "squaresum" and row.output(1).shape == x.shape:  # and the squares
        return in_stages(call("mul", x.layout, scalar=2), call("sum", x.layout, axis=axis))
    return call(operator, x.layout, axis=axis)


@rule("BiasAddGrad")
def _bias_grad(row: Row) -> Call:
    x = row.input(0)
    if len(x.shape) > 3 and x.format in ("FRACTAL_NZ", "NC1HWC0"):
        axes = [n for n in range(len(x.shape) - 1) if n != (x.format == "NC1HWC0")]
        return call("sum", x.layout, axis=axes)
    return call("sum", x.layout, axis=_reduced_axes(x.shape, row.output().shape))


def _in_rows(slot: Slot) -> Layout:
    """An NZ tensor as the plain matrices that it holds."""
    return slot.shaped(*matrix(slot).shape)


@rule("Softmax LogSoftmax Cumsum", like="ScaledMaskedSoftmax")
def _along_axis(row: Row) -> Call:
    axis = row.attr("dim", "axis", "axes", default=-1)
    operator = {"logsoftmax": "log_softmax", "cumsum": "cumsum"}.get(family(row.op_type), "softmax")
    return call(operator, _in_rows(row.input(0)), axis=axis if isinstance(axis, int) else axis[0])


@rule(
    "SoftmaxGrad LogSoftmaxGrad SoftmaxGradExt ConfusionSoftmaxGrad", like="ScaledMaskedSoftmaxGrad"
)
def _softmax_grad(row: Row) -> Call:
    operator = "log_softmax_grad" if family(row.op_type).startswith("log") else "softmax_grad"
    return call(operator, *[_in_rows(row.input(0))] * 2)


@rule(like="CrossEntropyLoss SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(row: Row) -> Call:
    """It saves a tensor as large as the scores for the backward pass."""
    return call("log_softmax", row.input(0).layout)


def _rows_and_weight(row: Row, weight: int) -> tuple[Layout, Layout]:
    """The first input as rows as long as a norm's weight, and that weight."""
    x = row.input(0)
    width = row.input(weight).size if row.input(weight).shape else x.shape[-1]
    return x.shaped(x.size // width, width), x.shaped(width)


@rule("RmsNorm GemmaRmsNorm RmsNormForward", like="RmsNormQuant* RmsNormDynamicQuant triton_rms")
def _rms_norm(row: Row) -> Call:
    return call("rms_norm", *_rows_and_weight(row, 1))


def _norm_of_two(operator: str, weight_number: int, row: Row) -> Call:
    x, weight = _rows_and_weight(row, weight_number)
    return call(operator, x, x, weight)


rule("PreRmsNorm PostRmsNorm")(partial(_norm_of_two, "add_rms_norm", 3))
rule("RmsNormGrad RmsNormBackward")(partial(_norm_of_two, "rms_norm_grad", 3))
rule("AddRmsNormDynamicQuant", like="AddRmsNormQuant RmsPreNormQuant RmsPostNormQuant")(
    partial(_norm_of_two, "add_rms_norm_quant", 2)
)
rule(
    "AddRmsNorm InplaceAddRmsNorm FusedAddRmsNorm",
    like="AddRmsNormCast AddLayerNorm InplaceAddLayerNorm add_rms*",
)(partial(_norm_of_two, "add_rms_norm", 2))


@rule("AddRmsNormBias*")
def _norm_with_bias(row: Row) -> Call:
    return _norm_of_two("add_rms_norm", 2, row).standing_in(bool(row.input(3).shape))


@rule("LayerNorm")
def _layer_norm(row: Row) -> Call:
    weights = [n for n, s in enumerate(row.inputs) if n and s.shape and s.dtype.is_float]
    x, weight = _rows_and_weight(row, weights[0] if weights else len(row.inputs))
    return call("layer_norm", x, *[weight] * len(weights[:2]))


@rule("LayerNormGrad", like="AddLayerNormGrad")
def _layer_norm_grad(row: Row) -> Call:
    x, weight = _rows_and_weight(row, 5 if family(row.op_type).startswith("add") else 4)
    return call("layer_norm_grad", x, x, *[floats(x.shape[0])] * 2, weight)


@rule("GroupNorm", like="GroupNormSilu GroupNormSwish")
def _group_norm(row: Row) -> Call:
    x = row.input(0)
    groups = row.attr("num_groups", "group", default=max(row.output(1).size // x.shape[0], 1))
    return call("group_norm", x.layout, *[x.shaped(x.shape[1])] * 2, num_groups=groups)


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


@rule("TopK Sort")
def _top_k(row: Row) -> Call:
    k = row.attr("k") or (row.output().shape or row.input(0).shape)[-1]
    if k > _MOST_TOP_K:
        return call("sort", row.input(0).layout)
    return call("top_k", row.input(0).layout, k=k)


@rule("Tril Triu")
def _triangle(row: Row) -> Call:
    return call("triangle", row.input(0).layout)


@rule("Range")
def _range(row: Row) -> Call:
    return call("arange", count=row.output().size, dtype=row.output().dtype.label)
