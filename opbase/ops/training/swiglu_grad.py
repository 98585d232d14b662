"""The gradient of SwiGLU."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.templates.boxes import along, map_tiles
from opbase.ops.templates.reordering import reordered
from opbase.ops.templates.transfers import is_short_row
from opbase.ops.templates.vector import VectorOperator
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel


@register_kernel("swiglu_grad")
class SwigluGrad(VectorOperator):
    """The gradient of `swiglu(x)` for `x`, whose last axis holds the gate and then the value."""

    fetches_tiling = True
    temporaries = 6
    ulps = 8

    def infer(self, grad_out: Layout, x: Layout) -> Layout:
        self.input_dtype(grad_out, x)
        if not grad_out.ndim or x.shape != _doubled(grad_out.shape):
            raise invalid_tensor(
                f"{self.name} needs [..., D] and [..., 2·D], not "
                f"{list(grad_out.shape)} and {list(x.shape)}"
            )
        return Layout.dense(x.shape, x.dtype)

    def streamed(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Sequence[Layout]:
        return [inputs[0]] * 5

    def compute(self, grad_out: tk.View, x: tk.View, grad_x: tk.View, **tiling: Any) -> None:
        half = grad_out.dims[-1]
        # Short halves would be written one by one, so their axis goes first.
        is_short = half == 1 or is_short_row(half, x.dtype)
        order = [x.ndim - 1, *range(x.ndim - 1)] if is_short else [*range(x.ndim)]
        with reordered([grad_out, x], [grad_x], order, tiling["cores"]) as (grad, *wholes):
            axis = order.index(x.ndim - 1)
            inputs, outputs = ([along(v, axis, n, half) for n in (0, half)] for v in wholes)
            map_tiles(_gradients, [grad, *inputs], outputs, **tiling)

    def reference(self, grad_out: Array, x: Array) -> Array:
        gate, value = np.split(x, 2, axis=-1)
        sigma = 1 / (1 + np.exp(-gate))
        slope = sigma * (1 + gate * (1 - sigma))
        return np.concatenate([grad_out * value * slope, grad_out * gate * sigma], -1)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return map(_example, [(1,), (0, 8), (3, 131, 13), (5, 9001)])

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        shapes = {"small": (16, 512), "large": (4096, 3072), "ragged": (1021, 1023)}
        return {size: _example(shape) for size, shape in shapes.items()}


def _gradients(*tiles: tk.View) -> tuple[tk.View, tk.View]:
    grad, gate, value = (tk.cast(tile, tk.f32) for tile in tiles)
    sigma = 1.0 / (tk.exp(-gate) + 1.0)
    swish = gate * sigma
    return grad * value * (sigma + swish * (1.0 - sigma)), grad * swish


def _doubled(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], 2 * shape[-1])


def _example(shape: tuple[int, ...]) -> Example:
    return Example([shape, _doubled(shape)])
