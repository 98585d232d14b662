"""The vendor's attention for training and for inference, in each of its layouts."""

from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import Any

import torch

from opbase import ops
from opbase.frontends.torch.operators.attention import flash_attention
from opbase.frontends.torch.operators.custom import custom
from opbase.frontends.torch.torch_npu.calls.masks import Masking
from opbase.frontends.torch.torch_npu.calls.vendor import Refused, vendor
from opbase.runtime.memory.tensor import Tensor

_REPEATS = 8  # of each row's statistics, which fill a 32-byte block

Heads = Callable[[torch.Tensor, int], torch.Tensor]
# From each layout to B,S,N,D, given the number of heads, and back.
_LAYOUTS: dict[str, tuple[Heads, Callable[[torch.Tensor], torch.Tensor]]] = {
    "BSND": (lambda x, _: x, lambda x: x),
    "BNSD": (lambda x, _: x.transpose(1, 2), lambda x: x.transpose(1, 2)),
    "BNSD_BSND": (lambda x, _: x.transpose(1, 2), lambda x: x),
    "BSH": (lambda x, heads: x.unflatten(2, (heads, -1)), lambda x: x.flatten(2)),
    "SBH": (
        lambda x, heads: x.unflatten(2, (heads, -1)).transpose(0, 1),
        lambda x: x.transpose(0, 1).flatten(2),
    ),
    "TND": (lambda x, _: x[None], lambda x: x[0]),
}


def _as_bsnd(layout: str, heads: int, kv_heads: int, *qkv: torch.Tensor) -> list[torch.Tensor]:
    if layout not in _LAYOUTS:
        raise Refused(f"input_layout={layout!r}, only {', '.join(_LAYOUTS)}")
    counts = zip(qkv, (heads, kv_heads, kv_heads), strict=False)
    tensors = [_LAYOUTS[layout][0](tensor, count) for tensor, count in counts]
    if tensors[0].shape[2] != heads:
        raise RuntimeError(f"the query has {tensors[0].shape[2]} heads in {layout}, not {heads}")
    return tensors


def _by_row(statistic: torch.Tensor, layout: str) -> torch.Tensor:
    """From B,N,S to B,N,S,1, or for packed sequences to T,N,1."""
    return (statistic[0].T if layout == "TND" else statistic)[..., None]


def _spans(ends: Sequence[int] | None, total: int) -> list[slice]:
    if not ends or ends[-1] > total or any(start > end for start, end in pairwise([0, *ends])):
        raise RuntimeError(f"TND needs the rising ends of its sequences, up to {total}; got {ends}")
    return [slice(start, end) for start, end in pairwise([0, *ends])]


