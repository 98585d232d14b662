"""Operators on a KV cache. Its size is only its capacity: the lengths decide the work."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from opbase.core.dtypes import DType, Format
from opbase.core.layout import FRACTAL_ROWS, Layout, ceil_div
from opbase.frontends.msprof.mapping.matmul import matrix
from opbase.frontends.msprof.mapping.rules import Call, call, indices, rule
from opbase.frontends.msprof.rows import Row, Slot

USUAL_HEAD_SIZE = 128
# A larger head is a latent one, of at most the second size.
MOST_PLAIN_HEAD, _MOST_HEAD = 256, 576
# The most new tokens of a sequence in a decode step, speculative ones included.
DECODE_TOKENS = 16
# The guess for a cache that was not sized for the job at hand.
_USUAL_LENGTH = 2048


class _Pages(NamedTuple):
    number: int
    size: int
    heads: int
    depth: int
    by_head: bool = False  # a page holds one head after another

    def layout(self, dtype: DType, depth: int = 0) -> Layout:
        count, size, heads, depth = *self[:3], depth or self.depth
        if not self.by_head:
            return Layout.dense((count, size, heads, depth), dtype)
        strides = (heads * size * depth, depth, size * depth, 1)
        return Layout((count, size, heads, depth), dtype, strides)


def block_table(slots: Sequence[Slot]) -> Slot | None:
    return next((s for s in slots if s.dtype is DType.INT32 and len(s.shape) == 2), None)


def _pages(cache: Slot, depth: int) -> _Pages:
    """`depth` is the size of a head, where the shape does not show it."""
    count, *rest = cache.shape
    if len(rest) == 4:  # NZ: N, D / C0, size, C0
        return _Pages(count, rest[2], rest[0], rest[1] * rest[3], by_head=True)
    if len(rest) == 2:  # size, N · D
        depth = depth if rest[1] % depth == 0 else rest[1]
        return _Pages(count, rest[0], rest[1] // depth, depth)
    first, second, last = rest
    if last == FRACTAL_ROWS < depth:  # NZ with joined heads: N · D / 16, size, 16
        return _Pages(count, second, first * last // depth, depth, by_head=True)
    if first % FRACTAL_ROWS or (second % FRACTAL_ROWS == 0 and second > first):
        return _Pages(count, second, first, last, by_head=True)
    return _Pages(count, first, second, last)


def assumed_length(row: Row, capacity: int, likely: int) -> tuple[int, str]:
    """The tokens in a sequence's cache, and a note if that is only a guess."""
    if given := row.attr("kv_length"):
        return min(given, capacity), ""
    if row.attr("is_full"):
        return capacity, ""
    length = min(likely, capacity)
    return length, f"its lengths are not recorded, and {length:,} is a guess; give --kv-length"


def rope_depth(row: Row, query: Slot, depth: int) -> int:
    """The size of the RoPE part of each head, where that is a tensor of its own."""
    for slot in row.inputs[3:]:
        is_alike = slot.dtype.is_float and slot.shape and slot.shape[:-1] == query.shape[:-1]
        if is_alike and FRACTAL_ROWS <= slot.shape[-1] < query.shape[-1]:
            return depth * slot.shape[-1] // query.shape[-1]
    return 0


