"""Losses of each element, and their gradients. A gradient's `scale` is that of the reduction."""

import numpy as np

import opbase.tile as tk
from opbase.ops.formula import formula
from opbase.ops.math.transcendental import log1p

# PyTorch's floors, for a logarithm and for the gradient's denominator.
_LEAST_LOG, _LEAST_VARIANCE = -100.0, 1e-12


@formula(lambda x, target: np.square(x - target), temporaries=2)
def squared_error(x: tk.View, target: tk.View) -> tk.View:
    """`(x - target)²`."""
    error = x - target
    return error * error


@formula(lambda g, x, target, scale: 2 * scale * (x - target) * g, example={"scale": 0.1})
def squared_error_grad(
    grad_out: tk.View, x: tk.View, target: tk.View, *, scale: float = 1
) -> tk.View:
    """The gradient of `scale * squared_error(x, target)` for `x`."""
    return (x - target) * (2 * scale) * grad_out


@formula(
    lambda x, target, delta, scale: (
        scale
        * np.where(
            abs(x - target) < delta, (x - target) ** 2 / 2, delta * (abs(x - target) - delta / 2)
        )
    )
)
def huber(x: tk.View, target: tk.View, *, delta: float = 1, scale: float = 1) -> tk.View:
    """`scale` times half the squared error, which goes on straight from `delta`."""
    error = tk.absolute(x - target)
    return tk.where(error < delta, error * error * 0.5, (error - delta / 2) * delta) * scale


@formula(lambda g, x, target, delta, scale: scale * np.clip(x - target, -delta, delta) * g)
def huber_grad(
    grad_out: tk.View, x: tk.View, target: tk.View, *, delta: float = 1, scale: float = 1
) -> tk.View:
    """The gradient of `huber` for `x`."""
    result: tk.View = tk.minimum(tk.maximum(x - target, -delta), delta) * scale * grad_out
    return result


@formula(
    lambda p, t: (
        (t - 1) * np.maximum(np.log1p(-p), _LEAST_LOG) - t * np.maximum(np.log(p), _LEAST_LOG)
    ),
    temporaries=5,
)
def binary_cross_entropy(p: tk.View, target: tk.View) -> tk.View:
    """`-target * log(p) - (1 - target) * log(1 - p)`, with no logarithm below -100."""
    yes, no = (tk.maximum(each, _LEAST_LOG) for each in (tk.log(p), log1p(-p)))
    result: tk.View = (target - 1.0) * no - target * yes
    return result


@formula(lambda g, p, t, scale: scale * g * (p - t) / np.maximum((1 - p) * p, _LEAST_VARIANCE))
def binary_cross_entropy_grad(
    grad_out: tk.View, p: tk.View, target: tk.View, *, scale: float = 1
) -> tk.View:
    """The gradient of `scale * binary_cross_entropy(p, target)` for `p`."""
    result: tk.View = grad_out * (p - target) / tk.maximum((1.0 - p) * p, _LEAST_VARIANCE) * scale
    return result
