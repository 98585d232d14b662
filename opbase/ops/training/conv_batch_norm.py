"""Convolutions fused with their neighbours around a batch norm."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.blas.epilogue import Epilogue, Place
from opbase.ops.nn.conv import Conv2d
from opbase.ops.nn.conv_grad import Conv2dGradInput, Conv2dGradWeight
from opbase.ops.templates.compose import inline
from opbase.ops.templates.vector import FLOATS
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import make_operator, register_kernel

_SHAPES = (2, 19, 9, 11), (21, 19, 3, 3)
_CASES: dict[str, Any] = {
    "small": ((1, 16, 16, 16), (16, 16, 3, 3), {"padding": 1}),
    "large": ((16, 64, 28, 28), (256, 64, 1, 1), {}),
    "ragged": (*_SHAPES, {"stride": 2, "padding": 1}),
}


class _Cases:
    example: Callable[..., Example]

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [cls.example(*_CASES[label]) for label in ("small", "ragged")]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: cls.example(*case) for label, case in _CASES.items()}


@register_kernel("conv2d_bn_reduce")
class Conv2dBnReduce(_Cases, Conv2d):
    """`conv2d`, and `bn_training_reduce` of its result as that is stored."""

    dtypes = FLOATS  # type: ignore[assignment]

    def infer(self, x: Layout, weight: Layout, bias: Layout | None = None) -> Sequence[Layout]:  # type: ignore[override]
        y = super().infer(x, weight, bias)
        return [y, *make_operator("bn_training_reduce", {}).outputs_for([y])]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        super().compute(*operands[:-2], **tiling)
        inline("bn_training_reduce", [operands[-3]], operands[-2:])

    def reference_for(self, inputs: Sequence[Layout]) -> Callable[..., Any]:
        def results(*arrays: Array) -> Sequence[Array]:
            y = self.reference(*arrays)
            stored = y.astype(inputs[0].dtype.numpy).astype(y.dtype)
            return [y, *make_operator("bn_training_reduce", {}).reference(stored)]

        return results

    def absolute_error(self, *inputs: Array) -> Any:
        """A few of the terms of the sums may round the other way."""
        largest = np.abs(self.reference(*inputs)).max() if inputs[0].dtype == np.float32 else 0
        return [0.0, largest / 64, largest**2 / 32]


@register_kernel("conv2d_grad_input_relu")
class Conv2dGradInputRelu(_Cases, Conv2dGradInput):
    """`conv2d_grad_input(grad_out, weight) + addend`, and 0 where the input `x` was not above 0."""

    def infer(  # type: ignore[override]
        self, grad_out: Layout, weight: Layout, x: Layout, addend: Layout | None = None
    ) -> Layout:
        result = super().infer(grad_out, weight)
        for each in (x, addend or x):
            if (each.shape, each.dtype) != (result.shape, result.dtype):
                raise invalid_tensor(
                    f"{self.name} needs x and addend of {list(result.shape)} {result.dtype}, not "
                    f"{list(each.shape)} {each.dtype}"
                )
        return result

    def problem(self, *inputs: Layout) -> Any:
        return super().problem(*inputs[:2])

    def has_disjoint_windows(self, weight: Shape) -> bool:
        return False  # that way ends in a copy, which takes no epilogue

    def epilogue(self, images: Sequence[tk.View]) -> Epilogue:
        def masked(_: Place, grad: tk.View, x: tk.View, *addend: tk.View) -> tk.View:
            grad = grad + tk.cast(addend[0], tk.f32) if addend else grad
            return tk.where(tk.cast(x, tk.f32) > 0, grad, 0)

        by_pixel = [self.grouped(each) for each in images]
        return Epilogue(masked, [each.reshape(*each.dims[:3], -1).T for each in by_pixel])

    def reference(self, grad_out: Array, weight: Array, *others: Array) -> Array:
        return np.where(others[0] > 0, sum(others[1:], super().reference(grad_out, weight)), 0)

    @classmethod
    def example(cls, x: Any, weight: Any, attrs: Mapping[str, Any]) -> Example:
        plain = Conv2dGradInput.example(x, weight, attrs)
        return plain._replace(inputs=[*plain.inputs, *[x] * (1 + ("stride" in attrs))])


@register_kernel("bn_conv2d_grad_weight")
class BnConv2dGradWeight(_Cases, Conv2dGradWeight):
    """`bn_training_reduce_grad` of the inputs after `x`, then `conv2d_grad_weight` with that."""

    def infer(self, x: Layout, *batch_norm: Layout) -> Sequence[Layout]:  # type: ignore[override]
        (grad,) = make_operator("bn_training_reduce_grad", {}).outputs_for(batch_norm)
        return [grad, super().infer(x, grad)]

    def outputs_for(self, inputs: Sequence[Layout]) -> tuple[Layout, ...]:
        grad, weight = super().outputs_for(inputs)
        return Layout.dense(grad.shape, grad.dtype, inputs[1].format), weight

    def problem(self, *inputs: Layout) -> Any:
        return super().problem(*inputs[:2])

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, *batch_norm, grad, out = operands
        inline("bn_training_reduce_grad", batch_norm, [grad])
        super().compute(x, grad, out, **tiling)

    def reference(self, x: Array, *batch_norm: Array) -> Sequence[Array]:  # type: ignore[override]
        grad = make_operator("bn_training_reduce_grad", {}).reference(*batch_norm)
        return [grad, super().reference(x, grad)]

    @classmethod
    def example(cls, x: Any, weight: Any, attrs: Mapping[str, Any]) -> Example:
        plain = Conv2dGradWeight.example(x, weight, attrs)
        statistics = np.linspace(0.5, 1.5, 5 * weight[0], dtype=np.float32).reshape(5, -1)
        return plain._replace(inputs=[x, plain.inputs[1], plain.inputs[1], *statistics])
