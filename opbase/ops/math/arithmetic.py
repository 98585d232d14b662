"""Elementwise arithmetic."""

import numpy as np

import opbase.tile as tk
from opbase.ops.elementwise import Elementwise
from opbase.runtime.registry import register_kernel


@register_kernel("add")
class Add(Elementwise):
    """`a + b`."""

    arity = 2
    apply, reference = tk.add, np.add


@register_kernel("mul")
class Mul(Elementwise):
    """`a * b`."""

    arity = 2
    apply, reference = tk.mul, np.multiply


@register_kernel("exp")
class Exp(Elementwise):
    """`e ** x`."""

    apply, reference = tk.exp, np.exp
