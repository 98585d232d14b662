"""Batch norm for training, in the four steps that the vendor's compilers make of it.

Images are N × C × anything, and statistics and parameters are C float32 values.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType, Format
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape, block_elements
from opbase.ops.nn.channel_norms import by_channel
from opbase.ops.rows import as_float32
from opbase.ops.templates.boxes import boxes, fill, map_tiles, spread, without_repeats
from opbase.ops.templates.vector import VectorOperator
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

_EXAMPLES: list[Shape] = [(2, 19, 7, 11), (3, 2), (2, 3, 9001), (1009, 6)]
_BENCHMARKS = {"small": (1, 32, 8, 8), "large": (8, 128, 64, 64), "ragged": (3, 96, 53, 59)}


class _BatchNormStep(VectorOperator):
    channels_first = takes_blocked_images = True
    temporaries = 3
    images, statistics = 1, 0  # how many of each lead the inputs

    def init(self, *, eps: float = 1e-5) -> None:
        self.eps = float(self.number("eps", eps, least=0))

    def channel_layout(self, images: Sequence[Layout], statistics: Sequence[Layout]) -> Layout:
        """Checks the inputs, and gives the layout of a statistic."""
        x, dtype = images[0], self.input_dtype(*images)
        if x.ndim < 2 or not x.size or any(other.shape != x.shape for other in images):
            shapes = " and ".join(str(list(each.shape)) for each in images)
            raise invalid_tensor(f"{self.name} needs {dtype} images of one shape, not {shapes}")
        for each in statistics:
            if each.shape != x.shape[1:2] or each.dtype is not tk.f32:
                raise invalid_tensor(
                    f"{self.name} needs {x.shape[1]} float32 values, one for each channel, not "
                    f"{list(each.shape)} {each.dtype}"
                )
        return Layout.dense(x.shape[1:2], tk.f32)

    def streamed(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Sequence[Layout]:
        return [each for each in (*inputs, *outputs) if each.shape == inputs[0].shape]

    def default_tile(self, chip: Chip, inputs: Sequence[Layout], tiling: Tiling) -> int:
        streamed = self.streamed(inputs, self.outputs_for(inputs))
        x = inputs[0]
        share = max(x.size // chip.vector_cores, 1024)
        if x.format is Format.NC1HWC0:  # the vendor's kernels take one plane of blocks at a time
            share = min(share, prod(x.shape[2:]) * block_elements(x.dtype))
        return min(self.fitting_tile(chip, streamed, tiling["buffers"]), share)

    def reduction_length(self, *inputs: Array) -> int:
        return _count(inputs[0].shape)

    @classmethod
    def example(cls, rng: np.random.Generator, shape: Shape) -> Example:
        statistics = rng.uniform(0.5, 1.5, (cls.statistics, shape[1])).astype(np.float32)
        return Example([*[shape] * cls.images, *statistics])

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [cls.example(rng, shape) for shape in _EXAMPLES]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: cls.example(rng, shape) for label, shape in _BENCHMARKS.items()}


@register_kernel("bn_training_reduce")
class BnTrainingReduce(_BatchNormStep):
    """The sum and the sum of squares of each channel, in float32."""

    def init(self) -> None:  # type: ignore[override]
        pass

    def infer(self, x: Layout) -> Sequence[Layout]:
        return [self.channel_layout([x], [])] * 2

    def compute(self, x: tk.View, *sums: tk.View, **tiling: Any) -> None:
        _channel_sums(lambda tile: (tile, tile * tile), [x], sums, tiling)

    def reference(self, x: Array) -> Sequence[Array]:
        return _summed(x), _summed(x * x)


@register_kernel("bn_training_update")
class BnTrainingUpdate(_BatchNormStep):
    """Normalises `x` by the sums of `bn_training_reduce`, adds `residual`, and may apply ReLU.

    Also gives the new running mean and variance, and the batch's own mean and biased variance.
    """

    statistics = 6

    def init(self, *, eps: float = 1e-5, momentum: float = 0.1, relu: bool = False) -> None:
        super().init(eps=eps)
        self.momentum, self.relu = self.number("momentum", momentum, 0, 1), relu

    def infer(
        self,
        x: Layout,
        total: Layout,
        squares: Layout,
        weight: Layout,
        bias: Layout,
        running_mean: Layout,
        running_var: Layout,
        residual: Layout | None = None,
    ) -> Sequence[Layout]:
        statistics = total, squares, weight, bias, running_mean, running_var
        channel = self.channel_layout([x, residual or x], statistics)
        return [Layout.dense(x.shape, x.dtype), *[channel] * 4]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, total, squares, weight, bias, running_mean, running_var, *residual = operands[:-5]
        count, factors = _count(x.dims), [tk.scratch(total.dims, tk.f32) for _ in range(2)]

        def statistics(*tiles: tk.View) -> Sequence[tk.View]:
            total, squares, weight, bias, *running = tiles
            mean = total * (1 / count)
            var = tk.relu(squares * (1 / count) - mean * mean)
            scale = weight * tk.rsqrt(var + self.eps)
            return *self._running(running, mean, var, count), mean, var, scale, bias - mean * scale

        def normalised(tile: tk.View, scale: tk.View, shift: tk.View, *added: tk.View) -> tk.View:
            tile = as_float32(tile) * scale + shift
            tile = tile + as_float32(added[0]) if added else tile
            return tk.relu(tile) if self.relu else tile

        inputs = [total, squares, weight, bias, running_mean, running_var]
        map_tiles(statistics, inputs, [*operands[-4:], *factors], tile=256, buffers=1, cores=None)
        tk.barrier()
        map_tiles(
            normalised, [x, *by_channel(factors, x.ndim), *residual], [operands[-5]], **tiling
        )

    def _running(self, old: Sequence[Any], mean: Any, var: Any, count: int) -> list[Any]:
        """Of tiles or arrays. The running variance is the unbiased one."""
        new = mean, var * (count / max(count - 1, 1))
        return [a * (1 - self.momentum) + b * self.momentum for a, b in zip(old, new, strict=True)]

    def reference(self, x: Array, total: Array, squares: Array, *others: Array) -> Sequence[Array]:
        (weight, bias, *running), residual, count = others[:4], others[4:], _count(x.shape)
        mean = total / count
        var = np.maximum(squares / count - mean * mean, 0)
        centre, scale, shift = by_channel([mean, weight / np.sqrt(var + self.eps), bias], x.ndim)
        y = (x - centre) * scale + shift + (residual[0] if residual else 0)
        return (
            np.maximum(y, 0) if self.relu else y,
            *self._running(running, mean, var, count),
            mean,
            var,
        )

    @classmethod
    def example(cls, rng: np.random.Generator, shape: Shape) -> Example:
        x, total, squares, *others = super().example(rng, shape).inputs
        inputs = [x, total, np.multiply(squares, np.float32(_count(shape))), *others]
        return Example([*inputs, shape], {"relu": True}) if len(shape) > 2 else Example(inputs)


@register_kernel("bn_training_update_grad")
class BnTrainingUpdateGrad(_BatchNormStep):
    """The gradients of batch norm for its weight and its bias, from the batch's statistics."""

    images, statistics = 2, 2

    def infer(self, grad_out: Layout, x: Layout, mean: Layout, var: Layout) -> Sequence[Layout]:
        return [self.channel_layout([grad_out, x], [mean, var])] * 2

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        def terms(grad: tk.View, x: tk.View, mean: tk.View, var: tk.View) -> Sequence[tk.View]:
            return (x - mean) * tk.rsqrt(var + self.eps) * grad, grad

        inputs = [*operands[:2], *by_channel(operands[2:4], operands[0].ndim)]
        _channel_sums(terms, inputs, operands[4:], tiling)

    def reference(self, grad_out: Array, x: Array, *statistics: Array) -> Sequence[Array]:
        mean, var = by_channel(statistics, x.ndim)
        return _summed(grad_out * (x - mean) / np.sqrt(var + self.eps)), _summed(grad_out)


