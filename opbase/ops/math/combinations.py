"""Sums of scaled terms, as optimisers use them."""

import numpy as np

import opbase.tile as tk
from opbase.ops.formula import formula
from opbase.ops.templates.vector import NUMBERS


@formula(
    lambda a, b, alpha: a + b * alpha,
    dtypes=NUMBERS,
    temporaries=2,
    example={"alpha": 3},
    varying=["alpha"],
)
def axpy(a: tk.View, b: tk.View, *, alpha: float) -> tk.View:
    """`a + alpha * b`."""
    return a + b * alpha


@formula(
    lambda a, b, c, value: a + value * b * c,
    dtypes=NUMBERS,
    example={"value": 3},
    varying=["value"],
)
def addcmul(a: tk.View, b: tk.View, c: tk.View, *, value: float = 1) -> tk.View:
    """`a + value * b * c`."""
    return a + b * value * c


@formula(lambda a, b, c, value: a + value * b / c, example={"value": -0.3}, varying=["value"])
def addcdiv(a: tk.View, b: tk.View, c: tk.View, *, value: float = 1) -> tk.View:
    """`a + value * b / c`."""
    return a + b * value / c


@formula(
    lambda a, b, weight: np.where(
        abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight)
    ),
    example={"weight": 0.1},
)
def lerp(a: tk.View, b: tk.View, *, weight: float) -> tk.View:
    """`a + weight * (b - a)`, measured from the nearer end."""
    return a + (b - a) * weight if abs(weight) < 0.5 else b - (b - a) * (1 - weight)


@formula(lambda a, b, w: np.where(abs(w) < 0.5, a + w * (b - a), b - (b - a) * (1 - w)))
def lerp_by(a: tk.View, b: tk.View, weight: tk.View) -> tk.View:
    """`lerp` with a tensor of weights."""
    gap = b - a
    return tk.where(tk.absolute(weight) < 0.5, a + gap * weight, b - gap * (1.0 - weight))
