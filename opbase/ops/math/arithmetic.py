"""Arithmetic on two tensors, which broadcast, or on a tensor and the attribute `scalar`."""

import numpy as np

import opbase.tile as tk
from opbase.ops.math.binary import Binary
from opbase.ops.templates.vector import FLOATS
from opbase.runtime.operators.registry import register_kernel


@register_kernel("add")
class Add(Binary):
    """`a + b`."""

    instruction, function = tk.add, np.add


@register_kernel("sub")
class Sub(Binary):
    """`a - b`."""

    instruction, function = tk.sub, np.subtract


@register_kernel("mul")
class Mul(Binary):
    """`a * b`."""

    instruction, function = tk.mul, np.multiply


@register_kernel("div")
class Div(Binary):
    """`a / b`."""

    dtypes = FLOATS
    instruction, function = tk.div, np.divide


@register_kernel("maximum")
class Maximum(Binary):
    """The larger of `a` and `b`, or NaN if either is."""

    instruction, function = tk.maximum, np.maximum


@register_kernel("minimum")
class Minimum(Binary):
    """The smaller of `a` and `b`, or NaN if either is."""

    instruction, function = tk.minimum, np.minimum


@register_kernel("pow")
class Pow(Binary):
    """`a ** b`."""

    dtypes, temporaries = FLOATS, 3
    instruction, function = tk.power, np.power

    def apply(self, a: tk.View, b: tk.View | None = None) -> tk.View:
        return a * a if self.scalar == 2 else super().apply(a, b)
