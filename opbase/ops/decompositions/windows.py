"""Convolution and pooling along one or two axes. One runs as two, the first of size 1."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opbase.core.dtypes import DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Shape, ceil_div
from opbase.ops.decompositions.calls import cast, expanded, filled, launch, launch_all, reshaped
from opbase.ops.decompositions.matmuls import on_cube
from opbase.ops.templates.boxes import replaced
from opbase.runtime.memory.tensor import Tensor


class Window(NamedTuple):
    """A number for each spatial axis."""

    stride: Sequence[int]
    dilation: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]

    @property
    def attrs(self) -> dict[str, Any]:
        padding = _two(self.before, 0) + _two(self.after, 0)
        return {"stride": _two(self.stride), "dilation": _two(self.dilation), "padding": padding}


def _two(sizes: Sequence[int], first: int = 1) -> Shape:
    return (first, *sizes)[-2:]


def _planar(x: Tensor) -> Tensor:
    if x.ndim not in (3, 4):
        raise invalid_tensor(f"it has {x.ndim - 2} spatial axes, and only 1 or 2 are supported")
    return x if x.ndim == 4 else reshaped(x, (*x.shape[:2], 1, x.shape[2]))


def _like(x: Tensor, y: Tensor) -> Tensor:
    return y if x.ndim == 4 else y[:, :, 0]


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    y = on_cube("conv2d", _planar(x), _planar(weight), bias, groups=groups, **window.attrs)
    return _like(x, y)


def conv_grad_input(
    grad_out: Tensor, weight: Tensor, size: Sequence[int], window: Window, groups: int
) -> Tensor:
    """`size` is that of the input's spatial axes."""
    operands, attrs = map(_planar, (grad_out, weight)), {"input_size": _two(size), "groups": groups}
    return _like(grad_out, on_cube("conv2d_grad_input", *operands, **attrs, **window.attrs))


def conv_grad_weight(
    x: Tensor, grad_out: Tensor, kernel: Sequence[int], window: Window, groups: int
) -> Tensor:
    operands, attrs = map(_planar, (x, grad_out)), {"kernel_size": _two(kernel), "groups": groups}
    return _like(x, on_cube("conv2d_grad_weight", *operands, **attrs, **window.attrs))


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    output_padding: Sequence[int],
) -> Tensor:
    axes = zip(x.shape[2:], weight.shape[2:], *window, output_padding, strict=True)
    size = [
        (count - 1) * stride + (taps - 1) * dilation + 1 + extra - before - after
        for count, taps, stride, dilation, before, after, extra in axes
    ]
    y = conv_grad_input(x, weight, size, window, groups)
    return y if bias is None else launch("add", y, reshaped(bias, (-1, *[1] * len(size))))


def pool(name: str, x: Tensor, kernel: Sequence[int], window: Window, **attrs: Any) -> list[Tensor]:
    """The results of one of the pooling operators."""
    results = launch_all(name, _planar(x), kernel_size=_two(kernel), **window.attrs, **attrs)
    return [_like(x, y) for y in results]


def adaptive_spans(size: int, count: int) -> list[tuple[int, int]]:
    """The start and the end of each of `count` windows that cover an axis."""
    return [(n * size // count, ceil_div((n + 1) * size, count)) for n in range(count)]


def _window_sums(x: Tensor, axis: int, size: int, count: int, backwards: bool) -> Tensor:
    """Each element of a window is read once, and added to that window; backwards, the reverse."""
    spans = adaptive_spans(size, count)
    elements = [at for span in spans for at in range(*span)]
    owners = [number for number, span in enumerate(spans) for _ in range(*span)]
    read, written = (owners, elements) if backwards else (elements, owners)
    shape = replaced(x.shape, axis, size if backwards else count)
    terms = launch("resample", x, axes=[axis], positions=[read])
    return launch("resample_grad", terms, shape=shape, axes=[axis], positions=[written])


def _window_sizes(sizes: Sequence[int], counts: Sequence[int]) -> Tensor:
    total = expanded(filled((), 1, DType.FLOAT32), sizes)
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        total = _window_sums(total, axis, size, count, backwards=False)
    return total


def adaptive_means(x: Tensor, counts: Sequence[int]) -> Tensor:
    """Over windows that may differ in size and overlap, along the last axes."""
    sizes, y = x.shape[-len(counts) :], cast(x, DType.FLOAT32)
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True), x.ndim - len(counts)):
        y = _window_sums(y, axis, size, count, backwards=False)
    return cast(launch("div", y, _window_sizes(sizes, counts)), x.dtype)


def adaptive_means_grad(grad: Tensor, sizes: Sequence[int]) -> Tensor:
    counts = grad.shape[-len(sizes) :]
    y = launch("div", cast(grad, DType.FLOAT32), _window_sizes(sizes, counts))
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True), y.ndim - len(counts)):
        y = _window_sums(y, axis, size, count, backwards=True)
    return cast(y, grad.dtype)
