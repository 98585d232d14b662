"""Kernels that a compiler fused, and formulas that the library has no operator for.

Their stand-ins run the same steps on the same tensors, in an order that the row does not show.
"""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.core.layout import Layout
from opbase.frontends.msprof.mapping.matmul import matmul, matrix
from opbase.frontends.msprof.mapping.rules import Call, call, call_for, rule
from opbase.frontends.msprof.mapping.vector import elementwise_operator
from opbase.frontends.msprof.rows import Row, Slot, family
from opbase.ops.blas.epilogue import Epilogue, Place
from opbase.ops.blas.matmul import Matmul
from opbase.ops.blas.policy import Policy, Problem
from opbase.ops.elementwise import Elementwise
from opbase.ops.templates.boxes import map_tiles
from opbase.ops.templates.vector import VectorOperator
from opbase.runtime.operators.registry import make_operator

_ADAM = "mul mul add mul mul mul add div div sqrt add div"
# The elementwise steps of each type's formula.
_FORMULAS = {
    "AdamApplyOne AdamApplyOneAssign": "mul mul add mul mul mul add sqrt add div mul sub",
    "AdamApplyOneWithDecay AdamApplyOneWithDecayAssign": f"{_ADAM} mul add mul sub",
    "Addcdiv": "div mul add", "Addcmul": "mul mul add", "Lerp": "sub mul add",
    "ApplyMomentum SGD": "mul add mul sub", "FusedMulApplyMomentum": "mul mul add mul sub",
    "ApplyRMSProp": "mul sub mul add add sqrt div mul mul add sub",
    "AscendDequant AscendAntiQuant DequantBias": "mul add",
    "ClipByNormNoDivSum": "maximum sqrt maximum", "CrossEntropyLossGrad": "exp mul sub",
    "FusedMulAdd FusedMulAddN": "mul add", "LambApplyWeightAssign": "mul mul sub",
    "LambApplyOptimizerAssign LambNextMV LambNextMVWithDecay": f"{_ADAM} mul add",
    "LayerNormXBackprop": "mul sub mul mul add add mul mul add mul add mul",
    "SigmoidCrossEntropyWithLogits": "relu mul sub abs neg exp add log add",
    "AutomaticBufferFusionOp": "mul add", "SquaredDifference": "sub mul",
}  # fmt: skip
_STEPS = {
    family(name): steps.split() for names, steps in _FORMULAS.items() for name in names.split()
}
_MOST_OPERANDS = 6


def _applied(steps: Sequence[str], tile: tk.View, others: Sequence[tk.View]) -> tk.View:
    """Each step of two operands takes the next of `others`."""
    operands = cycle(others or [tile])
    for name in steps:
        step = make_operator(name, {"approximate": "tanh"} if name == "gelu" else {})
        assert isinstance(step, Elementwise)
        tile = step.widen(tile)
        tile = step.apply(
            tile, *[tk.cast(next(operands), tile.dtype) for _ in range(step.arity - 1)]
        )
    return tile


class _Formula(VectorOperator):
    name, temporaries = "elementwise steps", 2

    def init(self, *, steps: Sequence[str], outputs: Sequence[str]) -> None:
        self.steps, self.outputs = steps, outputs

    def infer(self, *inputs: Layout) -> Sequence[Layout]:
        return [Layout.dense(inputs[0].shape, DType[name]) for name in self.outputs]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        def results(*tiles: tk.View) -> list[tk.View]:
            first, *others = (
                tile if tile.dtype.is_float else tk.cast(tile, tk.f32) for tile in tiles
            )
            return [_applied(self.steps, first, others)] * len(self.outputs)

        map_tiles(results, operands[: -len(self.outputs)], operands[-len(self.outputs) :], **tiling)


class _FusedMatmul(Matmul):
    """The last `extras` inputs have the result's shape, as do `results` outputs."""

    name = "matmul and elementwise steps"

    def init(self, *, steps: Sequence[str], extras: int, results: int, **attrs: Any) -> None:  # type: ignore[override]
        super().init(**attrs)
        self.steps, self.extras, self.results = steps, extras, results

    def infer(self, *inputs: Layout) -> Sequence[Layout]:  # type: ignore[override]
        return [super().infer(*inputs[: len(inputs) - self.extras])] * self.results

    def problem(self, *inputs: Layout) -> Problem:
        return super().problem(*inputs[: len(inputs) - self.extras])

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        inputs, (out, *saved) = operands[: -self.results], operands[-self.results :]
        own = len(inputs) - self.extras

        def finish(place: Place, tile: tk.View, *others: tk.View) -> tk.View:
            tile = tk.cast(tile, out.dtype)
            for view in saved:
                tk.copy(tile, place._replace(batch=()).of(view.reshape(-1, view.dims[-1])))
            return _applied(self.steps, tile, others)

        self.multiply(inputs[:own], out, Policy(**tiling), Epilogue(finish, inputs[own:]))


def _formula(steps: Sequence[str], inputs: Sequence[Slot], outputs: Sequence[Slot]) -> Call:
    """Only the tensors of the full size move. Without outputs, it works in place."""
    size = max(slot.size for slot in (*inputs, *outputs))
    read = [slot.shaped(size) for slot in inputs if slot.size == size] or [inputs[0].shaped(size)]
    written = [slot for slot in outputs or inputs[:1] if slot.size == size] or read[:1]
    names = [slot.dtype.name for slot in written[:_MOST_OPERANDS]]
    return call(_Formula, *read[:_MOST_OPERANDS], steps=steps, outputs=names)


@rule(like=" ".join(_FORMULAS))
def _listed(row: Row) -> Call:
    name = family(row.op_type)
    steps = next(
        each
        for key, each in _STEPS.items()
        if key == name or (key.endswith("*") and name.startswith(key[:-1]))
    )
    return _formula(steps, row.inputs, row.outputs)


@rule("AddN")
def _sum_of_list(row: Row) -> Call:
    return _formula(["add"] * (len(row.inputs) - 1), row.inputs, row.outputs)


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
    op_type = {"copy": "TensorMove", "zero": "ZerosLike", "nonfinitecheckandunscale": "Mul"}
    found = call_for(Row(op_type.get(name, name), (x,) * lists, (x,)))
    return found.standing_in(name.startswith("nonfinite"))


@rule(like="FusionOp*")
def _fused(row: Row) -> Call:
    """MindSpore names the type after its steps, as in FusionOp_MatMul_GeLU."""
    names = row.op_type.split("_")[1:]
    steps = [
        step
        for name in names
        for step in _STEPS.get(family(name))
        or [elementwise_operator(name) or "add" * (name == "AddN")]
        if step
    ]
    head = next((name for name in names if "conv" in name.lower() or "matmul" in name.lower()), "")
    if "conv" in head.lower():
        return call_for(row._replace(op_type=head, inputs=row.inputs[:2]))
    if not head:
        return _formula(steps, row.inputs, row.outputs)
    product, out = matmul(row), row.output()
    result = matrix(out)
    operator = make_operator("matmul", dict(product.attrs))
    shape = operator.outputs_for(product.inputs)[0].shape
    extras = [
        Layout.dense(shape, x.dtype, result.format) for x in row.inputs[2:] if x.shape == out.shape
    ]
    results = sum(slot.shape == out.shape for slot in row.outputs)
    return call(
        _FusedMatmul, *product.inputs, *extras, **dict(product.attrs), steps=steps,
        extras=len(extras), results=results,
    )._replace(blocks=product.blocks)  # fmt: skip
