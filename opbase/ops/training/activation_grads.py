"""The gradients of activations and of softmax."""

from collections.abc import Iterable, Mapping
from math import pi, sqrt
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.elementwise import Elementwise
from opbase.ops.formula import formula
from opbase.ops.nn.activations import GELU_CUBIC, GELU_TANH_SCALE, logistic, sigmoid, softplus
from opbase.ops.rows import SUM, RowOperator, RowPlan, Rows, Value, as_float32, works_row_by_row
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, ROW_CASES, Example
from opbase.runtime.operators.registry import register_kernel


@register_kernel("silu_grad")
class SiluGrad(Elementwise):
    """The gradient of `silu(x)` for `x`."""

    arity, input_names = 2, ("grad_out", "x")
    temporaries = 4
    ulps = 8

    def apply(self, grad_out: tk.View, x: tk.View) -> tk.View:
        sigma = sigmoid(x)
        return grad_out * (sigma + x * sigma * (1.0 - sigma))

    def reference(self, grad_out: Array, x: Array) -> Any:
        sigma = 1 / (1 + np.exp(-x))
        return grad_out * sigma * (1 + x * (1 - sigma))


@formula(lambda g, x, threshold: np.where(x <= threshold, 0, g), temporaries=0)
def relu_grad(grad_out: tk.View, x: tk.View, *, threshold: float = 0) -> tk.View:
    """The gradient of `relu(x)` or `threshold(x)` for `x`."""
    return tk.where(x <= threshold, 0.0, grad_out)


@formula(lambda g, x, slope: np.where(x > 0, g, g * slope))
def leaky_relu_grad(grad_out: tk.View, x: tk.View, *, slope: float = 0.01) -> tk.View:
    """The gradient of `leaky_relu(x)` for `x`."""
    return tk.where(x > 0.0, grad_out, grad_out * slope)


@formula(
    lambda g, x, min, max, scale: np.where((x <= min) | (x >= max), 0, g * scale),
    example={"min": -1, "max": 0.5},
)
def clip_grad(
    grad_out: tk.View, x: tk.View, *, min: float, max: float, scale: float = 1
) -> tk.View:
    """The gradient of `scale * clip(x)` for `x`, which is 0 at the bounds."""
    return tk.where((x <= min) | (x >= max), 0.0, grad_out if scale == 1 else grad_out * scale)


@formula(lambda g, y: g * (1 - y) * y)
def sigmoid_grad(grad_out: tk.View, y: tk.View) -> tk.View:
    """The gradient of `y = sigmoid(x)` for `x`."""
    return grad_out * (1.0 - y) * y


@formula(lambda g, y: g * (1 - y * y))
def tanh_grad(grad_out: tk.View, y: tk.View) -> tk.View:
    """The gradient of `y = tanh(x)` for `x`."""
    return grad_out * (1.0 - y * y)


@formula(lambda g, x: np.where(x <= -3, 0, np.where(x >= 3, g, g * (x / 3 + 0.5))))
def hardswish_grad(grad_out: tk.View, x: tk.View) -> tk.View:
    """The gradient of `hardswish(x)` for `x`."""
    return tk.where(x <= -3.0, 0.0, tk.where(x >= 3.0, grad_out, grad_out * (x / 3.0 + 0.5)))


def _elu_slope(x: Array, alpha: float, scale: float, input_scale: float) -> Any:
    return scale * np.where(x > 0, 1, alpha * input_scale * np.exp(x * input_scale))


@formula(lambda g, x, **attrs: g * _elu_slope(x, **attrs), example={"alpha": 1.7, "scale": 2})
def elu_grad(
    grad_out: tk.View, x: tk.View, *, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> tk.View:
    """The gradient of `elu(x)` for `x`."""
    slope = tk.exp(x * input_scale) * (scale * alpha * input_scale)
    return grad_out * tk.where(x > 0.0, scale, slope)


@formula(
    lambda g, y, alpha, scale, input_scale: (
        g * np.where(y > 0, scale, (y + scale * alpha) * input_scale)
    )
)
def elu_grad_from_result(
    grad_out: tk.View, y: tk.View, *, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> tk.View:
    """The gradient of `y = elu(x)` for `x`, when `y` has replaced it."""
    return grad_out * tk.where(y > 0.0, scale, (y + scale * alpha) * input_scale)


@formula(lambda g, x, beta, threshold: g * np.where(x * beta > threshold, 1, logistic(x * beta)))
def softplus_grad(
    grad_out: tk.View, x: tk.View, *, beta: float = 1, threshold: float = 20
) -> tk.View:
    """The gradient of `softplus(x)` for `x`."""
    scaled = x * beta
    return tk.where(scaled > threshold, grad_out, grad_out * sigmoid(scaled))


def _mish_slope(x: Array) -> Any:
    gate = np.tanh(np.logaddexp(x, 0))
    return gate + x * logistic(x) * (1 - gate * gate)


@formula(lambda g, x: g * _mish_slope(x), temporaries=6, ulps=32)
def mish_grad(grad_out: tk.View, x: tk.View) -> tk.View:
    """The gradient of `mish(x)` for `x`."""
    gate = tk.tanh(softplus(x))
    return grad_out * (gate + x * sigmoid(x) * (1.0 - gate * gate))


def _gelu_slope(x: Array) -> Any:
    from scipy.special import ndtr

    return ndtr(x) + x * np.exp(-x * x / 2) / sqrt(2 * pi)


@formula(lambda g, x: g * _gelu_slope(x), temporaries=4)
def gelu_grad(grad_out: tk.View, x: tk.View) -> tk.View:
    """The gradient of `gelu(x)` for `x`."""
    density = tk.exp(x * x * -0.5) * (1 / sqrt(2 * pi))
    return grad_out * (tk.erf(x * sqrt(0.5)) * 0.5 + 0.5 + x * density)


def _gelu_tanh_slope(x: Array) -> Any:
    t = np.tanh(GELU_TANH_SCALE * (x + GELU_CUBIC * x**3))
    return (1 + t + x * (1 - t * t) * GELU_TANH_SCALE * (1 + 3 * GELU_CUBIC * x * x)) / 2


@formula(lambda g, x: g * _gelu_tanh_slope(x), temporaries=5, ulps=32)
def gelu_tanh_grad(grad_out: tk.View, x: tk.View) -> tk.View:
    """The gradient of `gelu(x, approximate="tanh")` for `x`."""
    # y = x σ(u), with u = 2s (x + c x³), so y' = σ + x σ (1 - σ) u'.
    cubic = x * x * (2 * GELU_TANH_SCALE * GELU_CUBIC)
    gate = sigmoid((cubic + 2 * GELU_TANH_SCALE) * x)
    return grad_out * (gate + x * gate * (1.0 - gate) * (cubic * 3.0 + 2 * GELU_TANH_SCALE))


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
        views, axes = [grad_out, y, grad_x], [self.axis % y.ndim]
        with RowPlan(views, y.dims, axes, tiling, works_row_by_row(tk.chip())).spread(2) as plan:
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