@register_kernel("bn_training_reduce_grad")
class BnTrainingReduceGrad(_BatchNormStep):
    """The gradient of batch norm for its input, from those of `bn_training_update_grad`."""

    images, statistics = 2, 5

    def infer(
        self,
        grad_out: Layout,
        x: Layout,
        grad_weight: Layout,
        grad_bias: Layout,
        weight: Layout,
        mean: Layout,
        var: Layout,
    ) -> Layout:
        self.channel_layout([grad_out, x], [grad_weight, grad_bias, weight, mean, var])
        return Layout.dense(x.shape, x.dtype)

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        grad_out, x, *statistics, out = operands

        def gradient(*tiles: tk.View) -> tk.View:
            *others, var = map(as_float32, tiles)
            result: tk.View = _input_grad(_count(x.dims), tk.rsqrt(var + self.eps), *others)
            return result

        map_tiles(gradient, [grad_out, x, *by_channel(statistics, x.ndim)], [out], **tiling)

    def reference(self, grad_out: Array, x: Array, *statistics: Array) -> Any:
        *others, var = by_channel(statistics, x.ndim)
        return _input_grad(_count(x.shape), (var + self.eps) ** -0.5, grad_out, x, *others)


def _input_grad(count: int, rstd: Any, *tensors: Any) -> Any:
    """dx = weight · rstd · (dy − (dbias + dweight · (x − mean) · rstd) / count)."""
    grad, x, grad_weight, grad_bias, weight, mean = tensors
    slope = grad_weight * rstd * (1 / count)
    return (grad - (x - mean) * slope - grad_bias * (1 / count)) * (weight * rstd)


def _channel_sums(
    terms: Callable[..., Sequence[tk.View]],
    inputs: Sequence[tk.View],
    sums: Sequence[tk.View],
    tiling: Mapping[str, Any],
) -> None:
    """Each tile adds its share to the sums in global memory."""
    for target in sums:
        fill(target, 0, **tiling)
    tk.barrier()
    # The boxes follow the last view, which is the first input once more.
    for box, views in boxes(
        _in_blocks([*inputs, *by_channel(sums, inputs[0].ndim), inputs[0]]), **tiling
    ):
        tiles = terms(*[as_float32(box.load(view)) for view in views[: len(inputs)]])
        for tile, target in zip(tiles, views[len(inputs) : -1], strict=True):
            tile = spread(tile, box.of(target))
            for axis, stride in enumerate(target.strides):
                tile = tile if stride or tile.dims[axis] == 1 else tk.reduce_sum(tile, axis)
            tk.copy(tk.buffered(tile, box.buffers), without_repeats(box.of(target)), atomic=True)


def _in_blocks(views: Sequence[tk.View]) -> list[tk.View]:
    """With the channels cut as NC1HWC0 has them, so that a tile's rows are single pixels."""
    x = views[0]
    block = block_elements(x.dtype)
    if x.format is not Format.NC1HWC0 or x.dims[1] % block:
        return [*views]
    return [v.reshape(*v.dims[:-3], x.dims[1] // block, block, *v.dims[-2:]) for v in views]


def _count(shape: Shape) -> int:
    return shape[0] * prod(shape[2:])


def _summed(x: Array) -> Array:
    return np.asarray(x.sum((0, *range(2, x.ndim))))
