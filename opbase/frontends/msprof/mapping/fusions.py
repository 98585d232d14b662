"""Kernels that MindSpore fused and named after their steps, as in FusionOp_MatMul_GeLU."""

from collections.abc import Sequence
from typing import Any

import opbase.tile as tk
from opbase.core.layout import Layout
from opbase.frontends.msprof.mapping.formulas import applied, formula_call, is_step
from opbase.frontends.msprof.mapping.matmul import matmul, matrix
from opbase.frontends.msprof.mapping.rules import Call, call, call_for, rule
from opbase.frontends.msprof.rows import Row
from opbase.ops.blas.epilogue import Epilogue, Place
from opbase.ops.blas.matmul import Matmul
from opbase.ops.blas.policy import Policy, Problem
from opbase.runtime.operators.registry import make_operator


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
            return applied(self.steps, tile, others)[0]

        self.multiply(inputs[:own], out, Policy(**tiling), Epilogue(finish, inputs[own:]))


@rule("FusionOp*")
def _fused(row: Row) -> Call:
    """It is a stand-in if a step has to be left out."""
    names = row.op_type.split("_")[1:]
    steps = ["Add" if name == "AddN" else name for name in names if name == "AddN" or is_step(name)]
    others = [name for name in names if name != "AddN" and not is_step(name)]
    if not others:
        return formula_call(steps, row)
    if "matmul" in others[0].lower():
        return _matmul_and_steps(row, steps).standing_in(len(others) > 1)
    # A convolution, a reduction or a sum of segments does most of the work.
    inputs = row.inputs[:2] if "conv" in others[0].lower() else row.inputs
    outputs = sorted(row.outputs, key=lambda slot: slot.size * ("conv" not in others[0].lower()))
    return call_for(Row(others[0], inputs, tuple(outputs))).standing_in()


def _matmul_and_steps(row: Row, steps: Sequence[str]) -> Call:
    product, out = matmul(row), row.output()
    (result,) = make_operator("matmul", dict(product.attrs)).outputs_for(product.inputs)
    extras = [
        Layout.dense(result.shape, slot.dtype, matrix(out).format)
        for slot in row.inputs[2:]
        if slot.shape == out.shape
    ]
    if "AddN" in row.op_type:
        steps = [*steps, *["Add"] * (len(extras) - 1)]
    fused = call(
        _FusedMatmul, *product.inputs, *extras, **dict(product.attrs), steps=steps,
        extras=len(extras), results=sum(slot.shape == out.shape for slot in row.outputs),
    )  # fmt: skip
    return product._replace(operator=fused.operator, inputs=fused.inputs, attrs=fused.attrs)
