"""Ascend's additions to the language, and what only watches: hints, assertions and printing."""

from typing import Any

import opbase.tile as tk
from opbase.core.layout import dense_strides
from opbase.frontends.triton.translate.elementwise import arange, arithmetic, as_int64, comparison
from opbase.frontends.triton.translate.memory import add_offsets, load_tile
from opbase.frontends.triton.translate.shapes import along_rows, flipped, spread
from opbase.frontends.triton.translate.translator import Translator, translates
from opbase.frontends.triton.translate.values import (
    DTYPES,
    Pointer,
    Scalar,
    Tensor,
    Unsupported,
    Value,
)
from opbase.frontends.triton.translate.vector import working_dtype
from opbase.frontends.triton.ttir import Op
from opbase.tile.ir.errors import here
from opbase.tile.ir.nodes import Print
from opbase.tile.language.builder import current


def _literals(op: Op) -> list[str]:
    """The words among its operands that name no value."""
    return [word for word in op.text.split(" : ")[0].strip().split(", ") if "%" not in word]


@translates("ascend.sort")
def _sort(_: Translator, op: Op, tensor: Tensor) -> Tensor:
    axis, is_falling = int(_literals(op)[0]), _literals(op)[1] == "true"
    tile = tk.cast(tensor.whole(), working_dtype(tensor.dtype))
    tile = along_rows(lambda rows: tk.take(rows, tk.argsort(rows)), axis, tile)
    return Tensor.of(tk.cast(tile if is_falling else flipped(tile, axis), tensor.dtype))


@translates("ascend.flip")
def _flip(_: Translator, op: Op, tensor: Tensor) -> Tensor:
    return Tensor.of(flipped(tensor.whole(), int(_literals(op)[0])))


@translates("ascend.index_select_simd")
def _index_select(
    t: Translator, op: Op, source: Pointer, indices: Tensor, *numbers: Scalar
) -> Value:
    """Rows of a dense tensor, from `starts` on and cut at its edges."""
    shape, chosen = op.type.shape or (), int(_literals(op)[0])
    sizes, starts = numbers[: len(shape)], numbers[len(shape) :]
    offset, mask = Tensor.filled(source.offset, shape, tk.i32), None
    for axis, stride in enumerate(dense_strides(sizes)):
        along = as_int64(indices, indices.dtype) if axis == chosen else arange(shape[axis])
        along = spread(along, axis, shape)
        if axis != chosen:
            along = arithmetic("addi", [along, starts[axis]], tk.i32)
            inside = comparison("slt", along, sizes[axis], tk.i32)
            mask = inside if mask is None else arithmetic("andi", [mask, inside], tk.boolean)
        offset = add_offsets(offset, arithmetic("muli", [along, stride], along.dtype))
    padding = Tensor.filled(0, shape, source.dtype)
    return load_tile(t, source._replace(offset=offset), mask, padding)


@translates("scope.scope")
def _scope(t: Translator, op: Op) -> list[Value]:
    return t.run(op.regions[0][0])


@translates("hivm.hir.sync_block_set", "hivm.hir.sync_block_wait")
def _core_flag(t: Translator, op: Op, flag: Scalar) -> None:
    """A program's cube and vector work is ordered as written, which a flag must agree with."""
    if not isinstance(flag, int):
        raise Unsupported("the number of a flag between cube and vector cores has to be a constant")
    is_set = op.name.endswith("set")
    key, builder = (("<CUBE>" in op.text) == is_set, flag), current()
    if key not in t.flag_counts:
        with builder.back_at(t.program_start):
            t.flag_counts[key] = tk.var(0)
    count = t.flag_counts[key]
    if not is_set:
        message = f"this waits for flag {flag} before the line that sets it; opbase runs a "
        tk.require(count.value > 0, message + "program's cube and vector work in written order")
    count.value = count.value + (1 if is_set else -1)


@translates("tt.assert")
def _assert(_: Translator, op: Op, condition: Value) -> None:
    holds = condition.operand() if isinstance(condition, Tensor) else condition
    tk.require(holds, "assertion failed: " + op.string)


@translates("tt.print")
def _print(t: Translator, op: Op, *values: Value) -> None:
    kinds = [DTYPES[kind.element] for kind in op.operand_types] if values else []
    for value, kind, is_signed in zip(values, kinds, op.numbers("isSigned"), strict=True):
        if isinstance(value, Pointer):
            raise Unsupported("a pointer cannot be printed; print its offsets")
        tile = value.whole() if isinstance(value, Tensor) else tk.full(tk.UB(), (1,), value, kind)
        style = "x" if op.attribute("hex") == "true" else "" if is_signed else "u"
        current().add(Print(here(), 0, 1, "", op.string, 0, tile, tuple(t.program_ids), style))
    if not values:
        current().add(Print(here(), 0, 1, "", op.string, 0, None, tuple(t.program_ids)))


@translates("annotation.mark", "gpu.barrier", "llvm.intr.assume")
def _hint(*_: Any) -> None:
    """Flags order a program's own accesses anyway, and a cast looks for its own hint."""
