"""`scaled_dot_product_attention` as flash attention, forward and backward."""

from typing import Any

import torch

from opbase import ops
from opbase.frontends.torch.context import context_of, next_seed, npu
from opbase.frontends.torch.errors import NoKernel
from opbase.frontends.torch.modules import script_line
from opbase.frontends.torch.operators.custom import blank, custom, gradient, uninitialised
from opbase.frontends.torch.operators.dropout import draw_mask
from opbase.runtime.memory.tensor import Tensor

aten = torch.ops.aten
_OPTIONS = "Tensor? mask, Tensor? keep, bool causal, float? scale, int? window, float dropout"
_ATTRIBUTES = ("causal", "scale", "window", "dropout")


@custom(
    f"flash_attention(Tensor q, Tensor k, Tensor v, {_OPTIONS}, int statistics, "
    "int[]? kv_lengths, int? seed) -> (Tensor, Tensor)",
    has_gradient=True,
)
def _flash_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    mask, keep, *attributes, statistics, kv_lengths, _ = rest
    out = blank((*q.shape[:-1], v.shape[-1]), like=q)
    rows = uninitialised((statistics, q.shape[0], q.shape[2], q.shape[1]), "float32")
    ops.flash_attention(
        *[each for each in (q, k, v, mask, keep) if each is not None],
        out=[out, *[rows[number] for number in range(statistics)]],
        return_lse=statistics == 1,
        return_max_and_sum=statistics == 3,
        kv_lengths=kv_lengths,
        zero_hidden_rows=mask is not None or kv_lengths is not None or q.shape[1] > k.shape[1],
        **dict(zip(_ATTRIBUTES, attributes, strict=True)),
    )
    return out, rows


@custom(
    "flash_attention_grad(Tensor q, Tensor k, Tensor v, Tensor grad, Tensor out, Tensor lse, "
    f"{_OPTIONS}) -> (Tensor, Tensor, Tensor)"
)
def _flash_attention_grad(*operands: Any) -> Any:
    tensors = [each for each in operands[: -len(_ATTRIBUTES)] if each is not None]
    attributes = dict(zip(_ATTRIBUTES, operands[-len(_ATTRIBUTES) :], strict=True))
    grads = [blank(each.shape, like=each) for each in tensors[:3]]
    return ops.flash_attention_grad(*tensors, out=grads, **attributes)


def _saved(inputs: Any, outputs: Any) -> Any:
    """As in torch_npu, dropout's mask is drawn again from its seed, and so is not kept."""
    q, k, v, mask, keep, *options, seed = inputs
    return q, k, v, mask, keep if seed is None else None, *options, seed, *outputs


@gradient(_flash_attention, _saved)
def _backward(q: Any, k: Any, v: Any, mask: Any, keep: Any, *rest: Any) -> Any:
    *attributes, dropout, _, kv_lengths, seed, out, statistics, grad, _ = rest
    if kv_lengths is not None:
        raise NoKernel("attention with lengths of keys has no gradient")
    keep = keep if seed is None else _dropout_mask(q, k, dropout, seed)
    options = mask, keep, *attributes, dropout
    return _flash_attention_grad(q, k, v, grad, out, statistics[0], *options)


def _dropout_mask(q: torch.Tensor, k: torch.Tensor, dropout: float, seed: int | None) -> Any:
    batch, queries, heads, _ = q.shape
    return draw_mask(q, [(batch * heads + 7) // 8, queries, k.shape[1]], 1 - dropout, seed)


def flash_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    dropout: float = 0.0,
    statistics: int = 0,
    kv_lengths: list[int] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As our operator, on B,S,N,D. It also gives 0, 1 or 3 `statistics`, stacked."""
    if torch.is_grad_enabled() and any(each.requires_grad for each in (q, k, v)):
        statistics = max(statistics, 1)
    keep = seed = None
    if dropout:
        is_traced = torch._C._len_torch_dispatch_stack()  # which would make the seed a constant
        seed = None if is_traced else next_seed()
        keep = _dropout_mask(q, k, dropout, seed)
    options = mask, keep, causal, scale, window, dropout
    out, rows = _flash_attention(q, k, v, *options, statistics, kv_lengths, seed)
    return out, rows.detach()


def scaled_dot_product_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if causal and mask is not None:
        raise RuntimeError("Explicit attn_mask should not be set when is_causal=True")
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise RuntimeError(
            "Expected attn_mask dtype to be bool or float or to match query dtype, but got "
            f"{mask.dtype} and {q.dtype}"
        )
    reason = _why_not_flash(q, k, v, mask, enable_gqa)
    if reason is None:
        try:
            return _as_flash(q, k, v, mask, causal, scale, dropout)
        except NoKernel as error:
            reason = str(error)
    if q.is_npu:
        note = f"attention at {script_line()} ran as separate kernels, since {reason}"
        context_of(npu()).notes[note] = None
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -torch.inf)
    math = aten._scaled_dot_product_attention_math
    return math(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)[0]


def _why_not_flash(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    enable_gqa: bool,
) -> str | None:
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        return "its mask needs a gradient"
    if not torch._C._get_flash_sdp_enabled():
        return "sdpa_kernel has turned flash attention off"
    if not (q.is_npu and 2 <= q.ndim == k.ndim == v.ndim <= 4 and q.numel() and v.numel()):
        return "its operands are empty, or have other than 2 to 4 axes"
    batch_axes = -3 if enable_gqa else -2
    if not q.shape[:batch_axes] == k.shape[:batch_axes] == v.shape[:batch_axes]:
        return "its operands broadcast"
    return None


def _as_flash(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    dropout: float,
) -> torch.Tensor:
    shape, queries, keys = (*q.shape[:-1], v.shape[-1]), q.shape[-2], k.shape[-2]
    if q.ndim < 4:
        q, k, v = (each[(None,) * (4 - each.ndim)] for each in (q, k, v))
    # PyTorch lines the first query up with the first key, and our kernel the last with the last.
    if causal and keys > queries:
        k, v = k[:, :, :queries], v[:, :, :queries]
    elif causal and keys < queries:
        mask, causal = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril_(), False
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = flash_attention(q, k, v, mask, causal, scale, dropout=dropout)[0].transpose(1, 2)
    return out if len(shape) == 4 else out.view(shape)
