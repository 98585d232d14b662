"""Attention and rotary embeddings on B,S,N,D, in the forms that the kernels do not have."""

from math import inf

from opbase.core.dtypes import DType
from opbase.ops.decompositions.calls import expanded, filled, launch, reshaped, transposed
from opbase.ops.decompositions.matmuls import on_cube
from opbase.runtime.memory.tensor import Tensor


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    diagonal: int | None,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    """With a `diagonal`, query i sees the keys up to i + `diagonal`. One that sees none gives 0."""
    matrix = (q.shape[1], k.shape[1])
    causal = diagonal == matrix[1] - matrix[0]
    if diagonal is not None and not causal:
        seen = launch("triangle", expanded(filled((), 1, DType.BOOL), matrix), diagonal=diagonal)
        if mask is None or mask.dtype is DType.BOOL:
            mask = seen if mask is None else launch("logical_and", mask, seen)
        else:
            mask = launch("masked_fill", launch("logical_not", seen), mask, value=-inf)
    attrs = {
        "causal": causal,
        "scale": scale,
        "softcap": softcap,
        "zero_hidden_rows": mask is not None,
    }
    return on_cube("flash_attention", q, k, v, mask, **attrs)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The tables are B,S,P, and turn the first P pairs of each head: halves, or neighbours."""
    *leading, depth = x.shape
    pairs = cos.shape[-1]
    head = x[..., : 2 * pairs]
    if interleaved:
        head = reshaped(transposed(reshaped(head, (*leading, pairs, 2))), head.shape)
    y = launch("rope", head, *[launch("concat", each, each, axis=-1) for each in (cos, sin)])
    if interleaved:
        y = reshaped(transposed(reshaped(y, (*leading, 2, pairs))), y.shape)
    return y if 2 * pairs == depth else launch("concat", y, x[..., 2 * pairs :], axis=-1)