def _queries(row: Row, query: Slot, batch: int, pages: _Pages) -> Layout:
    """As B,S,N,D, from TND, BSH, BSND or BNSD. Packed sequences are taken to be equally long."""
    first, *middle, last = query.shape
    if len(middle) == 2:
        named = str(row.attr("layout", "input_layout", default="")).upper()[:4]
        orders = {"BSND": [middle], "BNSD": [middle[::-1]]}.get(named, [middle, middle[::-1]])
        steps, heads = min(orders, key=lambda x: (x[1] % pages.heads > 0 or x[1] > 256, x[0]))
        return query.shaped(first, steps, heads, last)
    if middle and first == batch and last != pages.depth:
        return query.shaped(batch, middle[0], last // pages.depth, pages.depth)
    batch = min(batch, first)
    heads = query.size // (first * pages.depth)
    return query.shaped(batch, ceil_div(first, batch), heads, pages.depth)


def paged(row: Row, query: Slot, keys: Slot, values: Slot, table: Slot) -> Call:
    has_heads = len(query.shape) == 4 or (len(query.shape) == 3 and query.shape[1] > 1)
    is_head = has_heads and query.shape[-1] <= _MOST_HEAD
    is_latent = keys.shape[-1] in (512, _MOST_HEAD) and rope_depth(row, query, 512) == 64
    depth = query.shape[-1] if is_head else keys.shape[-1] if is_latent else USUAL_HEAD_SIZE
    pages = _pages(keys, depth)
    q = _queries(row, query, table.shape[0], pages)
    (batch, steps), width = q.shape[:2], table.shape[1]
    capacity = min(width, pages.number) * pages.size
    # A pool with just a page for each entry of the table was sized for these very sequences.
    is_fitted = 0 <= pages.number - table.size <= 1
    likely = steps if steps > DECODE_TOKENS else capacity if is_fitted else _USUAL_LENGTH
    length, guess = assumed_length(row, capacity, min(likely, pages.number * pages.size // batch))
    paging = indices(batch, width), indices(batch)
    attrs = {"assumed_lengths": min(max(length, steps), width * pages.size)}
    rope = rope_depth(row, query, pages.depth)
    if rope and pages.depth > MOST_PLAIN_HEAD:
        q_rope, caches = (
            query.shaped(*q.shape[:3], rope),
            [pages.layout(q.dtype, n) for n in (0, rope)],
        )
        found = call("mla_attention", q, q_rope, *caches, *paging, **attrs)
    else:
        value_depth = pages.depth * values.size // keys.size
        caches = [pages.layout(q.dtype, n) for n in (pages.depth + rope, value_depth)]
        q = query.shaped(*q.shape[:3], pages.depth + rope)
        found = call("paged_attention", q, *caches, *paging, **attrs)
    return found.standing_in(keys.dtype is not q.dtype).guessing(guess)


@rule("PagedAttention* PagedMultiLatentAttentionSplitCache*")
def _paged_attention(row: Row) -> Call:
    """ATB gives the lengths to the host, so that no row has them."""
    query, keys, values, table = row.inputs[:4]
    return paged(row, query, keys, values, table)


@rule("PagedMultiLatentAttention*")
def _joined_latent_attention(row: Row) -> Call:
    """The query and the one cache hold the latent and the RoPE part side by side."""
    (query, cache, table), rank = row.inputs[:3], row.output().shape[-1]
    parts = [
        slot._replace(shape=(*slot.shape[:-1], width))
        for slot in (query, cache)
        for width in (rank, slot.shape[-1] - rank)
    ]
    return _latent_attention(row._replace(inputs=(*parts, table)))


@rule("MLA")
def _latent_attention(row: Row) -> Call:
    query, q_rope, latent, rope, table = row.inputs[:5]
    return paged(
        row._replace(inputs=(query, latent, latent, q_rope, rope)), query, latent, latent, table
    )


@rule(like="SparseFlashAttention")
def _sparse_attention(row: Row) -> Call:
    """Each token reads just the entries that its indices name, but here they lie together."""
    chosen = row.input(3).shape[-1]
    table = block_table(row.inputs[4:]) or Slot((row.input(0).shape[0], 1))
    length = min(row.attr("kv_length", default=chosen), chosen)
    query, keys, values = row.inputs[:3]
    found = paged(row._replace(attrs=(("kv_length", length),)), query, keys, values, table)
    return found.guessing(assumed_length(row, chosen, chosen)[1])


@rule("ReshapeAndCache* ScatterPaKvCache ScatterPaCache")
@rule(like="QuantUpdateScatter DynamicQuantUpdateScatter")
def _cache_write(row: Row) -> Call:
    tensors = [slot for slot in row.inputs if len(slot.shape) > 1 and not slot.is_index]
    slots = next(slot for slot in row.inputs if slot.is_index)
    tensors.sort(key=lambda slot: slot.size)
    news, cache = tensors[: len(tensors) // 2], tensors[-1]
    first, *second = [cache_write(cache, new, slots.size) for new in news[:2]]
    return call("kv_cache_write", *first, *[x for pair in second for x in pair[::2]])


def cache_write(cache: Slot, new: Slot, tokens: int) -> tuple[Layout, Layout, Layout]:
    """The cache, the slots and the tokens, with each token's entry as one row."""
    width = max(new.size // tokens, 1)
    entries = max(cache.size // width, tokens)
    return cache.shaped(1, entries, width), indices(tokens), cache.shaped(tokens, width)


def _latent_caches(x: Slot, tokens: int, rank: int, depth: int) -> list[Layout]:
    """The inputs of `mla_cache_write` from gamma on. Only the written entries matter."""
    angles = x.shaped(tokens, depth)
    caches = [x.shaped(1, tokens, 1, size) for size in (rank, depth)]
    return [x.shaped(rank), angles, angles, indices(tokens), *caches]


@rule("KvRmsNormRopeCache", like="RmsNormAndRopeAndReshapeAndCache")
def _latent_write(row: Row) -> Call:
    kv, rank = row.input(0), row.input(1).size
    tokens, width = prod(kv.shape[:-1]), kv.shape[-1]
    caches = _latent_caches(kv, tokens, rank, width - rank)
    return call("mla_cache_write", kv.shaped(tokens, width), *caches, interleaved=True)


@rule("MlaProlog")
def _prolog(row: Row) -> Call:
    return _prolog_of(*map(row.input, (0, 1, 2, 3, 5, 7)))


@rule("MLAPreprocess MLAPreprocessBF16")
def _atb_prolog(row: Row) -> Call:
    """It has a norm before the first matmul too, which is left out."""
    return _prolog_of(*map(row.input, (0, 5, 18, 20, 7, 12))).standing_in()


def _prolog_of(x: Slot, w_dq: Slot, w_uq: Slot, absorbed: Slot, q_gamma: Slot, sin: Slot) -> Call:
    """Three of its weights are always NZ. In int8 they are timed as half as deep in bfloat16."""
    w_uk = matrix(absorbed)
    wide = Slot(dtype=w_uk.dtype if w_uk.dtype.bits == 16 else DType.BFLOAT16)
    (heads, plain, rank), depth = w_uk.shape, sin.shape[-1]
    tokens = prod(x.shape[:-1])
    hidden, q_rank = x.shape[-1] * w_dq.dtype.bits // 16, q_gamma.size * w_uq.dtype.bits // 16
    shapes = (hidden, q_rank), (q_rank, heads * (plain + depth)), (hidden, rank + depth)
    down, up, kv = (Layout.dense(shape, wide.dtype, Format.NZ) for shape in shapes)
    return call(
        "mla_prolog", wide.shaped(tokens, hidden), down, wide.shaped(q_rank), up,
        wide.shaped(*w_uk.shape), kv, *_latent_caches(wide, tokens, rank, depth), interleaved=True,
    ).standing_in(w_uq.dtype.bits < 16)  # fmt: skip
