"""Attention and rotary embeddings, restated as B,S,N,D."""

from math import prod
from typing import NamedTuple

from opbase.core.dtypes import DType
from opbase.core.layout import Layout, Shape, ceil_div
from opbase.frontends.msprof.mapping.kv_cache import (
    DECODE_TOKENS,
    MOST_PLAIN_HEAD,
    USUAL_HEAD_SIZE,
    assumed_length,
    block_table,
    paged,
    rope_depth,
)
from opbase.frontends.msprof.mapping.rules import Call, call, rule
from opbase.frontends.msprof.mapping.stages import in_stages
from opbase.frontends.msprof.rows import Row, Slot
from opbase.ops.inference.mla import MlaWithValues

# The fused kernels take a mask of this size to mean "causal, at any length".
_COMPRESSED_MASK = (2048, 2048)
_MOST_HEADS = 256


class _Heads(NamedTuple):
    query: Layout
    key: Layout
    value: Layout


def _axis_order(row: Row, query: Shape, key: Shape, statistics: Shape) -> str:
    """One letter for each axis of the query. H is the heads and their size together."""
    given = (
        str(row.attr("layout", "input_layout", "inputLayout", default="")).upper().partition("_")[0]
    )
    if len(given) == len(query):
        return given.replace("T", "S")
    if len(query) == 3 and len(statistics) < 4 and _has_heads_first(query, key):
        return "NSD"
    if len(query) == 4:
        if statistics:
            return "BNSD" if statistics[1:3] == query[1:3] else "BSND"
        if query[2] == 1 < query[1] or (query[1] == 1 and key[1] > 1):  # one new token
            return "BNSD" if query[2] == 1 and (key[2] > 1 or query[1] != key[1]) else "BSND"
        if query[1] == key[1] and query[2] == key[2]:
            return "BNSD" if query[1] < query[2] else "BSND"
        return "BNSD" if key[1] < key[2] and query[1] % key[1] == 0 else "BSND"
    if len(statistics) == 4:
        return "BSH" if statistics[0] == query[0] and statistics[2] == query[1] else "SBH"
    return "SND" if statistics or (query[2] == key[2] <= 512 and query[1] <= _MOST_HEADS) else "BSH"


def _has_heads_first(query: Shape, key: Shape) -> bool:
    """Whether packed tokens lie as N,T,D. Values have D of 128 or 192 there, and B,S,H has more."""
    fits = query[0] % key[0] == 0 and query[0] <= _MOST_HEADS and query[2] in (128, 192)
    return fits and (query[1] > _MOST_HEADS or query[1] % key[1] > 0)


