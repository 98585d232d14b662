"""Arithmetic on two tensors, which broadcast, or on a tensor and the attribute `scalar`."""

from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.ops.math.binary import Binary, as_tiles
from opbase.ops.templates.ordering import compare
from opbase.ops.templates.vector import FLOATS
from opbase.runtime.operators.registry import register_kernel


@register_kernel("add")
class Add(Binary):
    """`a + b`."""

    instruction, function = tk.add, np.add
    is_arithmetic = True


@register_kernel("sub")
class Sub(Binary):
    """`a - b`."""

    instruction, function = tk.sub, np.subtract
    is_arithmetic = True


@register_kernel("mul")
class Mul(Binary):
    """`a * b`."""

    instruction, function = tk.mul, np.multiply
    is_arithmetic = True


@register_kernel("div")
class Div(Binary):
    """`a / b`."""

    dtypes = FLOATS
    instruction, function = tk.div, np.divide
    is_arithmetic = True


@register_kernel("maximum")
class Maximum(Binary):
    """The larger of `a` and `b`, or NaN if either is."""

    instruction, function = tk.maximum, np.maximum


@register_kernel("minimum")
class Minimum(Binary):
    """The smaller of `a` and `b`, or NaN if either is."""

    instruction, function = tk.minimum, np.minimum


def _power(a: Any, b: Any) -> tk.View:
    like = a if isinstance(a, tk.View) else b
    if like.dtype.is_float:
        return tk.power(a, b)
    # By squaring, with one step for each bit of the exponent.
    bits = 8 * like.dtype.itemsize if isinstance(b, tk.View) else abs(int(b)).bit_length()
    base, exponent = as_tiles(a, b)
    square = base | (exponent & 0)  # in the shape of the result
    result = (square & 0) + 1
    for bit in tk.loop(bits):
        tk.where(tk.equal((exponent >> bit) & 1, 1), result * square, result, out=result)
        tk.mul(square, square, out=square)
    return tk.where(compare(tk.less, exponent, 0) & tk.not_equal(tk.absolute(base), 1), 0, result)


def _power_reference(a: Array, b: Array) -> Any:
    if a.dtype.kind not in "iu":
        return np.power(a, b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


@register_kernel("pow")
class Pow(Binary):
    """`a ** b`. An integer to a negative power is 0, unless it is 1 or -1."""

    temporaries = 3
    instruction, function = _power, _power_reference

    def apply(self, a: tk.View, b: tk.View | None = None) -> tk.View:
        if self.scalar_first or self.scalar not in (2, 3):
            return super().apply(a, b)
        return a * a if self.scalar == 2 else a * a * a
