"""Signs, rounding in one direction, and tests for special values."""

from math import inf

import numpy as np

import opbase.tile as tk
from opbase.ops.formula import formula
from opbase.ops.templates.vector import NUMBERS


@formula(
    lambda x, nan=np.nan: np.where(np.isnan(x), nan, np.sign(x)), dtypes=NUMBERS, temporaries=1
)
def sign(x: tk.View, *, nan: float = np.nan) -> tk.View:
    """1, 0 or -1, and `nan` for NaN."""
    if not x.dtype.is_float:
        result: tk.View = tk.minimum(x if x.dtype is tk.u32 else tk.maximum(x, -1), 1)
        return result
    return tk.where(x > 0.0, 1.0, tk.where(x < 0.0, -1.0, tk.where(tk.equal(x, x), x, nan)))


@formula(lambda x: np.signbit(x) & ~np.isnan(x), result=tk.boolean, temporaries=1)
def signbit(x: tk.View) -> tk.View:
    """Whether `x` is negative or -0, as bool."""
    return (x < 0.0) | (1.0 / x < 0.0)


@formula(lambda a, b: np.copysign(a, np.where(np.isnan(b), 1, b)))
def copysign(a: tk.View, b: tk.View) -> tk.View:
    """The size of `a` with the sign of `b`."""
    size = tk.absolute(a)
    return tk.where(signbit(b), -size, size)


@formula(np.ceil, temporaries=0)
def ceil(x: tk.View) -> tk.View:
    """The smallest whole number that is not below `x`."""
    return -tk.floor(-x)


@formula(np.trunc, temporaries=0)
def trunc(x: tk.View) -> tk.View:
    """`x` without its fraction."""
    return tk.where(x < 0.0, ceil(x), tk.floor(x))


@formula(np.isinf, result=tk.boolean, temporaries=0)
def is_inf(x: tk.View) -> tk.View:
    """Whether `x` is infinite, as bool."""
    return tk.equal(tk.absolute(x), inf)


@formula(np.isfinite, result=tk.boolean, temporaries=0)
def is_finite(x: tk.View) -> tk.View:
    """Whether `x` is neither infinite nor NaN, as bool."""
    return tk.absolute(x) < inf


@formula(np.nan_to_num, example={"nan": 1, "posinf": 9, "neginf": -9})
def nan_to_num(x: tk.View, *, nan: float = 0, posinf: float, neginf: float) -> tk.View:
    """`x`, with these numbers for NaN and the infinities."""
    finite = tk.where(tk.equal(x, inf), posinf, tk.where(tk.equal(x, -inf), neginf, x))
    return tk.where(tk.equal(x, x), finite, nan)
