"""Quantising activations to the microscaling (MX) formats."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, DTypeLike, as_dtype
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, ceil_div
from opbase.ops.blas.mx_matmul import BLOCK, ELEMENTS
from opbase.ops.nn.norms import Norm
from opbase.ops.rows import MAX, as_float32
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel
from opbase.tile.ir.errors import CubeLacksDtype

_EXPONENT_BITS = 0x7F800000  # of a float32
_LEAST = 2.0**-100  # stands for the largest element of a block of zeros


def to_mx(x: Array, dtype: DType, axis: int = -1) -> tuple[Array, Array]:
    """The elements before rounding, and the scale of each block along the axis."""
    most, places = float(dtype.finfo.max), np.arange(x.shape[axis])
    scale = _scale_for(np.maximum.reduceat(np.abs(x), places[::BLOCK], axis), dtype)
    return np.clip(x / scale.take(places // BLOCK, axis), -most, most), scale


def _scale_for(largest: Array, dtype: DType) -> Array:
    """The power of two that gives a block's largest element the top exponent of `dtype`."""
    exponents = np.frexp(np.maximum(largest, _LEAST))[1] - np.frexp(float(dtype.finfo.max))[1]
    return np.asarray(np.ldexp(1.0, exponents))


@register_kernel("dynamic_mx_quant")
class DynamicMxQuant(Norm):
    """`x / scale` as fp8 or fp4, saturated, and a float8_e8m0fnu `scale` for each 32 of a row.

    `scale = 2 ** (floor(log2(max(|block|))) - e)`, where e is the top exponent of `dtype`. The
    results are operands of `mx_matmul`, so the chip must have the MX formats.
    """

    in_place, parameters = False, 0

    def init(self, *, dtype: DTypeLike = "float8_e4m3fn") -> None:  # type: ignore[override]
        self.dtype = as_dtype(dtype)
        if self.dtype not in ELEMENTS:
            raise OpbaseError(f"{self.name} gives fp8 or fp4, not {self.dtype}")

    def infer(self, x: Layout) -> Sequence[Layout]:
        *rows, width = self.result(x).shape
        if self.dtype.is_packed and width % 2:
            raise invalid_tensor(f"rows of {self.dtype} have an even length, not {width}")
        scales = Layout.dense((*rows, ceil_div(width, BLOCK)), tk.e8m0)
        return Layout.dense(x.shape, self.dtype), scales

    def compute(self, x: tk.View, out: tk.View, scale: tk.View, **tiling: Any) -> None:
        if tk.chip().cube.scale_block != BLOCK:
            raise CubeLacksDtype(f"{tk.chip().name} does not have the MX formats")
        blocks, rest = divmod(x.dims[-1], BLOCK)
        for first, count, width in ((0, blocks, BLOCK), (blocks, 1, rest)):
            if count and width:
                columns = slice(first * BLOCK, first * BLOCK + count * width)
                views = [
                    each[..., columns].reshape(*x.dims[:-1], count, width) for each in (x, out)
                ]
                self._quantise([*views, scale[..., first : first + count, None]], tiling)

    def _quantise(self, views: list[tk.View], tiling: dict[str, Any]) -> None:
        """Each row of the views is one block."""
        most, of_one = float(self.dtype.finfo.max), float(_scale_for(np.ones(()), self.dtype))
        for rows, (x,), (out, scales) in self.plan(views, 1, tiling).each(1, as_float32):
            largest = tk.maximum(rows.fold(MAX, rows.map(tk.absolute, x)), _LEAST)
            power = tk.bitwise_and(tk.bitcast(largest, tk.i32), _EXPONENT_BITS)
            scale = tk.bitcast(power, tk.f32) * of_one
            rows.store_per_row(scale, scales)
            rows.store((rows.map(partial(_saturated, most=most), x, scale), out))

    def reference(self, x: Array) -> Sequence[Array]:
        return to_mx(x, self.dtype)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([(1, 1)])
        yield Example([(3, 7, 1031)], {"dtype": "float8_e5m2"})
        yield Example([(131, 330)], {"dtype": "float4_e2m1fn"})
        yield Example([np.zeros((2, 64), dtype.numpy)])


def _saturated(tile: tk.View, scale: tk.View, most: float) -> tk.View:
    levels: tk.View = tk.minimum(tk.maximum(tile / scale, -most), most)
    return levels
