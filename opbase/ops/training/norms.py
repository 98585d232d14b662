"""Layer, group and batch norms as training runs them: with their statistics, and backwards.

Each views its input in a few axes, standardises it over some, and scales it along some.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.nn.norms import affine, centring_error, mean_of, normalised_layout
from opbase.ops.rows import (
    SUM,
    RowNormaliser,
    RowOperator,
    RowPlan,
    Rows,
    Value,
    as_float32,
    with_ones,
)
from opbase.ops.templates.boxes import without_repeats
from opbase.runtime.arguments import whole_number
from opbase.runtime.operators.examples import Example, random_array
from opbase.runtime.operators.registry import register_kernel

_SHAPES: list[Shape] = [(2, 6, 7, 11), (3, 3), (1, 6, 20011), (1009, 6)]
_BENCHMARKS = {"small": (2, 48, 8, 8), "large": (8, 192, 32, 64), "ragged": (3, 96, 53, 59)}


class Geometry(NamedTuple):
    shape: Shape
    pooled: tuple[int, ...]  # the axes that a mean runs over
    shared: tuple[int, ...]  # those along which the weight repeats

    @property
    def statistics(self) -> Shape:
        return with_ones(self.shape, self.pooled)

    @property
    def parameters(self) -> Shape:
        return with_ones(self.shape, self.shared)


class _Norm(RowOperator):
    ulps, temporaries = 16, 3
    least_rank: ClassVar[int] = 2
    example_attrs: ClassVar[Mapping[str, Any]] = {}

    def geometry(self, shape: Shape) -> Geometry:
        raise NotImplementedError

    def vectors(self, x: Layout) -> tuple[Layout, Layout]:
        """A statistic, and a parameter's gradient."""
        if x.ndim < self.least_rank:
            raise invalid_tensor(f"{self.name} needs {self.least_rank} axes, not {list(x.shape)}")
        geometry = self.geometry(x.shape)
        if not all(geometry.shape[axis] for axis in geometry.pooled):
            raise invalid_tensor(f"{self.name} has no mean for an empty axis of {list(x.shape)}")
        sizes = prod(geometry.statistics), prod(geometry.parameters)
        return Layout.dense(sizes[:1], tk.f32), Layout.dense(sizes[1:], tk.f32)

    def check_like(self, like: Layout, what: str, *given: Layout | None) -> None:
        for each in given:
            if each is not None and (each.shape != like.shape or not each.dtype.is_float):
                raise invalid_tensor(
                    f"{self.name} needs {what} of {list(like.shape)} floats, not "
                    f"{list(each.shape)} {each.dtype}"
                )

    def reduction_length(self, *inputs: Array) -> int:
        shape, pooled, shared = self.geometry(inputs[0].shape)
        return max(prod(shape[axis] for axis in axes) for axes in (pooled, shared))

    @classmethod
    def example(cls, rng: np.random.Generator, shape: Shape, number: int) -> Example:
        raise NotImplementedError

    @classmethod
    def example_vectors(cls, shape: Shape) -> list[Shape]:
        return [
            each.shape for each in cls(**cls.example_attrs).vectors(Layout.dense(shape, tk.f32))
        ]

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [cls.example(rng, shape, number) for number, shape in enumerate(_SHAPES)]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: cls.example(rng, shape, 0) for label, shape in _BENCHMARKS.items()}


class _Layer(_Norm):
    least_rank = 1

    def geometry(self, shape: Shape) -> Geometry:
        return Geometry((prod(shape[:-1]), shape[-1]), (1,), (0,))


class _Batch(_Norm):
    channels_first = True

    def geometry(self, shape: Shape) -> Geometry:
        return Geometry((*shape[:2], prod(shape[2:])), (0, 2), (0, 2))


