"""Reductions, softmax and sorting. Their axes follow from the shapes."""

from itertools import combinations
from math import prod

from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout, Shape
from opbase.frontends.msprof.mapping.matmul import matrix
from opbase.frontends.msprof.mapping.rules import Call, call, operators_of, rule, rule_for
from opbase.frontends.msprof.mapping.stages import in_stages
from opbase.frontends.msprof.rows import Row, Slot, family
from opbase.ops.decompositions.indexing import MOST_TOP_K

_REDUCTIONS = {
    "argmax": "ArgMax Argmax / ArgMaxWithValue", "argmin": "ArgMin / ArgMinWithValue",
    "max": "ReduceMax / ReduceAny", "mean": "ReduceMean", "min": "ReduceMin / ReduceAll",
    "norm": "LpNorm LpNormReduce SquareSum L2Loss", "sum": "ReduceSum", "prod": "ReduceProd",
}  # fmt: skip
_OPERATORS = operators_of(_REDUCTIONS)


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
    if len(x.shape) > 3 and x.format == "FRACTAL_NZ":
        # Whole fractals add up. Adding the 16 rows of each total costs next to nothing.
        fractals = x.shaped(prod(x.shape[:-4]), *x.shape[-4:-2], prod(x.shape[-2:]))
        return call("sum", fractals, axis=(0, 2))
    if len(x.shape) == 5 and x.format == "NC1HWC0":
        return call("sum", x.layout, axis=(0, 2, 3))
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


@rule("TopK Sort")
def _top_k(row: Row) -> Call:
    k = row.attr("k") or (row.output().shape or row.input(0).shape)[-1]
    if k > MOST_TOP_K:
        return call("sort", row.input(0).layout)
    return call("top_k", row.input(0).layout, k=k)
