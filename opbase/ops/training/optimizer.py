"""Adding up gradients, and the AdamW step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.elementwise import Elementwise
from opbase.runtime.examples import Example, random_array
from opbase.runtime.operator import Operator
from opbase.runtime.registry import register_kernel

_BENCHMARK_SHAPES = {"small": (4096,), "large": (4096, 4096), "ragged": (1021, 1023)}


@register_kernel("accumulate_grad")
class AccumulateGrad(Elementwise):
    """`total + grad`, where `total` is float32 and `grad` is of any float dtype."""

    arity = 2

    def output_dtype(self, *inputs: Layout) -> DType:
        total, grad = inputs
        if total.dtype is not tk.f32 or not grad.dtype.is_float:
            raise invalid_tensor(
                f"{self.name} adds floats to a float32 total, not {grad.dtype} to {total.dtype}"
            )
        return tk.f32

    def apply(self, total: tk.View, grad: tk.View) -> tk.View:
        return total + tk.cast(grad, tk.f32)

    def reference(self, total: Array, grad: Array) -> Array:
        result: Array = total + grad
        return result

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [Example([random_array(rng, s, tk.f32), s]) for s in ((1,), (0, 3), (131, 1001))]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        shapes = _BENCHMARK_SHAPES.items()
        return {size: Example([np.ones(shape, np.float32), shape]) for size, shape in shapes}


@register_kernel("adamw")
class AdamW(Operator):
    """One step of PyTorch's AdamW: the new parameters and the two new moments."""

    in_place = True
    ulps = 8

    def init(
        self,
        *,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        step: int = 1,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas) or step < 1:
            raise OpbaseError(
                f"adamw needs two betas in [0, 1) and a step from 1, not {betas} and {step}"
            )
        self.lr, self.betas, self.eps, self.decay = lr, betas, eps, 1 - lr * weight_decay
        self.corrections = [1 - beta**step for beta in betas]

    def infer(self, param: Layout, grad: Layout, mean: Layout, square: Layout) -> list[Layout]:
        inputs = (param, grad, mean, square)
        if any(each.shape != param.shape or not each.dtype.is_float for each in inputs):
            given = ", ".join(f"{list(each.shape)} {each.dtype}" for each in inputs)
            raise invalid_tensor(f"adamw needs four float tensors of one shape, not {given}")
        return [Layout.dense(each.shape, each.dtype) for each in (param, mean, square)]

    def tiling_space(self, chip: Chip, inputs: Sequence[Layout]) -> Mapping[str, Sequence[Any]]:
        return {"tile": [512, 1024, 2048], "buffers": [1, 2]}

    def compute(
        self, *operands: tk.View, tile: int = 2048, buffers: int = 2, cores: int | None = None
    ) -> None:
        flat = [view.reshape(view.size).tiles(tile) for view in operands]
        (first, second), (first_fix, second_fix) = self.betas, self.corrections
        for i in tk.grid(flat[0].count, cores=cores):
            param, grad, mean, square = (
                tk.cast(tk.copy(each[i], tk.UB(buffers)), tk.f32) for each in flat[:4]
            )
            mean = mean * first + grad * (1 - first)
            square = square * second + grad * grad * (1 - second)
            spread = tk.sqrt(square * (1 / second_fix)) + self.eps
            param = param * self.decay - mean / spread * (self.lr / first_fix)
            for result, target in zip((param, mean, square), flat[4:], strict=True):
                tk.copy(tk.buffered(tk.cast(result, target[i].dtype), buffers), target[i])

    def reference(self, param: Array, grad: Array, mean: Array, square: Array) -> list[Array]:
        mean = mean + (grad - mean) * (1 - self.betas[0])
        square = square + (grad**2 - square) * (1 - self.betas[1])
        step = mean / self.corrections[0] / (np.sqrt(square / self.corrections[1]) + self.eps)
        return [param * self.decay - self.lr * step, mean, square]

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for shape in ((1,), (0, 3), (131, 1001)):
            square = np.abs(random_array(rng, shape, tk.f32))
            yield Example([shape, shape, shape, square], {"lr": 0.5, "step": 3})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        shapes = _BENCHMARK_SHAPES.items()
        return {size: Example([s, s, s, np.ones(s, np.float32)]) for size, s in shapes}
