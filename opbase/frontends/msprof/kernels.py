"""The kernel that stands for a row on a chip."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

from hwmodel.spec.chip import Chip
from opbase.core.dtypes import DType
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout, ceil_div
from opbase.frontends.msprof.estimate import Streaming, traffic
from opbase.frontends.msprof.mapping import Call, call_for
from opbase.frontends.msprof.notation import is_written_call, read_call
from opbase.frontends.msprof.rows import Row
from opbase.runtime.launch.compiler import Compiled, compile_kernel, infer
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import Frozen, make_operator
from opbase.tile.language.view import NeedsContiguous

Model = Literal["kernel", "ai_cpu", "stand-in", "estimate", "unknown", "skipped"]
# What a rule raises when it takes apart shapes that are not those of its operator.
_MISFITS = (OpbaseError, ValueError, TypeError, LookupError, ArithmeticError, StopIteration)
_CUBE_OPERATORS = ("matmul", "grouped_matmul", "linear", "conv2d", "flash_attention")


class RowKernel(NamedTuple):
    model: Model
    compiled: Compiled | None = None
    note: str = ""  # why it is not a kernel


def kernel_for(row: Row, chip: Chip, exact: bool = False) -> RowKernel:
    if row.is_communication:
        return RowKernel("skipped")
    if row.is_on_ai_cpu:
        return RowKernel("ai_cpu")
    note = row.flaw
    readings = (read_call, _untiled, call_for) if is_written_call(row.name) else (call_for,)
    for reading in () if row.flaw else readings:
        try:
            return _row_kernel(_in_dtypes_of(chip, reading(row)), chip, exact)
        except _MISFITS as error:
            is_for_users = isinstance(error, OpbaseError)
            note = note or (str(error) if is_for_users else "its tensors are not the usual ones")
    inputs, outputs = traffic(row)
    model: Model = "unknown" if row.flaw else "estimate"
    try:
        streaming = Call(Streaming, inputs, (("outputs", outputs),))
        return RowKernel(model, _compiled(streaming, chip, exact), note)
    except OpbaseError:
        return RowKernel("unknown", None, "its tensors are too large for any chip")


def _row_kernel(call: Call, chip: Chip, exact: bool) -> RowKernel:
    if not all(layout.size for layout in call.inputs):
        raise OpbaseError("one of its tensors is empty")
    call = call.tiled(**dict(call.split_tiling if chip.is_split else call.coupled_tiling))
    if call.blocks > chip.cores // 2:
        # 32 parts take two turns on 24 cores, as they do on 16.
        call = call.tiled(cores=ceil_div(call.blocks, ceil_div(call.blocks, chip.cores)))
    compiled = _compiled(call, chip, exact)
    if call.guess:
        return RowKernel("unknown", compiled, call.guess)
    if call.is_stand_in:
        return RowKernel("stand-in", compiled, f"timed as {compiled.operator.name}")
    return RowKernel("kernel", compiled)


def _untiled(row: Row) -> Call:
    """A tiling chosen for one chip need not fit another."""
    return read_call(row)._replace(tiling=())


def _compiled(call: Call, chip: Chip, exact: bool) -> Compiled:
    kind: Any = call.operator
    operator, inputs = _operator(kind, call.attrs), call.inputs
    try:
        return compile_kernel(operator, chip, inputs, infer(operator, inputs), call.tiling, exact)
    except NeedsContiguous:
        inputs = tuple(Layout.dense(each.shape, each.dtype) for each in inputs)
        return compile_kernel(operator, chip, inputs, infer(operator, inputs), call.tiling, exact)


def _in_dtypes_of(chip: Chip, call: Call) -> Call:
    """A job that moves to a chip without bfloat16, or without float32 products, uses float16."""
    lacking = {DType.BFLOAT16}
    name = call.operator if isinstance(call.operator, str) else call.operator.name
    if name.startswith(_CUBE_OPERATORS):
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


@lru_cache(maxsize=4096)
def _operator(kind: Any, attrs: Frozen) -> Operator:
    """`kind` is a name in the library, or a class."""
    return make_operator(kind, dict(attrs)) if isinstance(kind, str) else kind(**dict(attrs))
