"""Pointers that change their type, that become integers, and that are made from integers."""

from functools import reduce
from operator import or_

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.frontends.triton.translate.elementwise import (
    arithmetic,
    as_int64,
    comparison,
    converted,
)
from opbase.frontends.triton.translate.linear import Linear
from opbase.frontends.triton.translate.merging import index_tensor
from opbase.frontends.triton.translate.translator import Translator, translates
from opbase.frontends.triton.translate.values import DTYPES, Pointer, Tensor, Unsupported, Value
from opbase.frontends.triton.ttir import Op


@translates("tt.bitcast")
def _bitcast(t: Translator, op: Op, value: Value) -> Value:
    if not isinstance(value, Pointer):
        return converted(t, op, value)
    target = DTYPES[op.type.element]
    old, new = value.dtype.itemsize, target.itemsize
    offset = _scaled(value.offset, old // new) if old > new else _in_units(value.offset, new // old)
    return Pointer(value.operands, offset, target)


def _scaled(offset: Value, factor: int) -> Value:
    if isinstance(offset, Tensor):
        return arithmetic("muli", [as_int64(offset, offset.dtype), factor], tk.i64)
    return offset * factor


def _in_units(offset: Value, unit: int) -> Value:
    if unit == 1:
        return offset
    message = "this pointer is not aligned to the size of its new elements"
    if not isinstance(offset, Tensor):
        tk.require(offset % unit == 0, message)
        return offset // unit
    linear = offset.linear if offset.is_linear else None
    if linear and all(len(axis) == 1 and axis[0][1] % unit == 0 for axis in linear.axes):
        axes = tuple(((size, step // unit),) for ((size, step),) in linear.axes)
        return index_tensor(offset, Linear(_in_units(linear.start, unit), axes))
    excess = arithmetic("andi", [offset, unit - 1], offset.dtype)
    tk.require(comparison("eq", excess, 0, offset.dtype).operand(), message)
    return arithmetic("shrsi", [offset, unit.bit_length() - 1], offset.dtype)


@translates("tt.ptr_to_int")
def _address(t: Translator, op: Op, pointer: Pointer) -> Value:
    start = sum(tk.select(holds, t.places[n].address, 0) for n, holds in pointer.operands)
    return arithmetic("addi", [_scaled(pointer.offset, pointer.dtype.itemsize), start], tk.i64)


@translates("tt.int_to_ptr")
def _pointer(t: Translator, op: Op, address: Value) -> Pointer:
    dtype = DTYPES[op.type.element]
    starts = {n: place.address for n, place in enumerate(t.places) if op in place.reached_by}
    if not starts:
        raise Unsupported(
            "this pointer is made from an integer that is the address of no tensor; take "
            "addresses with .data_ptr(), and keep their tensors alive"
        )
    if len(starts) == 1:
        ((operand, only),) = starts.items()
        return _at(((operand, 1),), arithmetic("subi", [address, only], tk.i64), dtype)
    if isinstance(address, Tensor):
        raise Unsupported("a tile of pointers cannot point into several tensors")
    # An address that lies in none of them goes to the last, where an access is out of bounds.
    *others, last = starts
    ends = {n: starts[n] + t.operands[n].size * t.operands[n].dtype.itemsize for n in others}
    inside = [(address >= starts[n]) & (address < ends[n]) for n in others]
    base: Value = starts[last]
    for operand, holds in zip(others, inside, strict=True):
        base = tk.select(holds, starts[operand], base)
    conditions = [*inside, reduce(or_, inside) == 0]
    return _at(tuple(zip(starts, conditions, strict=True)), address - base, dtype)


def _at(operands: tuple[tuple[int, tk.Int], ...], byte: Value, dtype: DType) -> Pointer:
    return Pointer(operands, _in_units(byte, dtype.itemsize), dtype)
