"""Puts short rows together in UB, so that they are written end to end and not piece by piece."""

from collections.abc import Sequence
from math import prod

import opbase.tile as tk
from opbase.core.layout import BLOCK_BYTES, Shape
from opbase.ops.templates.boxes import Box, axis_runs, box_grid, grown
from opbase.ops.templates.transfers import is_transposed, read, room_for, write

# With a block of each, this many elements fill a tile.
MOST_ASSEMBLED = 512
_MOST_PIECES = 16


def is_worth_assembling(pieces: Sequence[tk.View], out: tk.View, first: int) -> bool:
    """The pieces differ from `out` in the axes from `first` on."""
    runs = [piece.dtype.nbytes(_run(piece, out)) for piece in pieces]
    return (
        0 < len(pieces) <= _MOST_PIECES
        and any(run % BLOCK_BYTES for run in runs)
        and 0 < prod(out.dims[first:]) <= MOST_ASSEMBLED
        and prod(out.dims[:first]) >= BLOCK_BYTES
        and not any(view.format.is_blocked or view.dtype.is_packed for view in (*pieces, out))
    )


def assemble(
    pieces: Sequence[tuple[tk.View, Shape]],
    out: tk.View,
    first: int,
    background: float | None,
    *,
    tile: int,
    buffers: int,
    cores: int | None,
) -> None:
    """Each piece comes with its start in the axes from `first` on. `background` fills the rest.

    In UB an earlier axis runs along the rows, so that every piece starts on a block.
    """
    views = [out, *[piece for piece, _ in pieces]]
    runs = axis_runs([view[(..., *[0] * (out.ndim - first))] for view in views])
    lead, inner = tuple(prod(out.dims[axis] for axis in run) for run in runs), out.dims[first:]
    out = out.reshape(*lead, *inner)
    pieces = [(piece.reshape(*lead, *piece.dims[first:]), start) for piece, start in pieces]
    first = len(lead)
    room = max(2, *[room_for(piece) for piece, _ in pieces])
    count = max(tile // (room * prod(inner)), 8)
    longest = max(range(first), key=lead.__getitem__)
    sizes = grown((1,) * first, lead, [longest], count, 1)
    order = [*[axis for axis in range(out.ndim) if axis != longest], longest]
    for box, _ in box_grid(Box((*sizes, *inner), (), buffers), out.dims, range(first), cores):
        target = box.of(out).permute(*order)
        whole = tk.alloc(tk.UB(), target.shape, out.dtype)
        if background is not None:
            tk.fill(whole, background)
        for piece, start in pieces:
            part = box._replace(sizes=(*sizes, *piece.dims[first:])).of(piece).permute(*order)
            starts = (*[0] * (first - 1), *start, 0)
            place = whole.window(*[(*pair, 1) for pair in zip(starts, part.shape, strict=True)])
            tk.copy(read(part, buffers, is_transposed(part)), place)
        write(whole, target, buffers)


def _run(piece: tk.View, out: tk.View) -> int:
    """How many of the piece's elements follow each other in `out`."""
    cut = [axis for axis in range(out.ndim) if piece.dims[axis] != out.dims[axis]]
    return prod(piece.dims[cut[-1] :]) if cut else 0
