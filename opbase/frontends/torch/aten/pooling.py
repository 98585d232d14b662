"""Pooling, forward and backward."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opbase.frontends.torch.aten.arguments import repeated_for, require
from opbase.frontends.torch.aten.convolution import Sizes, window_for
from opbase.frontends.torch.aten.table import entry
from opbase.ops.decompositions import pooling
from opbase.ops.decompositions.calls import launch, launch_all, reshaped
from opbase.ops.decompositions.norms import as_rows
from opbase.ops.decompositions.resampling import (
    Positions,
    adaptive_windows,
    resampled,
    resampled_grad,
    window_sums,
)
from opbase.ops.decompositions.windows import Window
from opbase.runtime.memory.tensor import Tensor


def _images(x: Tensor) -> Tensor:
    require(x.ndim in (3, 4) and min(x.shape[-3:]) > 0, "it needs images")
    return x if x.ndim == 4 else reshaped(x, (1, *x.shape))


def _as_given(x: Tensor, y: Tensor) -> Tensor:
    return y if x.ndim == 4 else y[0]


def _checked_window(
    rank: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)
) -> tuple[Sizes, Window]:
    kernel, window = (
        repeated_for(kernel, rank),
        window_for(rank, stride or kernel, padding, dilation),
    )
    require(all(2 * a <= b for a, b in zip(window.before, kernel, strict=True)), "it pads too much")
    return kernel, window


def _pooling(kernel: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool) -> dict[str, Any]:
    kernel, window = _checked_window(2, kernel, stride, padding)
    sizes = {"kernel_size": kernel, "stride": window.stride, "padding": window.before}
    return {**sizes, "ceil_mode": ceil_mode}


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


def _means(shape: Sizes, rank: int, *options: Any) -> Positions:
    require(len(shape) - rank in (1, 2) and min(shape[1:]) > 0, "it does not fit")
    require(options[-1] != 0, "its divisor is 0")
    return pooling.means(shape, *_checked_window(rank, *options[:3]), *options[3:])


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


@entry("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(x: Tensor, counts: Sizes) -> tuple[Tensor, ...]:
    require(x.ndim - len(counts) in (1, 2) and min(*x.shape[1:], *counts) > 0, "it does not fit")
    sizes = x.shape[-len(counts) :]
    if options := _even_windows(sizes, counts):
        return max_pool(x, *options, [1], False)
    spans = map(adaptive_windows, sizes, counts)
    return pooling.maxima_with_indices(x, [window_sums(*span, 1).indices.T for span in spans])


@entry("max_pool3d_with_indices")
def max_pool3d(x: Tensor, *options: Any) -> tuple[Tensor, ...]:
    require(x.ndim in (4, 5) and min(x.shape[1:]) > 0, "it needs volumes")
    places = pooling.window_places(x.shape, *_checked_window(3, *options[:4]), options[4])
    return pooling.maxima_with_indices(x, places)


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
