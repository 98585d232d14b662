"""The order in which PyTorch stores the axes of an operator's result, outermost first.

A script can see it: `view` fails on other strides, and `reshape` and `contiguous` then copy where
they would have shared memory.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch

Order = Sequence[int]

# Beside those that PyTorch tags as pointwise.
_ELEMENTWISE = {
    *("_prelu_kernel", "_prelu_kernel_backward", "floor_divide", "rsub", "hardswish"),
    *(f"{name}_backward" for name in ("hardswish", "hardtanh", "leaky_relu", "log_sigmoid")),
    *(f"{name}_backward" for name in ("elu", "hardsigmoid", "mish", "softplus")),
}
_LIKE_INPUT = {
    *("flip", "sort", "index_put", "_unsafe_index_put", "index_fill"),
    *("huber_loss", "mse_loss", "smooth_l1_loss", "binary_cross_entropy"),
}
_ON_IMAGES = re.compile("pool2d|^max_pool3d|upsample|pad(2d|3d|_nd)|(batch|group)_norm")


def is_elementwise(op: Any) -> bool:
    is_tagged = torch.Tag.pointwise in op.tags and op._opname not in ("masked_fill", "clone")
    return is_tagged or op._opname in _ELEMENTWISE


def result_order(op: Any, args: Sequence[Any], rank: int) -> Order:
    """For an operator that is not elementwise."""
    name = op._opname
    only_crops = name == "constant_pad_nd" and max(args[1], default=0) <= 0
    if name in _LIKE_INPUT or only_crops:
        return elementwise_order(args[:1]) if rank == args[0].ndim else range(rank)
    if name == "index":
        return _indexed_order(args[0], args[1], rank)
    if name == "cat":
        is_channels_last = all(map(_is_channels_last, args[0]))
    elif name.startswith("convolution"):  # its images and its weight follow any gradient
        is_channels_last = any(map(_is_channels_last, args["backward" in name :][:2]))
    else:
        image = int("backward" in name and "upsample" not in name)
        is_channels_last = bool(_ON_IMAGES.search(name)) and _is_channels_last(args[image])
    return _channels_last(rank) if is_channels_last and rank > 3 else range(rank)


def elementwise_order(operands: Sequence[Any]) -> Order:
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    rank = max((each.ndim for each in tensors), default=0)
    if all(each.is_contiguous() for each in tensors):
        return range(rank)
    return _by_strides([_broadcast_strides(each, rank) for each in tensors])


def _broadcast_strides(tensor: torch.Tensor, rank: int) -> list[int]:
    own = [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [0] * (rank - tensor.ndim) + own


def _by_strides(operands: Sequence[Sequence[int]]) -> Order:
    """TensorIterator's insertion sort: of two axes, the first operand that has both decides."""
    order = [*reversed(range(len(operands[0])))]
    for start in range(1, len(order)):
        moving = start
        for inner in reversed(range(start)):
            pairs = ((each[order[inner]], each[order[moving]]) for each in operands)
            excess = next((a - b for a, b in pairs if a and b and a != b), 0)
            if excess < 0:
                break
            if excess:
                order[inner], order[moving], moving = order[moving], order[inner], inner
    return order[::-1]


def _indexed_order(x: torch.Tensor, indices: Sequence[Any], rank: int) -> Order:
    """As if elementwise over `x`, with stride 0 along the indices' axes, and the indices."""
    is_indexed, integers = list[bool](), []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        is_indexed += [index is not None] * (index.ndim if is_mask else 1)
        integers += [] if index is None or is_mask else [index]
    axes = [axis for axis, is_taken in enumerate(is_indexed) if is_taken]
    kept = [step for axis, step in enumerate(_broadcast_strides(x, x.ndim)) if axis not in axes]
    first = axes[0] if axes and axes[-1] - axes[0] < len(axes) else 0
    after = [0] * (len(kept) - first)
    source = kept[:first] + [0] * (rank - len(kept)) + kept[first:]
    others = [_broadcast_strides(index, rank - len(after)) + after for index in integers]
    return _by_strides([source, *others])


def _channels_last(rank: int) -> Order:
    return 0, *range(2, rank), 1


def _is_channels_last(x: torch.Tensor) -> bool:
    """As `suggest_memory_format`, which also goes by the strides of axes of one element."""
    if x.ndim not in (4, 5) or not x.numel() or not x.stride(1):
        return False
    span = 0
    for axis in reversed(_channels_last(x.ndim)):
        if x.stride(axis) < span or (axis == 0 and span == x.stride(1)):
            return False
        span = x.stride(axis) * x.shape[axis]
    return True


def inverse(order: Order) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
