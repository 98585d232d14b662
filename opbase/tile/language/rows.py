"""Vector instructions that combine or move the elements along an axis."""

from math import log2

from opbase.core.dtypes import DType
from opbase.tile.ir import expr
from opbase.tile.ir.access import rearrangement
from opbase.tile.ir.errors import KernelError
from opbase.tile.language.compute import Target, check_dtype, emit, integer_passes
from opbase.tile.language.view import View


class Reduction:
    """Reduces one axis of a tile to size 1."""

    def __init__(self, name: str, result: DType | None = None) -> None:
        self.name, self.result = name, result

    def __call__(self, tile: View, axis: int = -1, *, out: Target = None) -> View:
        check_dtype(self.name, tile.dtype)
        axis, passes = _axis(tile, axis), ["basic"] * (1 if self.result is None else 3)
        if self.result is not None and not tile.dtype.is_float:
            passes = [*integer_passes("argmax", passes)]
        return emit(
            self.name, (tile,), out, attrs=(axis,),
            shape=[1 if n == axis else size for n, size in enumerate(tile.shape)],
            dtype=tile.dtype if self.result is None else self.result,
            passes=passes, sizes=tile.shape, reduces=axis,
        )  # fmt: skip


reduce_sum = Reduction("reduce_sum")
reduce_max = Reduction("reduce_max")
reduce_min = Reduction("reduce_min")
argmax = Reduction("argmax", DType.INT32)


def cumsum(tile: View, axis: int = -1, *, out: Target = None) -> View:
    check_dtype("cumsum", tile.dtype)
    axis = _axis(tile, axis)
    # Along a row the tile is transposed, summed row by row, and transposed back.
    passes = ["transpose", "basic", "transpose"] if axis == tile.ndim - 1 else ["basic"]
    return emit(
        "cumsum", (tile,), out, attrs=(axis,),
        shape=tile.shape, dtype=tile.dtype, passes=passes,
    )  # fmt: skip


def transpose(tile: View, *axes: int, out: Target = None) -> View:
    """Reorders the axes, by default the last two, into a new tile."""
    check_dtype("transpose", tile.dtype, moves_only=True)
    permuted = tile.permute(*axes) if axes else tile.T
    return emit(
        "transpose", (permuted,), out,
        shape=permuted.shape, dtype=tile.dtype, passes=[rearrangement(permuted) or "basic"],
    )  # fmt: skip


def take(tile: View, indices: View, *, out: Target = None) -> View:
    """Picks from each row by position. One row of indices serves all rows."""
    check_dtype("take", tile.dtype, moves_only=True)
    if indices.dtype.is_float or indices.ndim not in (1, tile.ndim):
        raise KernelError(f"take needs integer positions for the rows of {tile}, not {indices}")
    indices = indices[(None,) * (tile.ndim - indices.ndim)]
    leading = [
        other if expr.is_constant(own, 1) else own
        for own, other in zip(tile.shape[:-1], indices.shape[:-1], strict=True)
    ]
    shape = (*leading, indices.shape[-1])
    return emit("take", (tile, indices), out, shape=shape, dtype=tile.dtype, passes=["gather"])


def argsort(tile: View, *, out: Target = None) -> View:
    """The positions that put each row in falling order, NaN first. Ties keep their order."""
    check_dtype("argsort", tile.dtype)
    # Runs of 32 are sorted, and then merged four at a time.
    merges = int(max(log2(max(tile.dims[-1], 1)) - 4, 0) // 2)
    return emit(
        "argsort", (tile,), out,
        shape=tile.shape, dtype=DType.INT32, passes=["sort"] * (1 + merges), scratch_tiles=2,
    )  # fmt: skip


def _axis(tile: View, axis: int) -> int:
    if axis not in range(-tile.ndim, tile.ndim):
        raise KernelError(f"{tile} has no axis {axis}")
    return axis % tile.ndim