def _heads(row: Row, statistics: Shape = ()) -> _Heads:
    """`statistics` is the shape of the softmax's saved maxima: B,N,S,8, or T,N,8."""
    query, key, value = row.inputs[:3]
    order = _axis_order(row, query.shape, key.shape, statistics)
    heads = row.attr("num_heads", "head_num", default=statistics[1] if statistics else None)
    size = query.shape[-1] // heads if heads else min(USUAL_HEAD_SIZE, query.shape[-1])

    # Packed sequences, of which a profile shows only the number, are taken to be equally long.
    counts = [s.size for s in row.inputs[3:] if s.dtype is DType.INT64 and len(s.shape) == 1]
    sequences = max(counts, default=1)

    def restated(slot: Slot, size: int) -> Layout:
        axes = dict(zip(order, slot.shape, strict=True))
        if "H" in axes:
            axes |= {"N": max(axes["H"] // size, 1), "D": size}
        if order in ("SND", "NSD"):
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
@rule("FlashAttention UnpadFlashAttention*", like="LaserAttention")
def _forward(row: Row) -> Call:
    row = _with_lists_joined(_with_rope_last(row))
    if table := block_table(row.inputs[3:]):
        return paged(row, row.input(0), row.input(1), row.input(2), table)
    saved = row.output()
    heads = _heads(row, saved.shape if saved.shape[-1:] == (8,) else ())
    query, key, value = heads
    is_causal, guess = _is_causal(row, heads), ""
    has_lengths = any(slot.dtype is DType.INT64 and slot.shape for slot in row.inputs[3:])
    if (
        has_lengths
        and query.shape[1] <= DECODE_TOKENS < key.shape[1]
        and not row.attr("is_full", default=True)
    ):
        length, guess = assumed_length(row, key.shape[1], key.shape[1])
        key, value = (x._replace(shape=(x.shape[0], length, *x.shape[2:])) for x in (key, value))
    if depth := rope_depth(row, row.input(0), query.shape[3]):
        q_rope, rope = (row.input(0).shaped(*x.shape[:3], depth) for x in (query, key))
        if query.shape[3] > MOST_PLAIN_HEAD:
            inputs = query, q_rope, key, rope, value
            return Call(MlaWithValues, inputs, (("causal", is_causal),)).guessing(guess)
        query, key = (row.input(0).shaped(*x.shape[:3], x.shape[3] + depth) for x in (query, key))
    found = call("flash_attention", query, key, value, causal=is_causal)
    return found.standing_in(row.input(1).dtype is not query.dtype).guessing(guess)


def _with_rope_last(row: Row) -> Row:
    """cann-bench lists MLA's query and key each before its RoPE part, and then the value."""
    if len(row.inputs) != 5:
        return row
    query, q_rope, key, k_rope, value = row.inputs
    is_split = key == value and q_rope.shape[:-1] == query.shape[:-1]
    if is_split and q_rope.shape[-1:] < query.shape[-1:]:
        return row._replace(inputs=(query, key, value, q_rope, k_rope))
    return row


def _with_lists_joined(row: Row) -> Row:
    """Keys and values may be lists, with a tensor for each sequence."""
    query, *rest = row.inputs
    batch = query.shape[0]
    listed = rest[: 2 * batch]
    if batch > 1 and len(listed) == 2 * batch and all(x.shape[:1] == (1,) for x in listed):
        key, value = (
            x[0]._replace(
                shape=(batch, *map(_mean, [*zip(*[s.shape for s in x], strict=True)][1:]))
            )
            for x in (listed[:batch], listed[batch:])
        )
        return row._replace(inputs=(query, key, value, *rest[2 * batch :]))
    return row


def _mean(sizes: Shape) -> int:
    return ceil_div(sum(sizes), len(sizes))


@rule("MLAPrefill*", like="RINGMLAPrefill*")
def _latent_prefill(row: Row) -> Call:
    """ATB has the query, its RoPE part, the key, its RoPE part, the value and the mask.

    The ring form also merges its result with an earlier one, which is left out.
    """
    query, q_rope, key, k_rope, value, mask = map(row.input, range(6))
    causal = row.given(is_causal=bool(mask.shape))
    return _forward(causal._replace(inputs=(query, key, value, q_rope, k_rope), outputs=()))


@rule("FlashAttentionScoreGrad", like="LaserAttentionGrad")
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


@rule("RotaryPositionEmbedding RotaryMul", like="InterleaveRope InplacePartialRotaryMul")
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


@rule(like="split_qkv_rmsnorm*")
def _norm_and_rope(row: Row) -> Call:
    """Triton's launcher reports five tensors at most, in the order of the kernel's arguments.

    Here those are Q, K and V joined, then each apart, then the weight of Q's norm.
    """
    x, weights = row.input(0), [slot for slot in row.inputs if len(slot.shape) == 1]
    size = min(weights[0].size if weights else USUAL_HEAD_SIZE, x.shape[-1])
    rotated = sum(slot.size for slot in row.outputs[:2]) or x.size
    heads, angles = Slot((rotated // size, size), x.dtype), Slot((x.shape[0], size))
    return in_stages(call("rms_norm", heads.layout, x.shaped(size)), _rotary("rope", heads, angles))


@rule("AtbRope Rope RopeWithSinCosCache Mrope", like="_triton_rope* RopeGrad RopeQConcat")
def _rope_of_tokens(row: Row) -> Call:
    """The first tensor of each token, and any others as long, against a table of angles."""
    tensors = [slot for slot in row.inputs if slot.dtype.is_float and len(slot.shape) > 1]
    tokens = tensors[0].shape[0]
    size = min(min(slot.shape[-1] for slot in tensors), USUAL_HEAD_SIZE)
    has_key = not row.op_type.lower().startswith(("ropeqconcat", "_triton_rope_siso"))
    rotated = [slot for slot in tensors[: 1 + has_key] if slot.shape[0] == tokens]
    angles = Slot((tokens, size), tensors[0].dtype)
    return _rotary("rope", Slot((sum(x.size for x in rotated) // size, size), angles.dtype), angles)
