"""Norms with parameters for each channel, on tensors whose first axes are batch and channel."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.nn.group_passes import normalise_groups
from opbase.ops.nn.norms import affine, centring_error, mean_of, normalised_layout, standardised
from opbase.ops.rows import RowNormaliser, RowPlan, as_float32, works_row_by_row
from opbase.ops.templates.boxes import map_tiles
from opbase.ops.templates.vector import VectorOperator
from opbase.runtime.arguments import whole_number
from opbase.runtime.operators.examples import Example, extreme_array, random_array
from opbase.runtime.operators.registry import register_kernel

_EXAMPLES: list[Shape] = [
    (2, 6, 7, 11),
    (1, 3),
    (0, 3, 5),
    (1, 6, 20011),
    (2, 9, 16, 8),
    (1009, 6),
    (2, 3, 0),
]
# Smaller planes go many to a tile.
_LEAST_PLANE = 128
_BENCHMARKS = {"small": (1, 32, 8, 8), "large": (8, 128, 64, 64), "ragged": (3, 96, 53, 59)}


def _result(operator: VectorOperator, x: Layout, *parameters: Layout | None) -> Layout:
    if x.ndim < 2:
        raise invalid_tensor(
            f"{operator.name} needs a batch and a channel axis, not {list(x.shape)}"
        )
    for parameter in filter(None, parameters):
        if parameter.shape != x.shape[1:2]:
            raise invalid_tensor(
                f"{operator.name} needs parameters of [{x.shape[1]}], one for each channel of "
                f"{list(x.shape)}, not {list(parameter.shape)}"
            )
    return normalised_layout(operator, x, filter(None, parameters))


def by_channel(parameters: Sequence[Any], rank: int) -> list[Any]:
    """Views or arrays, shaped to broadcast against a tensor of that rank."""
    return [each[(..., *[None] * (rank - 2))] for each in parameters]


@register_kernel("group_norm")
class GroupNorm(RowNormaliser):
    """A layer norm over each of `num_groups` runs of channels; `weight` and `bias` are [C]."""

    default_buffers, batch_elements = 2, 1
    channels_first = True

    def init(self, *, num_groups: int, eps: float = 1e-5) -> None:
        self.groups = whole_number(num_groups, "group_norm: num_groups", least=1)
        self.eps = float(self.number("eps", eps, least=0))

    def infer(self, x: Layout, weight: Layout | None = None, bias: Layout | None = None) -> Layout:
        result = _result(self, x, weight, bias)
        if x.shape[1] % self.groups:
            raise invalid_tensor(
                f"group_norm: {self.groups} groups do not divide {x.shape[1]} channels"
            )
        return result

    def row_length(self, inputs: Sequence[Layout]) -> int:
        return prod(inputs[0].shape[1:]) // self.groups

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, *parameters, out = operands
        shape = (x.dims[0], self.groups, x.dims[1] // self.groups, prod(x.dims[2:]))
        has_planes = x.size and shape[3] >= _LEAST_PLANE and x.strides[-1] == 1 == out.strides[-1]
        if has_planes and tiling["rows"] == 1 and works_row_by_row(tk.chip()):
            own = [each.reshape(*shape[1:3]) for each in parameters]
            keys = {key: tiling[key] for key in ("tile", "buffers", "cores")}
            normalise_groups(x.reshape(*shape), own, out.reshape(*shape), self.eps, **keys)
            return
        views = [x.reshape(*shape), *[each.reshape(*shape[1:3], 1) for each in parameters]]
        plan = RowPlan([*views, out.reshape(*shape)], shape, [2, 3], tiling)
        for rows, (values, *rest), (target,) in plan.each(len(views), as_float32):
            rows.store((affine(rows, standardised(rows, values, self.eps), rest), target))

    def reference(self, x: Array, *parameters: Array) -> Any:
        groups = x.reshape(len(x), self.groups, self.reduction_length(x))
        centred = groups - mean_of(groups, (2,))
        normed = (centred / np.sqrt(mean_of(np.square(centred), (2,)) + self.eps)).reshape(x.shape)
        for step, each in zip((np.multiply, np.add), by_channel(parameters, x.ndim), strict=False):
            normed = step(normed, each)
        return normed

    def absolute_error(self, *inputs: Array) -> Any:
        x, *parameters = inputs
        groups = x.reshape(len(x), self.groups, self.reduction_length(x))
        return centring_error(groups, (2,), self.eps, *parameters).reshape(x.shape)

    def reduction_length(self, *inputs: Array) -> int:
        return prod(inputs[0].shape[1:]) // self.groups

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([extreme_array(rng, (37, 4, 3), dtype, largest=1e4)], {"num_groups": 2})
        for shape in _EXAMPLES:
            yield Example([shape, shape[1:2], shape[1:2]], {"num_groups": 3})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            label: Example([shape, shape[1:2], shape[1:2]], {"num_groups": 32})
            for label, shape in _BENCHMARKS.items()
        }


@register_kernel("batch_norm")
class BatchNorm(VectorOperator):
    """`(x - mean) / sqrt(var + eps) * weight + bias` with statistics of [C], for inference."""

    in_place, temporaries = True, 2
    channels_first = takes_blocked_images = True

    def init(self, *, eps: float = 1e-5) -> None:
        self.eps = float(self.number("eps", eps, least=0))

    def infer(self, x: Layout, weight: Layout, bias: Layout, mean: Layout, var: Layout) -> Layout:
        return _result(self, x, weight, bias, mean, var)

    def streamed(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Sequence[Layout]:
        return [inputs[0], *outputs]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, *parameters, out = operands
        map_tiles(self._normalised, [x, *by_channel(parameters, x.ndim)], [out], **tiling)

    def _normalised(self, *tiles: tk.View) -> tk.View:
        x, weight, bias, mean, var = map(as_float32, tiles)
        return (x - mean) * (weight * tk.rsqrt(var + self.eps)) + bias

    def reference(self, x: Array, *parameters: Array) -> Any:
        weight, bias, mean, var = by_channel(parameters, x.ndim)
        return (x - mean) / np.sqrt(var + self.eps) * weight + bias

    @classmethod
    def _example(cls, rng: np.random.Generator, shape: Shape, dtype: DType) -> Example:
        return Example([shape, *[shape[1:2]] * 3, np.abs(random_array(rng, shape[1:2], dtype))])

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [cls._example(rng, shape, dtype) for shape in _EXAMPLES]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: cls._example(rng, shape, tk.f16) for label, shape in _BENCHMARKS.items()}
