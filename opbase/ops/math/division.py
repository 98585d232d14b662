"""Division with a whole quotient, and its remainder. Integers are exact."""

from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.core.errors import invalid_tensor
from opbase.ops.math.binary import Binary, as_tiles
from opbase.ops.math.signs import copysign, trunc
from opbase.runtime.operators.registry import register_kernel

# A round of float division takes about 22 bits off the quotient.
_ROUNDS, _LARGEST_QUOTIENT = 3, 1e19
_LARGEST = 1e34  # or its split overflows
_SPLITTER = 2.0**12 + 1


def _halves(x: tk.View) -> tuple[tk.View, tk.View]:
    """Veltkamp's split, into two parts whose products are exact."""
    scaled = x * _SPLITTER
    high = scaled - (scaled - x)
    return high, x - high


def _float_fmod(a: tk.View, b: tk.View) -> tk.View:
    size = tk.absolute(b)
    rest, (b_high, b_low) = tk.maximum(tk.absolute(a), tk.minimum(size, 0.0)), _halves(size)
    for _ in tk.loop(_ROUNDS):
        # Dekker's product: whole * size = rounded + error, exactly.
        whole = trunc(rest / size)
        rounded, (high, low) = whole * size, _halves(whole)
        error = ((high * b_high - rounded) + high * b_low + low * b_high) + low * b_low
        tk.where(tk.equal(whole, 0.0), rest, (rest - rounded) - error, out=rest)
    return copysign(tk.where(rest < 0.0, rest + size, rest), a)


def _signs_differ(rest: tk.View, other: tk.View) -> tk.View:
    return tk.not_equal(rest, 0) & ((rest < 0) ^ (other < 0))


def _fmod(*operands: Any) -> tk.View:
    a, b = as_tiles(*operands)
    if a.dtype.is_float:
        return _float_fmod(a, b)
    rest = tk.remainder(a, b)
    return tk.where(_signs_differ(rest, a), rest - b, rest)


def _remainder(*operands: Any) -> tk.View:
    a, b = as_tiles(*operands)
    if not a.dtype.is_float:
        return tk.remainder(a, b)
    rest = _float_fmod(a, b)
    return tk.where(_signs_differ(rest, b), rest + b, rest)


def _floor_divide(*operands: Any) -> tk.View:
    a, b = as_tiles(*operands)
    if not a.dtype.is_float:
        return tk.floor_divide(a, b)
    rest = _float_fmod(a, b)
    whole = tk.rint((a - rest) / b) - tk.cast(_signs_differ(rest, b), tk.f32)
    return tk.where(tk.equal(b, 0.0), a / b, whole)


def _trunc_divide(*operands: Any) -> tk.View:
    a, b = as_tiles(*operands)
    if a.dtype.is_float:
        return trunc(a / b)
    whole = tk.floor_divide(a, b)
    return whole + tk.cast(_signs_differ(a - whole * b, a), a.dtype)


def _truncated(a: Array, b: Array) -> Any:
    return (
        np.trunc(a / b) if a.dtype.kind == "f" else a // b + ((a % b != 0) & ((a < 0) != (b < 0)))
    )


class _Division(Binary):
    """Dividing an integer by zero is an error, and so are floats too large for the method."""

    temporaries = 10

    def check_values(self, *inputs: Array) -> None:
        a, b = inputs[0], inputs[1] if inputs[1:] else None
        dividend, divisor = self.operands(a, b, self.scalar)
        if a.dtype.kind in "iu" and a.size and not np.all(divisor):
            raise invalid_tensor("an integer is divided by zero")
        if a.dtype.kind not in "iu" and self.name != "trunc_divide":
            top, bottom = (np.abs(np.asarray(each, float)) for each in (dividend, divisor))
            is_large = (top > _LARGEST) | (top > bottom * _LARGEST_QUOTIENT)
            if (is_large & (top >= bottom) & (bottom > 0) & np.isfinite(top)).any():
                raise invalid_tensor(
                    f"it is exact for values up to {_LARGEST:g} and quotients up to "
                    f"{_LARGEST_QUOTIENT:g}, and these are larger"
                )

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: Any) -> Any:
        for example in super().examples(rng, dtype):
            arrays = example.arrays(rng, dtype)
            yield example._replace(inputs=[np.where(x == 0, x.dtype.type(1), x) for x in arrays])


@register_kernel("floor_divide")
class FloorDivide(_Division):
    """`a // b`, which rounds down."""

    instruction, function = _floor_divide, np.floor_divide


@register_kernel("trunc_divide")
class TruncDivide(_Division):
    """`a / b`, rounded towards zero."""

    instruction, function = _trunc_divide, _truncated


@register_kernel("remainder")
class Remainder(_Division):
    """`a % b`, which has the sign of `b`."""

    instruction, function = _remainder, np.remainder


@register_kernel("fmod")
class Fmod(_Division):
    """What is left of `a` after `trunc_divide`, which has the sign of `a`."""

    instruction, function = _fmod, np.fmod
