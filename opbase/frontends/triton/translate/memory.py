"""Pointers, loads, stores and atomics."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.core.layout import Shape
from opbase.frontends.triton.translate.accesses import Access, check_bounds
from opbase.frontends.triton.translate.elementwise import (
    arange,
    arithmetic,
    as_int64,
    comparison,
    select,
)
from opbase.frontends.triton.translate.shapes import reindexed, spread
from opbase.frontends.triton.translate.translator import Translator, translates
from opbase.frontends.triton.translate.values import (
    BlockPointer,
    Pointer,
    Scalar,
    Tensor,
    Value,
    as_scalar,
    as_tensor,
)
from opbase.frontends.triton.ttir import Op
from opbase.tile.ir import expr
from opbase.tile.language.buffers import new_buffer
from opbase.tile.language.builder import current
from opbase.tile.language.cube import fill_l1

_NAN_PADDING = "2"


@translates("tt.addptr")
def _add_to_pointer(_: Translator, op: Op, pointer: Pointer, amount: Value) -> Pointer:
    return pointer._replace(offset=add_offsets(pointer.offset, amount))


def add_offsets(a: Value, b: Value) -> Value:
    """An address never wraps, so a sum of 32 bits keeps the whole of its start."""
    if not isinstance(a, Tensor):
        return a + b
    if a.uniform is not None and b.uniform is not None:
        return Tensor.filled(a.uniform + b.uniform, a.shape, tk.i32)
    if a.uniform is not None:
        a = Tensor.filled(a.uniform, a.shape, b.dtype if b.dtype.bits >= 32 else tk.i64)
    dtype = tk.i32 if a.dtype is b.dtype is tk.i32 else tk.i64
    wide = [x if x.dtype is dtype else as_int64(x, x.dtype) for x in (a, b)]
    total = arithmetic("addi", wide, dtype)
    if total.linear is not None:
        total.linear = total.linear._replace(start=sum(x.linear.start for x in wide if x.linear))
    return total


@translates("tt.make_tensor_ptr")
def _block_pointer(_: Translator, op: Op, base: Pointer, *numbers: Scalar) -> BlockPointer:
    block = op.type.shape or ()
    shape, strides, offsets = (numbers[n * len(block) :][: len(block)] for n in range(3))
    return BlockPointer(base, shape, strides, offsets, block)


@translates("tt.advance")
def _advance(_: Translator, op: Op, pointer: BlockPointer, *steps: Scalar) -> BlockPointer:
    return pointer._replace(
        offsets=tuple(a + b for a, b in zip(pointer.offsets, steps, strict=True))
    )


def _spelled_out(op: Op, pointer: BlockPointer) -> tuple[Pointer, Tensor | None]:
    """A block pointer as a tile of pointers and a mask."""
    block, mask = pointer.block, None
    offset = Tensor.filled(pointer.base.offset, block, tk.i32)
    for axis, size in enumerate(block):
        along = spread(arange(size), axis, block)
        first, stride = pointer.offsets[axis], pointer.strides[axis]
        offset = add_offsets(offset, Tensor.filled(first * stride, block, tk.i32))
        offset = add_offsets(offset, arithmetic("muli", [along, stride], tk.i32))
        if axis in op.numbers("boundaryCheck"):
            for predicate, edge in (("sge", -first), ("slt", pointer.shape[axis] - first)):
                inside = comparison(predicate, along, edge, tk.i32)
                mask = inside if mask is None else arithmetic("andi", [mask, inside], tk.boolean)
    return pointer.base._replace(offset=offset), mask


def _operands(t: Translator, pointer: Pointer) -> Iterator[tk.View]:
    """Each operand that the pointer may point into, under the condition that it does."""
    for number, condition in pointer.operands:
        if not expr.is_constant(condition, 0):
            with tk.when(condition):
                yield t.operands[number]


def _stored_dtype(t: Translator, pointer: Pointer) -> DType:
    return t.operands[pointer.operands[0][0]].dtype


def _reinterpreted(tile: tk.View, dtype: DType) -> tk.View:
    if tile.dtype is dtype or DType.BOOL in (tile.dtype, dtype):
        return tk.cast(tile, dtype)
    return tk.bitcast(tile, dtype)


@translates("tt.load")
def _load(t: Translator, op: Op, pointer: Any, mask: Value = None, other: Value = None) -> Value:
    if isinstance(pointer, BlockPointer):
        pointer, mask = _spelled_out(op, pointer)
        other = float("nan") if op.attribute("padding") == _NAN_PADDING else 0
    offset, dtype = pointer.offset, pointer.dtype
    if (kept := _kept_by_select(t, op, offset)) is not None:
        mask = kept if mask is None else arithmetic("andi", [mask, kept], tk.boolean)
        other = 0 if other is None else other
    if not isinstance(offset, Tensor):
        return _load_scalar(t, pointer, 1 if mask is None else mask, other)
    if offset.uniform is not None:
        some = 1 if mask is None else mask.box.sizes[0] > 0 if mask.is_box else None
        if some is not None and all(
            n > 0 for n in map(expr.low, [] if mask is None else mask.box.sizes[1:])
        ):
            value = _load_scalar(t, pointer._replace(offset=offset.uniform), some, None)
            loaded = Tensor.filled(value, offset.shape, dtype)
            return (
                loaded
                if mask is None or other is None
                else Tensor.of(select(mask, loaded, other).whole())
            )
    padding = None if other is None else as_tensor(other, offset.shape, dtype)
    users = [*t.uses.final_users((op, 0), through=("tt.trans",))]
    to_cube = [user.name == "tt.dot" and t.uses.inputs[user][2] != key for user, key in users]
    in_l1 = _load_to_l1(t, pointer, mask, padding) if any(to_cube) else None
    if in_l1 is not None and all(to_cube):
        return Tensor(offset.shape, dtype, lambda: tk.copy(in_l1, tk.UB()), in_l1=in_l1)
    t.owned.add(tensor := replace(load_tile(t, pointer, mask, padding), in_l1=in_l1))
    return tensor


def _kept_by_select(t: Translator, op: Op, offset: Value) -> Value:
    """`tl.where(i == 0, 0, tl.load(x + i - 1))` drops what it reads before x, so it is sound."""
    start = offset.linear and offset.linear.start if isinstance(offset, Tensor) else offset
    users = [*t.uses.final_users((op, 0), through=("arith.extsi", "arith.extf"))]
    if start is None or expr.low(start) >= 0 or len(users) != 1:
        return None
    ((user, key),) = users
    if user.name != "arith.select" or t.uses.inputs[user].count(key) != 1:
        return None
    condition, chosen, _ = t.uses.inputs[user]
    if not t.uses.precedes(condition, op):
        return None
    holds = t.values[condition]
    holds = as_tensor(holds, offset.shape, tk.boolean) if isinstance(offset, Tensor) else holds
    return holds if chosen == key else arithmetic("xori", [holds, 1], tk.boolean)


def load_tile(t: Translator, pointer: Pointer, mask: Value, padding: Tensor | None) -> Tensor:
    tile = _reinterpreted(_load_to_ub(t, pointer, mask, padding), pointer.dtype)
    return Tensor.of(tile, pointer.offset.shape)


def _load_scalar(t: Translator, pointer: Pointer, mask: Scalar, other: Scalar) -> Scalar:
    dtype = _stored_dtype(t, pointer)
    value: Scalar = (0.0 if pointer.dtype.is_float else 0) if other is None else other
    for number, condition in pointer.operands:
        operand, is_read = t.operands[number], (mask != 0) & condition
        with tk.when(is_read):
            check_bounds(operand, "load", pointer.offset, pointer.offset)
            element = tk.View(operand.storage, (), (), pointer.offset)
            loaded = tk.load(element, assume=0.0 if dtype.is_float else None)
            if dtype is not pointer.dtype:
                loaded = as_scalar(
                    _reinterpreted(tk.full(tk.UB(), (1,), loaded, dtype), pointer.dtype)
                )
        value = tk.select(is_read, loaded, value)
    return value


def _load_to_l1(
    t: Translator, pointer: Pointer, mask: Value, padding: Tensor | None
) -> tk.View | None:
    """Straight from global memory, if that is one copy."""
    (number, _), *others = pointer.operands
    operand = t.operands[number]
    if others or operand.dtype is not pointer.dtype or (padding and padding.uniform is None):
        return None
    access = Access(t, operand, pointer.offset, mask, "load")
    if not access.is_plain:
        return None
    tile = new_buffer(tk.L1(t.slots), access.shape, operand.dtype, operand.storage.name)
    with tk.when(access.is_cut):
        fill_l1(tile, 0 if padding is None else padding.uniform)
    access.read(tile)
    return tile


def _load_to_ub(t: Translator, pointer: Pointer, mask: Value, padding: Tensor | None) -> tk.View:
    offset, dtype = pointer.offset, _stored_dtype(t, pointer)
    order = _contiguous_last(offset, mask)
    if order is not None:  # the copy runs along the contiguous axis, and the vector unit transposes
        shape = tuple(offset.shape[axis] for axis in order)
        offset, mask, padding = (x and reindexed(x, order, shape) for x in (offset, mask, padding))
    slots = 1 if t.has_dot else t.slots
    name = t.operands[pointer.operands[0][0]].storage.name
    tile = new_buffer(tk.UB(slots), offset.shape, dtype, name)
    for operand in _operands(t, pointer):
        access = Access(t, operand, offset, mask, "load")
        if padding is not None or access.mask is not None:
            with tk.when(access.is_cut):
                if padding is None or dtype is not pointer.dtype:
                    tk.fill(tile, 0)
                else:
                    padding.write_to(tile)
        access.read(tile)
    is_selected = mask is not None and (not mask.is_box or dtype is not pointer.dtype)
    if is_selected and padding is not None:
        tile = tk.where(mask.tile(), _reinterpreted(tile, pointer.dtype), padding.operand())
    return tile if order is None else tk.transpose(tile, *order)


def _contiguous_last(offset: Tensor, mask: Value) -> list[int] | None:
    """The order of axes that puts the contiguous one last, if it is another."""
    if offset.linear is None or offset.rest is not None or (mask is not None and not mask.is_box):
        return None
    steps = [
        digits[-1][1] if size > 1 else 0
        for digits, size in zip(offset.linear.axes, offset.shape, strict=True)
    ]
    if steps[-1] <= 1 or 1 not in steps:
        return None
    order = [*range(len(steps))]
    order[steps.index(1)], order[-1] = order[-1], steps.index(1)
    return order


@translates("tt.store")
def _store(t: Translator, op: Op, pointer: Any, value: Value, mask: Value = None) -> None:
    if isinstance(pointer, BlockPointer):
        pointer, mask = _spelled_out(op, pointer)
    for operand in _operands(t, pointer):
        offset, tensor, live = _as_tensors(pointer, value, mask)
        order = _contiguous_last(offset, live) if tensor.in_l0c is None else None
        if order is not None:
            shape = tuple(offset.shape[axis] for axis in order)
            offset, tensor, live = (
                x and reindexed(x, order, shape) for x in (offset, tensor, live)
            )
        access = Access(t, operand, offset, live, "store")
        is_drained = access.is_plain and access.strides[-1] == 1 and operand.dtype is tensor.dtype
        if tensor.in_l0c is not None and is_drained:
            access.write(tensor.in_l0c)
            continue
        tile = _reinterpreted(tensor.whole(), operand.dtype)
        if access.mask is not None and not access.looped:  # read, select and write back
            old = tk.full(tk.UB(), access.shape, 0, operand.dtype)
            access.read(old)
            tile = tk.where(access.mask.tile(), tile, old)
        access.write(_buffered(t, tile))


def _buffered(t: Translator, tile: tk.View) -> tk.View:
    """Only a tile that each iteration makes anew can take turns in several slots."""
    is_new = tile.storage.owner is current().loops[-1]
    return tk.buffered(tile, t.slots) if is_new and not t.has_dot else tile


def _as_tensors(pointer: Pointer, value: Value, mask: Value) -> tuple[Any, Any, Any]:
    shape: Shape = pointer.offset.shape if isinstance(pointer.offset, Tensor) else (1,)
    live = None if mask is None else as_tensor(mask, shape, tk.boolean)
    return as_tensor(pointer.offset, shape, tk.i32), as_tensor(value, shape, pointer.dtype), live


@translates("tt.atomic_rmw", "tt.atomic_cas")
def _atomic(t: Translator, op: Op, pointer: Pointer, first: Value, second: Value = None) -> Value:
    is_swap = op.name == "tt.atomic_cas"
    kind = "cas" if is_swap else {"fadd": "add"}.get(op.keyword, op.keyword)
    offset, tensor, live = _as_tensors(
        pointer, second if is_swap else first, None if is_swap else second
    )
    dtype, is_used = _stored_dtype(t, pointer), bool(t.uses.users[op, 0])
    old = tk.full(tk.UB(), offset.shape, 0, dtype) if is_used or is_swap else None
    tile = _reinterpreted(tensor.whole(), dtype)
    if dtype.is_float and not pointer.dtype.is_float:  # the order of floats, by their bits
        kind += "_bits"
    for operand in _operands(t, pointer):
        access = Access(t, operand, offset, live, "atomic")
        if old is None:
            access.write(tile, atomic=(kind == "add" and dtype is not tk.i64) or kind)
        else:
            expected = as_tensor(first, offset.shape, pointer.dtype).whole() if is_swap else None
            access.exchange(
                tile, kind, old, None if expected is None else _reinterpreted(expected, dtype)
            )
    if old is None:
        return None
    old = _reinterpreted(old, pointer.dtype)
    return Tensor.of(old) if isinstance(pointer.offset, Tensor) else as_scalar(old)
