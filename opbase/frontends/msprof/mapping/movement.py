"""Operators that only move or convert data."""

from math import prod

from opbase.core.dtypes import DType, as_dtype
from opbase.core.layout import Layout, Shape, dense_strides
from opbase.frontends.msprof.mapping.rules import Call, call, rule
from opbase.frontends.msprof.rows import Row


@rule("TensorMove Identity Assign Split SplitV SplitVD Unpack")
def _copy(row: Row) -> Call:
    return call("copy", row.input(0).layout)


@rule("Cast")
def _cast(row: Row) -> Call:
    dtype = as_dtype(row.attr("dst_type", "dtype", default=row.output().dtype))
    return call("cast", row.input(0).layout, dtype=dtype.label)


@rule("ZerosLike OnesLike Fill Fills MemSet AtomicAddrClean NLLLossGrad")
def _fill(row: Row) -> Call:
    filled = row.output() if row.outputs else row.input(0)
    return call("fill", shape=(filled.size,), dtype=filled.dtype.label, value=0)


@rule("Slice StridedSlice")
def _slice(row: Row) -> Call:
    whole, part = row.input(0), row.output()
    if len(part.shape) != len(whole.shape):
        return call("copy", part.layout)
    return call("copy", Layout(part.shape, whole.dtype, dense_strides(whole.shape)))


@rule("AsStrided Tile Pad StridedSliceGrad Reverse")
def _rearranged(row: Row) -> Call:
    return call("copy", row.output().layout)


@rule("ViewCopy ScatterUpdate ScatterNdUpdate Scatter ScatterElements IndexPut")
@rule("ReshapeAndCacheNdKernel")
def _update_in_place(row: Row) -> Call:
    """Only the updates move, which are smaller than the tensor that takes them."""
    target = max(row.inputs, key=lambda slot: slot.size)
    sizes = sorted(slot.size for slot in row.inputs if slot.dtype is target.dtype)
    return call("copy", target.shaped(sizes[-2] if len(sizes) < 4 else 2 * sizes[-3]))


@rule("BroadcastTo Expand")
def _broadcast(row: Row) -> Call:
    return call("broadcast_to", row.input(0).layout, shape=row.output().shape)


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


@rule("TransData")
def _change_format(row: Row) -> Call:
    """Its pipe times add up to its duration, so it is single-buffered."""
    return _as_transpose(row).tiled(buffers=1)


def _as_transpose(row: Row) -> Call:
    """Each change of format is a transpose between the plain layout and a blocked one."""
    source, target = row.input(0), row.output()
    blocked = source if source.format.startswith(("NC1", "NDC1", "FRACTAL")) else target
    block = blocked.shape[-1]
    if blocked.format == "FRACTAL_NZ":
        *batch, n1, m1, m0, _ = blocked.shape
        if blocked is source:
            return call(
                "transpose", source.shaped(prod(batch), n1, m1 * m0, block), perm=(0, 2, 1, 3)
            )
        return call("transpose", source.shaped(prod(batch), m1 * m0, n1, block), perm=(0, 2, 1, 3))
    if blocked.format.startswith("FRACTAL"):
        taps, filters = blocked.shape[0], blocked.size // (blocked.shape[0] * block)
        return call("transpose", source.shaped(filters, block, taps), perm=(2, 0, 1))
    planes, area = prod(blocked.shape[:2]), prod(blocked.shape[2:-1])
    shape = (planes, area, block) if blocked is source else (planes, block, area)
    return call("transpose", source.shaped(*shape), perm=(0, 2, 1))


@rule("Concat Pack")
def _concat(row: Row) -> Call:
    out = row.output()
    parts = [slot for slot in row.inputs if slot.dtype is out.dtype and slot.shape]
    grown = [axis for axis, size in enumerate(parts[0].shape) if size != out.shape[axis]]
    return call("concat", *[slot.layout for slot in parts], axis=grown[0] if grown else 0)


@rule("Gather GatherElements Embedding Index IndexSelect")
def _gather(row: Row) -> Call:
    """As a lookup of rows, each as long as the output has elements for an index."""
    table, out = row.input(0), row.output()
    count = max(slot.size for slot in row.inputs[1:] if not slot.dtype.is_float)
    width = max(out.size // count, 1) if out.shape else table.shape[-1]
    ids = Layout.dense((count,), DType.INT32)
    return call("embedding", table.shaped(max(table.size // width, 1), width), ids)


@rule("NLLLoss")
def _picked_loss(row: Row) -> Call:
    """It reads only each target's entry."""
    scores = row.input(0)
    return call("embedding", scores.shaped(scores.size, 1), row.input(1).layout)


@rule("EmbeddingDenseGrad")
def _embedding_grad(row: Row) -> Call:
    """Adds each row of the gradient to a row of the table, which MemSet has cleared."""
    return call("add", *[row.input(0).layout] * 2)
