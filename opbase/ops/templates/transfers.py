"""Moves a part of a tensor between global memory and UB, in long runs whatever its strides.

A copy pays for each run that ends inside a 32-byte block. So short rows move end to end, with any
small gaps between them, and the vector unit sorts them out in UB.
"""

from math import ceil

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, DTypeLike
from opbase.core.layout import BLOCK_BYTES, SHORT_ROW_BYTES, block_elements, round_up

# Fewer rows would be mostly padding once transposed.
_LEAST_ROWS = 8
# Gaps move too if the runs between them start no further apart than this.
_MOST_PITCH_BYTES = 2 * SHORT_ROW_BYTES


def memory_order(view: tk.View) -> list[int]:
    """The axes from the slowest in memory to the fastest. Repeated ones count as slowest."""
    strides = tk.stored_strides(view)
    return sorted(range(view.ndim), key=lambda axis: (strides[axis] > 0, -strides[axis]))


def is_transposed(view: tk.View) -> bool:
    """Whether its runs in memory lie across its rows, or join its short rows in another order."""
    strides = tk.stored_strides(view)
    if strides[-1] > 1:
        return 1 in strides
    stored = view.permute(*memory_order(view))
    return _packs(stored) and not _packs(view)


def is_short_row(width: int, dtype: DType) -> bool:
    size = dtype.nbytes(width)
    return width > 1 and size < SHORT_ROW_BYTES and size % BLOCK_BYTES > 0 and not dtype.is_packed


def room_for(view: tk.View) -> int:
    """How many times the usual room in UB a tile of this view takes on its way."""
    if spread := _spread(view):
        return 1 + spread
    return 2 if view.ndim > 1 and _packs(view.permute(*memory_order(view))) else 1


def load_float32(part: tk.View, buffers: int = 2) -> tk.View:
    """A plain copy to UB, row by row, and a cast."""
    return tk.cast(tk.copy(part, tk.UB(buffers)), tk.f32)


def load_padded(part: tk.View, buffers: int = 2) -> tk.View:
    """As `load_float32`, into a tile whose rows each start a block however it is reshaped."""
    return tk.cast(tk.copy(part, tk.alloc(tk.UB(buffers), part.shape, part.dtype)), tk.f32)


def table(values: Array, dtype: DTypeLike | None = None) -> tk.View:
    """Numbers that the host works out, in global memory."""
    return tk.constant(values.shape, values.dtype if dtype is None else dtype, lambda: values)


def read(part: tk.View, buffers: int, transposed: bool) -> tk.View:
    """A tile with the part's values. A `transposed` one is loaded in the order of its memory."""
    if not transposed or sum(size > 1 for size in part.dims) < 2:
        return _read_rows(part, buffers)
    order = memory_order(part)
    source, back = part.permute(*order), [order.index(axis) for axis in range(part.ndim)]
    if _spread(source):
        return tk.transpose(_read_rows(source, buffers), *back)
    tile = tk.copy(_packed(source), tk.UB(buffers)).reshape(*source.shape)
    return (
        _realigned(tile.permute(*back)) if back[-1] == part.ndim - 1 else tk.transpose(tile, *back)
    )


def write(tile: tk.View, part: tk.View, buffers: int, was_transposed: bool = False) -> None:
    """A tile that `was_transposed` comes from a transposition, which needs no padded rows."""
    if tk.stored_strides(part)[-1:] > (1,) and is_transposed(part) and not part.format.is_blocked:
        if part.ndim > 2 and _joins_before_last(part):  # so that narrow rows are not each padded
            shape = (*part.shape[:-3], part.dims[-3] * part.dims[-2], part.shape[-1])
            tile, part = tile.reshape(*shape), part.reshape(*shape)
        order = memory_order(part)
        tile, part, was_transposed = tk.transpose(tile, *order), part.permute(*order), True
    if not was_transposed and _packs(part):
        tile, was_transposed = _realigned(tile), True
    tile = tk.buffered(tile, buffers)
    if was_transposed:
        part = _packed(part)
        tile = tile.reshape(*part.shape)
    tk.copy(tile, part)


