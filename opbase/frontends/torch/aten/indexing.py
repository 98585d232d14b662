"""Reading and writing at indices."""

from collections.abc import Sequence
from functools import partial

from opbase.core.dtypes import Array, DType
from opbase.frontends.torch.aten.arguments import as_number, axis_of, require, with_an_axis
from opbase.frontends.torch.aten.pointwise import masked_fill
from opbase.frontends.torch.aten.table import asserts, entry
from opbase.ops.decompositions import indexing
from opbase.ops.decompositions.calls import (
    Operand,
    as_tensor,
    broadcast_shape,
    cast,
    expanded,
    launch,
    reshaped,
    scaled,
)
from opbase.runtime.memory.tensor import Tensor

Indices = Sequence[Tensor | None]
_MASKS = (DType.BOOL, DType.UINT8)


def _flat(x: Tensor) -> Tensor:
    return reshaped(x, [x.size])


def _filling(value: Operand, like: Tensor) -> Tensor:
    return as_tensor(
        value if isinstance(value, Tensor) else as_number(value, like.dtype), like.dtype
    )


@entry("embedding")
def embedding(table: Tensor, ids: Tensor, *_: object) -> Tensor:
    return launch("embedding", table, ids, negative=False)


@entry("embedding_dense_backward")
def embedding_backward(
    grad: Tensor, ids: Tensor, rows: int, padding_id: int, by_frequency: bool
) -> Tensor:
    if by_frequency:
        counts = indexing.histogram(ids, rows, as_tensor(1, DType.FLOAT32))
        each = reshaped(launch("gather", counts, ids), (*ids.shape, 1))
        grad = launch("div", grad, cast(each, grad.dtype))
    padding = padding_id if padding_id >= 0 else None
    return launch("embedding_grad", grad, ids, rows=rows, padding_id=padding)


