"""Quantisation to int8, with a scale for each row."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.nn.norms import AddRmsNorm, Norm, affine, rms_normalised
from opbase.ops.rows import MAX, Rows, Value, as_float32
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

LEVELS = 127


def _quantised(rows: Rows, x: Value, scales: tk.View) -> Value:
    """Stores the scales. A row that is all zeros, or not finite, becomes zeros."""
    scale = tk.maximum(rows.fold(MAX, rows.map(tk.absolute, x)), 0.0) / LEVELS
    rows.store_per_row(scale, scales)
    return rows.map(quantization_levels, x, scale)


def quantization_levels(tile: tk.View, scale: tk.View) -> tk.View:
    steps = tile / scale
    return tk.rint(tk.where(tk.less(tk.absolute(steps), LEVELS + 0.5), steps, 0.0))


def unrounded(x: Array) -> tuple[Array, Array]:
    scale = np.abs(x).max(-1, keepdims=True, initial=0) / LEVELS
    return np.nan_to_num(x / scale, posinf=0, neginf=0), scale[..., 0]


def _results(x: Layout) -> list[Layout]:
    return [Layout.dense(x.shape, tk.i8), Layout.dense(x.shape[:-1], tk.f32)]


@register_kernel("dynamic_quant")
class DynamicQuant(Norm):
    """`round(x / scale)` as int8, and each row's `scale = max(|x|) / 127` as float32."""

    in_place, parameters = False, 0
    default_buffers, batch_elements = 2, 1

    def init(self) -> None:  # type: ignore[override]
        pass

    def infer(self, x: Layout) -> Sequence[Layout]:
        return _results(self.result(x))

    def compute(self, x: tk.View, out: tk.View, scale: tk.View, **tiling: Any) -> None:
        plan = self.plan([x, out, scale[..., None]], 1, tiling)
        for rows, (values,), (target, scales) in plan.each(1, as_float32):
            rows.store((_quantised(rows, values, scales), target))

    def reference(self, x: Array) -> Sequence[Array]:
        return unrounded(x)


@register_kernel("add_rms_norm_quant")
class AddRmsNormQuant(AddRmsNorm):
    """`dynamic_quant(rms_norm(x + residual, weight))` and then `x + residual`, from one kernel."""

    temporaries, batch_elements = 3, 1024

    def init(self, *, eps: float = 1e-6) -> None:  # type: ignore[override]
        super().init(eps=eps)

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        """Huawei's kernel for the 950 has one buffer too."""
        return super().choose_tiling(
            chip, inputs, {"buffers": 1, **given} if chip.is_split else given
        )

    def infer(self, x: Layout, residual: Layout, weight: Layout | None = None) -> Sequence[Layout]:
        if weight is not None and weight.ndim != 1:
            raise invalid_tensor(
                f"{self.name} needs a weight of one axis, not {list(weight.shape)}"
            )
        normed, total = super().infer(x, residual, weight)
        return [*_results(normed), total]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        *inputs, levels, scale, stored = operands
        plan = self.plan([*inputs, levels, scale[..., None], stored], len(inputs), tiling)
        for rows, (x, residual, *weight), (out, scales, sums) in plan.each(len(inputs), as_float32):
            total = rows.map(tk.add, x, residual)
            normed = affine(rows, rms_normalised(rows, total, self.eps), weight)
            rows.store((_quantised(rows, normed, scales), out), (total, sums))

    def reference(self, x: Array, residual: Array, *weight: Array) -> Sequence[Any]:
        normed, total = super().reference(x, residual, *weight)
        return *unrounded(normed), total

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [each for each in super().examples(rng, dtype) if "return_rstd" not in each.attrs]

    @classmethod
    def example(cls, shape: Shape, axes: int = 1) -> Example:
        """Its weight has one axis, so the case for two goes without one."""
        return super().example(shape) if axes == 1 else Example([shape] * 2)
