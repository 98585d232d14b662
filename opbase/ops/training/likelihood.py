"""The negative log-likelihood, which follows `log_softmax` in a cross-entropy."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape, ceil_div
from opbase.ops.rows import as_float32
from opbase.ops.templates.boxes import (
    Box,
    index_dtype,
    map_tiles,
    offsets,
    plain_boxes,
    spread,
)
from opbase.ops.templates.compose import inline
from opbase.ops.templates.vector import VectorOperator
from opbase.ops.tensor.indexing import check_indices
from opbase.runtime.arguments import whole_number
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, Example, random_array
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

_REDUCTIONS = ("none", "mean", "sum")
_SHAPES: list[Shape] = [(37, 131), (1, 1), (0, 5), (3, 7, 41), (5003, 3), (2, 5, 3, 4)]


class _Likelihood(VectorOperator):
    ulps = 8

    def init(self, *, reduction: str = "mean", ignore_index: int = -100) -> None:
        self.reduction = self.choice("reduction", reduction, _REDUCTIONS)
        self.ignored = int(self.number("ignore_index", ignore_index, -(2**31), 2**31 - 1))

    def check_targets(self, shape: Shape, target: Layout, weight: Layout | None) -> None:
        if len(shape) < 2 or target.shape != shape[:1] + shape[2:] or target.dtype.is_float:
            raise invalid_tensor(
                f"{self.name} needs [N, C, ...] and integer targets of [N, ...], not "
                f"{list(shape)} and {list(target.shape)} {target.dtype}"
            )
        if weight is not None and weight.shape != shape[1:2]:
            raise invalid_tensor(f"{self.name} needs a weight for each of {shape[1]} classes")

    def default_tile(self, chip: Chip, inputs: Sequence[Layout], tiling: Tiling) -> int:
        return min(max(ceil_div(inputs[1].size, chip.vector_cores), 32), 2048)

    def picks(
        self, box: Box, target: tk.View, classes: int, weight: Sequence[tk.View]
    ) -> tuple[tk.View, tk.View, tk.View]:
        """For targets of [N, rest]: offsets in [N, C, rest], which count, and their weights."""
        rest, dtype = target.dims[1], index_dtype(target.size * classes)
        chosen = spread(tk.cast(box.load(target), dtype), box.of(target))
        counts = tk.not_equal(chosen, self.ignored)
        weights = tk.gather(weight[0], chosen, mask=counts) if weight else counts
        at = chosen * rest + offsets(box, target, (classes * rest, 1), dtype)
        return at, counts, as_float32(weights)

    def weights(self, target: Array, weight: Sequence[Array]) -> tuple[Array, Array, Array]:
        """For references: the targets as indices along axis 1, which count, and their weights."""
        counts = target != self.ignored
        chosen = np.where(counts, target, 0)
        return chosen[:, None], counts, np.where(counts, weight[0][chosen] if weight else 1.0, 0)

    @classmethod
    def example(cls, rng: np.random.Generator, dtype: DType, shape: Shape, number: int) -> Example:
        target = rng.integers(-1, shape[1], shape[:1] + shape[2:])
        weight = [np.abs(random_array(rng, shape[1:2], dtype))] * (number % 2)
        attrs = {"reduction": _REDUCTIONS[(number + 1) % 3], "ignore_index": -1}
        return Example([shape, target, *weight], attrs)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [cls.example(rng, dtype, shape, number) for number, shape in enumerate(_SHAPES)]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: cls.example(rng, tk.f16, x, 0) for label, x in BENCHMARK_SHAPES.items()}


@register_kernel("nll_loss")
class NllLoss(_Likelihood):
    """`-weight[target] * x[n, target]` for `x` of [N, C, ...], and the sum of those weights.

    `reduction` is `none`, `sum`, or `mean`, which divides by the sum of the weights. Targets that
    equal `ignore_index` count for nothing.
    """

    def infer(self, x: Layout, target: Layout, weight: Layout | None = None) -> Sequence[Layout]:
        self.check_targets(x.shape, target, weight)
        dtype = self.input_dtype(x, weight or x)
        shape = target.shape if self.reduction == "none" else ()
        return Layout.dense(shape, dtype), Layout.dense((), tk.f32)

    def check_values(self, *inputs: Array) -> None:
        x, target = inputs[:2]
        check_indices(target[target != self.ignored], x.shape[1], negative=False)

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, target, *weight, loss, total_weight = operands
        target = target.reshape(x.dims[0], prod(x.dims[2:]))
        terms = tk.scratch((2, *target.dims), tk.f32)
        losses = loss.reshape(*target.dims) if self.reduction == "none" else terms[0]
        for box in plain_boxes(target, **tiling) if target.size else ():
            at, counts, weights = self.picks(box, target, x.dims[1], weight)
            box.store(-as_float32(tk.gather(x.reshape(-1), at, mask=counts)) * weights, losses)
            box.store(weights, terms[1])
        if self.reduction == "none":
            inline("sum", [terms[1]], [total_weight])
            return
        (sums,) = inline("sum", [terms], axis=(1, 2))
        finish = (lambda a, b: (a / b, b)) if self.reduction == "mean" else (lambda a, b: (a, b))
        map_tiles(finish, [sums[0], sums[1]], [loss, total_weight], **tiling)

    def reference(self, x: Array, target: Array, *weight: Array) -> tuple[Any, Any]:
        chosen, counts, weights = self.weights(target, weight)
        losses = np.where(counts, -np.take_along_axis(x, chosen, 1)[:, 0] * weights, 0)
        total = weights.sum()
        reduced = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / total}
        return reduced[self.reduction], total

    def reduction_length(self, *inputs: Array) -> int:
        return inputs[1].size


@register_kernel("nll_loss_grad")
class NllLossGrad(_Likelihood):
    """The gradient of `nll_loss` for an `x` with that many `classes`."""

    def init(self, *, classes: int, reduction: str = "mean", ignore_index: int = -100) -> None:  # type: ignore[override]
        super().init(reduction=reduction, ignore_index=ignore_index)
        self.classes = whole_number(classes, f"{self.name}: classes")

    def infer(
        self, grad_out: Layout, target: Layout, total_weight: Layout, weight: Layout | None = None
    ) -> Layout:
        shape = (*target.shape[:1], self.classes, *target.shape[1:])
        self.check_targets(shape, target, weight)
        wanted = target.shape if self.reduction == "none" else ()
        if grad_out.shape != wanted or total_weight.shape:
            raise invalid_tensor(f"{self.name} needs grad_out of {list(wanted)}, and one total")
        return Layout.dense(shape, self.input_dtype(grad_out, weight or grad_out))

    def check_values(self, *inputs: Array) -> None:
        check_indices(inputs[1][inputs[1] != self.ignored], self.classes, negative=False)

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        grad_out, target, total_weight, *weight, out = operands
        inline("fill", [], [out], shape=out.dims, dtype=out.dtype)
        shape = (out.dims[0], prod(out.dims[2:]))
        target = target.reshape(*shape)
        grads = grad_out.reshape(*shape) if grad_out.ndim else grad_out.broadcast_to(*shape)
        for box in plain_boxes(target, **tiling):
            at, counts, weights = self.picks(box, target, self.classes, weight)
            values = -as_float32(box.load(grads)) * weights
            if self.reduction == "mean":
                values = values / as_float32(box.load(total_weight.broadcast_to(*shape)))
            tk.scatter(out.reshape(-1), at, tk.cast(values, out.dtype), mask=counts)

    def reference(self, grad_out: Array, target: Array, total: Array, *weight: Array) -> Array:
        chosen, counts, weights = self.weights(target, weight)
        values = -grad_out * weights / (total if self.reduction == "mean" else 1)
        grads = np.zeros((len(target), self.classes, *target.shape[1:]))
        np.put_along_axis(grads, chosen, np.where(counts, values, 0)[:, None], 1)
        return grads

    @classmethod
    def example(cls, rng: np.random.Generator, dtype: DType, shape: Shape, number: int) -> Example:
        (_, target, *weight), attrs, _ = super().example(rng, dtype, shape, number)
        grad = np.shape(target) if attrs["reduction"] == "none" else ()
        total = np.array(7.5, np.float32)
        return Example([grad, target, total, *weight], {**attrs, "classes": shape[1]})
