"""Activation functions."""

from collections.abc import Iterable, Mapping
from math import pi, sqrt
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import SHORT_ROW_BYTES, Layout
from opbase.ops.elementwise import Elementwise, broadcast_shape
from opbase.ops.templates.boxes import along, map_tiles
from opbase.ops.templates.vector import GELU_ERROR, NUMBERS, VectorOperator
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, ROW_CASES, Example, extreme_array
from opbase.runtime.operators.registry import register_kernel

GELU_CUBIC = 0.044715
GELU_TANH_SCALE = sqrt(2 / pi)
# log(1 / Φ(x) - 1) / x in falling powers of x². These minimax fits leave GELU within 7e-8, and
# within 3e-5, which is enough for 16 bits but turns round beyond x² = 50.
_LOG_ODDS = (
    -3.61124702e-09, 2.66893457e-07, -7.93822931e-06, 0.000110480393, 6.62597323e-05,
    -0.0726685667, -1.59576843,
)  # fmt: skip
_SHORT_LOG_ODDS = (7.030e-04, -7.4011e-02, -1.595016)


def sigmoid(x: tk.View) -> tk.View:
    return 1.0 / (tk.exp(-x) + 1.0)


def silu(x: tk.View) -> tk.View:
    return x / (tk.exp(-x) + 1.0)


def softplus(x: tk.View) -> tk.View:
    """`log(1 + e ** x)`, which neither overflows nor loses a small `e ** x` beside the 1."""
    small = tk.exp(-tk.absolute(x))
    rounded = small + 1.0
    log1p = tk.where(tk.equal(rounded, 1.0), small, tk.log(rounded) * (small / (rounded - 1.0)))
    return tk.relu(x) + log1p


def logistic(x: Array) -> Any:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


@register_kernel("relu")
class Relu(Elementwise):
    """`max(x, 0)`."""

    dtypes = NUMBERS
    apply = tk.relu

    def reference(self, x: Array) -> Array:
        return np.where(x < 0, 0, x)


@register_kernel("sigmoid")
class Sigmoid(Elementwise):
    """`1 / (1 + e ** -x)`."""

    temporaries = 1
    apply, reference = staticmethod(sigmoid), staticmethod(logistic)


@register_kernel("silu")
class Silu(Elementwise):
    """`x * sigmoid(x)`."""

    temporaries = 2
    apply = staticmethod(silu)

    def reference(self, x: Array) -> Any:
        return x * logistic(x)


@register_kernel("mish")
class Mish(Elementwise):
    """`x * tanh(log(1 + e ** x))`."""

    temporaries = 6

    def apply(self, x: tk.View) -> tk.View:
        if not tk.chip().vector.has_registers:
            return x * tk.tanh(softplus(x))
        # As in Huawei's kernel: tanh(log(1 + t)) = (t² + 2t) / (t² + 2t + 2) for t = e ** x, and
        # for a positive x the same in powers of 1 / t.
        small = tk.exp(-tk.absolute(x))
        twice, square = small * 2.0, small * small
        below, above = square + twice, twice + 1.0
        return x * tk.where(x > 0.0, above / (above + square * 2.0), below / (below + 2.0))

    def reference(self, x: Array) -> Any:
        return x * np.tanh(np.logaddexp(x, 0))


@register_kernel("gelu")
class Gelu(Elementwise):
    """`x` times the normal distribution function of `x`. `approximate` is `none` or `tanh`."""

    temporaries = 3

    def init(self, *, approximate: str = "none") -> None:
        self.is_exact = self.choice("approximation", approximate, ("none", "tanh")) == "none"

    def widen(self, tile: tk.View) -> tk.View:
        return tile

    def apply(self, tile: tk.View) -> tk.View:
        x = tk.cast(tile, tk.f32)
        if self.is_exact:
            is_wide = tile.dtype is tk.f32
            first, *middle, last = _LOG_ODDS if is_wide else _SHORT_LOG_ODDS
            square = x * x if is_wide else tk.minimum(x * x, 50.0)
            odds = square * first
            for coefficient in middle:
                odds = (odds + coefficient) * square
            return x / (tk.exp((odds + last) * x) + 1.0)
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        return x / (tk.exp((x * x * x * GELU_CUBIC + x) * (-2 * GELU_TANH_SCALE)) + 1.0)

    def reference(self, x: Array) -> Any:
        if not self.is_exact:
            return 0.5 * x * (1 + np.tanh(GELU_TANH_SCALE * (x + GELU_CUBIC * x * x * x)))
        from scipy.special import ndtr

        return x * ndtr(x)

    def absolute_error(self, *inputs: Array) -> float:
        """That of the fit. Only float32 tensors arrive as float64."""
        return self.is_exact * (GELU_ERROR if inputs[0].dtype == np.float64 else 3e-5)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        tail = Example([np.linspace(-7, -3, 101).astype(dtype.numpy)])
        for example in (*super().examples(rng, dtype), tail):
            yield from (example, example._replace(attrs={"approximate": "tanh"}))


@register_kernel("swiglu")
class SwiGlu(VectorOperator):
    """`silu(gate) * up`. One input holds the gate and then `up`, in its halves along `axis`."""

    fetches_tiling = True
    temporaries = 3

    def init(self, *, axis: int = -1) -> None:
        self.axis = axis

    def infer(self, gate: Layout, up: Layout | None = None) -> Layout:
        if up is not None:
            return Layout.dense(broadcast_shape(self.name, [gate, up]), self.input_dtype(gate, up))
        axis, shape = self.axis_of(self.axis, gate.ndim), list(gate.shape)
        if shape[axis] % 2:
            raise invalid_tensor(f"swiglu cannot halve axis {axis} of {shape}; its size is odd")
        shape[axis] //= 2
        return Layout.dense(tuple(shape), self.input_dtype(gate))

    def streamed(self, inputs: Any, outputs: Any) -> list[Layout]:
        return [outputs[0]] * 3

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        *inputs, out = operands
        if len(inputs) == 1:
            axis, half = self.axis % out.ndim, out.dims[self.axis]
            inputs = [along(inputs[0], axis, start, half) for start in (0, half)]
        # Measured, Huawei's SwiGLU copies each half of a row by itself, however short.
        is_measured = self.name == "swiglu" and len(operands) == 2 and tk.chip().is_split
        packed_under = 0 if is_measured else SHORT_ROW_BYTES
        map_tiles(self._widened, inputs, [out], packed_under=packed_under, **tiling)

    def _widened(self, gate: tk.View, up: tk.View) -> tk.View:
        return self.gated(tk.cast(gate, tk.f32), tk.cast(up, tk.f32))

    def gated(self, gate: tk.View, up: tk.View) -> tk.View:
        return silu(gate) * up

    def reference(self, gate: Array, up: Array | None = None) -> Any:
        gate, up = np.split(gate, 2, self.axis) if up is None else (gate, up)
        return self.gated_reference(gate, up)

    def gated_reference(self, gate: Array, up: Array) -> Any:
        return gate * logistic(gate) * up

    def reduction_length(self, *inputs: Array) -> int:
        return 1

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([extreme_array(rng, (23, 37), dtype), (23, 37)])
        for shape, axis in ROW_CASES:
            doubled = [size * (1 + (n == axis % len(shape))) for n, size in enumerate(shape)]
            yield Example([tuple(doubled)], {"axis": axis})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        shapes = BENCHMARK_SHAPES.items()
        return {label: Example([(*shape[:-1], 2 * shape[-1])]) for label, shape in shapes}
