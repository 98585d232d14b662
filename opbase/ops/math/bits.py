"""Operators on the bits of integers."""

import numpy as np

import opbase.tile as tk
from opbase.ops.elementwise import Elementwise
from opbase.ops.math.binary import Binary
from opbase.ops.templates.vector import NUMBERS
from opbase.runtime.operators.registry import register_kernel

INTEGERS = tuple(dtype for dtype in NUMBERS if not dtype.is_float)


class _Bitwise(Binary):
    dtypes = (*INTEGERS, tk.boolean)


@register_kernel("bitwise_and")
class BitwiseAnd(_Bitwise):
    """`a & b`."""

    instruction, function = tk.bitwise_and, np.bitwise_and


@register_kernel("bitwise_or")
class BitwiseOr(_Bitwise):
    """`a | b`."""

    instruction, function = tk.bitwise_or, np.bitwise_or


@register_kernel("bitwise_xor")
class BitwiseXor(_Bitwise):
    """`a ^ b`."""

    instruction, function = tk.bitwise_xor, np.bitwise_xor


@register_kernel("bitwise_not")
class BitwiseNot(Elementwise):
    """`~x`."""

    dtypes = _Bitwise.dtypes
    apply, reference = tk.bitwise_not, np.invert


@register_kernel("shift_left")
class ShiftLeft(Binary):
    """`a << b`."""

    dtypes = INTEGERS
    instruction, function = tk.shift_left, np.left_shift


@register_kernel("shift_right")
class ShiftRight(Binary):
    """`a >> b`, which keeps the sign."""

    dtypes = INTEGERS
    instruction, function = tk.shift_right, np.right_shift
