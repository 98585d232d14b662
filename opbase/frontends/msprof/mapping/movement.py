"""Operators that only move or convert data."""

from typing import Any

import opbase.tile as tk
from opbase.core.dtypes import DType, as_dtype
from opbase.core.layout import Layout, Shape, ceil_div, dense_strides
from opbase.frontends.msprof.mapping.kv_cache import cache_write
from opbase.frontends.msprof.mapping.rules import Call, call, indices, rule
from opbase.frontends.msprof.rows import Row, Slot, family
from opbase.ops.tensor.filling import Fill

# An update of more elements is shared among the cores, and one of fewer is no row.
_MOST_ROW, _LEAST_ROW = 8192, 8


@rule(
    "TensorMove Identity Assign ReadVariableOp MemcpyAsync", like="Reverse Roll ConfusionTranspose"
)
def _copy(row: Row) -> Call:
    return call("copy", row.input(0).layout)


@rule("Split SplitV SplitVD Unpack")
def _split(row: Row) -> Call:
    x = max(row.inputs, key=lambda slot: slot.size)
    parts = [slot.shape for slot in row.outputs]
    cut = [n for n, size in enumerate(x.shape) if parts and parts[0][n : n + 1] != (size,)]
    if not cut or len(parts[0]) != len(x.shape):
        return call("copy", x.layout)
    return call("split", x.layout, sections=[part[cut[0]] for part in parts], axis=cut[0])


@rule("Cast")
def _cast(row: Row) -> Call:
    dtype = as_dtype(row.attr("dst_type", "dtype", default=row.output().dtype))
    return call("cast", row.input(0).layout, dtype=dtype.label)


@rule("ZerosLike OnesLike Fill Fills AtomicAddrClean", like="OneHot")
def _fill(row: Row) -> Call:
    filled = max(row.outputs[:1] or row.inputs or [Slot()], key=lambda slot: slot.size)
    return call("fill", shape=(filled.size,), dtype=filled.dtype.label, value=0)


class _FillOnEveryCore(Fill):
    """However small the tensor, each core starts, and reads from its tiling what to clear."""

    fetches_tiling = True

    def compute(self, out: tk.View, **tiling: Any) -> None:
        for _ in tk.grid(tk.chip().vector_cores):
            tk.full(tk.UB(), (1,), self.value, out.dtype)
        super().compute(out, **tiling)


@rule("MemSet")
def _clear(row: Row) -> Call:
    return _fill(row)._replace(operator=_FillOnEveryCore)


@rule("Slice StridedSlice")
def _slice(row: Row) -> Call:
    whole, part = row.input(0), row.output()
    if len(part.shape) != len(whole.shape):
        return call("copy", part.layout)
    return call("copy", Layout(part.shape, whole.dtype, dense_strides(whole.shape)))


@rule("Pad StridedSliceGrad")
def _pad(row: Row) -> Call:
    out = row.output()
    x = max((slot for slot in row.inputs if slot.dtype is out.dtype), key=lambda slot: slot.size)
    if len(x.shape) != len(out.shape):
        return _rearranged(row).standing_in()
    widths = [(0, whole - size) for size, whole in zip(x.shape, out.shape, strict=True)]
    return call("pad", x.layout, pad_width=widths)


@rule(like="AsStrided MirrorPad RepeatInterleave ResizeNearestNeighbor")
def _rearranged(row: Row) -> Call:
    return call("copy", row.output().layout)


@rule("ScatterUpdate ScatterNdUpdate Scatter InplaceUpdate ScatterList")
@rule(like="IndexPut* InplaceIndexAdd* ScatterAdd* ScatterNdAdd InplaceScatterAdd IndexCopy")
def _update_rows(row: Row) -> Call:
    """Only the updates move, whatever the size of the tensor that takes them."""
    target = row.input(0)
    others = [slot for slot in row.inputs[1:] if slot != target or len(row.inputs) < 4]
    updates = [slot for slot in others if slot.dtype is target.dtype]
    # Among integers, the updates come last, except in IndexPut.
    new = updates[0 if family(row.op_type).startswith("indexput") else -1]
    places = [slot for slot in others if slot is not new and slot.is_index]
    is_nd = "nd" in family(row.op_type).removeprefix("inplaceindex").removeprefix("index")
    count = places[-1].size // (places[-1].shape[-1] if is_nd else 1) if places else 1
    count = max(count, ceil_div(new.size, _MOST_ROW))
    if new.size < count * _LEAST_ROW and count > _MOST_ROW:
        return call("copy", target.shaped(max(new.size, count))).standing_in()
    return call("kv_cache_write", *cache_write(target, new, count))


