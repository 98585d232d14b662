"""What all vector instructions share: checking operands, and making room for the result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import gt
from typing import Any

from hwmodel.program.instructions import Pipe
from hwmodel.spec.chip import IntegerWork
from opbase.core.dtypes import DType
from opbase.core.errors import Status
from opbase.tile.ir import expr
from opbase.tile.ir.access import has_rows_off_blocks, rearrangement
from opbase.tile.ir.errors import KernelError, VectorLacksDtype, here
from opbase.tile.ir.expr import Int
from opbase.tile.ir.nodes import Compute
from opbase.tile.language.buffers import (
    UB,
    Space,
    check_alignment,
    check_tilings,
    common_shape,
    new_buffer,
)
from opbase.tile.language.builder import current
from opbase.tile.language.view import View, clipped

Operand = View | Int | float
Target = View | Space | None


def check_dtype(name: str, dtype: DType, moves_only: bool = False) -> None:
    chip = current().chip
    # The scalar unit does the arithmetic of int64, slowly.
    if dtype.label in chip.vector.dtypes or dtype is DType.INT64:
        return
    if dtype.label not in chip.vector.cast_dtypes:
        raise KernelError(
            f"{chip.name} has no {dtype}; use float16 or float32", Status.INVALID_TENSOR
        )
    if not moves_only:
        wide = DType.FLOAT32 if dtype.is_float else DType.INT32
        raise VectorLacksDtype(
            f"the vector unit of {chip.name} has no {name} for {dtype}; tk.cast to {wide} first",
            dtype,
        )


def integer_passes(work: IntegerWork, passes: Sequence[str]) -> Sequence[str]:
    """The vector instructions for some work on integers, or one scalar loop if there are none."""
    return ["scalar"] if work in current().chip.vector.lacks else passes


def streamable(tile: View) -> View:
    """The tile, or a rearranged copy if one instruction could not stream its elements."""
    kind = rearrangement(tile) or ("gather" if has_rows_off_blocks(tile) else None)
    return tile if kind is None else rearranged(tile, kind)


def rearranged(tile: View, kind: str) -> View:
    once = clipped(
        tile, [n if step else 1 for n, step in zip(tile.shape, tile.strides, strict=True)]
    )
    copy = _scratch_like(once, "a strided operand")
    _add("transpose" if kind == "transpose" else "gather", (once,), copy, once.shape, [kind])
    return copy if copy.dims == tile.dims else copy.broadcast_to(*tile.shape)


@contextmanager
def written_in_blocks(out: View) -> Iterator[View]:
    """Gives `out`, or a tile that is then spread over it, if no instruction can write it whole."""
    kind = rearrangement(out) if out.space == "UB" else None
    if kind is None:
        yield out
        return
    dense = _scratch_like(out, "a strided result")
    yield dense
    # Nothing scatters in UB: the values are gathered to their places, and a mask selects them.
    passes = [kind] if kind == "transpose" else ["gather", "select"]
    _add("transpose" if kind == "transpose" else "scatter", (dense,), out, out.shape, passes)


def _scratch_like(tile: View, purpose: str) -> View:
    scratch = new_buffer(UB(), tile.shape, tile.dtype, tile.storage.name)
    scratch.storage.scratch_of = purpose
    return scratch


def emit(
    name: str,
    operands: Sequence[Operand],
    out: Target,
    *,
    shape: Sequence[Int],
    dtype: DType,
    passes: Sequence[str],
    sizes: Sequence[Int] | None = None,
    reduces: int | None = None,
    scratch_tiles: int = 0,
    attrs: tuple[int, ...] = (),
) -> View:
    """Adds one vector instruction. `sizes` is what it sweeps, by default the result's shape."""
    tiles = tuple(operand for operand in operands if isinstance(operand, View))
    if not isinstance(out, View):
        padded = any(
            tile.storage.allocated and tile.dims == tuple(map(expr.high, shape)) for tile in tiles
        )
        out = new_buffer(UB() if out is None else out, shape, dtype, name, padded)
    elif out.dtype != dtype:
        raise KernelError(f"{name} gives {dtype}, which does not go into {out}; use tk.cast")
    elif out.ndim != len(shape) or any(map(gt, map(expr.high, shape), out.dims)):
        dims = list(map(expr.high, shape))
        raise KernelError(f"{name} gives the shape {dims}, which does not go into {out}")
    for tile in (*tiles, out):
        if tile.space != "UB":
            raise KernelError(f"{name} works on tiles in UB, not on {tile}; tk.copy it there first")
        check_alignment(tile)
    if name != "transpose":
        operands = [streamable(each) if isinstance(each, View) else each for each in operands]
    direct = nullcontext if [*passes] == ["transpose"] else written_in_blocks
    with direct(clipped(out, shape)) as target:
        swept = shape if sizes is None else sizes
        _add(
            name,
            operands,
            target,
            swept,
            passes,
            scratch_tiles,
            reduces=reduces,
            attrs=attrs,
        )
    return out


def _add(
    name: str,
    operands: Sequence[Operand],
    out: View,
    sizes: Sequence[Int],
    passes: Sequence[str],
    scratch_tiles: int = 0,
    **fields: Any,
) -> None:
    tiles = tuple(operand for operand in operands if isinstance(operand, View))
    itemsize = max(tile.dtype.nbytes(1) for tile in (*tiles, out))
    scratch = scratch_tiles * max(tile.size for tile in (*tiles, out)) * itemsize
    current().add(
        Compute(
            here(), name, Pipe.VECTOR, tiles, (out,), tuple(sizes), operands=tuple(operands),
            passes=tuple(passes), itemsize=itemsize, scratch_bytes=scratch, **fields,
        )
    )  # fmt: skip


def elementwise(
    name: str,
    operands: Sequence[Operand],
    out: Target,
    *,
    dtype: DType,
    passes: Sequence[str],
    scratch_tiles: int = 0,
    attrs: tuple[int, ...] = (),
) -> View:
    """Operands broadcast as in NumPy, and all clip to the smallest."""
    tiles = [operand for operand in operands if isinstance(operand, View)]
    shape = common_shape([*tiles, out] if isinstance(out, View) else tiles, name, broadcast=True)
    if isinstance(out, View) and out.ndim == len(shape):
        shape = common_shape([clipped(out, shape), out], name)
    check_tilings(tiles, shape, name)
    fitted = [_fitted(operand, shape) for operand in operands]
    return emit(
        name,
        fitted,
        out,
        shape=shape,
        dtype=dtype,
        passes=passes,
        scratch_tiles=scratch_tiles,
        attrs=attrs,
    )


def _fitted(operand: Operand, shape: Sequence[Int]) -> Operand:
    if not isinstance(operand, View):
        return operand
    view = operand[(None,) * (len(shape) - operand.ndim)]
    return clipped(
        view,
        [own if expr.high(own) == 1 else size for own, size in zip(view.shape, shape, strict=True)],
    )
