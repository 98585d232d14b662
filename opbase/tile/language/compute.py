"""What all vector instructions share: checking operands, and making room for the result."""

from collections.abc import Sequence
from operator import gt

from hwmodel.program.instructions import Pipe
from opbase.core.dtypes import DType
from opbase.core.errors import Status
from opbase.tile.ir import expr
from opbase.tile.ir.errors import KernelError, VectorLacksDtype, here
from opbase.tile.ir.expr import Int
from opbase.tile.ir.nodes import Compute
from opbase.tile.language.buffers import UB, Space, check_alignment, common_shape, new_buffer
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
        raise VectorLacksDtype(
            f"the vector unit of {chip.name} has no {name} for {dtype}; tk.cast to float32 first",
            dtype,
        )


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
    itemsize = max(tile.dtype.nbytes(1) for tile in (*tiles, out))
    swept = tuple(shape if sizes is None else sizes)
    scratch = scratch_tiles * max(tile.size for tile in (*tiles, out)) * itemsize
    current().add(
        Compute(
            here(), name, Pipe.VECTOR, tiles, (clipped(out, shape),), swept,
            operands=tuple(operands), attrs=attrs, passes=tuple(passes), itemsize=itemsize,
            reduces=reduces, scratch_bytes=scratch,
        )
    )  # fmt: skip
    return out


def elementwise(
    name: str,
    operands: Sequence[Operand],
    out: Target,
    *,
    dtype: DType,
    passes: Sequence[str],
    scratch_tiles: int = 0,
) -> View:
    """Operands broadcast as in NumPy, and all clip to the smallest."""
    tiles = [operand for operand in operands if isinstance(operand, View)]
    shape = common_shape([*tiles, out] if isinstance(out, View) else tiles, name, broadcast=True)
    if isinstance(out, View) and out.ndim == len(shape):
        shape = common_shape([clipped(out, shape), out], name)
    fitted = [_fitted(operand, shape) for operand in operands]
    return emit(
        name,
        fitted,
        out,
        shape=shape,
        dtype=dtype,
        passes=passes,
        scratch_tiles=scratch_tiles,
    )


def _fitted(operand: Operand, shape: Sequence[Int]) -> Operand:
    if not isinstance(operand, View):
        return operand
    view = operand[(None,) * (len(shape) - operand.ndim)]
    return clipped(
        view,
        [own if expr.high(own) == 1 else size for own, size in zip(view.shape, shape, strict=True)],
    )