@rule("ViewCopy")
def _view_copy(row: Row) -> Call:
    """The inputs are the target's storage and three that give its view, then the source's four."""
    tensors = [slot for slot in row.inputs if slot.dtype is row.input(0).dtype]
    source = row.input(4) if len(row.inputs) == 8 else tensors[-1]
    return call("copy", source.shaped(min(source.size, row.input(0).size)))


@rule(like="ScatterElements MaskedScatter IndexFill")
def _update_elements(row: Row) -> Call:
    return call("copy", row.input(0).shaped(max(slot.size for slot in row.inputs[1:])))


@rule("BroadcastTo Expand Tile")
def _broadcast(row: Row) -> Call:
    """Tiling an axis is broadcasting a new one before it."""
    x, shape = row.input(0), row.output().shape
    sizes = (1,) * (len(shape) - len(x.shape)) + x.shape
    pairs = [(whole // size, size) for whole, size in zip(shape, sizes, strict=True)]
    axes = [(own, whole) for times, size in pairs for own, whole in ((1, times), (size, size))]
    before, after = zip(*[axis for axis in axes if axis[1] > 1] or [(1, 1)], strict=True)
    return call("broadcast_to", x.shaped(*before), shape=after)


def _permutation(before: Shape, after: Shape) -> list[int]:
    """Of the orders that give these sizes, one that keeps neighbouring axes together."""
    left, order = list(range(len(before))), list[int]()
    for size in after:
        fitting = [axis for axis in left if before[axis] == size]
        order.append(order[-1] + 1 if order and order[-1] + 1 in fitting else fitting[0])
        left.remove(order[-1])
    twins = [(a, b) for b in order for a in range(b) if before[a] == before[b] > 1]
    if order == sorted(order) and twins:
        a, b = twins[-1]
        order[a], order[b] = b, a
    return order


@rule("Transpose")
def _transpose(row: Row) -> Call:
    x = row.input(0)
    order = row.attr("perm", "dims") or _permutation(x.shape, row.output().shape or x.shape[::-1])
    return call("transpose", x.layout, perm=order)


@rule("Concat Pack")
def _concat(row: Row) -> Call:
    out = row.output()
    parts = [slot for slot in row.inputs if slot.dtype is out.dtype and slot.shape] or row.inputs
    if len(parts[0].shape) < len(out.shape):  # stacked along a new axis
        parts = [slot._replace(shape=(1, slot.size)) for slot in parts]
        return call("concat", *[slot.layout for slot in parts], axis=0)
    parts = [slot for slot in parts if len(slot.shape) == len(out.shape)]
    grown = [axis for axis, size in enumerate(parts[0].shape) if size != out.shape[axis]]
    return call("concat", *[slot.layout for slot in parts], axis=grown[0] if grown else 0)


@rule("Gather Embedding Index IndexSelect GatherNd", like="GatherElements")
def _gather(row: Row) -> Call:
    """As a lookup of rows, each as long as the output has elements for an index."""
    table, out = row.input(0), row.output()
    # Index has the sizes and strides of the indexed axes before the indices.
    first = 3 if family(row.op_type) == "index" and len(row.inputs) > 3 else 1
    count = max(slot.size for slot in row.inputs[first:] if not slot.dtype.is_float)
    count = min(count, out.size) if out.shape else count
    width = max(out.size // count, 1) if out.shape else table.shape[-1]
    if width < _LEAST_ROW and count > _MOST_ROW:
        return call("copy", table.shaped(count * width)).standing_in()
    ids = Layout.dense((count,), DType.INT32)
    return call("embedding", table.shaped(max(table.size // width, 1), width), ids)


@rule("NLLLoss")
def _picked_loss(row: Row) -> Call:
    return call("nll_loss", row.input(0).layout, row.input(1).layout)


@rule("NLLLossGrad")
def _picked_loss_grad(row: Row) -> Call:
    """The inputs are the scores, the loss's gradient and the targets."""
    scores, targets = row.input(0), row.input(2)
    one = scores.shaped()
    return call("nll_loss_grad", one, targets.layout, one, classes=scores.shape[-1])


@rule("EmbeddingDenseGrad UnsortedSegmentSum")
def _embedding_grad(row: Row) -> Call:
    """Adds each row of the gradient to a row of the table, which MemSet has cleared."""
    grad, ids, table = row.input(0), row.input(1), row.output()
    width = grad.size // ids.size
    if width < _LEAST_ROW and ids.size > _MOST_ROW:
        return call("add", grad.layout, grad.layout).standing_in()
    rows = table.shaped(table.size // width, width), table.shaped(ids.size, width)
    return call("scatter_add", rows[0], indices(ids.size), rows[1], inplace=True)


@rule("Tril Triu")
def _triangle(row: Row) -> Call:
    return call("triangle", row.input(0).layout)


@rule("Range")
def _range(row: Row) -> Call:
    return call("arange", count=row.output().size, dtype=row.output().dtype.label)
