"""PyTorch's conventions for axes, reductions and result dtypes."""

from collections.abc import Sequence

import numpy as np
import torch

from opbase.core.dtypes import Array, DType
from opbase.frontends.torch.tensors import Unsupported, our_dtype
from opbase.ops.decompositions.calls import normalized_axis, reshaped
from opbase.runtime.memory.tensor import Tensor

Dims = Sequence[int] | int | None
REDUCTIONS = ("none", "mean", "sum")  # by the number that the schemas use


def require(condition: object, why: str) -> None:
    """Otherwise the host takes the call, and it has PyTorch's own error if the call is wrong."""
    if not condition:
        raise Unsupported(why)


def axis_of(x: Tensor, dim: int) -> int:
    """A tensor with no axes counts as having one."""
    return normalized_axis(dim, max(x.ndim, 1))


def axes_of(x: Tensor, dims: Dims) -> list[int]:
    """None and an empty list mean all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    axes = sorted(axis_of(x, dim) for dim in listed)
    require(len(set(axes)) == len(axes), "an axis is named twice")
    return axes if x.ndim else []


def with_an_axis(x: Tensor) -> Tensor:
    return x if x.ndim else reshaped(x, [1])


def default_float() -> DType:
    return our_dtype(torch.get_default_dtype())


def as_number(value: float, dtype: DType) -> float:
    """What a Python number becomes when it is stored."""
    if dtype is DType.BOOL:
        return int(bool(value))
    return float(value) if dtype.is_float or value != value or abs(value) > 2**64 else int(value)


def rounded(value: float, dtype: DType) -> float:
    """For the operators that convert a number to their tensor's float type before they use it."""
    with np.errstate(over="ignore"):
        return float(np.float64(value).astype(dtype.numpy)) if dtype.is_float else value


def repeated_for(sizes: Sequence[int] | int, rank: int) -> list[int]:
    """One number stands for all spatial axes."""
    sizes = [sizes] if isinstance(sizes, int) else [*sizes]
    require(len(sizes) in (1, rank), f"{sizes} does not suit {rank} spatial axes")
    return sizes * (rank // len(sizes))


def are_probabilities(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())
