"""Adding up gradients, and the AdamW step."""

from collections.abc import Iterable, Sequence

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.elementwise import Elementwise
from opbase.runtime.operators.examples import RAGGED_SHAPES, Example
from opbase.runtime.operators.registry import register_kernel


def _as_float32(rng: np.random.Generator, given: Array | Shape) -> Array:
    return Example([given]).arrays(rng, tk.f32)[0].astype(np.float32)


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
    def example(cls, rng: np.random.Generator, *inputs: Array | Shape) -> Example:
        return Example([_as_float32(rng, inputs[0]), inputs[1]])


@register_kernel("adamw")
class AdamW(Elementwise):
    """One step of PyTorch's AdamW: from (param, grad, mean, square) to all but grad, updated."""

    arity = 4
    temporaries = 5
    ulps = 8
    launch_scalars = ("lr", "step", "decay", "mean_correction", "square_correction")

    def init(
        self,
        *,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        step: int = 1,
    ) -> None:
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise OpbaseError(f"adamw: betas must be two numbers, not {betas!r}")
        self.betas = [self.number("a beta", beta, 0, 1 - 1e-9) for beta in betas]
        self.lr, self.eps = float(self.number("lr", lr, 0)), self.number("eps", eps, 0)
        self.decay = 1 - self.lr * self.number("weight_decay", weight_decay, 0)
        self.number("step", step, 1)
        self.mean_correction, self.square_correction = (1.0 - beta**step for beta in betas)

    def infer(self, *inputs: Layout) -> list[Layout]:
        if len(inputs) != 4 or any(
            each.shape != inputs[0].shape or not each.dtype.is_float for each in inputs
        ):
            given = ", ".join(f"{list(each.shape)} {each.dtype}" for each in inputs)
            raise invalid_tensor(f"adamw needs four float tensors of one shape, not {given}")
        return [Layout.dense(each.shape, each.dtype) for each in (inputs[0], *inputs[2:])]

    def apply(
        self, param: tk.View, grad: tk.View, mean: tk.View, square: tk.View
    ) -> tuple[tk.View, tk.View, tk.View]:
        first, second = self.betas
        mean = mean * first + grad * (1 - first)
        square = square * second + grad * grad * (1 - second)
        denominator = tk.sqrt(square * (1 / self.square_correction)) + self.eps
        return (
            param * self.decay - mean / denominator * (self.lr / self.mean_correction),
            mean,
            square,
        )

    def reference(self, param: Array, grad: Array, mean: Array, square: Array) -> list[Array]:
        mean = mean + (grad - mean) * (1 - self.betas[0])
        square = square + (grad**2 - square) * (1 - self.betas[1])
        step = mean / self.mean_correction / (np.sqrt(square / self.square_correction) + self.eps)
        return [param * self.decay - self.lr * step, mean, square]

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [cls.example(rng, *[shape] * 4) for shape in RAGGED_SHAPES]

    @classmethod
    def example(cls, rng: np.random.Generator, *inputs: Array | Shape) -> Example:
        return Example(
            [*inputs[:3], np.asarray(np.abs(_as_float32(rng, inputs[3])))], {"lr": 0.5, "step": 3}
        )
