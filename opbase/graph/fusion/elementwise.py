"""Chains of elementwise operators become one kernel."""

from functools import lru_cache

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout
from opbase.graph.fusion.chains import Chain, ElementwiseGroup, is_elementwise
from opbase.graph.fusion.dataflow import Dataflow
from opbase.ops.elementwise import Elementwise


class FusedElementwise(Elementwise):
    def __init__(self, chain: Chain) -> None:
        super().__init__()
        self.chain, self.name = chain, f"fused_{chain.name}"
        self.arity, self.fused_operators = len(chain.dtypes), chain.operators

    def output_dtype(self, *inputs: Layout) -> DType:
        return self.chain.dtype

    def widen(self, tile: tk.View) -> tk.View:
        return tile

    def apply(self, *tiles: tk.View) -> tk.View:
        return self.chain.apply(tiles)

    def reference(self, *inputs: Array) -> Array:
        return self.chain.expected(inputs)


_fused = lru_cache(maxsize=2048)(FusedElementwise)


def fuse_elementwise(flow: Dataflow) -> None:
    for last in flow.each(backwards=True):
        if not is_elementwise(last) or isinstance(last.compiled.operator, FusedElementwise):
            continue
        group = ElementwiseGroup(flow, last).grow()
        if len(group.operands) > 1:
            parts = flow.in_order(group.operands)
            chain, inputs = group.chain(parts)
            reason = "the values between them stay in UB"
            flow.replace("elementwise", parts, _fused(chain), inputs, last.outputs, reason)
