"""The kernel that stands for a row on a chip."""

from functools import lru_cache
from typing import Literal, NamedTuple

from hwmodel.spec.chip import Chip
from opbase.core.dtypes import DType
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.frontends.msprof.estimate import Streaming
from opbase.frontends.msprof.mapping import Call, call_for
from opbase.frontends.msprof.notation import is_written_call, read_call
from opbase.frontends.msprof.rows import Row, Slot
from opbase.runtime.launch.compiler import Compiled, compile_kernel, infer
from opbase.runtime.operators.registry import make_operator
from opbase.tile.language.view import NeedsContiguous

Model = Literal["kernel", "estimate", "skipped"]
# What a rule raises when it takes apart shapes that are not those of its operator.
_MISFITS = (OpbaseError, ValueError, TypeError, LookupError, ZeroDivisionError)
_CUBE_OPERATORS = ("matmul", "grouped_matmul", "linear", "conv2d", "flash_attention")
_MAX_STREAMS = 4


class RowKernel(NamedTuple):
    model: Model
    compiled: Compiled | None = None
    note: str = ""  # why it is an estimate


def kernel_for(row: Row, chip: Chip, exact: bool = False) -> RowKernel:
    if row.is_communication:
        return RowKernel("skipped")
    note = ""
    for reading in (read_call, _untiled, call_for) if is_written_call(row.name) else (call_for,):
        try:
            return RowKernel("kernel", _compiled(_in_dtypes_of(chip, reading(row)), chip, exact))
        except _MISFITS as error:
            note = note or str(error)
    inputs = _streams(row.inputs)
    outputs = _streams(row.outputs) or inputs[:1] or (Slot().shaped(1),)
    compiled = compile_kernel(_streaming(outputs), chip, inputs, outputs, (), exact)
    return RowKernel("estimate", compiled, note)


def _untiled(row: Row) -> Call:
    """A tiling chosen for one chip need not fit another."""
    return read_call(row)._replace(tiling=())


def _compiled(call: Call, chip: Chip, exact: bool) -> Compiled:
    operator, inputs = make_operator(call.operator, dict(call.attrs)), call.inputs
    try:
        return compile_kernel(operator, chip, inputs, infer(operator, inputs), call.tiling, exact)
    except NeedsContiguous:
        inputs = tuple(Layout.dense(each.shape, each.dtype) for each in inputs)
        return compile_kernel(operator, chip, inputs, infer(operator, inputs), call.tiling, exact)


def _in_dtypes_of(chip: Chip, call: Call) -> Call:
    """A job that moves to a chip without bfloat16, or without float32 products, uses float16."""
    lacking = {DType.BFLOAT16}
    if call.operator.startswith(_CUBE_OPERATORS):
        lacking.add(DType.FLOAT32)
    lacking = {dtype for dtype in lacking if dtype.label not in chip.cube.depth}
    if not lacking:
        return call
    labels = {dtype.label for dtype in lacking}
    return call._replace(
        inputs=tuple(
            x._replace(dtype=DType.FLOAT16) if x.dtype in lacking else x for x in call.inputs
        ),
        attrs=tuple((k, "float16" if v in labels else v) for k, v in call.attrs if k != "hf32"),
    )


def _streams(slots: tuple[Slot, ...]) -> tuple[Layout, ...]:
    """The tensors, flat. In a long list the smallest are joined."""
    flat = sorted(
        (slot.shaped(slot.size) for slot in slots if slot.shape and slot.size),
        key=lambda layout: -layout.nbytes,
    )
    rest = sum(layout.nbytes for layout in flat[_MAX_STREAMS:])
    return (*flat[:_MAX_STREAMS], *([Layout.dense((rest,), DType.UINT8)] if rest else []))


@lru_cache(maxsize=4096)
def _streaming(outputs: tuple[Layout, ...]) -> Streaming:
    return Streaming(outputs=outputs)
