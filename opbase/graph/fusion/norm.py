"""A residual add and the RMS norm of its sum become `add_rms_norm`."""

from opbase.core.dtypes import DType
from opbase.graph.fusion.dataflow import Dataflow, name_of
from opbase.graph.fusion.eligibility import HALF_PRECISION, eligibility
from opbase.runtime.operators.registry import make_operator


def fuse_add_norm(flow: Dataflow) -> None:
    for norm in flow.each():
        if name_of(norm) != "rms_norm":
            continue
        total, *weights = norm.inputs
        add = flow.producer(norm, total)
        if add is None or name_of(add) != "add" or any(map(total.overlaps, weights)):
            continue
        if [tensor.shape for tensor in add.inputs] != [total.shape] * 2:
            continue
        allowed, reason = eligibility(add.inputs, "row length", (*HALF_PRECISION, DType.FLOAT32))
        if not allowed:
            flow.decline("norm", (add, norm), reason)
            continue
        fused = make_operator("add_rms_norm", norm.compiled.operator.attrs)
        result, *rstd = norm.outputs
        inputs, outputs = [*add.inputs, *weights], [result, total, *rstd]
        flow.replace("norm", (add, norm), fused, inputs, outputs, reason)
