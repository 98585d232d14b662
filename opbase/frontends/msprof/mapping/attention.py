"""Attention and rotary embeddings, restated as B,S,N,D."""

from math import prod
from typing import NamedTuple

from opbase.core.dtypes import DType
from opbase.core.layout import Layout, Shape, ceil_div
from opbase.frontends.msprof.mapping.rules import Call, call, rule
from opbase.frontends.msprof.rows import Row, Slot

_USUAL_HEAD_SIZE = 128
# The fused kernels take a mask of this size to mean "causal, at any length".
_COMPRESSED_MASK = (2048, 2048)


class _Heads(NamedTuple):
    query: Layout
    key: Layout
    value: Layout


def _axis_order(row: Row, query: Shape, key: Shape, statistics: Shape) -> str:
    """One letter for each axis of the query. H is the heads and their size together."""
    given = str(row.attr("layout", "input_layout", default="")).upper().partition("_")[0]
    if len(given) == len(query):
        return given.replace("T", "S")
    if len(query) == 4:
        if statistics:
            return "BNSD" if statistics[1:3] == query[1:3] else "BSND"
        if query[1] == key[1] and query[2] == key[2]:
            return "BNSD" if query[1] < query[2] else "BSND"
        return "BNSD" if key[1] < key[2] and query[1] % key[1] == 0 else "BSND"
    if len(statistics) == 4:
        return "BSH" if statistics[0] == query[0] and statistics[2] == query[1] else "SBH"
    return "SND" if statistics or (query[2] == key[2] <= 512 and query[1] <= 256) else "BSH"


def _heads(row: Row, statistics: Shape = ()) -> _Heads:
    """`statistics` is the shape of the softmax's saved maxima: B,N,S,8, or T,N,8."""
    query, key, value = row.inputs[:3]
    order = _axis_order(row, query.shape, key.shape, statistics)
    heads = row.attr("num_heads", "head_num", default=statistics[1] if statistics else None)
    size = query.shape[-1] // heads if heads else min(_USUAL_HEAD_SIZE, query.shape[-1])

    # Packed sequences, of which a profile shows only the number, are taken to be equally long.
    counts = [s.size for s in row.inputs[3:] if s.dtype is DType.INT64 and len(s.shape) == 1]
    sequences = max(counts, default=1)

    def restated(slot: Slot, size: int) -> Layout:
        axes = dict(zip(order, slot.shape, strict=True))
        if "H" in axes:
            axes |= {"N": max(axes["H"] // size, 1), "D": size}
        if order == "SND":
            axes |= {"B": sequences, "S": ceil_div(axes["S"], sequences)}
        return query.shaped(*[axes.get(letter, 1) for letter in "BSND"])

    # The values have as many heads as the keys, but theirs may be of another size.
    value_size = size * value.shape[-1] // key.shape[-1]
    return _Heads(restated(query, size), restated(key, size), restated(value, value_size))


def _is_causal(row: Row, heads: _Heads) -> bool:
    """One mask over queries and keys, for the whole batch, is taken to be the causal one."""
    sizes = (heads.query.shape[1], heads.key.shape[1])
    masked = sizes[0] > 1 and any(
        slot.dtype in (DType.BOOL, DType.UINT8, DType.INT8)
        and slot.shape[-2:] in (sizes, _COMPRESSED_MASK)
        and prod(slot.shape[:-2]) == 1
        for slot in row.inputs[3:]
    )
    return bool(
        row.attr("is_causal", "causal", default=masked or row.attr("sparse_mode") in (2, 3))
    )


@rule("FlashAttentionScore FusedInferAttentionScore PromptFlashAttention IncreFlashAttention")
@rule("FlashAttention UnpadFlashAttentionBF16NdKernel UnpadFlashAttentionNdKernel")
def _forward(row: Row) -> Call:
    tables = [s for s in row.inputs[3:] if s.dtype is DType.INT32 and len(s.shape) == 2]
    if tables:
        return _paged(row, tables[0])
    saved = row.output()
    heads = _heads(row, saved.shape if saved.shape[-1:] == (8,) else ())
    return call("flash_attention", *heads, causal=_is_causal(row, heads))


@rule("PagedAttention PagedAttentionMaskNdKernel")
def _paged_only(row: Row) -> Call:
    return _paged(row, row.input(3))


def _paged(row: Row, table: Slot) -> Call:
    """A profile does not show the lengths, so every page of the block table counts as full."""
    query, pages = row.input(0), row.input(1)
    batch, length = table.shape[0], table.shape[1] * pages.shape[1]
    size = query.shape[-1] if query.shape[-1] <= 576 else _USUAL_HEAD_SIZE
    kv_heads = pages.size // (pages.shape[0] * pages.shape[1] * size)
    heads = query.shape[1] if len(query.shape) == 3 and size == query.shape[-1] else 0
    heads = heads or query.size // (batch * size)
    steps = max(query.size // (batch * heads * size), 1)
    cache = query.shaped(batch, min(length, pages.shape[0] * pages.shape[1]), kv_heads, size)
    return call(
        "flash_attention", query.shaped(batch, steps, heads, size), cache, cache, causal=steps > 1
    )


@rule("FlashAttentionScoreGrad")
def _backward(row: Row) -> Call:
    saved = [s for s in row.inputs[4:] if s.dtype is DType.FLOAT32 and s.shape[-1:] == (8,)]
    heads = _heads(row, saved[0].shape if saved else ())
    batch, length, count, _ = heads.query.shape
    out = row.input(0).shaped(batch, length, count, heads.value.shape[-1])
    totals = Layout.dense((batch, count, length), DType.FLOAT32)
    return call("flash_attention_grad", *heads, out, out, totals, causal=_is_causal(row, heads))


def _rotary(operator: str, x: Slot, cos: Slot) -> Call:
    """The scalar time of these types shows many short instructions."""
    size = x.shape[-1]
    positions = max(cos.size // size, 1)
    heads, angles = x.size // (positions * size), x.shaped(positions, size)
    return call(operator, x.shaped(1, positions, heads, size), angles, angles).tiled(tile=1024)


@rule("RotaryPositionEmbedding RotaryMul InterleaveRope")
def _rope(row: Row) -> Call:
    return _rotary("rope", row.input(0), row.input(1))


@rule("RotaryPositionEmbeddingGrad RotaryMulGrad")
def _rope_grad(row: Row) -> Call:
    return _rotary("rope_grad", row.input(0), row.input(1))


@rule("ApplyRotaryPosEmb")
def _rope_of_both(row: Row) -> Call:
    query, key, cos = row.inputs[:3]
    size = query.shape[-1]
    return _rotary("rope", Slot(((query.size + key.size) // size, size), query.dtype), cos)
