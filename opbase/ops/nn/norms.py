"""Layer and RMS norms, over the last axes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.rows import RowNormaliser, RowPlan, Rows, Value, as_float32, with_ones
from opbase.ops.templates.vector import VectorOperator
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, ROW_CASES, Example, extreme_array
from opbase.runtime.operators.registry import register_kernel


def rms_normalised(rows: Rows, x: Value, eps: float, *rstd: tk.View) -> Value:
    """Given a view, it also stores each row's factor there."""
    factor = tk.rsqrt(rows.mean(rows.map(tk.mul, x, x)) + eps)
    for view in rstd:
        rows.store_per_row(factor, view)
    return rows.map(tk.mul, x, factor)


def standardised(rows: Rows, x: Value, eps: float) -> Value:
    """The mean comes off before the squares are taken, so a large one costs no precision."""
    return rms_normalised(rows, rows.map(tk.sub, x, rows.mean(x)), eps)


def affine(rows: Rows, x: Value, parameters: Sequence[Value]) -> Value:
    """Applies a weight and a bias, or as many of them as there are."""
    for instruction, parameter in zip((tk.mul, tk.add), parameters, strict=False):
        x = rows.map(instruction, x, parameter)
    return x


def mean_of(x: Array, axes: tuple[int, ...]) -> Any:
    """For references. Unlike `np.mean`, it takes empty axes in silence."""
    return x.sum(axes, keepdims=True) / np.prod([x.shape[axis] for axis in axes], dtype=x.dtype)


def centring_error(x: Array, axes: tuple[int, ...], eps: float, *parameters: Array) -> Any:
    """What rounding a row's mean to float32 does to each of its standardised values."""
    mean = mean_of(x, axes)
    deviation = np.sqrt(mean_of(np.square(x - mean), axes) + eps)
    gain = np.abs(parameters[0]).max(initial=0) if parameters else 1
    return np.broadcast_to(2 * tk.f32.finfo.eps * gain * np.abs(mean) / deviation, x.shape)


def normalised_layout(operator: VectorOperator, x: Layout, parameters: Iterable[Layout]) -> Layout:
    """A norm's result. Its parameters have the dtype of `x`, or float32."""
    narrow = [parameter for parameter in parameters if parameter.dtype is not tk.f32]
    return Layout.dense(x.shape, operator.input_dtype(x, *narrow))


class Norm(RowNormaliser):
    """Normalises over as many last axes as the weight has, or over one if there is no weight."""

    # How many inputs have the shape of `x`, and how many at most that of a row.
    full_inputs: ClassVar[int] = 1
    parameters: ClassVar[int] = 1

    def init(self, *, eps: float = 1e-6) -> None:
        self.eps = float(self.number("eps", eps, least=0))

    def result(self, x: Layout, *parameters: Layout | None) -> Layout:
        given = [each for each in parameters if each is not None]
        row = x.shape[-max(given[0].ndim if given else 1, 1) :]
        if not x.ndim:
            raise invalid_tensor(f"{self.name} needs a tensor with at least one axis")
        for parameter in given:
            if parameter.shape != row:
                raise invalid_tensor(
                    f"{self.name}: rows of {list(x.shape)} need a weight or bias of {list(row)}, "
                    f"not {list(parameter.shape)}"
                )
        return normalised_layout(self, x, given)

    def row_axes(self, x: Any, parameters: Sequence[Any]) -> tuple[int, ...]:
        return tuple(range(x.ndim - (parameters[0].ndim if parameters else 1), x.ndim))

    def row_length(self, inputs: Sequence[Layout]) -> int:
        return inputs[-1].size if len(inputs) > self.full_inputs else inputs[0].shape[-1]

    def plan(self, operands: Sequence[tk.View], inputs: int, tiling: Mapping[str, Any]) -> RowPlan:
        axes = self.row_axes(operands[0], operands[self.full_inputs : inputs])
        return RowPlan(operands, operands[0].dims, axes, tiling)

    def rms_reference(self, x: Array, *weight: Array) -> Any:
        normed = x / np.sqrt(mean_of(np.square(x), self.row_axes(x, weight)) + self.eps)
        return normed * weight[0] if weight else normed

    @classmethod
    def example(cls, shape: Shape, axes: int = 1) -> Example:
        return Example([shape] * cls.full_inputs + [shape[-axes:]] * cls.parameters)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        # Squares must stay within float32, as on the chip.
        extreme = extreme_array(rng, (67, 5), dtype, largest=1e4)
        yield Example([extreme, *cls.example(extreme.shape).inputs[1:]])
        yield cls.example((3, 17))._replace(attrs={"eps": 0.5} if cls.parameters else {})
        yield from (cls.example(shape) for shape, axis in ROW_CASES if axis == -1)
        yield cls.example((5, 7, 131), axes=2)
        if cls.full_inputs == 1:
            yield Example([(211, 67)])

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: cls.example(shape) for label, shape in BENCHMARK_SHAPES.items()}


