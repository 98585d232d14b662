"""The gradients of activations and of softmax."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.elementwise import Elementwise
from opbase.ops.nn.activations import sigmoid
from opbase.ops.rows import SUM, RowOperator, RowPlan, Rows, Value, as_float32
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, ROW_CASES, Example
from opbase.runtime.operators.registry import register_kernel


@register_kernel("silu_grad")
class SiluGrad(Elementwise):
    """The gradient of `silu(x)` for `x`."""

    arity, input_names = 2, ("grad_out", "x")
    temporaries = 4
    ulps = 8

    def apply(self, grad_out: tk.View, x: tk.View) -> tk.View:
        opened = sigmoid(x)
        return grad_out * (opened + x * opened * (1.0 - opened))

    def reference(self, grad_out: Array, x: Array) -> Any:
        opened = 1 / (1 + np.exp(-x))
        return grad_out * opened * (1 + x * (1 - opened))


@register_kernel("softmax_grad")
class SoftmaxGrad(RowOperator):
    """The gradient of `y = softmax(x)` for `x`."""

    temporaries = 3
    ulps = 16

    def init(self, *, axis: int = -1) -> None:
        self.axis = axis

    def infer(self, grad_out: Layout, y: Layout) -> Layout:
        self.axis_of(self.axis, y.ndim)
        if grad_out.shape != y.shape:
            raise invalid_tensor(
                f"{self.name} needs equal shapes, not {list(grad_out.shape)} and {list(y.shape)}"
            )
        return Layout.dense(y.shape, self.input_dtype(grad_out, y))

    def compute(self, grad_out: tk.View, y: tk.View, grad_x: tk.View, **tiling: Any) -> None:
        plan = RowPlan([grad_out, y, grad_x], y.dims, [self.axis % y.ndim], tiling)
        for rows, (grads, results), (target,) in plan.each(2, as_float32):
            rows.store((self.gradient(rows, grads, results), target))

    def gradient(self, rows: Rows, grad_out: Value, y: Value) -> Value:
        along = rows.fold(SUM, rows.map(tk.mul, grad_out, y))
        return rows.map(tk.mul, rows.map(tk.sub, grad_out, along), y)

    def reference(self, grad_out: Array, y: Array) -> Any:
        return (grad_out - (grad_out * y).sum(self.axis, keepdims=True)) * y

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return (Example([shape, shape], {"axis": axis}) for shape, axis in ROW_CASES)

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: Example([shape, shape]) for label, shape in BENCHMARK_SHAPES.items()}


@register_kernel("log_softmax_grad")
class LogSoftmaxGrad(SoftmaxGrad):
    """The gradient of `y = log_softmax(x)` for `x`."""

    def gradient(self, rows: Rows, grad_out: Value, y: Value) -> Value:
        total = rows.fold(SUM, grad_out)
        return rows.map(tk.sub, grad_out, rows.map(tk.mul, rows.map(tk.exp, y), total))

    def reference(self, grad_out: Array, y: Array) -> Any:
        return grad_out - np.exp(y) * grad_out.sum(self.axis, keepdims=True)
