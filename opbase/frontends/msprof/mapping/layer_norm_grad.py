"""The two kernels that the first generation's compiler makes of layer norm's gradient.

They take NZ tensors as those lie, so that a row is one short run in each column of fractals.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import opbase.tile as tk
from opbase.core.layout import Layout
from opbase.frontends.msprof.mapping.rules import Call, call, rule
from opbase.frontends.msprof.rows import Row, Slot
from opbase.ops.rows import SUM, RowNormaliser, RowOperator, RowPlan, as_float32

_EPSILON = 1e-7
_NZ_ROWS = 2  # in a tile, to match the measured time


class _InputGrad(RowOperator):
    """On columns × rows × width. The second output is x̂, for the gradients of the parameters."""

    name, temporaries = "layer_norm_grad for the input", 5

    def init(self, *, saves: bool) -> None:
        self.saves = saves

    def infer(self, grad_out: Layout, x: Layout, *_: Layout) -> Sequence[Layout]:
        return [x, *[x._replace(dtype=tk.f32)] * self.saves]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        plan = RowPlan(operands, operands[0].dims, (0, 2), tiling)
        for rows, (grad, x, var, mean, weight), outputs in plan.each(5, as_float32):
            rstd = rows.map(lambda tile: tk.rsqrt(tile + _EPSILON), var)
            normed = rows.map(tk.mul, rows.map(tk.sub, x, mean), rstd)
            scaled = rows.map(tk.mul, grad, weight)
            # dx = (g - mean(g) - x̂ mean(g x̂)) rstd
            along = rows.map(tk.mul, normed, rows.mean(rows.map(tk.mul, scaled, normed)))
            centred = rows.map(tk.sub, rows.map(tk.sub, scaled, rows.mean(scaled)), along)
            rows.store(*zip((rows.map(tk.mul, centred, rstd), normed), outputs, strict=False))


class _ParameterGrads(RowOperator):
    """The sums of g x̂ and of g over the rows of columns × rows × width."""

    name = "layer_norm_grad for the parameters"

    def infer(self, grad_out: Layout, normed: Layout) -> Sequence[Layout]:
        return [Layout.dense((grad_out.shape[0], 1, grad_out.shape[2]), tk.f32)] * 2

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        plan = RowPlan(operands, operands[0].dims, (1,), tiling)
        for rows, (grad, normed), outputs in plan.each(2, as_float32):
            sums = rows.fold_all(SUM, [rows.map(tk.mul, grad, normed), grad])
            for total, view in zip(sums, outputs, strict=True):
                rows.store_per_row(total, view)


def _as_stored(x: Slot, width: int) -> tuple[int, int, int]:
    if x.format == "FRACTAL_NZ" and len(x.shape) == 4:
        return x.shape[0], prod(x.shape[1:3]), x.shape[3]
    return 1, x.size // width, width


@rule("LayerNormXBackprop")
def _input_grad(row: Row) -> Call:
    """The inputs are dy, x, the variance, the mean and the weight."""
    x, weight = row.input(1), row.input(4)
    columns, rows, width = shape = _as_stored(x, weight.size)
    statistic = row.input(2).shaped(1, rows, 1)
    at_a_time = _NZ_ROWS if columns > 1 else max(RowNormaliser.batch_elements // width, 1)
    return call(
        _InputGrad, x.shaped(*shape), x.shaped(*shape), statistic, statistic,
        weight.shaped(columns, 1, width), saves=int(len(row.outputs) > 1),
    ).tiled(rows=at_a_time, buffers=1)  # fmt: skip


@rule("LayerNormBetaGammaBackprop")
def _parameter_grads(row: Row) -> Call:
    shape = _as_stored(row.input(0), row.output().size)
    return call(_ParameterGrads, row.input(0).shaped(*shape), row.input(1).shaped(*shape))
