"""Layer, RMS and group norms."""

from functools import partial

from opbase.core.layout import Layout
from opbase.frontends.msprof.mapping.rules import Call, call, floats, rule
from opbase.frontends.msprof.rows import Row, family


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
    found = call("layer_norm", x, *[weight] * len(weights[:2]))
    return found._replace(coupled_tiling=(("buffers", 1),))


@rule("LayerNormGrad", like="AddLayerNormGrad")
def _layer_norm_grad(row: Row) -> Call:
    x, weight = _rows_and_weight(row, 5 if family(row.op_type).startswith("add") else 4)
    return call("layer_norm_grad", x, x, *[floats(x.shape[0])] * 2, weight)


@rule("GroupNorm", like="GroupNormSilu GroupNormSwish")
def _group_norm(row: Row) -> Call:
    x = row.input(0)
    groups = row.attr("num_groups", "group", default=max(row.output(1).size // x.shape[0], 1))
    return call("group_norm", x.layout, *[x.shaped(x.shape[1])] * 2, num_groups=groups)
