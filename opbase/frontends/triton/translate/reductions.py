"""Reductions and scans. The common ones are single instructions; others apply their region."""

from collections.abc import Callable, Sequence

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.frontends.triton.translate.scalars import unsigned
from opbase.frontends.triton.translate.shapes import flipped
from opbase.frontends.triton.translate.translator import Translator, translates
from opbase.frontends.triton.translate.values import Tensor, Value, as_scalar, as_tensor
from opbase.frontends.triton.translate.vector import working_dtype
from opbase.frontends.triton.ttir import Op
from opbase.tile.language.compute import emit
from opbase.tile.language.library import reduce_fmax, reduce_fmin

_SIMPLE: dict[str, Callable[..., tk.View]] = {
    "addf": tk.reduce_sum, "addi": tk.reduce_sum, "maxnumf": reduce_fmax, "minnumf": reduce_fmin,
    "maximumf": tk.reduce_max, "minimumf": tk.reduce_min, "maxsi": tk.reduce_max,
    "minsi": tk.reduce_min,
}  # fmt: skip
# The bodies of tl.argmax and tl.argmin, with and without the rule that ties go to the left.
_ARG_REDUCTIONS = ("eq lt andi {0} ori select select", "{0} select select")


def _combination(op: Op) -> str:
    """Its steps' names, if each takes a value of the one side and then the same of the other."""
    block = op.regions[0][0]
    *steps, _ = block.ops
    pairs = [[], *[block.arguments[n :: len(op.results)] for n in range(len(op.results))]]
    for step in steps:
        is_unsigned = step.name == "arith.cmpi" and step.keyword[0] == "u"
        if is_unsigned or [name for name in step.operands if name in block.arguments] not in pairs:
            return ""
    return " ".join(s.keyword[-2:] if "cmp" in s.name else s.name.partition(".")[2] for s in steps)


def _wide(tensor: Tensor) -> tk.View:
    tile = tk.cast(
        tensor.tile(), tk.i32 if tensor.dtype is DType.BOOL else working_dtype(tensor.dtype)
    )
    return tile.broadcast_to(*tensor.shape) if tile.dims != tensor.shape else tile


@translates("tt.reduce")
def _reduce(t: Translator, op: Op, *tensors: Tensor) -> list[Value]:
    axis, combination, first = int(op.attribute("axis")), _combination(op), tensors[0]
    relation = next(
        (r for r in ("gt", "lt") for form in _ARG_REDUCTIONS if form.format(r) == combination), None
    )
    if combination in _SIMPLE and len(tensors) == 1 and first.dtype is not DType.BOOL:
        tiles = [_SIMPLE[combination](_wide(first), axis)]
    elif relation and len(tensors) == 2 and _counts_along(tensors[1], axis):
        tile = _wide(first)
        ranked = tile if relation == "gt" else -tile if first.dtype.is_float else ~tile
        best = tk.reduce_max if relation == "gt" else tk.reduce_min
        tiles = [best(tile, axis), tk.argmax(ranked, axis)]
    else:
        tiles = _folded(t, op, [tensor.whole() for tensor in tensors], axis)
    tiles = [
        tk.cast(tile, x.dtype)[(slice(None),) * axis + (0,)]
        for tile, x in zip(tiles, tensors, strict=True)
    ]
    return [Tensor.of(tile) if tile.ndim else as_scalar(tile) for tile in tiles]


def _counts_along(tensor: Tensor, axis: int) -> bool:
    linear = tensor.linear if tensor.is_linear else None
    if linear is None or linear.moving != [axis] or not isinstance(linear.start, int):
        return False
    return linear.start == 0 and linear.axes[axis] == ((tensor.shape[axis], 1),)


def _part(tiles: Sequence[tk.View], axis: int, part: slice) -> list[tk.View]:
    return [tile[(slice(None),) * axis + (part,)] for tile in tiles]


def _combined(t: Translator, op: Op, earlier: list[tk.View], later: list[tk.View]) -> list[tk.View]:
    results = t.run(op.regions[0][0], [Tensor.of(tile) for tile in (*earlier, *later)])
    return [
        as_tensor(x, like.dims, like.dtype).whole() for x, like in zip(results, later, strict=True)
    ]


def _folded(t: Translator, op: Op, tiles: list[tk.View], axis: int) -> list[tk.View]:
    """Neighbours are combined in pairs, which keeps their order."""
    leftovers = []
    if tiles[0].dims[axis] == 1:  # a result must not share its operand's tile
        return [Tensor.of(tile).copied() for tile in tiles]
    while (size := tiles[0].dims[axis]) > 1:
        if size % 2:
            leftovers.append(_part(tiles, axis, slice(size - 1, size)))
        halves = [_part(tiles, axis, slice(n, size // 2 * 2, 2)) for n in range(2)]
        tiles = _combined(t, op, *halves)
    for leftover in reversed(leftovers):
        tiles = _combined(t, op, tiles, leftover)
    return tiles


@translates("tt.scan")
def _scan(t: Translator, op: Op, *tensors: Tensor) -> list[Value]:
    axis, is_reversed = int(op.attribute("axis")), op.attribute("reverse") == "true"
    is_sum = _combination(op) in ("addf", "addi") and len(tensors) == 1
    tiles = [_wide(tensors[0])] if is_sum else [tensor.whole() for tensor in tensors]
    tiles = [flipped(tile, axis) for tile in tiles] if is_reversed else tiles
    tiles = [_running_sum(t, tiles[0], axis)] if is_sum else _scanned(t, op, tiles, axis)
    tiles = [flipped(tile, axis) for tile in tiles] if is_reversed else tiles
    return [Tensor.of(tk.cast(tile, x.dtype)) for tile, x in zip(tiles, tensors, strict=True)]


def _running_sum(t: Translator, tile: tk.View, axis: int) -> tk.View:
    if axis < tile.ndim - 1 or not t.is_slow("scalar loop", "cumsum along the last axis"):
        return tk.cumsum(tile, axis)
    return emit(
        "cumsum",
        (tile,),
        None,
        attrs=(axis,),
        shape=tile.shape,
        dtype=tile.dtype,
        passes=["scalar"],
    )


def _scanned(t: Translator, op: Op, tiles: list[tk.View], axis: int) -> list[tk.View]:
    """Hillis and Steele's scan: in round r, each element takes in the one 2^r before it."""
    tiles, size, distance = [Tensor.of(tile).copied() for tile in tiles], tiles[0].dims[axis], 1
    while distance < size:
        later = _part(tiles, axis, slice(distance, size))
        combined = _combined(t, op, _part(tiles, axis, slice(size - distance)), later)
        storages = {tile.storage for tile in tiles}
        combined = [Tensor.of(x).copied() if x.storage in storages else x for x in combined]
        for result, target in zip(combined, later, strict=True):
            Tensor.of(result).write_to(target)
        distance *= 2
    return tiles


@translates("tt.histogram")
def _histogram(_: Translator, op: Op, tensor: Tensor, mask: Tensor | None = None) -> Tensor:
    """The scalar unit counts one element at a time. Those outside the bins count nowhere."""
    (bins,), values = op.type.shape or (), tensor.whole()
    counts, live = tk.full(tk.UB(), (bins,), 0, tk.i32), mask.whole() if mask else None
    for index in tk.loop(tensor.shape[0]):
        value = unsigned(as_scalar(values[index]), tensor.dtype)
        is_live = 1 if live is None else as_scalar(live[index])
        with tk.when((value >= 0) & (value < bins) & is_live):
            tk.store(counts[value], as_scalar(counts[value]) + 1)
    return Tensor.of(counts)
