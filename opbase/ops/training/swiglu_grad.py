"""The gradient of SwiGLU."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.runtime.examples import Example
from opbase.runtime.operator import Operator
from opbase.runtime.registry import register_kernel


@register_kernel("swiglu_grad")
class SwigluGrad(Operator):
    """The gradient of `swiglu(x)` for `x`, whose last axis holds the gate and then the value."""

    ulps = 8

    def infer(self, grad_out: Layout, x: Layout) -> Layout:
        self.check_same_dtype(grad_out, x)
        if not (x.dtype.is_float and grad_out.ndim) or x.shape != _doubled(grad_out.shape):
            raise invalid_tensor(
                f"{self.name} needs floats of [..., D] and [..., 2·D], not "
                f"{list(grad_out.shape)} and {list(x.shape)} {x.dtype}"
            )
        return Layout.dense(x.shape, x.dtype)

    def streamed(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Sequence[Layout]:
        return [inputs[0]] * 5

    def compute(self, grad_out: tk.View, x: tk.View, grad_x: tk.View, **tiling: Any) -> None:
        half = grad_out.dims[-1]
        inputs, outputs = ([view[..., :half], view[..., half:]] for view in (x, grad_x))
        map_tiles(_gradients, [grad_out, *inputs], outputs, **tiling)

    def reference(self, grad_out: Array, x: Array) -> Array:
        gate, value = np.split(x, 2, axis=-1)
        opened = 1 / (1 + np.exp(-gate))
        slope = opened * (1 + gate * (1 - opened))
        return np.concatenate([grad_out * value * slope, grad_out * gate * opened], -1)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return map(_example, [(1,), (0, 8), (3, 131, 13), (5, 9001)])

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        shapes = {"small": (16, 512), "large": (4096, 3072), "ragged": (1021, 1023)}
        return {size: _example(shape) for size, shape in shapes.items()}


def _doubled(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], 2 * shape[-1])


def _example(shape: tuple[int, ...]) -> Example:
    return Example([shape, _doubled(shape)])
