"""Convolution and pooling, forward and backward."""

from collections.abc import Sequence
from typing import Any

from opbase.frontends.torch.aten.arguments import repeated_for, require
from opbase.frontends.torch.aten.table import entry
from opbase.ops.decompositions import windows
from opbase.ops.decompositions.calls import launch, launch_all, reshaped, scaled
from opbase.ops.decompositions.norms import as_rows
from opbase.runtime.memory.tensor import Tensor

Sizes = Sequence[int]


def _window(rank: int, stride: Sizes, padding: Sizes, dilation: Sizes) -> windows.Window:
    steps, pads, gaps = (repeated_for(each, rank) for each in (stride, padding, dilation))
    return windows.Window(steps, gaps, pads, pads)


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
    if not transposed:
        return windows.conv(x, weight, bias, window, groups)
    extra = repeated_for(output_padding, x.ndim - 2)
    return windows.conv_transpose(x, weight, bias, window, groups, extra)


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
    how = _window(x.ndim - 2, stride, padding, dilation), groups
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


def _avg_pooling(*options: Any) -> tuple[dict[str, Any], float]:
    """Its attributes, and a factor for the result."""
    *geometry, counts_padding, divisor = options
    attrs = {**_pooling(*geometry), "count_include_pad": counts_padding or divisor is not None}
    require(divisor is None or (divisor and not attrs["ceil_mode"]), "it has its own divisor")
    return attrs, attrs["kernel_size"][0] * attrs["kernel_size"][1] / divisor if divisor else 1


@entry("max_pool2d_with_indices")
def max_pool(x: Tensor, *options: Any) -> tuple[Tensor, ...]:
    results = launch_all("max_pool2d_with_indices", _images(x), **_max_pooling(*options))
    return tuple(_as_given(x, y) for y in results)


@entry("max_pool2d_with_indices_backward")
def max_pool_backward(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    attrs = _max_pooling(*options[:-1])
    return _as_given(x, launch("max_pool2d_grad", _images(x), _images(grad), **attrs))


@entry("avg_pool2d")
def avg_pool(x: Tensor, *options: Any) -> Tensor:
    attrs, factor = _avg_pooling(*options)
    return _as_given(x, scaled(launch("avg_pool2d", _images(x), **attrs), factor))


@entry("avg_pool2d_backward")
def avg_pool_backward(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    attrs, factor = _avg_pooling(*options)
    y = launch("avg_pool2d_grad", _images(grad), input_size=x.shape[-2:], **attrs)
    return _as_given(x, scaled(y, factor))


def _even_windows(sizes: Sizes, counts: Sizes) -> tuple[Any, ...] | None:
    """The options of a plain pooling that adapts to the sizes, if there is one."""
    kernel, stride = [], []
    for size, count in zip(sizes, counts, strict=True):
        spans = windows.adaptive_spans(size, count)
        kernel.append(spans[0][1])
        stride.append(spans[1][0] if count > 1 else 1)
        if not stride[-1] or spans != [
            (n * stride[-1], n * stride[-1] + kernel[-1]) for n in range(count)
        ]:
            return None
    return kernel, stride, [0], False, True, None


@entry("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(x: Tensor, counts: Sizes) -> Tensor:
    rank = len(counts)
    require(x.ndim - rank in (1, 2) and min(*x.shape[1:], *counts) > 0, "the sizes do not fit")
    if rank == 2 and (options := _even_windows(x.shape[-2:], counts)):
        return avg_pool(x, *options)
    return windows.adaptive_means(x, counts)


@entry("_adaptive_avg_pool2d_backward")
def adaptive_avg_pool_backward(grad: Tensor, x: Tensor) -> Tensor:
    if options := _even_windows(x.shape[-2:], grad.shape[-2:]):
        return avg_pool_backward(grad, x, *options)
    return windows.adaptive_means_grad(grad, x.shape[-2:])


entry("_adaptive_avg_pool3d_backward")(lambda g, x: windows.adaptive_means_grad(g, x.shape[-3:]))


@entry("adaptive_max_pool2d")
def adaptive_max_pool(x: Tensor, counts: Sizes) -> tuple[Tensor, ...]:
    options = _even_windows(_images(x).shape[2:], counts) if min(counts) > 0 else None
    require(options, "its windows are uneven")
    return max_pool(x, *(options or ())[:3], [1], False)


@entry("adaptive_max_pool2d_backward")
def adaptive_max_pool_backward(grad: Tensor, x: Tensor, places: Tensor) -> Tensor:
    zeros = launch("fill", shape=(*x.shape[:-2], x.shape[-2] * x.shape[-1]), dtype=x.dtype)
    operands = [as_rows(each, x.ndim - 2) for each in (places, grad)]
    return reshaped(launch("scatter_add", zeros, *operands, axis=-1, inplace=True), x.shape)