@entry("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    require(index.ndim <= 1 and (x.ndim or index.size == 1), "the index is no vector")
    picked = launch("gather", with_an_axis(x), _flat(index), axis=dim, negative=False)
    return picked if x.ndim else picked[0]


@entry("gather")
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    if not index.size:
        return launch("fill", shape=index.shape, dtype=x.dtype)
    operands = with_an_axis(x), with_an_axis(index)
    return reshaped(launch("gather_elements", *operands, axis=dim, negative=False), index.shape)


entry("take")(lambda x, index: launch("gather", _flat(x), index))


@entry("nonzero")
def nonzero(x: Tensor) -> Tensor:
    """The host waits for the count, which is the size of the result."""
    mask = cast(x, DType.BOOL)
    return launch("nonzero", mask, count=launch("sum", mask).numpy().item() if x.size else 0)


def _as_integers(x: Tensor, indices: Indices) -> Indices:
    """A mask becomes an index for each of its axes."""
    integers: list[Tensor | None] = []
    for each in indices:
        if each is None or each.dtype not in _MASKS:
            integers.append(each)
            continue
        require(
            each.ndim and each.shape == x.shape[len(integers) :][: each.ndim], "it does not fit"
        )
        found = nonzero(each)
        integers += [found[:, axis] for axis in range(each.ndim)]
    return integers


@entry("index.Tensor", "_unsafe_index.Tensor")
def index(x: Tensor, indices: Indices) -> Tensor:
    return indexing.index(x, _as_integers(x, indices))


def _index_put(
    inplace: bool, x: Tensor, indices: Indices, values: Tensor, add: bool, unsafe: bool = False
) -> Tensor:
    mask = indices[0] if len(indices) == 1 else None
    is_fill = values.size == 1 and not add and values.ndim <= 1
    if is_fill and mask is not None and mask.dtype is DType.BOOL:
        require(mask.shape == x.shape[: mask.ndim], "the mask does not fit")
        rows = reshaped(mask, (*mask.shape, *[1] * (x.ndim - mask.ndim)))
        return masked_fill(x, rows, reshaped(values, ()))
    require(values.dtype is x.dtype or not values.ndim, "the dtypes differ")
    return indexing.index_put(x, _as_integers(x, indices), cast(values, x.dtype), add, inplace)


entry("index_put", "_unsafe_index_put")(partial(_index_put, False))
entry("index_put_", "_index_put_impl_")(partial(_index_put, True))


@entry("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    require(mask.dtype is DType.BOOL, "the mask is not bool")
    shape = broadcast_shape(x.shape, mask.shape)
    return index(_flat(expanded(x, shape)), [_flat(expanded(mask, shape))])


@entry("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    require(mask.dtype is DType.BOOL, "the mask is not bool")
    shape = broadcast_shape(x.shape, mask.shape)
    if not source.size:
        require(not nonzero(mask).shape[0] or not x.size, "the source is too short")
        return expanded(x, shape)
    ranks = launch("sub", launch("cumsum", _flat(expanded(mask, shape))), scalar=1)
    return launch("where", mask, launch("gather", _flat(source), reshaped(ranks, shape)), x)


def _scatter(
    inplace: bool,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Operand,
    reduce: str | None = None,
) -> Tensor:
    require(reduce in (None, "add"), f"it has no atomic {reduce}")
    if not index.size:
        return x
    target, index = with_an_axis(x), with_an_axis(index)
    if isinstance(source, Tensor):
        source = with_an_axis(source)
        require(source.ndim == index.ndim, "the source and the index differ in rank")
        source = source[tuple(map(slice, index.shape))]
    else:
        source = expanded(_filling(source, x), index.shape)
    require(index.ndim == target.ndim and source.shape == index.shape, "the index does not fit")
    attrs = {"negative": False, "inplace": inplace}
    result = indexing.scatter(target, index, source, axis_of(x, dim), bool(reduce), **attrs)
    return reshaped(result, x.shape)


def _put_slices(
    inplace: bool,
    add: bool,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    alpha: float = 1,
    negative: bool = False,
) -> Tensor:
    require(index.ndim <= 1 and source.dtype is x.dtype, "the index or the source does not fit")
    operands = with_an_axis(x), _flat(index), scaled(with_an_axis(source), alpha)
    result = indexing.scatter(*operands, axis_of(x, dim), add, negative=negative, inplace=inplace)
    return reshaped(result, x.shape)


def _index_fill(inplace: bool, x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    shape = [*with_an_axis(x).shape]
    shape[axis_of(x, dim)] = index.size
    require(not isinstance(value, Tensor) or not value.ndim, "the value has axes")
    source = expanded(_filling(value, x), shape)
    return _put_slices(inplace, False, x, dim, index, source, negative=True)


# In place, only the updates cost time.
for _inplace, _mark in ((False, ""), (True, "_")):
    entry(
        *[f"scatter{_mark}.{kind}" for kind in ("src", "value", "reduce", "value_reduce")],
    )(partial(_scatter, _inplace))
    entry(f"scatter_add{_mark}")(partial(_scatter, _inplace, reduce="add"))
    entry(f"index_add{_mark}")(partial(_put_slices, _inplace, True))
    entry(f"index_copy{_mark}")(partial(_put_slices, _inplace, False))
    entry(f"index_fill{_mark}.int_Scalar", f"index_fill{_mark}.int_Tensor")(
        partial(_index_fill, _inplace)
    )


@entry("searchsorted.Tensor")
def search_sorted(
    rows: Tensor, x: Tensor, out_int32: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    require(side in (None, "left", "right") and not (right and side == "left"), "the sides differ")
    require(rows.ndim and rows.dtype is x.dtype, "the dtypes differ")
    rows = rows if sorter is None else gather(rows, -1, sorter, False)
    keys = _flat(x) if rows.ndim == 1 else x
    places = launch("search_sorted", rows, keys, right=right or side == "right")
    return reshaped(cast(places, DType.INT32) if out_int32 else places, x.shape)


@entry("bucketize.Tensor")
def bucketize(x: Tensor, bounds: Tensor, out_int32: bool, right: bool) -> Tensor:
    require(bounds.ndim == 1, "the boundaries are no vector")
    return search_sorted(bounds, x, out_int32, right, None, None)


@entry("repeat_interleave.Tensor")
def repeat_interleave(counts: Tensor, output_size: int | None) -> Tensor:
    """The index of each element, as many times as its count."""
    require(counts.ndim == 1 and counts.dtype.bits >= 32, "the counts are no vector of indices")
    ends = launch("cumsum", counts)
    if output_size is None:
        require(not counts.size or launch("min", counts).numpy() >= 0, "a count is negative")
        output_size = ends[-1].numpy().item() if counts.size else 0
    steps = launch("arange", count=output_size, dtype=ends.dtype)
    return cast(launch("search_sorted", ends, steps, right=True), counts.dtype)


def _add_up_to(counts: Array, size: int | None) -> bool:
    return size is None or (counts.min() >= 0 and counts.sum() == size)


asserts("repeat_interleave", "repeats", _add_up_to, "must add up to output_size", ["output_size"])
