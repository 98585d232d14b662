"""Elementwise operators after a matmul run on each tile as it leaves the cube."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.core.layout import Layout
from opbase.graph.fusion.chains import Chain, ElementwiseGroup, is_elementwise
from opbase.graph.fusion.dataflow import Dataflow, name_of
from opbase.graph.fusion.expectation import trusted_result
from opbase.graph.fusion.views import reshaped_with
from opbase.ops.blas.epilogue import Epilogue
from opbase.ops.blas.policy import Policy, Problem
from opbase.ops.blas.template import MatmulOperator
from opbase.runtime.launch.compiler import Compiled
from opbase.runtime.launch.launch import Launch
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.registry import make_operator


class FusedMatmul(MatmulOperator):
    """A matmul and a chain. The chain's first input is the matmul; its others come last."""

    def __init__(self, head: Compiled, chain: Chain) -> None:
        super().__init__()
        assert isinstance(head.operator, MatmulOperator)
        self.head, self.matmul, self.chain = head, head.operator, chain
        self.name, self._own = f"fused_{head.operator.name}_{chain.name}", len(head.inputs)
        self.fused_operators = [head.operator, *chain.operators]

    def infer(self, *inputs: Layout) -> Layout:
        return Layout.dense(self.head.outputs[0].shape, self.chain.dtype)

    def problem(self, *inputs: Layout) -> Problem:
        return self.matmul.problem(*inputs[: self._own])

    def multiply(
        self, inputs: Sequence[tk.View], out: tk.View, policy: Policy, then: Epilogue | None = None
    ) -> None:
        def apply(_: Any, accumulator: tk.View, *tiles: tk.View) -> tk.View:
            return self.chain.apply([tk.cast(accumulator, self.chain.dtypes[0]), *tiles])

        epilogue = Epilogue(apply, inputs[self._own :]).then(then)
        self.matmul.multiply(inputs[: self._own], out, policy, epilogue)

    def reference(self, *inputs: Array) -> Array:
        own = [
            array.astype(x.dtype.numpy) for array, x in zip(inputs, self.head.inputs, strict=False)
        ]
        return self.chain.expected([trusted_result(self.head, own), *inputs[self._own :]])


_fused = lru_cache(maxsize=2048)(FusedMatmul)


def absorb_into_matmuls(flow: Dataflow) -> None:
    """The cube adds a bias and applies ReLU by itself, with no help from a vector core."""
    for matmul in flow.each():
        if name_of(matmul) not in ("matmul", "linear", "conv2d"):
            continue
        attrs, result = matmul.compiled.operator.attrs, matmul.outputs[0]
        if attrs.get("activation") is not None or not result.dtype.is_float:
            continue
        parts, inputs, step = [matmul], [*matmul.inputs], flow.consumer(matmul)
        if step is not None and (bias := _bias(matmul, step)) is not None:
            parts, inputs, step = [matmul, step], [*inputs, bias], flow.consumer(step)
        if step is not None and name_of(step) == "relu":
            parts, attrs = [*parts, step], {**attrs, "activation": "relu"}
        if len(parts) == 1 or not is_elementwise(last := parts[-1]):
            continue
        if outputs := reshaped_with(last.outputs, last.outputs[0].shape, result.shape):
            operator = make_operator(name_of(matmul), attrs)
            reason, tiling = "the cube does that by itself", matmul.compiled.given_tiling
            # A bias takes room and may change the tiling. ReLU alone only saves work.
            has_new_bias = len(inputs) > len(matmul.inputs)
            flow.replace("epilogue", parts, operator, inputs, outputs, reason, tiling, has_new_bias)


def _bias(matmul: Launch, step: Launch) -> Tensor | None:
    """The operand of an add that has one value for each column, or for each channel."""
    a, result = matmul.inputs[0], matmul.outputs[0]
    if name_of(step) != "add" or len(matmul.inputs) != 2 or step.compiled.operator.attrs:
        return None
    others = [tensor for tensor in step.inputs if tensor.buffer is not result.buffer]
    if len(others) != 1 or others[0].dtype != a.dtype or matmul.inputs[1].ndim < 2:
        return None
    axis, shape = -3 if name_of(matmul) == "conv2d" else -1, step.outputs[0].shape
    if not is_elementwise(step) or step.outputs[0].size != result.size:
        return None
    if min(len(shape), others[0].ndim) < -axis or shape[axis:] != result.shape[axis:]:
        return None
    is_bias = others[0].size == others[0].shape[axis] == shape[axis]
    return others[0].view((-1,)) if is_bias else None


def fuse_epilogues(flow: Dataflow) -> None:
    examined: set[Launch] = set()
    for last in flow.each(backwards=True):
        if last in examined or not is_elementwise(last):
            continue
        group = ElementwiseGroup(flow, last).grow()
        members = flow.in_order(group.operands)
        examined.update(members)
        producers = {flow.producer(member, t) for member in members for t in member.inputs}
        matmuls = [p for p in producers if p is not None and _takes_epilogue(p)]
        for matmul in reversed(flow.in_order(matmuls)):
            if group.shape_used(matmul) == last.outputs[0].shape:
                _fuse(flow, matmul, group, members)
                break


def _takes_epilogue(launch: Launch) -> bool:
    operator = launch.compiled.operator
    return isinstance(operator, MatmulOperator) and type(operator).compute is MatmulOperator.compute


def _fuse(
    flow: Dataflow, matmul: Launch, group: ElementwiseGroup, members: Sequence[Launch]
) -> None:
    result, out = matmul.outputs[0], members[-1].outputs[0]
    seen = next(t for m in members for t in group.operands[m] if t.buffer is result.buffer)
    chain, (_, *others) = group.chain(members, seen)
    if views := reshaped_with([*others, out], out.shape, result.shape):
        *extras, target = views
        flow.replace(
            "epilogue",
            [matmul, *members],
            _fused(matmul.compiled, chain),
            [*matmul.inputs, *extras],
            [target],
            "the vector unit finishes each tile while the cube makes the next",
            matmul.compiled.given_tiling,
        )
