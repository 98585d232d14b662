"""Convolution, forward and backward."""

from collections.abc import Sequence

from opbase.core.dtypes import DType
from opbase.frontends.torch.aten.arguments import repeated_for, require
from opbase.frontends.torch.aten.table import entry
from opbase.frontends.torch.context import context_of
from opbase.ops.decompositions import windows
from opbase.ops.decompositions.calls import launch
from opbase.runtime.device import device_of
from opbase.runtime.memory.tensor import Tensor

Sizes = Sequence[int]
_FULL_PRECISION = (
    "float32 convolutions ran in full precision, as on the CPU. A card defaults to HF32, which is "
    "quicker and coarser: set torch.npu.conv.allow_hf32 to True for that"
)


def window_for(rank: int, stride: Sizes, padding: Sizes, dilation: Sizes) -> windows.Window:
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
    window = window_for(x.ndim - 2, stride, padding, dilation)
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
    how = window_for(x.ndim - 2, stride, padding, dilation), groups, _in_hf32(x)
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
