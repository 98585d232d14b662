"""Gathers and scatters: copies whose addresses come from a tile of indices."""

from collections.abc import Sequence

from hwmodel.program.instructions import route_pipe
from hwmodel.spec.chip import RouteName
from opbase.core.dtypes import DType, Format
from opbase.tile.ir.errors import KernelError, here
from opbase.tile.ir.expr import Int
from opbase.tile.ir.nodes import Atomic, Copy, Gather, Scatter
from opbase.tile.language.buffers import UB, Space, check_alignment, common_shape, new_buffer
from opbase.tile.language.builder import current
from opbase.tile.language.copies import check_atomic
from opbase.tile.language.vector import check_number
from opbase.tile.language.view import View, clipped


def gather(
    source: View,
    indices: View,
    *,
    mask: View | None = None,
    other: Int | float = 0,
    out: View | Space | None = None,
) -> View:
    """`source[indices]`, from global memory to UB. Where the mask fails it gives `other`."""
    _check_operands("tk.gather", source, indices, mask)
    check_number("tk.gather", other, source.dtype)
    if not isinstance(out, View):
        shape = (*indices.shape, *source.shape[1:])
        out = new_buffer(UB() if out is None else out, shape, source.dtype, source.storage.name)
    table, at, live, tile = _fitted("tk.gather", source, indices, mask, out)
    pipe = route_pipe(current().chip, "gm_to_ub")
    current().add(
        Gather(
            here(), "gather", pipe, (table, at, *live), (tile,), tile.shape,
            table=table, indices=at, tile=tile, mask=live[0] if live else None, other=other,
        )
    )  # fmt: skip
    return out


def scatter(
    target: View, indices: View, values: View, *, mask: View | None = None, atomic: bool = False
) -> None:
    """`target[indices] = values`, from UB to global memory. Of equal indices the last one wins."""
    if atomic:
        check_atomic(target)
    update(target, indices, values, mask=mask, atomic=bool(atomic))


def update(
    target: View,
    indices: View,
    values: View,
    *,
    mask: View | None,
    atomic: Atomic,
    old: View | None = None,
    expected: View | None = None,
) -> None:
    """A scatter with any atomic operation, which may give the values that it found."""
    _check_operands("tk.scatter", target, indices, mask)
    table, at, live, tile = _fitted("tk.scatter", target, indices, mask, values)
    reads = (tile, at, *live, *[each for each in (expected, old and table) if each is not None])
    current().add(
        Scatter(
            here(), "scatter", route_pipe(current().chip, "ub_to_gm"), reads,
            (table,) if old is None else (table, old), tile.shape,
            table=table, indices=at, tile=tile, mask=live[0] if live else None, atomic=atomic,
            old=old, expected=expected,
        )
    )  # fmt: skip


def masked_copy(source: View, target: View, mask: View | None, atomic: Atomic = False) -> None:
    """One copy between global memory and UB, of which only some elements count."""
    builder = current()
    route: RouteName = "gm_to_ub" if source.space == "GM" else "ub_to_gm"
    builder.kernel.has_run_time_scalars = True
    builder.add(
        Copy(
            here(), f"{source.space}→{target.space}", route_pipe(builder.chip, route),
            (source,) if mask is None else (source, mask), (target,), target.shape,
            route=route, atomic=atomic, mask=mask,
        )
    )  # fmt: skip


def _check_operands(what: str, table: View, indices: View, mask: View | None) -> None:
    if not isinstance(table, View) or table.space != "GM" or not table.ndim:
        raise KernelError(
            f"{what} indexes a tensor in global memory, not {table!r}; within UB use tk.take"
        )
    if table.format is Format.NZ:
        raise KernelError(f"{what} needs whole rows, and {table} is stored in fractals")
    is_tile = isinstance(indices, View) and indices.space == "UB"
    if not is_tile or indices.dtype.is_float or indices.dtype is DType.BOOL:
        raise KernelError(f"{what} needs a tile of integers in UB as indices, not {indices!r}")
    if mask is not None and (
        not isinstance(mask, View) or mask.space != "UB" or mask.dtype is not DType.BOOL
    ):
        raise KernelError(f"the mask of {what} is a bool tile in UB, not {mask!r}")
    current().kernel.has_run_time_scalars = True


def _fitted(
    what: str, table: View, indices: View, mask: View | None, tile: View
) -> tuple[View, View, Sequence[View], View]:
    """The operands clipped to each other, as those of a copy are."""
    axes = indices.ndim
    if not isinstance(tile, View) or (tile.space, tile.dtype) != ("UB", table.dtype):
        raise KernelError(f"{what} on {table} needs a {table.dtype} tile in UB, not {tile!r}")
    if tile.ndim != axes + table.ndim - 1:
        raise KernelError(f"{what}: {tile} does not have a row of {table} for each of {indices}")
    check_alignment(tile)
    masks = [] if mask is None else [mask]
    leading = View(tile.storage, tile.shape[:axes], tile.strides[:axes])
    rows = [
        View(view.storage, view.shape[first:], view.strides[first:])
        for view, first in ((table, 1), (tile, axes))
    ]
    count, row = common_shape([indices, leading, *masks], what), common_shape(rows, what)
    return (
        clipped(table, (table.shape[0], *row)),
        clipped(indices, count),
        [clipped(each, count) for each in masks],
        clipped(tile, (*count, *row)),
    )
