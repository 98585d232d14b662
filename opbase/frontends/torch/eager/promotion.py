"""PyTorch's rule for the dtype in which mixed operands are computed."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch


def result_dtype(operands: Iterable[Any], floats: bool) -> torch.dtype:
    """Tensors with axes decide. Those without, and then numbers, count only if of a higher kind.

    With `floats`, integers and booleans become the default float type.
    """
    with_axes, without_axes, numbers = (list[torch.dtype]() for _ in range(3))
    for operand in operands:
        if isinstance(operand, torch.Tensor):
            (with_axes if operand.ndim else without_axes).append(operand.dtype)
        elif operand is not None:
            numbers.append(_dtype_of(operand))
    ranked = [reduce(torch.promote_types, d) for d in (with_axes, without_axes, numbers) if d]
    dtype = max(ranked, key=kind)  # the first of the highest kind
    return torch.get_default_dtype() if floats and kind(dtype) < kind(torch.float32) else dtype


def kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _dtype_of(number: complex) -> torch.dtype:
    if isinstance(number, int):
        return torch.bool if isinstance(number, bool) else torch.int64
    return torch.complex64 if isinstance(number, complex) else torch.get_default_dtype()
