"""Rarer operators, written in PyTorch's own calls. Each costs several launches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

from opbase.frontends.torch.aten.table import composite

# PyTorch's own decompositions, of those operators that it breaks into ones in our table.
_BORROWED = """
    linalg_cross heaviside logaddexp2 logit logit_backward sinc xlogy
    special_xlog1py special_entr im2col col2im unfold_backward glu glu_backward hardshrink nansum
    renorm trace multi_margin_loss multilabel_margin_loss_forward addr
    max_unpool2d max_unpool3d native_channel_shuffle channel_shuffle pixel_shuffle pixel_unshuffle
    _weight_norm_interface tril_indices triu_indices cauchy log_normal cauchy_
    log_normal_ softshrink
"""
for _name in _BORROWED.split():
    _packet = getattr(torch.ops.aten, _name)
    for _overload in _packet.overloads():
        _op = getattr(_packet, _overload)
        if _op in decomposition_table and not _op._can_decompose():
            composite(f"{_name}.{_overload}")(decomposition_table[_op])


@composite("grid_sampler_2d")
def grid_sample(*arguments: Any) -> Any:
    """The decomposition would follow the strides of the grid, which is often permuted."""
    return decomposition_table[torch.ops.aten.grid_sampler_2d.default](*arguments).contiguous()


@composite("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: torch.Tensor, x: torch.Tensor, limit: float) -> torch.Tensor:
    return grad.masked_fill(x.abs() <= limit, 0)


@composite("addbmm")
def addbmm(
    c: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    return torch.addmm(c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@composite("round.decimals")
def round_to(x: torch.Tensor, *, decimals: int) -> torch.Tensor:
    wide, scale = x.float() if x.element_size() < 4 else x, 10.0 ** abs(decimals)
    y = (wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale
    return y.to(x.dtype)


@composite("put_")
def put(x: torch.Tensor, at: torch.Tensor, values: torch.Tensor, add: bool = False) -> torch.Tensor:
    return x.copy_(x.flatten().index_put((at.flatten(),), values.flatten(), add).view(x.shape))


@composite("_weight_norm_interface_backward")
def weight_norm_backward(
    grad: torch.Tensor, v: torch.Tensor, g: torch.Tensor, norms: torch.Tensor, dim: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of `w = g v / |v|`, for `v` and `g`."""
    for_g = (grad * v).sum([axis for axis in range(v.ndim) if axis != dim], keepdim=True) / norms
    return (g / norms * (grad - v * (for_g / norms))).to(v.dtype), for_g.to(g.dtype)


@composite("_cdist_forward")
def distances(a: torch.Tensor, b: torch.Tensor, p: float, mode: int | None) -> torch.Tensor:
    norms: torch.Tensor = torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)
    return norms


@composite("_pad_circular")
def pad_circular(x: torch.Tensor, pads: Sequence[int]) -> torch.Tensor:
    """PyTorch's own copies its corners before it has written them."""
    for number, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
        if max(before, after) > x.shape[-number]:
            raise RuntimeError("Padding value causes wrapping around more than once.")
        size = x.shape[-number] + min(before, 0) + min(after, 0)
        x = x.narrow(-number, max(-before, 0), size)
        head, tail = x.narrow(-number, 0, max(after, 0)), max(before, 0)
        x = torch.cat([x.narrow(-number, size - tail, tail), x, head], -number)
    return x.contiguous()


@composite("isin.Tensor_Tensor")
def is_in(
    x: torch.Tensor, among: torch.Tensor, *, assume_unique: bool = False, invert: bool = False
) -> torch.Tensor:
    found = (x[..., None] == among.flatten()).any(-1)
    return (~found if invert else found).contiguous()


