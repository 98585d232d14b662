"""The relatives of ReLU."""

import numpy as np

import opbase.tile as tk
from opbase.ops.formula import formula
from opbase.ops.math.transcendental import expm1
from opbase.ops.nn import activations
from opbase.ops.templates.ordering import compare
from opbase.ops.templates.vector import NUMBERS


@formula(lambda x, slope: np.where(x > 0, x, x * slope), temporaries=2)
def leaky_relu(x: tk.View, *, slope: float = 0.01) -> tk.View:
    """`x` where it is positive, and `slope * x` elsewhere."""
    return tk.where(x > 0.0, x, x * slope)


@formula(lambda x, slope: np.where(x > 0, x, x * slope))
def prelu(x: tk.View, slope: tk.View) -> tk.View:
    """`leaky_relu` with a tensor of slopes."""
    return tk.where(x > 0.0, x, x * slope)


@formula(
    lambda x, alpha, scale, input_scale: (
        scale * np.where(x > 0, x, alpha * np.expm1(x * input_scale))
    ),
    example={"alpha": 1.7, "scale": 1.05, "input_scale": 0.5},
)
def elu(x: tk.View, *, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> tk.View:
    """`scale * x` where it is positive, and `scale * alpha * expm1(input_scale * x)` elsewhere."""
    return tk.where(x > 0.0, x, expm1(x * input_scale) * alpha) * scale


@formula(
    lambda x, beta, threshold: np.where(x * beta > threshold, x, np.logaddexp(x * beta, 0) / beta),
    temporaries=5,
    example={"beta": 2},
)
def softplus(x: tk.View, *, beta: float = 1, threshold: float = 20) -> tk.View:
    """`log(1 + e ** (beta * x)) / beta`, or `x` where `beta * x` is above `threshold`."""
    scaled = x * beta
    return tk.where(scaled > threshold, x, activations.softplus(scaled) / beta)


@formula(lambda x: -np.logaddexp(-x, 0), temporaries=5)
def log_sigmoid(x: tk.View) -> tk.View:
    """`log(sigmoid(x))`, without its underflow."""
    return -activations.softplus(-x)


@formula(lambda x, alpha, beta: np.clip(x * alpha + beta, 0, 1), temporaries=1)
def hardsigmoid(x: tk.View, *, alpha: float = 1 / 6, beta: float = 0.5) -> tk.View:
    """`clip(alpha * x + beta, 0, 1)`."""
    result: tk.View = tk.minimum(tk.relu(x * alpha + beta), 1.0)
    return result


@formula(lambda x: x * np.clip(x / 6 + 0.5, 0, 1), temporaries=2)
def hardswish(x: tk.View) -> tk.View:
    """`x * hardsigmoid(x)`."""
    return x * hardsigmoid(x)


@formula(
    lambda x, threshold, value: np.where(x <= threshold, value, x),
    dtypes=NUMBERS,
    temporaries=1,
    example={"threshold": 1, "value": 7},
)
def threshold(x: tk.View, *, threshold: float, value: float) -> tk.View:
    """`value` where `x` is at most `threshold`, and `x` elsewhere."""
    return tk.where(compare(tk.less_equal, x, threshold), value, x)
