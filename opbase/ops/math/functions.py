"""Functions of one tensor."""

from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.ops.elementwise import Elementwise
from opbase.ops.templates.vector import NUMBERS
from opbase.runtime.operators.registry import register_kernel


@register_kernel("abs")
class Abs(Elementwise):
    """`|x|`."""

    dtypes = NUMBERS
    apply, reference = tk.absolute, np.abs


@register_kernel("neg")
class Neg(Elementwise):
    """`-x`."""

    dtypes = NUMBERS
    apply, reference = tk.neg, np.negative


@register_kernel("floor")
class Floor(Elementwise):
    """The largest whole number that is not above `x`."""

    apply, reference = tk.floor, np.floor


@register_kernel("round")
class Round(Elementwise):
    """The nearest whole number; halves go to the even one."""

    apply, reference = tk.rint, np.rint


@register_kernel("exp")
class Exp(Elementwise):
    """`e ** x`."""

    apply, reference = tk.exp, np.exp


@register_kernel("log")
class Log(Elementwise):
    """The natural logarithm."""

    apply, reference = tk.log, np.log


@register_kernel("sqrt")
class Sqrt(Elementwise):
    """The square root."""

    apply, reference = tk.sqrt, np.sqrt


@register_kernel("sin")
class Sin(Elementwise):
    """The sine, of radians."""

    temporaries = 2
    apply, reference = tk.sin, np.sin


@register_kernel("cos")
class Cos(Elementwise):
    """The cosine, of radians."""

    temporaries = 2
    apply, reference = tk.cos, np.cos


@register_kernel("tanh")
class Tanh(Elementwise):
    """The hyperbolic tangent."""

    temporaries = 2
    apply, reference = tk.tanh, np.tanh


@register_kernel("rsqrt")
class Rsqrt(Elementwise):
    """`1 / sqrt(x)`."""

    apply = tk.rsqrt

    def reference(self, x: Array) -> Any:
        return np.reciprocal(np.sqrt(x))


@register_kernel("reciprocal")
class Reciprocal(Elementwise):
    """`1 / x`."""

    reference = np.reciprocal

    def apply(self, x: tk.View) -> tk.View:
        return 1.0 / x


@register_kernel("erf")
class Erf(Elementwise):
    """The error function."""

    temporaries = 2
    apply = tk.erf

    def reference(self, x: Array) -> Any:
        from scipy.special import erf

        return erf(x)
