"""Copies. The chip chooses the engine, and any buffers on the way, from source and destination."""

from functools import cache
from itertools import pairwise
from math import gcd
from typing import cast

from hwmodel.program.instructions import route_pipe
from hwmodel.spec.chip import RouteName
from opbase.core.dtypes import DTypeLike, as_dtype
from opbase.core.errors import Status
from opbase.tile.ir import expr
from opbase.tile.ir.access import rearrangement
from opbase.tile.ir.errors import KernelError, here
from opbase.tile.ir.memory import SpaceName
from opbase.tile.ir.nodes import Copy
from opbase.tile.language.buffers import (
    L1,
    MAX_SLOTS,
    UB,
    Space,
    Workspace,
    check_alignment,
    check_tilings,
    common_shape,
    new_buffer,
)
from opbase.tile.language.builder import current
from opbase.tile.language.compute import rearranged, written_in_blocks
from opbase.tile.language.view import View, clipped

_ATOMIC_DTYPES = tuple(map(as_dtype, ("f16", "bf16", "f32", "int8", "int16", "int32")))


def copy(
    source: View,
    target: View | Space,
    *,
    dtype: DTypeLike | None = None,
    relu: bool = False,
    scale: View | float | None = None,
    atomic: bool = False,
) -> View:
    """Copies a tile to a view or to a new buffer, and returns the destination.

    On its way out of L0C a tile can be scaled (by a number, or by a row in L1), passed through
    ReLU and converted. `atomic` adds to global memory instead of overwriting it.
    """
    if not isinstance(source, View):
        raise KernelError(f"tk.copy copies from a view, not from {source!r}")
    if not isinstance(target, View):
        new_dtype = source.dtype if dtype is None else as_dtype(dtype)
        target = new_buffer(
            target, source.shape, new_dtype, source.storage.name, source.storage.allocated
        )
    elif dtype is not None and as_dtype(dtype) is not target.dtype:
        raise KernelError(f"a copy to {target} gives {target.dtype}, not {as_dtype(dtype)}")
    if source.space != "L0C" and (relu or scale is not None or source.dtype != target.dtype):
        raise KernelError(
            f"cannot copy {source} to {target}: only a copy out of L0C converts, scales or applies "
            "ReLU; use tk.cast or another vector instruction in UB"
        )
    if atomic:
        check_atomic(target)
    shape = common_shape([source, target], "copy")
    check_tilings([source], shape, "copy")
    for end in (source, target):
        check_alignment(end)
        _check_whole_bytes(end)
        _check_fractals(end)
    start = clipped(source, shape)
    if source.space == "UB" and (kind := rearrangement(start)):
        start = rearranged(start, kind)
    with written_in_blocks(clipped(target, shape)) as end:
        _hops(start, end, relu, scale, atomic)
    return target


def _hops(start: View, target: View, relu: bool, scale: View | float | None, atomic: bool) -> None:
    """One copy for each route on the way."""
    stops = [
        new_buffer(
            space(_stop_slots(space, start, target)), start.shape, target.dtype, start.storage.name
        )
        for space in _stops(start.space, target.space)
    ]
    for stop in stops:
        stop.storage.scratch_of = "copy"
    for end in [*stops, target]:
        route = _route(start.space, end.space)
        reads = (start, scale) if isinstance(scale, View) else (start,)
        name, pipe = f"{start.space}→{end.space}", route_pipe(current().chip, route)
        current().add(
            Copy(
                here(), name, pipe, reads, (end,), target.shape,
                route=route, relu=relu, scale=scale, atomic=atomic and end.space == "GM",
            )
        )  # fmt: skip
        start, relu, scale = end, False, None


def check_atomic(target: View) -> None:
    if target.space != "GM" or target.dtype not in _ATOMIC_DTYPES:
        raise KernelError(
            f"atomic adds go to global memory, in {', '.join(map(str, _ATOMIC_DTYPES))}"
        )


def _steps(view: View) -> list[int]:
    return [step for size, step in zip(view.dims, view.strides, strict=True) if size > 1]


def _check_fractals(view: View) -> None:
    is_on_cube = view.space in ("L1", "L0A", "L0B", "L0C")
    if is_on_cube and 1 not in view.strides and len(_steps(view)) > 1:
        raise KernelError(
            f"{view} skips elements along its rows, and the cube's buffers move whole blocks; take "
            "the step in the copy from global memory, or in UB"
        )


def _check_whole_bytes(view: View) -> None:
    if not view.dtype.is_packed:
        return
    if gcd(expr.step(view.offset), *[s for s in _steps(view) if s > 1]) % 2:
        raise KernelError(
            f"{view} has rows that start inside a byte, which holds two elements; make the rows' "
            "length and start even",
            Status.INVALID_TENSOR,
        )


def _stop_slots(space: type[Space], source: View, target: View) -> int:
    slots = max(end.storage.slots if end.space != "workspace" else 1 for end in (source, target))
    return min(slots + 1, MAX_SLOTS) if space is Workspace else slots


@cache
def _route(start: SpaceName, end: SpaceName) -> RouteName:
    return cast(RouteName, f"{start}_to_{end}".lower().replace("workspace", "gm"))


def _stops(start: SpaceName, end: SpaceName) -> list[type[Space]]:
    """The fewest buffers that connect two spaces on this chip."""
    routes = current().chip.routes
    if _route(start, end) in routes:
        return []
    ways: list[list[type[Space]]] = [
        [UB],
        [L1],
        [Workspace],
        [UB, L1],
        [Workspace, L1],
        [UB, Workspace],
    ]
    for way in ways:
        names = [start, *[space.name for space in way], end]
        if all(_route(*hop) in routes for hop in pairwise(names)):
            return way
    raise KernelError(f"{current().chip.name} has no route from {start} to {end}")
