"""Convolution and pooling, forward and backward."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.frontends.torch.aten.arguments import repeated_for, require
from opbase.frontends.torch.aten.table import entry
from opbase.frontends.torch.context import context_of
from opbase.ops.decompositions import windows
from opbase.ops.decompositions.calls import expanded, launch, launch_all, moved, reshaped
from opbase.ops.decompositions.norms import as_rows
from opbase.ops.decompositions.resampling import (
    Positions,
    Taps,
    adaptive_windows,
    resampled,
    resampled_grad,
    window_sums,
)
from opbase.runtime.device import device_of
from opbase.runtime.memory.tensor import Tensor

Sizes = Sequence[int]
_FULL_PRECISION = (
    "float32 convolutions ran in full precision, as on the CPU. A card defaults to HF32, which is "
    "quicker and coarser: set torch.npu.conv.allow_hf32 to True for that"
)


def _window(rank: int, stride: Sizes, padding: Sizes, dilation: Sizes) -> windows.Window:
    steps, pads, gaps = (repeated_for(each, rank) for each in (stride, padding, dilation))
    return windows.Window(steps, gaps, pads, pads)


def _in_hf32(x: Tensor) -> bool:
    """Unasked, HF32 would put a model's gradients far from the CPU's."""
    device = device_of(x)
    context = context_of(device)
    is_asked = context.allow_hf32.get("conv")
    if is_asked is None and x.dtype is DType.FLOAT32 and "hf32" in device.chip.cube.depth:
        context.notes[_FULL_PRECISION] = None
    return bool(is_asked)


@entry("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    same = all(each is None or each.dtype is x.dtype for each in (weight, bias))
    require(x.dtype.is_float and same and x.ndim == weight.ndim > 2, "the operands do not match")
    window = _window(x.ndim - 2, stride, padding, dilation)
    hf32 = _in_hf32(x)
    if not transposed:
        return windows.conv(x, weight, bias, window, groups, hf32)
    extra = repeated_for(output_padding, x.ndim - 2)
    return windows.conv_transpose(x, weight, bias, window, groups, extra, hf32)


@entry("convolution_backward")
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    how = _window(x.ndim - 2, stride, padding, dilation), groups, _in_hf32(x)
    for_x = for_weight = for_bias = None
    if mask[0] and transposed:
        for_x = windows.conv(grad, weight, None, *how)
        require(for_x.shape == x.shape, "its output padding exceeds its stride")
    elif mask[0]:
        for_x = windows.conv_grad_input(grad, weight, x.shape[2:], *how)
    if mask[1]:
        images, results = (grad, x) if transposed else (x, grad)
        for_weight = windows.conv_grad_weight(images, results, weight.shape[2:], *how)
    if mask[2]:
        for_bias = launch("sum", grad, axis=(0, *range(2, grad.ndim)))
    return for_x, for_weight, for_bias


def _images(x: Tensor) -> Tensor:
    require(x.ndim in (3, 4) and min(x.shape[-3:]) > 0, "it needs images")
    return x if x.ndim == 4 else reshaped(x, (1, *x.shape))


def _as_given(x: Tensor, y: Tensor) -> Tensor:
    return y if x.ndim == 4 else y[0]


def _pooling(kernel: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool) -> dict[str, Any]:
    kernel, padding = repeated_for(kernel, 2), repeated_for(padding, 2)
    require(all(2 * a <= b for a, b in zip(padding, kernel, strict=True)), "it pads too much")
    stride = repeated_for(stride or kernel, 2)
    return {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}


def _max_pooling(
    kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> dict[str, Any]:
    return {**_pooling(kernel, stride, padding, ceil_mode), "dilation": repeated_for(dilation, 2)}


@entry("max_pool2d_with_indices")
def max_pool(x: Tensor, *options: Any) -> tuple[Tensor, ...]:
    results = launch_all("max_pool2d_with_indices", _images(x), **_max_pooling(*options))
    return tuple(_as_given(x, y) for y in results)


@entry("max_pool2d_with_indices_backward")
def max_pool_backward(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    attrs = _max_pooling(*options[:-1])
    return _as_given(x, launch("max_pool2d_grad", _images(x), _images(grad), **attrs))


def _means(shape: Sequence[int], rank: int, *options: Any) -> Positions:
    """Any average pooling, one axis at a time."""
    kernel, stride, padding, ceil_mode, counts_padding, divisor = options
    require(len(shape) - rank in (1, 2) and min(shape[1:]) > 0 and divisor != 0, "it does not fit")
    axes = zip(
        *[repeated_for(each, rank) for each in (kernel, stride or kernel, padding)], strict=True
    )
    tables: dict[int, Taps] = {}
    for axis, (taps, step, pad) in enumerate(axes, len(shape) - rank):
        size = shape[axis]
        require(0 <= 2 * pad <= taps and step > 0, "it pads too much")
        starts = np.arange(-pad, min(size + pad - taps + (step if ceil_mode else 1), size), step)
        require(starts.size, "its result is empty")
        ends = np.minimum(starts + taps, size + pad)
        inside = starts.clip(0), np.minimum(ends, size)
        counts = ends - starts if counts_padding else inside[1] - inside[0]
        tables[axis] = window_sums(*inside, counts if divisor is None else 1 if tables else divisor)
    return tables


def _plain_means(*options: Any) -> dict[str, Any]:
    return {**_pooling(*options[:4]), "count_include_pad": options[4]}


@entry("avg_pool2d")
def avg_pool(x: Tensor, *options: Any) -> Tensor:
    if options[-1] is not None:
        return resampled(x, _means(x.shape, 2, *options))
    return _as_given(x, launch("avg_pool2d", _images(x), **_plain_means(*options)))


@entry("avg_pool2d_backward")
def avg_pool_backward(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    if options[-1] is not None:
        return resampled_grad(grad, x.shape, _means(x.shape, 2, *options))
    attrs = _plain_means(*options)
    return _as_given(x, launch("avg_pool2d_grad", _images(grad), input_size=x.shape[-2:], **attrs))


entry("avg_pool3d")(lambda x, *options: resampled(x, _means(x.shape, 3, *options)))
entry("avg_pool3d_backward")(lambda g, x, *a: resampled_grad(g, x.shape, _means(x.shape, 3, *a)))


def _even_windows(sizes: Sizes, counts: Sizes) -> tuple[Any, ...]:
    """The options of a plain 2-D pooling that adapts to the sizes, if there is one."""
    kernel, stride = list[int](), list[int]()
    for size, count in zip(sizes, counts, strict=True):
        starts, ends = adaptive_windows(size, count)
        kernel += {*(ends - starts).tolist()}
        stride += {*np.diff(starts).tolist()} or {1}
    is_planar = len(counts) == len(kernel) == len(stride) == 2
    return (kernel, stride, [0]) if is_planar and all(stride) else ()


def _adaptive_means(shape: Sequence[int], counts: Sizes) -> Positions:
    axes = enumerate(counts, len(shape) - len(counts))
    spans = {axis: adaptive_windows(shape[axis], count) for axis, count in axes}
    return {
        axis: window_sums(starts, ends, ends - starts) for axis, (starts, ends) in spans.items()
    }


@entry("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(x: Tensor, counts: Sizes) -> Tensor:
    require(x.ndim - len(counts) in (1, 2) and min(*x.shape[1:], *counts) > 0, "it does not fit")
    if options := _even_windows(x.shape[-len(counts) :], counts):
        return avg_pool(x, *options, False, True, None)
    return resampled(x, _adaptive_means(x.shape, counts))


def _adaptive_avg_pool_backward(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    require(grad.size, "it is empty")
    if options := _even_windows(x.shape[-rank:], grad.shape[-rank:]):
        return avg_pool_backward(grad, x, *options, False, True, None)
    return resampled_grad(grad, x.shape, _adaptive_means(x.shape, grad.shape[-rank:]))


def _max_over(x: Tensor, places: Sequence[Array]) -> tuple[Tensor, Tensor]:
    """Each of the last axes has the places of its windows' elements, by output and then by tap."""
    first, counts = x.ndim - len(places), [len(each) for each in places]
    gathered = resampled(x, {axis: each.ravel() for axis, each in enumerate(places, first)})
    leading = x.shape[:first]
    spread = reshaped(gathered, (*leading, *[size for each in places for size in each.shape]))
    taps = range(first + 1, spread.ndim, 2)
    values, winners = launch_all("argmax", spread, axis=[*taps], with_values=True)
    numbers = reshaped(launch("arange", count=prod(x.shape[first:])), x.shape[first:])
    numbers = resampled(numbers, {axis: each.ravel() for axis, each in enumerate(places)})
    numbers = moved(reshaped(numbers, spread.shape[first:]), [n - first for n in taps], len(places))
    rows = expanded(
        as_rows(numbers, len(places)), (*leading, *counts, numbers.size // prod(counts))
    )
    return values, launch("gather_elements", rows, reshaped(winners, (*values.shape, 1)), axis=-1)[
        ..., 0
    ]


@entry("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(x: Tensor, counts: Sizes) -> tuple[Tensor, ...]:
    require(x.ndim - len(counts) in (1, 2) and min(*x.shape[1:], *counts) > 0, "it does not fit")
    sizes = x.shape[-len(counts) :]
    if options := _even_windows(sizes, counts):
        return max_pool(x, *options, [1], False)
    spans = map(adaptive_windows, sizes, counts)
    return _max_over(x, [window_sums(starts, ends, 1).indices.T for starts, ends in spans])


@entry("max_pool3d_with_indices")
def max_pool3d(
    x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> tuple[Tensor, ...]:
    require(x.ndim in (4, 5) and min(x.shape[1:]) > 0, "it needs volumes")
    options = [repeated_for(each, 3) for each in (kernel, stride or kernel, padding, dilation)]
    places = []
    for size, taps, step, pad, gap in zip(x.shape[-3:], *options, strict=True):
        require(0 <= 2 * pad <= taps and min(step, gap) > 0, "it pads too much")
        end = size + pad - (taps - 1) * gap + (step - 1) * ceil_mode
        at = np.arange(-pad, min(end, size), step)[:, None] + np.arange(taps) * gap
        is_inside = (at >= 0) & (at < size)
        require(at.size and is_inside.any(1).all(), "a window lies outside")
        # A tap in the padding repeats the window's first element.
        places.append(np.where(is_inside, at, np.where(is_inside, at, size).min(1, keepdims=True)))
    return _max_over(x, places)


def _to_winners(rank: int, grad: Tensor, x: Tensor, *others: Any) -> Tensor:
    """The last of the arguments has the place in its plane that each gradient goes to."""
    first = x.ndim - rank
    zeros = launch("fill", shape=(*x.shape[:first], prod(x.shape[first:])), dtype=x.dtype)
    operands = [as_rows(each, first) for each in (others[-1], grad)]
    return reshaped(launch("scatter_add", zeros, *operands, axis=-1, inplace=True), x.shape)


entry("max_pool3d_with_indices_backward")(partial(_to_winners, 3))
for _rank in (2, 3):
    entry(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_avg_pool_backward, _rank))
    entry(f"adaptive_max_pool{_rank}d_backward")(partial(_to_winners, _rank))
