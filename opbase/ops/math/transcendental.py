"""Functions that the vector unit builds from `exp`, `log`, `sqrt` and polynomials."""

from collections.abc import Callable, Sequence
from importlib import import_module
from math import factorial, inf, pi, sqrt
from math import log as ln
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.ops.formula import formula
from opbase.ops.math.signs import copysign, signbit

# From here on, float32 cannot tell x² + 1 from x².
_LARGE = 1e4
# log(erfc(x) e^x² / t) in rising powers of t = 1 / (1 + x / 2): a least-squares fit up to x = 10.
_ERFC = (
    -1.26544317,
    0.998557008,
    0.387064666,
    0.0338053738,
    -0.000368538268,
    -0.0691560779,
    -0.719950407,
    1.18253787,
    -0.695285428,
    0.148238835,
)


def polynomial(x: tk.View, coefficients: Sequence[float]) -> tk.View:
    """Horner's rule. The coefficients start with the constant term."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


@formula(np.expm1)
def expm1(x: tk.View) -> tk.View:
    """`e ** x - 1`, also for small `x`."""
    series = x * polynomial(x, [1 / factorial(n) for n in range(1, 9)])
    return tk.where(tk.absolute(x) < 0.5, series, tk.exp(x) - 1.0)


@formula(np.log1p)
def log1p(x: tk.View) -> tk.View:
    """`log(1 + x)`, also for small `x`."""
    rounded = x + 1.0
    corrected = tk.log(rounded) * (x / (rounded - 1.0))
    return tk.where(tk.equal(rounded, 1.0) | tk.equal(x, inf), x, corrected)


@formula(np.exp2)
def exp2(x: tk.View) -> tk.View:
    """`2 ** x`."""
    return tk.power(2.0, x)


@formula(np.log2, temporaries=1)
def log2(x: tk.View) -> tk.View:
    """The logarithm to base 2. That of a power of 2 is exact."""
    return _logarithm(x, 2.0)


@formula(np.log10, temporaries=1)
def log10(x: tk.View) -> tk.View:
    """The logarithm to base 10. That of a power of 10 is exact."""
    return _logarithm(x, 10.0)


def _logarithm(x: tk.View, base: float) -> tk.View:
    """Callers round it down to count digits or bits, so 2.9999998 for 3 would be off by one."""
    estimate = tk.log(x) / ln(base)
    whole = tk.rint(estimate)
    return tk.where(tk.equal(tk.power(base, whole), x), whole, estimate)


@formula(np.tan)
def tan(x: tk.View) -> tk.View:
    """The tangent, of radians."""
    return tk.sin(x) / tk.cos(x)


@formula(np.cosh)
def cosh(x: tk.View) -> tk.View:
    """The hyperbolic cosine."""
    root = tk.exp(tk.absolute(x) * 0.5)  # e ** x overflows before half of it does
    return root * 0.5 * root + 0.5 / (root * root)


@formula(np.sinh)
def sinh(x: tk.View) -> tk.View:
    """The hyperbolic sine."""
    return tk.tanh(x) * cosh(x)


@formula(np.arctan, temporaries=4)
def atan(x: tk.View) -> tk.View:
    """The inverse tangent."""
    is_steep = tk.absolute(x) > 1.0
    t = tk.where(is_steep, 1.0 / x, x)
    for _ in range(2):  # atan(t) = 2 atan(t / (1 + sqrt(1 + t²)))
        t = t / (tk.sqrt(t * t + 1.0) + 1.0)
    angle = t * polynomial(t * t, [4 * (-1) ** n / (2 * n + 1) for n in range(6)])
    return tk.where(is_steep, tk.where(x < 0.0, -pi / 2 - angle, pi / 2 - angle), angle)


@formula(np.arctan2, temporaries=6)
def atan2(y: tk.View, x: tk.View) -> tk.View:
    """The angle of the point (`x`, `y`)."""
    rise, run = tk.absolute(y), tk.absolute(x)
    # 0 / 0 counts as flat, and ∞ / ∞ as diagonal.
    slope = tk.where(tk.equal(rise, run), tk.cast(rise > 0.0, tk.f32), rise / run)
    angle = atan(slope)
    return copysign(tk.where(signbit(x), pi - angle, angle), y)


@formula(np.arcsin, temporaries=4)
def asin(x: tk.View) -> tk.View:
    """The inverse sine."""
    return atan(x / tk.sqrt((1.0 - x) * (x + 1.0)))


@formula(np.arccos, temporaries=4)
def acos(x: tk.View) -> tk.View:
    """The inverse cosine."""
    return atan(tk.sqrt((1.0 - x) / (x + 1.0))) * 2.0


@formula(np.arcsinh, temporaries=5)
def asinh(x: tk.View) -> tk.View:
    """The inverse hyperbolic sine."""
    size, square = tk.absolute(x), x * x
    near = log1p(size + square / (tk.sqrt(square + 1.0) + 1.0))
    return copysign(tk.where(size > _LARGE, tk.log(size) + ln(2), near), x)


@formula(np.arccosh, temporaries=4)
def acosh(x: tk.View) -> tk.View:
    """The inverse hyperbolic cosine."""
    above = x - 1.0
    near = log1p(above + tk.sqrt(above) * tk.sqrt(x + 1.0))
    return tk.where(x > _LARGE, tk.log(x) + ln(2), near)


@formula(np.arctanh, temporaries=4)
def atanh(x: tk.View) -> tk.View:
    """The inverse hyperbolic tangent."""
    size = tk.absolute(x)
    return copysign(log1p(size * 2.0 / (1.0 - size)) * 0.5, x)


@formula(np.hypot, temporaries=4)
def hypot(a: tk.View, b: tk.View) -> tk.View:
    """`sqrt(a² + b²)`, without overflow in the squares."""
    a, b = tk.absolute(a), tk.absolute(b)
    larger = tk.maximum(a, b)
    ratio = tk.where(tk.equal(a, b), 1.0, tk.minimum(a, b) / larger)
    return tk.where(tk.equal(a, inf) | tk.equal(b, inf), inf, larger * tk.sqrt(ratio * ratio + 1.0))


@formula(np.logaddexp, temporaries=4)
def logaddexp(a: tk.View, b: tk.View) -> tk.View:
    """`log(e ** a + e ** b)`, without overflow."""
    gap = tk.where(tk.equal(a, b), 0.0, tk.absolute(a - b))
    result: tk.View = tk.maximum(a, b) + log1p(tk.exp(-gap))
    return result


def _special(name: str) -> Callable[[Array], Any]:
    """SciPy is slow to load, so only a reference that runs asks for it."""
    return lambda x: getattr(import_module("scipy.special"), name)(x)


def _log_erfc(size: tk.View) -> tuple[tk.View, tk.View]:
    """`log(erfc(x)) + x²` as `log(t) + p`, for x ≥ 0. It gives t and p."""
    t = 1.0 / (size * 0.5 + 1.0)
    return t, polynomial(t, _ERFC)


@formula(_special("erfc"), temporaries=4, ulps=32)
def erfc(x: tk.View) -> tk.View:
    """`1 - erf(x)`, also where that is tiny."""
    t, fit = _log_erfc(tk.absolute(x))
    tail = t * tk.exp(fit - x * x)
    return tk.where(x < 0.0, 2.0 - tail, tail)


@formula(_special("erfinv"), temporaries=8, ulps=32)
def erfinv(x: tk.View) -> tk.View:
    """The inverse of `erf`."""
    size = tk.absolute(x)
    rest = log1p(-size)
    y = tk.sqrt(-(rest + log1p(size))) * 0.9
    for _ in tk.loop(3):  # Newton's method: on erf near 0, and on log(erfc) in the tail
        t, fit = _log_erfc(y)
        near = (size - tk.erf(y)) * tk.exp(y * y)
        far = (tk.log(t) + fit - y * y - rest) * t * tk.exp(fit)
        y += tk.where(size < 0.5, near, far) * (sqrt(pi) / 2)
    return copysign(tk.where(tk.equal(size, 1.0), inf, y), x)