class _WithRstd(Norm):
    def init(self, *, eps: float = 1e-6, return_rstd: bool = False) -> None:
        super().init(eps=eps)
        self.return_rstd = return_rstd

    def rstd(self, x: Layout, weight: Layout | None) -> list[Layout]:
        shape = with_ones(x.shape, self.row_axes(x, [weight] if weight else []))
        return [Layout.dense(shape, tk.f32)] * self.return_rstd

    def rstd_reference(self, x: Array, *weight: Array) -> list[Array]:
        squares = mean_of(np.square(x), self.row_axes(x, weight))
        return [1 / np.sqrt(squares + self.eps)] * self.return_rstd

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield from super().examples(rng, dtype)
        yield cls.example((5, 7, 131))._replace(attrs={"return_rstd": True})


@register_kernel("rms_norm")
class RmsNorm(_WithRstd):
    """`x / sqrt(mean(x²) + eps) * weight`, over as many last axes as `weight` has.

    `return_rstd` adds each row's `1 / sqrt(...)` in float32, for the gradient.
    """

    batch_elements = 12000  # as many as Huawei's kernel fits in UB

    def infer(self, x: Layout, weight: Layout | None = None) -> Sequence[Layout]:
        return [self.result(x, weight), *self.rstd(x, weight)]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        inputs = len(operands) - 1 - self.return_rstd
        plan = self.plan(operands, inputs, tiling)
        for rows, (x, *weight), (out, *rstd) in plan.each(inputs, as_float32):
            rows.store((affine(rows, rms_normalised(rows, x, self.eps, *rstd), weight), out))

    def reference(self, x: Array, *weight: Array) -> Any:
        normed = self.rms_reference(x, *weight)
        return [normed, *self.rstd_reference(x, *weight)] if self.return_rstd else normed


@register_kernel("layer_norm")
class LayerNorm(Norm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axes that `weight` has."""

    parameters = 2

    def init(self, *, eps: float = 1e-5) -> None:
        super().init(eps=eps)

    def infer(self, x: Layout, weight: Layout | None = None, bias: Layout | None = None) -> Layout:
        return self.result(x, weight, bias)

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        inputs = len(operands) - 1
        for rows, (x, *rest), (out,) in self.plan(operands, inputs, tiling).each(
            inputs, as_float32
        ):
            rows.store((affine(rows, standardised(rows, x, self.eps), rest), out))

    def reference(self, x: Array, *parameters: Array) -> Any:
        normed = self.rms_reference(x - mean_of(x, self.row_axes(x, parameters)), *parameters[:1])
        return normed + parameters[1] if len(parameters) > 1 else normed

    def absolute_error(self, *inputs: Array) -> Any:
        x, *parameters = inputs
        return centring_error(x, self.row_axes(x, parameters), self.eps, *parameters)


@register_kernel("add_rms_norm")
class AddRmsNorm(_WithRstd):
    """`rms_norm(x + residual, weight)` and `x + residual`, from one kernel, and perhaps `rstd`."""

    full_inputs = 2

    def infer(self, x: Layout, residual: Layout, weight: Layout | None = None) -> Sequence[Layout]:
        self.check_same_dtype(x, residual)
        if x.shape != residual.shape:
            raise invalid_tensor(
                f"{self.name} needs a residual of {list(x.shape)}, not {list(residual.shape)}"
            )
        return [self.result(x, weight)] * 2 + self.rstd(x, weight)

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        inputs, dtype = len(operands) - 2 - self.return_rstd, operands[0].dtype
        plan = self.plan(operands, inputs, tiling)
        for rows, (x, residual, *weight), (out, sums, *rstd) in plan.each(inputs, as_float32):
            # The norm sees the rounded sum, as it would after a separate `add`.
            total = rows.map(lambda a, b: tk.cast(a + b, dtype), x, residual)
            normed = rms_normalised(rows, rows.map(as_float32, total), self.eps, *rstd)
            rows.store((affine(rows, normed, weight), out), (total, sums))

    def reference(self, x: Array, residual: Array, *weight: Array) -> Sequence[Any]:
        total = x + residual
        return self.rms_reference(total, *weight), total, *self.rstd_reference(total, *weight)

    def absolute_error(self, *inputs: Array) -> Any:
        """`rstd` is that of the sum after its rounding to 16 bits, which arrive as float32."""
        rstd = self.rstd_reference(inputs[0] + inputs[1], *inputs[2:])
        return [0.0, 0.0, *[each * 2**-8 * (each.dtype == np.float32) for each in rstd]]