class _Group(_Norm):
    channels_first = True
    example_attrs: ClassVar[Mapping[str, Any]] = {"num_groups": 3}

    def geometry(self, shape: Shape) -> Geometry:
        groups = whole_number(self.attrs["num_groups"], f"{self.name}: num_groups", least=1)
        if shape[1] % groups:
            raise invalid_tensor(f"{self.name}: {groups} groups do not divide {shape[1]} channels")
        return Geometry((shape[0], groups, shape[1] // groups, prod(shape[2:])), (2, 3), (0, 3))


class _Forward(_Norm):
    def init(self, *, eps: float = 1e-5) -> None:
        self.eps = float(self.number("eps", eps, least=0))

    def infer(self, x: Layout, weight: Layout | None = None, bias: Layout | None = None) -> Any:
        statistic, parameter = self.vectors(x)
        self.check_like(parameter, "parameters", weight, bias)
        return [normalised_layout(self, x, filter(None, (weight, bias))), statistic, statistic]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        self.normalise(operands[:-3], operands[-3:], tiling)

    def normalise(
        self, inputs: Sequence[tk.View], outputs: Sequence[tk.View], tiling: Mapping[str, Any]
    ) -> None:
        """The outputs are the result, the mean, `rstd`, and any more that `keep` is to get."""
        geometry = self.geometry(inputs[0].dims)
        views = [
            inputs[0].reshape(*geometry.shape),
            *[each.reshape(*geometry.parameters) for each in inputs[1:]],
            outputs[0].reshape(*geometry.shape),
            *[each.reshape(*geometry.statistics) for each in outputs[1:]],
        ]
        plan = RowPlan(views, geometry.shape, geometry.pooled, tiling)
        for rows, (x, *parameters), (out, means, scales, *more) in plan.each(
            len(inputs), as_float32
        ):
            mean = rows.mean(x)
            centred = rows.map(tk.sub, x, mean)
            variance = rows.mean(rows.map(tk.mul, centred, centred))
            rstd = tk.rsqrt(variance + self.eps)
            rows.store((affine(rows, rows.map(tk.mul, centred, rstd), parameters), out))
            rows.store_per_row(mean, means)
            rows.store_per_row(rstd, scales)
            self.keep(rows, mean, variance, more)

    def keep(self, rows: Rows, mean: tk.View, variance: tk.View, views: Sequence[tk.View]) -> None:
        pass

    def moments(self, x: Array) -> tuple[Array, Array]:
        geometry = self.geometry(x.shape)
        x = x.reshape(geometry.shape)
        mean = mean_of(x, geometry.pooled)
        return mean, mean_of(np.square(x - mean), geometry.pooled)

    def reference(self, x: Array, *parameters: Array) -> list[Array]:
        geometry, (mean, variance) = self.geometry(x.shape), self.moments(x)
        rstd = 1 / np.sqrt(variance + self.eps)
        y = (x.reshape(geometry.shape) - mean) * rstd
        for step, each in zip((np.multiply, np.add), parameters, strict=False):
            y = step(y, each.reshape(geometry.parameters))
        return [y.reshape(x.shape), mean.ravel(), rstd.ravel()]

    def absolute_error(self, *inputs: Array) -> Any:
        x, (shape, pooled, _) = inputs[0], self.geometry(inputs[0].shape)
        error = centring_error(x.reshape(shape), pooled, self.eps, *inputs[1:3])
        return [error.reshape(x.shape), *[0.0] * 4]

    @classmethod
    def example(cls, rng: np.random.Generator, shape: Shape, number: int) -> Example:
        return Example(
            [shape, *cls.example_vectors(shape)[1:] * (2 - number % 3)], cls.example_attrs
        )


class _Backward(_Norm):
    temporaries, frozen = 5, False

    def infer(
        self, grad_out: Layout, x: Layout, mean: Layout, rstd: Layout, weight: Layout | None = None
    ) -> Sequence[Layout]:
        statistic, parameter = self.vectors(x)
        self.check_like(x, "grad_out", grad_out)
        self.check_like(statistic, "statistics", mean, rstd)
        self.check_like(parameter, "a weight", weight)
        result = Layout.dense(parameter.shape, (weight or x).dtype)
        return [Layout.dense(x.shape, self.input_dtype(x, grad_out)), result, result]

    def shaped(self, inputs: Sequence[Any], geometry: Geometry) -> list[Any]:
        shapes = [geometry.shape] * 2 + [geometry.statistics] * 2 + [geometry.parameters]
        return [each.reshape(*shape) for each, shape in zip(inputs, shapes, strict=False)]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        shape, pooled, shared = geometry = self.geometry(operands[0].dims)
        inputs, grad_x = self.shaped(operands[:-3], geometry), operands[-3].reshape(*shape)
        totals = [each.reshape(*geometry.parameters) for each in operands[-2:]]
        is_one_sum = pooled == shared  # then the parameters' gradients serve the input's too
        plan = RowPlan([*inputs, grad_x, *totals * is_one_sum], shape, pooled, tiling)
        for rows, (grad, x, mean, rstd, *weight), (out, *sums) in plan.each(
            len(inputs), as_float32
        ):
            normed = _normed(rows, x, mean, rstd)
            if not is_one_sum:
                grad, weight = affine(rows, grad, weight), []
            along, total = _sums(rows, grad, normed, sums)
            if not self.frozen:  # g - mean(g) - x̂ mean(g x̂)
                part = rows.map(tk.mul, normed, along * (1 / plan.length))
                grad = rows.map(tk.sub, rows.map(tk.sub, grad, total * (1 / plan.length)), part)
            rows.store((rows.map(tk.mul, grad, affine(rows, rstd, weight)), out))
        if not is_one_sum:
            tk.barrier()
            plan = RowPlan([*inputs[:4], *totals], shape, shared, tiling)
            for rows, results, sums in plan.totals(4, SUM, _parameter_terms):
                for total, view in zip(results, sums, strict=True):
                    rows.store_per_row(total, view)

    def reference(self, *inputs: Array) -> list[Array]:
        _, pooled, shared = geometry = self.geometry(inputs[0].shape)
        grad, x, mean, rstd, *weight = self.shaped(inputs, geometry)
        normed, scaled = (x - mean) * rstd, grad * weight[0] if weight else grad
        if not self.frozen:
            scaled = scaled - mean_of(scaled, pooled) - normed * mean_of(scaled * normed, pooled)
        sums = [each.sum(shared).ravel() for each in (grad * normed, grad)]
        return [(scaled * rstd).reshape(inputs[0].shape), *sums]

    @classmethod
    def example(cls, rng: np.random.Generator, shape: Shape, number: int) -> Example:
        statistic, parameter = cls.example_vectors(shape)
        statistics = [random_array(rng, statistic, tk.f32) for _ in range(2)]
        return Example(
            [shape, shape, *statistics, *[parameter] * (1 - number % 2)], cls.example_attrs
        )


def _normed(rows: Rows, x: Value, mean: Value, rstd: Value) -> Value:
    return rows.map(tk.mul, rows.map(tk.sub, x, mean), rstd)


def _parameter_terms(rows: Rows, values: Sequence[Value]) -> list[Value]:
    """`g x̂` for the weight, and `g` for the bias."""
    grad, *others = (rows.map(as_float32, value) for value in values)
    return [rows.map(tk.mul, grad, _normed(rows, *others)), grad]


def _sums(rows: Rows, grad: Value, normed: Value, views: Sequence[tk.View]) -> list[tk.View]:
    """Of `g x̂` and of `g`, in one pass, and stored in the views if there are any."""
    sums = rows.fold_all(SUM, [rows.map(tk.mul, grad, normed), grad])
    for total, view in zip(sums, views, strict=False):
        rows.store_per_row(total, view)
    return sums


@register_kernel("layer_norm_train")
class LayerNormTrain(_Layer, _Forward, RowNormaliser):
    """`layer_norm` over the last axis, and each row's mean and `rstd` in float32."""

    temporaries = 2

    def row_length(self, inputs: Sequence[Layout]) -> int:
        return inputs[0].shape[-1]


@register_kernel("group_norm_train")
class GroupNormTrain(_Group, _Forward):
    """`group_norm`, and each group's mean and `rstd` in float32."""

    def init(self, *, num_groups: int, eps: float = 1e-5) -> None:  # type: ignore[override]
        super().init(eps=eps)


@register_kernel("batch_norm_train")
class BatchNormTrain(_Batch, _Forward):
    """`batch_norm` with the batch's own statistics, and its mean and `rstd` in float32.

    Given a running mean and variance, it moves them in place by `momentum` towards the batch's
    mean and unbiased variance.
    """

    in_place = True

    def init(self, *, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().init(eps=eps)
        self.momentum = float(self.number("momentum", momentum))

    def infer(
        self,
        x: Layout,
        weight: Layout | None = None,
        bias: Layout | None = None,
        running_mean: Layout | None = None,
        running_var: Layout | None = None,
    ) -> Sequence[Layout]:
        running = [each for each in (running_mean, running_var) if each is not None]
        if len(running) == 1:
            raise invalid_tensor(f"{self.name} needs running_var beside running_mean")
        self.check_like(self.vectors(x)[0], "running statistics", *running)
        return [*super().infer(x, weight, bias), *[Layout.dense(r.shape, r.dtype) for r in running]]

    def updates(self, inputs: int) -> Mapping[int, int]:
        return {3: 3, 4: 4} if inputs == 5 else {}

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        if len(operands) < 10:
            super().compute(*operands, **tiling)
        else:
            self.normalise(operands[:3], [*operands[5:], *operands[3:5]], tiling)

    def keep(self, rows: Rows, mean: tk.View, variance: tk.View, views: Sequence[tk.View]) -> None:
        if views:
            unbiased = variance * float(rows.length) / float(rows.length - 1)
            for new, target, old in zip((mean, unbiased), views[:2], views[2:], strict=True):
                before = as_float32(tk.copy(without_repeats(rows.box().of(old)), tk.UB()))
                rows.store_per_row(before * (1 - self.momentum) + new * self.momentum, target)

    def reference(self, x: Array, *others: Array) -> list[Array]:
        (mean, variance), count = self.moments(x), x.size // x.shape[1]
        pairs = zip(others[2:], (mean, variance * count / (count - 1)), strict=False)
        running = [old + (new.ravel() - old) * self.momentum for old, new in pairs]
        return [*super().reference(x, *others[:2]), *running]

    @classmethod
    def example(cls, rng: np.random.Generator, shape: Shape, number: int) -> Example:
        return Example([shape, *[shape[1:2]] * (4, 0, 2)[number % 3]])


@register_kernel("layer_norm_grad")
class LayerNormGrad(_Layer, _Backward):
    """The gradients of `layer_norm_train` for `x`, the weight and the bias."""


@register_kernel("group_norm_grad")
class GroupNormGrad(_Group, _Backward):
    """The gradients of `group_norm_train` for `x`, the weight and the bias."""

    def init(self, *, num_groups: int) -> None:
        pass


@register_kernel("batch_norm_grad")
class BatchNormGrad(_Batch, _Backward):
    """The gradients of `batch_norm_train` for `x`, the weight and the bias.

    If `frozen`, the statistics are constants, as in `batch_norm`.
    """

    def init(self, *, frozen: bool = False) -> None:
        self.frozen = frozen

    @classmethod
    def example(cls, rng: np.random.Generator, shape: Shape, number: int) -> Example:
        return super().example(rng, shape, number)._replace(attrs={"frozen": number == 2})
