"""Dropout with a mask of one bit for each element, as torch_npu keeps it."""

from collections.abc import Sequence
from typing import Any

import torch

from opbase import ops
from opbase.frontends.torch.context import next_seed
from opbase.frontends.torch.eager.memory_formats import elementwise_order, inverse
from opbase.frontends.torch.operators.custom import custom, gradient
from opbase.frontends.torch.signatures import in_parts
from opbase.runtime.memory.tensor import Tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_RAREST = 2**-10  # a probability of 16 bits is too coarse below this


@custom(
    "dropout_gen_mask(Tensor like, SymInt[] shape, float keep, int? seed) -> Tensor",
    is_random=True,
    meta=lambda like, shape, *_: like.new_empty(shape, dtype=torch.uint8),
)
def draw_mask(like: Tensor, shape: Sequence[int], keep: float, seed: int | None) -> Any:
    return ops.dropout_gen_mask(shape=shape, keep=keep, seed=next_seed() if seed is None else seed)


@custom(
    "dropout_do_mask(Tensor x, Tensor mask, float scale) -> Tensor",
    has_gradient=True,
    meta=lambda x, *_: x.new_empty(x.shape),
)
def _apply_mask(x: Tensor, mask: Tensor, scale: float) -> Any:
    return ops.dropout_do_mask(x, mask, scale=scale)


@gradient(_apply_mask, lambda inputs, outputs: inputs[1:])
def _backward(mask: Any, scale: float, grad: Any) -> Any:
    return (_apply_mask(grad, mask, scale),)


def dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    is_usual = train and _RAREST <= p <= 1 - _RAREST and x.dtype in _FLOATS and x.numel()
    # Our operators have no rules for forward-mode gradients, nor for `torch.func`.
    is_transformed = (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )
    if not (is_usual and x.is_npu) or is_transformed:
        return in_parts(torch.ops.aten.dropout.default, x, p, train)
    mask = draw_mask(x, [(x.numel() + 7) // 8], 1 - p, None)
    if x.is_contiguous():
        return _apply_mask(x, mask, 1 / (1 - p))
    order = elementwise_order([x])
    return _apply_mask(x.permute(*order), mask, 1 / (1 - p)).permute(inverse(order))
