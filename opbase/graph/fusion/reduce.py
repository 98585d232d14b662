"""Elementwise operators run on each tile of a reduction as it arrives."""

from functools import lru_cache
from typing import Any

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout
from opbase.graph.fusion.chains import Chain, ElementwiseGroup
from opbase.graph.fusion.dataflow import Dataflow
from opbase.ops.reduction import Reduction
from opbase.runtime.launch.compiler import Compiled
from opbase.runtime.launch.launch import Launch
from opbase.runtime.operators.checking import Expectation


class FusedReduction(Reduction):
    def __init__(self, chain: Chain, tail: Compiled) -> None:
        reduction = tail.operator
        assert isinstance(reduction, Reduction)
        super().__init__(axis=reduction.axis, keepdims=reduction.keepdims)
        self.chain, self.reduction, self._dtype = chain, reduction, tail.outputs[0].dtype
        self.name, self.arity = f"fused_{chain.name}_{reduction.name}", len(chain.dtypes)
        self.fused_operators = [*chain.operators, reduction]
        self.fold, self.ulps = reduction.fold, reduction.ulps  # type: ignore[misc]

    def prologue(self, *tiles: tk.View) -> tk.View:
        return self.reduction.prologue(self.chain.apply(tiles))

    def finish(self, total: tk.View, length: int) -> tk.View:
        return self.reduction.finish(total, length)

    def output_dtype(self, *inputs: Layout) -> DType:
        return self._dtype

    def reference(self, *inputs: Array) -> Any:
        return Expectation(self.reduction, [self.chain.expected(inputs)]).outputs or NotImplemented


_fused = lru_cache(maxsize=2048)(FusedReduction)


def fuse_reductions(flow: Dataflow) -> None:
    for last in flow.each(backwards=True):
        if not _is_plain_reduction(last):
            continue
        group = ElementwiseGroup(flow, last).grow()
        if len(group.operands) > 1:
            parts = flow.in_order(group.operands)
            chain, inputs = group.chain(parts[:-1])
            fused, reason = _fused(chain, last.compiled), "the values to reduce never leave UB"
            flow.replace("reduce", parts, fused, inputs, last.outputs, reason)


def _is_plain_reduction(launch: Launch) -> bool:
    operator = launch.compiled.operator
    return (
        isinstance(operator, Reduction)
        and type(operator).compute is Reduction.compute
        and len(launch.inputs) == 1
        and not launch.outputs[0].format.is_blocked
    )
