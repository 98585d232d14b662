"""Fourier transforms over the last axis. A complex number is a trailing pair of floats."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, ClassVar

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.blas.template import ulps_of_long_sums
from opbase.ops.fft.passes import transform
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Operator, Tiling
from opbase.runtime.operators.registry import register_kernel

# From this many transforms on, they lie side by side, as the columns of one matmul.
_LEAST_COLUMNS = 32
_LARGEST_RADIX = 1024


class Fourier(Operator):
    sign: ClassVar[int] = -1
    pair: ClassVar[Shape] = (2,)  # the trailing axes of one input number

    def infer(self, x: Layout) -> Layout:
        leading = x.ndim - len(self.pair)
        if leading < 1 or x.shape[leading:] != self.pair or not x.shape[leading - 1]:
            wanted = "[..., n, 2] (use rfft for real numbers)" if self.pair else "[..., n]"
            raise invalid_tensor(f"{self.name} needs {wanted} with n > 0, not {list(x.shape)}")
        if not x.dtype.is_float:
            raise invalid_tensor(f"{self.name} takes floats, not {x.dtype}; add a cast")
        *batch, n = x.shape[:leading]
        return Layout.dense((*batch, n if self.pair else n // 2 + 1, 2), x.dtype)

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        radix = given.get("radix", 128 if "float32" in chip.cube.depth else 16)
        if type(radix) is not int or not 2 <= radix <= _LARGEST_RADIX:
            raise OpbaseError(
                f"tiling radix: {radix!r} must be a whole number from 2 to {_LARGEST_RADIX}"
            )
        return {**given, "radix": radix}

    def tiling_space(self, chip: Chip, inputs: Sequence[Layout]) -> Mapping[str, Sequence[Any]]:
        return {"radix": [16, 32, 64, 128, 256]}

    def compute(self, x: tk.View, out: tk.View, *, radix: int = 128) -> None:
        count, n = prod(out.dims[:-2]), x.dims[out.ndim - 2]
        inner = count if count >= _LEAST_COLUMNS else 1
        source = x.reshape(count // inner, inner, n, prod(self.pair)).permute(3, 0, 2, 1)
        target = out.reshape(count // inner, inner, -1, 2).permute(3, 0, 2, 1)
        transform(source, target, self.sign, 1 / n if self.sign > 0 else 1, radix)

    def ulps_in(self, dtype: DType) -> float:
        return ulps_of_long_sums(dtype)

    def unspecified(self, expected: Array, *inputs: Array) -> Array:
        """Where an infinity turns into NaN depends on the order of the sums."""
        return np.asarray(~np.isfinite(expected).all((-2, -1), keepdims=True))

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        shapes = [(1,), (0, 8), (3, 2), (67, 31), (2, 3, 360), (37, 256), (2, 1031)]
        return [Example([(*shape, *cls.pair)]) for shape in shapes]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        shapes = {"small": (4, 64), "large": (1024, 4096), "ragged": (131, 1000)}
        return {label: Example([(*shape, *cls.pair)]) for label, shape in shapes.items()}


@register_kernel("fft")
class Fft(Fourier):
    """The discrete Fourier transform of `x[..., n, 2]`, for any n, computed in float32."""

    def reference(self, x: Array) -> Array:
        return _as_pairs(np.fft.fft(_as_complex(x)))


@register_kernel("ifft")
class Ifft(Fourier):
    """The inverse of `fft`, which divides by n."""

    sign = 1

    def reference(self, x: Array) -> Array:
        return _as_pairs(np.fft.ifft(_as_complex(x)))


@register_kernel("rfft")
class Rfft(Fourier):
    """The first `n // 2 + 1` terms of the transform of real `x[..., n]`, as pairs."""

    pair = ()

    def reference(self, x: Array) -> Array:
        return _as_pairs(np.fft.rfft(x))


def _as_complex(pairs: Array) -> Array:
    return np.asarray(pairs[..., 0] + 1j * pairs[..., 1])


def _as_pairs(values: Array) -> Array:
    return np.stack([values.real, values.imag], -1)