def _joined(parts: Sequence[torch.Tensor], axis: int, size: int) -> torch.Tensor:
    """End to end, and then zeros up to `size`."""
    if missing := size - sum(part.shape[axis] for part in parts):
        shape = [*parts[0].shape]
        shape[axis] = missing
        parts = [*parts, parts[0].new_zeros(shape)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _packed(
    qkv: Sequence[torch.Tensor],
    query_ends: Sequence[int] | None,
    key_ends: Sequence[int] | None,
    masking: Masking,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Sequences that lie end to end. Each is a launch of its own."""
    (q, k, v), outs, sums = qkv, [], []
    pairs = zip(_spans(query_ends, q.shape[1]), _spans(key_ends, k.shape[1]), strict=True)
    for rows, keys in pairs:
        masks = masking.options(rows.stop - rows.start, keys.stop - keys.start)
        out, lse = flash_attention(q[:, rows], k[:, keys], v[:, keys], **masks, **options)
        outs.append(out)
        sums.append(lse)
    statistics = _joined(sums, 3, q.shape[1]) if options["statistics"] else sums[0]
    return _joined(outs, 1, q.shape[1]), statistics


@vendor(
    """npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout,
    Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1.,
    float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,
    int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None,
    int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False,
    str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int offset=0)
    -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"""
)
def npu_fusion_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    head_num: int,
    input_layout: str,
    pse: torch.Tensor | None,
    atten_mask: torch.Tensor | None,
    scale: float,
    keep_prob: float,
    pre_tockens: int,
    next_tockens: int,
    actual_seq_qlen: list[int] | None,
    actual_seq_kvlen: list[int] | None,
    sparse_mode: int,
    # Our kernel always keeps float32 scores and minds empty rows; the others only say
    # where dropout's mask is drawn.
    inner_precise: int,
    gen_mask_parallel: bool,
    sync: bool,
) -> Any:
    layout = input_layout.upper()
    kv_heads = head_num * key.shape[-1] // query.shape[-1]  # where heads share an axis
    qkv = _as_bsnd(layout, head_num, kv_heads, query, key, value)
    masking = Masking(sparse_mode, atten_mask, pre_tockens, next_tockens)
    common: dict[str, Any] = {"scale": scale, "dropout": 1 - keep_prob, "statistics": 3}
    if pse is not None and (layout == "TND" or pse.requires_grad):
        raise Refused("a pse with TND, or one that needs a gradient")
    if layout == "TND":
        out, statistics = _packed(qkv, actual_seq_qlen, actual_seq_kvlen, masking, **common)
    elif actual_seq_qlen or actual_seq_kvlen:
        raise Refused("actual_seq_qlen and actual_seq_kvlen outside TND")
    else:
        options = masking.options(qkv[0].shape[1], qkv[1].shape[1])
        if pse is not None:  # which the vendor adds before the scale
            added, visible = pse.float() * scale, options.get("mask")
            options["mask"] = added if visible is None else added.where(visible, -torch.inf)
        out, statistics = flash_attention(qkv[0], qkv[1], qkv[2], **common, **options)
    largest, total = (_by_row(each, layout) for each in statistics[1:])
    shape = (*largest.shape[:-1], _REPEATS)
    out = _LAYOUTS[layout][1](out).contiguous()
    return out, largest.expand(shape), total.expand(shape), query.new_empty(0), 0, 0, 0


@custom(
    "paged_attention(Tensor q, Tensor k, Tensor v, Tensor table, Tensor lengths, float scale, "
    "int? window) -> Tensor"
)
def _paged_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    table, lengths, scale, window = rest
    return ops.paged_attention(q, k, v, table, lengths, scale=scale, window=window)


def _paged(
    q: torch.Tensor,
    pages: Sequence[torch.Tensor],
    table: torch.Tensor,
    lengths: Sequence[int],
    masking: Masking,
    scale: float,
) -> torch.Tensor:
    options = masking.options(q.shape[1], max(lengths))
    is_causal = masking.mode >= 3 and options.get("causal")
    if options.get("mask") is not None or not (is_causal or q.shape[1] == 1):
        raise Refused("a block_table with other than a causal mask of sparse_mode 3 or 4")
    on_device = torch.tensor(lengths, dtype=torch.int32, device="cpu").pin_memory()
    on_device = on_device.to(q.device, non_blocking=True)
    return _paged_attention(q, *pages, table, on_device, scale, options.get("window"))


def _for_each(lengths: Sequence[int] | None, batch: int, full: int) -> list[int]:
    lengths = lengths or [full]
    if not (len(lengths) == 1 or len(lengths) >= batch) or max(lengths[:batch]) > full:
        raise RuntimeError(f"expected 1 or {batch} lengths of at most {full}, not {lengths}")
    return [*lengths] * batch if len(lengths) == 1 else [*lengths[:batch]]


def _padded(
    qkv: Sequence[torch.Tensor],
    query_lengths: Sequence[int] | None,
    key_lengths: Sequence[int] | None,
    masking: Masking,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch of which each uses only its first queries and keys."""
    q, k, v = qkv
    batch, queries = q.shape[:2]
    rows = _for_each(query_lengths if queries > 1 else None, batch, queries)
    keys = _for_each(key_lengths, batch, k.shape[1])
    longest, is_even = max(keys), len({*keys}) == 1
    if rows == [queries] * batch and (is_even or queries == 1):
        options |= masking.options(queries, longest) | {"kv_lengths": None if is_even else keys}
        return flash_attention(q, k[:, :longest], v[:, :longest], **options)
    outs, sums, hidden = [], [], masking.hidden
    for n in range(batch):
        is_own = hidden is not None and hidden.ndim == 4 and len(hidden) > 1
        own = (
            masking._replace(hidden=hidden[n : n + 1]) if hidden is not None and is_own else masking
        )
        out, lse = _packed([x[n : n + 1] for x in qkv], [rows[n]], [keys[n]], own, **options)
        outs.append(out)
        sums.append(lse)
    return torch.cat(outs), torch.cat(sums, 1)


@vendor(
    """npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *,
    Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None,
    SymInt[]? actual_seq_lengths_kv=None, Tensor? dequant_scale1=None, Tensor? quant_scale1=None,
    Tensor? dequant_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None,
    Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None,
    Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None,
    Tensor? value_antiquant_offset=None, Tensor? block_table=None, Tensor? query_padding_size=None,
    Tensor? kv_padding_size=None, Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None,
    SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None,
    Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0,
    int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH",
    int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0,
    int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0,
    bool softmax_lse_flag=False) -> (Tensor, Tensor)"""
)
def npu_fused_infer_attention_score(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    atten_mask: torch.Tensor | None,
    actual_seq_lengths: list[int] | None,
    actual_seq_lengths_kv: list[int] | None,
    block_table: torch.Tensor | None,
    num_heads: int,
    scale: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    num_key_value_heads: int,
    sparse_mode: int,
    block_size: int,
    softmax_lse_flag: bool,
    inner_precise: int,  # our kernel has only the precise mode
) -> Any:
    layout, kv_heads = input_layout.upper(), num_key_value_heads or num_heads
    (q,) = _as_bsnd(layout, num_heads, kv_heads, query)
    masking = Masking(sparse_mode, atten_mask, pre_tokens, next_tokens)
    if atten_mask is not None and sparse_mode < 2 and atten_mask.ndim < 4:
        is_by_batch = atten_mask.ndim == 3 or (q.shape[1] == 1 and layout != "TND")
        shape = len(atten_mask) if is_by_batch else 1, 1, -1, atten_mask.shape[-1]
        masking = masking._replace(hidden=atten_mask.reshape(shape))
    if q.shape[1] == 1 and layout != "TND":  # for one query, the vendor heeds only a whole mask
        is_whole = atten_mask is not None and sparse_mode < 2
        masking = Masking(int(is_whole), masking.hidden if is_whole else None, 0, 0)
    lengths = actual_seq_lengths, actual_seq_lengths_kv
    if block_table is None:
        qkv = _as_bsnd(layout, num_heads, kv_heads, query, key, value)
        attend = _packed if layout == "TND" else _padded
        out, lse = attend(qkv, *lengths, masking, scale=scale, statistics=int(softmax_lse_flag))
    elif softmax_lse_flag:
        raise Refused("softmax_lse_flag with a block_table")
    else:
        form = "BSH" if key.ndim == 3 else "BNSD" if key.shape[2] == block_size else "BSND"
        pages = _as_bsnd(form, kv_heads, kv_heads, key, value)
        if pages[0].shape[1] != block_size or not actual_seq_lengths_kv:
            raise RuntimeError(
                "a block_table needs actual_seq_lengths_kv, and the pages' block_size"
            )
        out = _from_pages(q, pages, block_table, *lengths, layout == "TND", masking, scale)
    out = _LAYOUTS[layout][1](out).contiguous()
    if not softmax_lse_flag:
        return out, query.new_empty(0, dtype=torch.float32)
    return out, _by_row(lse[0], layout).contiguous()


def _from_pages(
    q: torch.Tensor,
    pages: Sequence[torch.Tensor],
    table: torch.Tensor,
    query_lengths: Sequence[int] | None,
    key_lengths: Sequence[int] | None,
    is_packed: bool,
    masking: Masking,
    scale: float,
) -> torch.Tensor:
    tokens, room = q.shape[1], table.shape[1] * pages[0].shape[1]
    if not is_packed:
        if tokens > 1 and {*_for_each(query_lengths, len(q), tokens)} != {tokens}:
            raise Refused("padded queries with a block_table; use TND")
        return _paged(
            q, pages, table[: len(q)], _for_each(key_lengths, len(q), room), masking, scale
        )
    spans = _spans(query_lengths, tokens)
    keys, outs, first = _for_each(key_lengths, len(spans), room), [], 0
    # Neighbours with as many queries share a launch.
    for count, group in groupby(spans, lambda span: span.stop - span.start):
        run = [*group]
        these, first = slice(first, first + len(run)), first + len(run)
        if count:
            batch = q[0, run[0].start : run[-1].stop].unflatten(0, (len(run), count))
            out = _paged(batch, pages, table[these], keys[these], masking, scale)
            outs.append(out.flatten(0, 1)[None])
    return _joined(outs, 1, tokens)
