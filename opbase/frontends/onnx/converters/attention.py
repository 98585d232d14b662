"""Opset 23's attention and rotary embedding."""

from opbase.core.dtypes import DType
from opbase.frontends.onnx.node import Site, converts
from opbase.frontends.onnx.values import Unsupported
from opbase.ops.decompositions import attention
from opbase.ops.decompositions.calls import cast, launch, reshaped
from opbase.ops.decompositions.indexing import padded
from opbase.runtime.memory.tensor import Tensor


def _by_token(site: Site, position: int, heads: str) -> Tensor:
    """As B,S,N,D, from B,N,S,D or from B,S,N·D."""
    x = site.tensor(position)
    if x.ndim == 4:
        return x.permute(0, 2, 1, 3)
    return reshaped(x, (*x.shape[:2], site.attrs[heads], x.shape[2] // site.attrs[heads]))


def _as_given(site: Site, y: Tensor) -> Tensor:
    if len(site.shape(0)) == 4:
        return y.permute(0, 2, 1, 3)
    return reshaped(y, (*y.shape[:2], y.shape[2] * y.shape[3]))


@converts("Attention", left_window_size=[-1], right_window_size=[-1])
def attend(site: Site) -> list[Tensor]:
    if site.has(6):
        raise Unsupported("nonpad_kv_seqlen is not supported; give a mask instead")
    q = _by_token(site, 0, "q_num_heads")
    k, v = (_by_token(site, position, "kv_num_heads") for position in (1, 2))
    new = k.shape[1]
    present = [each.permute(0, 2, 1, 3) for each in (k, v)]
    if site.has(4):
        present = [launch("concat", site.tensor(4 + n), x, axis=2) for n, x in enumerate(present)]
        k, v = (each.permute(0, 2, 1, 3) for each in present)
    mask = site.optional(3)
    if mask is not None:
        is_bool = mask.dtype is DType.BOOL
        mask = mask if is_bool else cast(mask, mask.dtype if mask.dtype.is_float else q.dtype)
        widths = [(0, 0)] * (mask.ndim - 1) + [(0, k.shape[1] - mask.shape[-1])]
        mask = padded(mask, widths, 0 if is_bool else float("-inf"))
    diagonal = k.shape[1] - new if site.attrs.get("is_causal") else None
    y = attention.attend(
        q, k, v, mask, diagonal, site.attrs.get("scale"), site.attrs.get("softcap") or None
    )
    return [_as_given(site, y), *present]


@converts("RotaryEmbedding")
def rotary_embedding(site: Site) -> Tensor:
    x = _by_token(site, 0, "num_heads")
    cos, sin = (site.tensor(position, x.dtype) for position in (1, 2))
    if site.has(3):
        cos, sin = (launch("gather", each, site.tensor(3), negative=False) for each in (cos, sin))
    pairs = (site.attrs.get("rotary_embedding_dim") or x.shape[3]) // 2
    interleaved = bool(site.attrs.get("interleaved"))
    return _as_given(site, attention.rotated(x, cos[..., :pairs], sin[..., :pairs], interleaved))
