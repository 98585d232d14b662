"""Mixture of experts. A buffer of routed rows is only capacity: the routing decides the work."""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from math import prod

from opbase.core.dtypes import DType
from opbase.core.layout import Layout, ceil_div
from opbase.frontends.msprof.mapping.matmul import (
    as_stored,
    columns,
    matrix,
    oriented,
    result_label,
)
from opbase.frontends.msprof.mapping.rules import Call, call, call_for, floats, indices, rule
from opbase.frontends.msprof.mapping.stages import in_stages
from opbase.frontends.msprof.neighbours import Routing
from opbase.frontends.msprof.rows import Row, Slot, family
from opbase.ops.templates.groups import even_ends, experts_reached, scattered_ends
from opbase.runtime.operators.registry import make_operator

# With fewer rows than this for each group, the time is that of the weights that have any.
_MANY_ROWS = 32


def _ends(row: Row, rows: int, groups: int) -> tuple[list[int], str]:
    """The end of each group, and a note if they are only a guess."""
    if listed := row.attr("group_list"):
        return [*(accumulate(listed) if row.attr("group_list_type") == 1 else listed)], ""
    if given := row.attr("routed_rows"):
        rows = min(given, rows)
        return scattered_ends(rows, experts_reached(rows, groups), groups), ""
    if routing := row.attr("routing"):
        return Routing(*routing).ends(groups), ""
    if rows >= _MANY_ROWS * groups or row.attr("is_full", default=True):
        return even_ends(rows, min(groups, rows), groups), ""
    guess = f"its routing is not recorded, and {rows:,} rows is a guess; give --routed-rows"
    return even_ends(rows, experts_reached(rows, groups), groups), guess


def _lists(row: Row) -> tuple[Slot, Slot, Sequence[Slot]]:
    """The rows and the weights, each joined if they are a list, and the other inputs."""
    x = row.input(0)
    # Where the rows are a list, each of them has an output, unless the outputs are joined.
    count = len(row.outputs) if len(row.output(1).shape) == 2 else 1
    heights = list(accumulate(slot.shape[0] for slot in takewhile(_is_matrix, row.inputs)))
    if count == 1 and row.output().shape[:1] > x.shape[:1] and row.output().shape[0] in heights:
        count = heights.index(row.output().shape[0]) + 1 if len(row.output().shape) == 2 else 1
    if count > 1:
        x = x._replace(shape=(heights[count - 1], x.shape[1]))
    weights = [*takewhile(lambda slot: slot == row.input(count), row.inputs[count:])]
    joined = weights[0]._replace(shape=(len(weights), *weights[0].shape))
    return x, joined if len(weights) > 1 else weights[0], row.inputs[count + len(weights) :]


def _is_matrix(slot: Slot) -> bool:
    return len(slot.shape) == 2