def _runs(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each run's value, the run of each element, and each run's length."""
    is_new = torch.ones_like(values, dtype=torch.bool)
    is_new[1:] = values[1:] != values[:-1]
    starts = is_new.nonzero().flatten()
    lengths = starts.diff(append=starts.new_full([1], len(values)))
    return values[starts], is_new.cumsum(0) - 1, lengths


@composite("_unique2")
def unique(
    x: torch.Tensor,
    is_sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> tuple[torch.Tensor, ...]:
    values, order = x.flatten().sort()
    distinct, runs, counts = _runs(values)
    inverse = runs.scatter(0, order, runs).view(x.shape) if return_inverse else runs.new_empty(0)
    return distinct, inverse, counts if return_counts else runs.new_empty(0)


composite("_unique")(lambda *args, **kwargs: unique(*args, **kwargs)[:2])


@composite("rrelu_with_noise")
def rrelu(
    x: torch.Tensor,
    noise: torch.Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    return x * noise.uniform_(low, high, generator=generator).masked_fill_(x > 0, 1)


@composite("embedding_bag.padding_idx")
def embedding_bag(*arguments: Any) -> Any:
    table, ids, offsets, by_frequency, mode, is_sparse, weights, has_end, padding = arguments
    padding = -1 if padding is None else padding % len(table)
    if mode == 2 or is_sparse or by_frequency or ids.ndim != 1 or (mode and weights is not None):
        return torch.ops.aten._embedding_bag(*arguments[:-1], padding)
    count, places = len(offsets) - has_end, torch.arange(len(ids), device=ids.device)
    # Ids beyond the last bag, and padding, go to one more that is dropped.
    bags = torch.bucketize(places, offsets.long(), right=True) - 1
    bags = bags if padding < 0 else bags.masked_fill(ids == padding, count)
    rows = torch.embedding(table, ids)
    rows = rows if weights is None else rows * weights[:, None]
    sums = rows.new_zeros(count + 1, rows.shape[1]).index_add(0, bags, rows)[:count]
    sizes = offsets.new_zeros(count + 1, dtype=torch.int32)
    sizes = sizes.index_add(0, bags, torch.ones_like(bags, dtype=torch.int32))[:count]
    return sums / sizes.clamp(1)[:, None] if mode else sums, bags, sizes, sizes


@composite("scatter_reduce.two")
def scatter_reduce(
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    source: torch.Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> torch.Tensor:
    """Copies can only add. Extremes are written in order, so that the last one counts."""
    if reduce not in ("sum", "mean", "amax", "amin"):
        out = torch.empty_like(x)  # whose overload runs on the host
        return torch.scatter_reduce(
            x, dim, index, source, reduce, include_self=include_self, out=out
        )
    if reduce in ("sum", "mean"):
        sums = (x if include_self else x.scatter(dim, index, 0)).scatter_add(dim, index, source)
        if reduce == "sum":
            return sums
        counts = torch.full_like(x, include_self, dtype=torch.int32)
        counts = counts.scatter(dim, index, 1, reduce="add").clamp(1)
        return sums / counts if x.is_floating_point() else (sums // counts).to(x.dtype)
    if not index.numel():
        return x.clone()
    source = source[tuple(map(slice, index.shape))] if source.ndim else source
    keys = source if reduce == "amax" else -source if x.is_floating_point() else ~source
    order, further = keys.argsort(dim), torch.maximum if reduce == "amax" else torch.minimum
    extremes = x.scatter(dim, index.gather(dim, order), source.gather(dim, order))
    return further(extremes, x) if include_self else extremes


composite("scatter_reduce_.two")(lambda x, *a, **more: x.copy_(scatter_reduce(x, *a, **more)))


@composite("linalg_solve_triangular")
def solve_triangular(
    a: torch.Tensor, b: torch.Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> torch.Tensor:
    """By substitution, a row at a time, as the chunks of linear attention need it."""
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    if not a.shape[-1] == a.shape[-2] == b.shape[-2]:
        raise RuntimeError(f"linalg.solve_triangular: {a.shape} and {b.shape} do not match")
    x = b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]).clone()
    for n in range(a.shape[-1])[:: -1 if upper else 1]:
        row, rest = slice(n, n + 1), slice(n) if upper else slice(n + 1, None)
        if not unitriangular:
            x[..., row, :].div_(a[..., row, row])
        x[..., rest, :].addcmul_(a[..., rest, row], x[..., row, :], value=-1)
    return x


composite("_efficientzerotensor")(torch.zeros)
