"""Optimiser steps that read their step count, learning rate and loss scale from the device."""

from collections.abc import Iterable, Sequence
from math import log
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.elementwise import Elementwise
from opbase.runtime.operators.examples import RAGGED_SHAPES, Example, random_array
from opbase.runtime.operators.registry import register_kernel


class _OptimizerStep(Elementwise):
    """Its inputs are the parameter, the gradient, the state, and then float32 scalars."""

    temporaries = 7
    ulps = 16

    def configure(
        self, state: int, scalars: int, weight_decay: float, maximize: bool, scaled: bool
    ) -> None:
        self.state, self.arity = state, 2 + state + scalars + 2 * bool(scaled)
        self.weight_decay = self.number("weight_decay", weight_decay, 0)
        self.maximize, self.scaled = bool(maximize), bool(scaled)

    def infer(self, *inputs: Layout) -> list[Layout]:
        self.input_shape(inputs)
        tensors, scalars = inputs[: 2 + self.state], inputs[2 + self.state :]
        is_alike = all(each.shape == inputs[0].shape and each.dtype.is_float for each in tensors)
        if not is_alike or any(each.shape or not each.dtype.is_float for each in scalars):
            given = ", ".join(f"{list(each.shape)} {each.dtype}" for each in inputs)
            raise invalid_tensor(
                f"{self.name} needs {len(tensors)} float tensors of one shape and then "
                f"{len(scalars)} of no axes, not {given}"
            )
        changed = [tensors[0], *tensors[2:], *tensors[1:2] * self.scaled]
        return [Layout.dense(each.shape, each.dtype) for each in changed]

    def update(self, math: Any, param: Any, grad: Any, *rest: Any) -> Sequence[Any]:
        """The new parameter and state. `math` is the tile language, or NumPy."""
        raise NotImplementedError

    def _step(self, math: Any, param: Any, grad: Any, *rest: Any) -> tuple[Any, ...]:
        if not self.scaled:
            return (*self.update(math, param, -grad if self.maximize else grad, *rest),)
        *others, grad_scale, found_inf = rest
        unscaled = grad / grad_scale
        new = self.update(math, param, -unscaled if self.maximize else unscaled, *others)
        pairs = zip((param, *others[: self.state], grad), (*new, unscaled), strict=True)
        skips = found_inf > 0
        return tuple(math.where(skips, before, after) for before, after in pairs)

    def apply(self, *tiles: tk.View, **_: Any) -> Any:
        return self._step(tk, *tiles)

    def reference(self, *inputs: Array) -> Any:
        return self._step(np, *inputs)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [cls.example(rng, shape) for shape in RAGGED_SHAPES]


def _scalars(*values: float) -> list[Array]:
    return [np.array(value, np.float32) for value in values]


@register_kernel("fused_adam")
class FusedAdam(_OptimizerStep):
    """One step of PyTorch's Adam, or with `decoupled` of AdamW.

    The inputs are param, grad, mean, square, the largest square if `amsgrad`, and the scalars step
    and lr; the outputs are param and the state. With `scaled`, the scalars grad_scale and found_inf
    follow: nothing changes if found_inf is set, and the unscaled grad is a last output.
    """

    def init(
        self,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled: bool = True,
        amsgrad: bool = False,
        maximize: bool = False,
        scaled: bool = False,
    ) -> None:
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise OpbaseError(f"{self.name}: betas must be two numbers, not {betas!r}")
        self.betas = [self.number("a beta", beta, 0, 1 - 1e-9) for beta in betas]
        self.eps, self.decoupled = self.number("eps", eps, 0), bool(decoupled)
        self.configure(2 + bool(amsgrad), 2, weight_decay, maximize, scaled)

    def update(self, math: Any, param: Any, grad: Any, *rest: Any) -> Sequence[Any]:
        (mean, square, *largest, step, lr), (first, second) = rest, self.betas
        if self.weight_decay and self.decoupled:
            param = param * (lr * -self.weight_decay + 1)
        elif self.weight_decay:
            grad = grad + param * self.weight_decay
        mean = mean * first + grad * (1 - first)
        square = square * second + grad * grad * (1 - second)
        largest = [math.maximum(each, square) for each in largest]
        # 1 - β^t = 2 tanh(x) / (1 + tanh(x)) with x = -t ln(β) / 2, which never cancels
        halves = [math.tanh(step * (-log(max(beta, 1e-30)) / 2)) for beta in self.betas]
        mean_correction, square_correction = (half * 2 / (half + 1) for half in halves)
        denominator = math.sqrt((largest or [square])[0]) / math.sqrt(square_correction) + self.eps
        return param - mean / denominator * (lr / mean_correction), mean, square, *largest

    @classmethod
    def example(cls, rng: np.random.Generator, *inputs: Array | Shape) -> Example:
        shape = inputs[0] if isinstance(inputs[0], tuple) else inputs[0].shape
        square = np.asarray(np.abs(random_array(rng, shape, tk.f32)))
        return Example([shape, shape, shape, square, *_scalars(3, 0.5)], {"weight_decay": 0.1})


@register_kernel("fused_sgd")
class FusedSGD(_OptimizerStep):
    """One step of PyTorch's SGD: from param, grad, the velocity if there is `momentum`, and lr.

    The outputs, and `scaled`, are as in `fused_adam`.
    """

    def init(
        self,
        *,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        maximize: bool = False,
        scaled: bool = False,
    ) -> None:
        self.momentum, self.nesterov = self.number("momentum", momentum, 0), bool(nesterov)
        self.dampening = self.number("dampening", dampening)
        self.configure(int(momentum > 0), 1, weight_decay, maximize, scaled)

    def update(self, math: Any, param: Any, grad: Any, *rest: Any) -> Sequence[Any]:
        *state, lr = rest
        if self.weight_decay:
            grad = grad + param * self.weight_decay
        if state:
            state = [state[0] * self.momentum + grad * (1 - self.dampening)]
            grad = grad + state[0] * self.momentum if self.nesterov else state[0]
        return param - grad * lr, *state

    @classmethod
    def example(cls, rng: np.random.Generator, *inputs: Array | Shape) -> Example:
        return Example([*inputs[:1] * 3, *_scalars(0.5, 4, 0)], {"momentum": 0.9, "scaled": True})