@rule("GroupedMatmul GroupedMatmulAdd GmmAdd MoeGroupedMatmul")
@rule(like="GroupedMatmulFinalizeRouting")
def _grouped(row: Row) -> Call:
    first, second, others = _lists(row)
    x, weights, out = matrix(first), matrix(as_stored(second)), row.output()
    if weights.ndim == 2:
        # The groups split K, as in a weight gradient: the work of one product over all tokens.
        out_shape = matrix(out).shape[-2:]
        x, weights, flip_x, flip = oriented(row, x, weights, out.shaped(*out_shape))
        wide = {"out_dtype": out.dtype.label} if out.shape and out.dtype != x.dtype else {}
        groups = out.size // prod(out_shape)
        if groups == 1 or not flip_x:
            return call("matmul", x, weights, transpose_a=flip_x, transpose_b=flip, **wide)
        each = max(x.shape[0] // groups, 1)
        a, b = (first.shaped(groups, each, size) for size in out_shape)
        return call("matmul", a, b, transpose_a=True, **wide)
    is_plain = out.shape[-1:] and out.shape[-1] in weights.shape[-2:]
    result = out.shaped(x.shape[0], out.shape[-1]) if is_plain else Slot().layout
    x, weights, _, flip = oriented(row.given(transpose_x=False), x, weights, result)
    groups, n = prod(weights.shape[:-2]), columns(weights, flip)
    weights = Layout.dense((groups, *weights.shape[-2:]), weights.dtype, weights.format)
    ends, guess = _ends(row, x.shape[0], groups)
    attrs: dict[str, object] = {"transpose_b": flip, "padded": ends[-1] < x.shape[0]}
    scale = max((x.size for x in others if x.dtype is not DType.INT32), default=0)
    scales = floats(groups, scale // (groups * n), n) if scale > groups * n else floats(groups, n)
    if x.dtype is weights.dtype and not (x.dtype is DType.INT8 and out.dtype is not DType.INT32):
        has_bias = others and others[0].size == groups * n and x.dtype.is_float
        bias = [Layout.dense((groups, n), x.dtype)] if has_bias else []
        found = call("grouped_matmul", x, weights, *bias, group_list=ends, **attrs)
        return found.guessing(guess)
    if x.dtype.is_float:
        name, factors = "weight_quant_grouped_matmul", [scales._replace(dtype=x.dtype)]
    else:
        is_w4 = weights.dtype is DType.INT4
        name = "w4a8_grouped_matmul" if is_w4 else "quant_grouped_matmul"
        factors = [scales if is_w4 else floats(groups, n), floats(x.shape[0])]
        attrs["out_dtype"] = result_label(row)
    found = call(name, x, weights, indices(groups), *factors, assumed_ends=ends, **attrs)
    return found.guessing(guess)


@rule("GroupedMatmulSwigluQuant*")
def _gate_and_up(row: Row) -> Call:
    """The second version has the rows' scales and the groups before the weights."""
    return in_stages(*_swiglu_stages(row, row.inputs[3 if len(row.input(1).shape) == 1 else 1 :]))


@rule("GmmDeqSwigluQuantGmmDeq* MmDeqSwigluQuantMmDeq*")
def _whole_expert(row: Row) -> Call:
    """The inputs are x, a weight and its scales, any groups, and the second weight and scale."""
    up, gate = _swiglu_stages(row, row.inputs[1:3])
    rows, both = gate.inputs[0].shape
    inputs = Slot((rows, both // 2), DType.INT8), *row.inputs[-2:]
    return in_stages(up, gate, _int8_matmul(row._replace(inputs=inputs)))


def _int8_matmul(row: Row) -> Call:
    is_grouped = not family(row.op_type).startswith("mmdeq")
    return _grouped(row) if is_grouped else call_for(row._replace(op_type="QuantMatmul"))


def _swiglu_stages(row: Row, weights_and_scales: Sequence[Slot]) -> tuple[Call, Call]:
    up = _int8_matmul(row._replace(inputs=(row.input(0), *weights_and_scales), outputs=()))
    (both,) = make_operator(str(up.operator), dict(up.attrs)).outputs_for(up.inputs)
    groups = [Slot(up.inputs[1].shape[:1], DType.INT64)] * (up.inputs[1].ndim == 3)
    return up, _swiglu_quant(row._replace(inputs=(Slot.of(both), *groups)))


@rule("DequantSwigluQuant SwiGluQuant")
def _swiglu_quant(row: Row) -> Call:
    """Absent inputs may be left out of a profile, so the others are told by their sizes."""
    x, others = row.input(0), [slot for slot in row.inputs[1:] if slot.shape]
    rows, both = prod(x.shape[:-1]), x.shape[-1]
    counts = [slot for slot in others if slot.dtype is DType.INT64]
    groups = counts[0].shape[0] if counts else 1
    sizes = [slot.size for slot in others if slot.dtype.is_float]
    optional = {
        "weight_scale": floats(groups, both), "row_scale": floats(rows),
        "quant_scale": floats(groups, both // 2),
    }  # fmt: skip
    for name, layout in [*optional.items()]:
        if layout.size in sizes and (x.dtype is DType.INT32 or name == "quant_scale"):
            sizes.remove(layout.size)
        else:
            del optional[name]
    omit = [name for name in ("weight_scale", "row_scale", "quant_scale") if name not in optional]
    ends, guess = _ends(row, rows, groups) if counts else (None, "")
    return call(
        "dequant_swiglu_quant", x.shaped(rows, both), *optional.values(),
        *[indices(groups)] * bool(counts), omit=omit, assumed_ends=ends,
    ).guessing(guess)  # fmt: skip


@rule("MoeGatingTopK* MoeFusedTopk", like="FusedAddTopkDiv* GroupTopk*")
def _gating(row: Row) -> Call:
    logits, experts = row.input(0), row.input(0).shape[-1]
    has_bias = row.input(1).shape == (experts,) and row.input(1).dtype.is_float
    top_k = row.attr("k") or row.output().shape[-1]
    x = logits.shaped(logits.size // experts, experts)
    scoring = "sigmoid" if has_bias else None
    bias, has_rows = [floats(experts)] * has_bias, "TopKSoftmax" in row.op_type
    return call("moe_route", x, *bias, top_k=top_k, scoring=scoring, return_rows=has_rows)


@rule("MoeInitRouting* MoeTokenPermute", like="MoeTokenPermuteWith* MoeReRouting")
@rule(like="MoeTokenUnpermuteGrad MoeFinalizeRoutingV2Grad")
def _dispatch(row: Row) -> Call:
    """A result of int8 from float tokens is timed as if they came quantised."""
    out = row.output()
    x = min((s for s in row.inputs if s.shape[1:] == out.shape[1:]), key=lambda slot: slot.size)
    tokens, top_k = x.shape[0], max(out.shape[0] // x.shape[0], 1)
    routing = Routing(*row.attr("routing", default=(0, 0, 0, 0, None)))
    counts = [s.size for s in row.outputs[2:3] if s.is_index and s.size != tokens * top_k]
    local = counts[0] if counts else routing.experts or top_k
    return call(
        "moe_dispatch", out.shaped(*x.shape), indices(tokens, top_k),
        num_experts=max(routing.experts or local, local), local_experts=local,
    ).standing_in(out.dtype is not x.dtype)  # fmt: skip


@rule("MoeFinalizeRouting MoeTokenUnpermute", like="MoeTokenUnpermuteWith* MoeTokenPermuteGrad")
def _combine(row: Row) -> Call:
    """V2 has its optional inputs in fixed places. Those of other types are told by their shapes."""
    x, width = row.input(0), row.input(0).shape[-1]
    copies = next(slot.size for slot in row.inputs[1:] if slot.is_index)
    if len(row.inputs) == 7 and row.input(1).is_index and "Finalize" in row.op_type:
        given = [[s for s in row.inputs[a:b] if s.shape] for a, b in ((2, 4), (4, 5), (5, 7))]
        skips, biases, narrow = given
        tokens = narrow[0].shape[0] if narrow else copies
    else:
        matrices = [s for s in row.inputs[1:] if s.dtype.is_float and len(s.shape) == 2]
        narrow = [s for s in matrices if s.size == copies and s.shape[1] != width]
        tokens = (narrow[0].shape if narrow else row.output().shape or (copies,))[0]
        skips = [s for s in matrices if s.shape == (tokens, width)][:2]
        biases = [s for s in matrices if s.shape[1] == width and s.shape[0] != tokens]
    routes = (tokens, ceil_div(copies, tokens))
    added, bias = ([x.shaped(*slot.shape) for slot in slots] for slots in (skips, biases))
    return call(
        "moe_combine", x.shaped(x.size // width, width), floats(*routes), indices(*routes), *added,
        *([bias[0], indices(*routes)] if bias else []), omit=("residual", "shared")[len(added) :],
    )  # fmt: skip