def write_between(tile: tk.View, part: tk.View, buffers: int) -> None:
    """Loads the part with its gaps, puts the tile in, and stores it all. No other task of the
    stage may write in the gaps.
    """
    if not spread_of(part):
        write(tile, part, buffers)
    elif part.dims[-1] == 1:
        write_between(tile.reshape(*part.shape[:-1]), part.reshape(*part.shape[:-1]), buffers)
    else:
        run, loaded, own = _with_gaps(part, buffers)
        if part.strides[-1] > 1:
            tk.copy(tile, own)
        else:  # transposed, the tile is whole rows of what was loaded
            columns = tk.transpose(loaded.reshape(*part.shape[:-1], part.strides[-2]))
            tk.transpose(tile, out=columns[..., : part.shape[-1], :])
            loaded = tk.transpose(columns, out=tk.UB(buffers)).reshape(*loaded.shape)
        tk.copy(loaded, run)


def _with_gaps(part: tk.View, buffers: int) -> tuple[tk.View, tk.View, tk.View]:
    """The part's runs of memory, a tile that is loaded from them, and the part within that."""
    axes = 1 if part.strides[-1] > 1 else 2
    outer, count, pitch = part.shape[:-axes], part.shape[-axes], part.strides[-axes]
    run = tk.with_gaps(part, axes)
    loaded = tk.alloc(tk.UB(buffers), (*outer, count * pitch), part.dtype)
    tk.copy(run, loaded)
    if axes == 1:
        return run, loaded, loaded.window(*[(0, n, 1) for n in outer], (0, count, pitch))
    return run, loaded, loaded.reshape(*outer, count, pitch)[..., : part.shape[-1]]


def _read_rows(part: tk.View, buffers: int) -> tk.View:
    if _packs(part):
        return _realigned(tk.copy(_packed(part), tk.UB(buffers)).reshape(*part.shape))
    if not _spread(part):
        return tk.copy(part, tk.UB(buffers))
    if part.dims[-1] == 1:
        return _read_rows(part.reshape(*part.shape[:-1]), buffers).reshape(*part.shape)
    *_, own = _with_gaps(part, buffers)
    return tk.copy(own, tk.UB()) if part.strides[-1] > 1 else _realigned(own)


def _joins_before_last(part: tk.View) -> bool:
    is_whole = all(isinstance(size, int) for size in part.shape[-3:-1])
    return is_whole and part.strides[-3:-1] == (part.dims[-2], 1)


def _realigned(tile: tk.View) -> tk.View:
    """Two transpositions start each row on a block of its own, or join such rows again."""
    order = [*range(tile.ndim)]
    longest = max(order[:-1], key=tile.dims.__getitem__)
    order[longest], order[-1] = order[-1], longest
    return tk.transpose(tk.transpose(tile, *order), *order)


def _packs(part: tk.View) -> bool:
    """Whether it has enough short rows that follow each other in memory."""
    return _has_short_rows(part) and part.strides[-2] == part.dims[-1] and part.dims[-2] > 1


def _has_short_rows(part: tk.View) -> bool:
    return (
        part.ndim > 1
        and isinstance(width := part.shape[-1], int)
        and is_short_row(width, part.dtype)
        and part.strides[-1] == 1
        and max(part.dims[:-1]) >= _LEAST_ROWS
        and not part.format.is_blocked
    )


def _spread(part: tk.View) -> int:
    """Of an input, whose gaps are safe to read."""
    return spread_of(part) if tk.is_input(part) else 0


def spread_of(part: tk.View) -> int:
    """How many times its own room the part takes with its gaps, or 0 if those do not move."""
    if not part.ndim or part.format.is_blocked or part.dtype.is_packed:
        return 0
    width, step = part.dims[-1], part.strides[-1]
    if width == 1:
        return spread_of(part.reshape(*part.shape[:-1])) if part.ndim > 1 else 0
    if step > 1:
        is_fastest = all(not 0 < other < step for other in part.strides)
        pitch, spread = step, step * (width >= _LEAST_ROWS and is_fastest)
    elif _has_short_rows(part) and part.strides[-2] > width and part.dims[-2] >= _LEAST_ROWS:
        pitch = part.strides[-2]
        spread = ceil(pitch / round_up(width, block_elements(part.dtype)))
    else:
        return 0
    return spread if part.dtype.nbytes(pitch) <= _MOST_PITCH_BYTES else 0


def _packed(part: tk.View) -> tk.View:
    """Joins whole rows that follow each other in memory."""
    while part.ndim > 1 and isinstance(width := part.shape[-1], int):
        if {part.strides[-2:], tk.stored_strides(part)[-2:]} != {(width, 1)}:
            break
        part = part.reshape(*part.shape[:-2], part.shape[-2] * width)
    return part
