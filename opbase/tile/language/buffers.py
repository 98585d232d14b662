"""On-chip buffers: where a tile lives, and in how many slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import is_
from typing import ClassVar

from opbase.core.dtypes import DType, DTypeLike, as_dtype
from opbase.core.layout import BLOCK_BYTES, block_elements
from opbase.tile.ir import expr
from opbase.tile.ir.errors import KernelError, here, in_users_code
from opbase.tile.ir.expr import Expr, Int
from opbase.tile.ir.memory import SpaceName, Storage
from opbase.tile.ir.nodes import NextSlot
from opbase.tile.ir.terms import parts, substitute
from opbase.tile.language.builder import current
from opbase.tile.language.view import View, whole

MAX_SLOTS = 8


@dataclass(frozen=True)
class Space:
    """Asks for a new buffer. It takes its next slot in each iteration of the loop around it."""

    slots: int = 1
    name: ClassVar[SpaceName]


class L1(Space):
    name = "L1"


class L0A(Space):
    name = "L0A"


class L0B(Space):
    name = "L0B"


class L0C(Space):
    name = "L0C"


class UB(Space):
    name = "UB"


class Workspace(Space):
    """A core's own piece of global memory, for tiles too large for its buffers. It stays in L2."""

    name = "workspace"


def alloc(space: Space, shape: Sequence[Int], dtype: DTypeLike) -> View:
    """A tile that holds garbage until it is written."""
    return new_buffer(space, shape, as_dtype(dtype), "alloc", allocated=True)


def new_buffer(
    space: Space, shape: Sequence[Int], dtype: DType, name: str, allocated: bool = False
) -> View:
    if not isinstance(space, Space):
        raise KernelError(f"expected a tile or a space such as tk.UB(2), not {space!r}")
    if not isinstance(space.slots, int) or not 1 <= space.slots <= MAX_SLOTS:
        raise KernelError(f"a buffer has from 1 to {MAX_SLOTS} slots, not {space.slots!r}")
    owner, sizes = current().loops[-1], expr.integers((shape,), "a size")
    storage = Storage(
        name, space.name, dtype, sizes, here(), space.slots, owner, allocated=allocated
    )
    storage.vector_core = current().vector_core if space.name == "UB" else None
    owner.buffers.append(storage)
    return whole(storage)


def check_alignment(view: View) -> None:
    """On-chip addresses and rows start on 32-byte blocks."""
    if view.space in ("GM", "workspace") or current().loops[0].is_planned:
        return
    block = block_elements(view.dtype)
    if expr.step(view.offset) % block:
        where = f"element offset {view.offset}, which is"
        if isinstance(view.offset, Expr):
            where = f"element offsets in steps of {view.offset.step}, which are"
        raise KernelError(
            f"{view} starts at {where} not aligned to {BLOCK_BYTES} bytes; start it at a multiple "
            f"of {block} {view.dtype} elements"
        )


def common_shape(views: Sequence[View], what: str, broadcast: bool = False) -> tuple[Int, ...]:
    """The sizes that an instruction works on. Where one operand is clipped, all are."""
    first = views[0].shape
    if all(len(v.shape) == len(first) and all(map(is_, v.shape, first)) for v in views[1:]):
        return (*first,)
    rank = max(view.ndim for view in views)
    if not broadcast and any(view.ndim != rank for view in views):
        raise _mismatch(views, what)
    shape = []
    for axis in range(-rank, 0):
        having = [view for view in views if view.ndim >= -axis]
        sized = [v for v in having if not (broadcast and expr.high(v.shape[axis]) == 1)] or having
        least = sized[0].shape[axis]
        for view in sized[1:]:
            least = expr.minimum(least, view.shape[axis])
        for view in sized:
            size = view.shape[axis]
            fixed = all(isinstance(v.shape[axis], int) for v in sized)
            if fixed and not view.storage.allocated and expr.high(size) != expr.high(least):
                raise _mismatch(views, what)
        shape.append(least)
    return tuple(shape)


def check_tilings(sources: Sequence[View], shape: Sequence[Int], what: str) -> None:
    """Only an edge may clip a tile of data. A narrower tiling would drop a part of every tile."""
    for tile in sources:
        if tile.storage.owner is None or tile.storage.allocated:
            continue
        for own, least in zip(reversed(tile.shape), reversed(shape), strict=False):
            is_narrower = isinstance(own, Expr) and own.high > expr.high(least)
            if is_narrower and in_users_code() and _at_first(own) > expr.high(least):
                raise KernelError(
                    f"{what}: {tile} is larger than the shape {[*map(expr.high, shape)]} of the "
                    "other tiles; cut all with the same tile sizes, or slice this one"
                )


def _at_first(size: Int) -> int:
    """The least that it is in the first iteration of all loops."""
    for part in parts([size]):
        if part.op == "index":
            size = substitute(size, part, 0)
    return expr.low(size)


def _mismatch(views: Sequence[View], what: str) -> KernelError:
    return KernelError(f"{what}: the shapes of {' and '.join(map(str, views))} do not match")


def buffered(tile: View, slots: int) -> View:
    """Gives the buffer of a tile at least that many slots, as for a result that is copied out."""
    if tile.storage.owner is None or not 1 <= slots <= MAX_SLOTS:
        raise KernelError(
            f"a tile on chip can have from 1 to {MAX_SLOTS} slots; {tile} cannot have {slots}"
        )
    tile.storage.slots = max(tile.storage.slots, slots)
    return tile


def next_slot(tile: View) -> View:
    """Moves a buffer on to its next slot now, so that several statements can take turns in it."""
    owner = tile.storage.owner
    if owner is None or not owner.is_open or (owner.level == 0 and current().grid is not None):
        raise KernelError(f"{tile} is not a buffer of this grid point, so it has no next slot")
    current().add(NextSlot(tile.storage))
    return tile
