"""Library routines of the vector unit, which compilers call and the tile language does not name.

Each costs the instructions that it is usually built from, and is exact to its type.
"""

from opbase.tile.language.rows import Reduction
from opbase.tile.language.vector import Elementwise, polynomial

_SELECTED = " basic select"
_ARCTANGENT = "basic div" + polynomial(8) + _SELECTED
_LOG1P = "basic exp basic div basic" + _SELECTED
_WITHOUT_NAN = "basic" + " basic basic select" * 2  # each operand is tested, and replaced
_ON_ONE = {
    "exp2": "basic exp",
    "log2": "exp basic",
    "log10": "exp basic",
    "log1p": _LOG1P,
    "expm1": "exp basic" + polynomial(3) + _SELECTED,
    "ceil": "cast",
    "trunc": "cast",
    "round": "cast",
    "tan": "basic cast" + polynomial(8) + " div",
    "atan": _ARCTANGENT,
    "asin": "basic basic exp div " + _ARCTANGENT,
    "acos": "basic basic exp div basic " + _ARCTANGENT,
    "sinh": "exp div basic basic",
    "cosh": "exp div basic basic",
    "asinh": "basic basic exp basic " + _LOG1P,
    "acosh": "basic basic exp basic exp",
    "atanh": "basic basic div exp basic",
    "cbrt": "basic exp basic exp" + _SELECTED,
    "erfc": "basic basic" + polynomial(8) + " div exp basic",
    "erfinv": "basic exp exp" + polynomial(9),
    "lgamma": "exp div" + polynomial(8) + _SELECTED,
    "tgamma": "exp div exp" + polynomial(8) + _SELECTED,
}
_ON_TWO = {
    "fmax": _WITHOUT_NAN,
    "fmin": _WITHOUT_NAN,
    "fmod": "div cast basic basic",
    "copysign": "basic basic basic",
    "hypot": "basic basic basic exp",
    "atan2": "div " + _ARCTANGENT + _SELECTED,
}

ROUTINES = {
    **{name: Elementwise(name, 1, passes, "f") for name, passes in _ON_ONE.items()},
    **{name: Elementwise(name, 2, passes, "f") for name, passes in _ON_TWO.items()},
    # As in C, these round the quotient towards zero.
    **{name: Elementwise(name, 2, "scalar", "i") for name in ("trunc_div", "trunc_rem")},
}
# These leave out NaN, as fmax and fmin do.
reduce_fmax, reduce_fmin = Reduction("reduce_fmax"), Reduction("reduce_fmin")
