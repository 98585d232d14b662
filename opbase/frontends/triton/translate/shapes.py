"""Operations that move elements within tiles: views, slices, joins and gathers."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import opbase.tile as tk
from opbase.core.layout import Shape
from opbase.frontends.triton.translate.translator import Translator, translates
from opbase.frontends.triton.translate.values import (
    DTYPES,
    Pointer,
    Scalar,
    Tensor,
    Value,
    as_scalar,
)
from opbase.frontends.triton.ttir import Op
from opbase.tile.language.buffers import new_buffer


def _shape(op: Op) -> Shape:
    return op.type.shape or ()


def _each(value: Value, change: Callable[[Any], Tensor]) -> Value:
    """Pointers change as their offsets do."""
    return (
        value._replace(offset=change(value.offset)) if isinstance(value, Pointer) else change(value)
    )


@translates("tt.splat")
def _splat(_: Translator, op: Op, value: Value) -> Value:
    dtype = tk.i32 if isinstance(value, Pointer) else DTYPES[op.type.element]
    return _each(value, lambda number: Tensor.filled(number, _shape(op), dtype))


@translates("tt.unsplat")
def _unsplat(_: Translator, op: Op, tensor: Tensor) -> Scalar:
    return tensor.uniform if tensor.uniform is not None else as_scalar(tensor.tile())


def reindexed(tensor: Tensor, sources: Sequence[int | None], shape: Shape) -> Tensor:
    """Each new axis is an old one, which may be broadcast, or is new."""
    if tensor.uniform is not None:
        return Tensor.filled(tensor.uniform, shape, tensor.dtype)
    order = [axis for axis in sources if axis is not None]
    is_transposed = order != sorted(order)

    def make() -> tk.View:
        tile = tensor.tile()
        if is_transposed:
            return tk.transpose(tile, *order)
        return tile[tuple(None if axis is None else slice(None) for axis in sources)]

    return Tensor(
        shape, tensor.dtype, make,
        linear=tensor.linear and tensor.linear.reindexed(sources, shape),
        rest=tensor.rest and reindexed(tensor.rest, sources, shape),
        box=tensor.box and tensor.box.reindexed(sources, tensor.shape, shape),
        is_box=tensor.is_box,
        in_l1=tensor.in_l1.permute(*order) if is_transposed and tensor.in_l1 is not None else None,
        varies=tuple(axis is not None and tensor.varies_along(axis) for axis in sources),
    )  # fmt: skip


def spread(row: Tensor, axis: int, shape: Shape) -> Tensor:
    """The row along one axis of a tile, and repeated along the others."""
    return reindexed(row, [0 if other == axis else None for other in range(len(shape))], shape)


@translates("tt.broadcast", "tt.expand_dims", "tt.trans")
def _reindex(_: Translator, op: Op, value: Value) -> Value:
    shape = _shape(op)
    sources: list[int | None] = [*(op.numbers("order") or range(len(shape)))]
    if op.name == "tt.expand_dims":
        sources.insert(int(op.attribute("axis")), None)
    return _each(value, lambda tensor: reindexed(tensor, sources[: len(shape)], shape))


@translates("tt.reshape")
def _reshape(_: Translator, op: Op, value: Value) -> Value:
    shape = _shape(op)

    def reshaped(tensor: Tensor) -> Tensor:
        if tensor.uniform is not None:
            return Tensor.filled(tensor.uniform, shape, tensor.dtype)
        linear = tensor.linear.reshaped(shape) if tensor.linear and tensor.is_linear else None
        return Tensor(shape, tensor.dtype, lambda: tensor.whole().reshape(*shape), linear=linear)

    return _each(value, reshaped)


def _window(op: Op, tile: tk.View, numbers: Sequence[Scalar]) -> tk.View:
    """From `[offsets] [sizes] [strides]`, where each number is a literal or the next operand."""
    given = iter(numbers)
    starts, sizes, steps = (
        [next(given) if word.startswith("%") else int(word) for word in group.split(", ")]
        for group in re.findall(r"\[([^]]*)\]", op.text)[:3]
    )
    for start, size, step, room in zip(starts, sizes, steps, tile.dims, strict=True):
        is_inside = (start >= 0) & (start + (size - 1) * step < room)
        tk.require(
            is_inside, f"a slice of {size} at {{}} is out of range for an axis of {room}", start
        )
    return tile.window(*zip(starts, sizes, steps, strict=True))


@translates("tensor.extract_slice")
def _extract_slice(_: Translator, op: Op, tensor: Tensor, *numbers: Scalar) -> Tensor:
    return Tensor.of(_window(op, tensor.whole(), numbers).reshape(*_shape(op)))


@translates("tensor.insert_slice")
def _insert_slice(t: Translator, op: Op, part: Tensor, whole: Tensor, *numbers: Scalar) -> Tensor:
    source = part if part.uniform is not None else Tensor.of(part.tile(), part.shape)
    tile = t.reusable(op, 1)
    tile = whole.copied() if tile is None else tile
    source.write_to(_window(op, tile, numbers).reshape(*part.shape))
    t.owned.add(result := Tensor.of(tile))
    return result


@translates("tensor.extract")
def _extract(_: Translator, op: Op, tensor: Tensor, *indices: Scalar) -> Scalar:
    if tensor.uniform is not None:
        return tensor.uniform
    return as_scalar(tensor.tile().broadcast_to(*tensor.shape)[indices])


@translates("tensor.insert")
def _insert(t: Translator, op: Op, value: Scalar, tensor: Tensor, *indices: Scalar) -> Tensor:
    tile = t.reusable(op, 1)
    tile = tensor.copied() if tile is None else tile
    tk.store(tile[indices], value)
    t.owned.add(result := Tensor.of(tile))
    return result


@translates("tt.join", "tt.cat")
def _join(_: Translator, op: Op, *halves: Tensor) -> Tensor:
    """Pairs lie side by side in the rows of the tile, which is then viewed with the last axis."""
    *outer, width = halves[0].shape
    tile = new_buffer(tk.UB(), (*outer, 2 * width), halves[0].dtype, "join")
    for n, half in enumerate(halves):
        half.write_to(
            tile[..., n::2] if op.name == "tt.join" else tile[n * width : (n + 1) * width]
        )
    return Tensor.of(tile.reshape(*_shape(op)))


@translates("tt.split")
def _split(_: Translator, op: Op, tensor: Tensor) -> list[Value]:
    halves = [tensor.whole()[..., n] for n in range(2)]
    return [Tensor.of(half) if half.ndim else as_scalar(half) for half in halves]


def along_rows(function: Callable[..., tk.View], axis: int, *tiles: tk.View) -> tk.View:
    """Applies an instruction that works along the last axis to another one."""
    order = [*range(tiles[0].ndim)]
    if axis == order[-1]:
        return function(*tiles)
    order[axis], order[-1] = order[-1], order[axis]
    return tk.transpose(function(*[tk.transpose(tile, *order) for tile in tiles]), *order)


def flipped(tile: tk.View, axis: int) -> tk.View:
    last = tile.dims[axis] - 1
    return along_rows(lambda rows: tk.take(rows, last - tk.arange(last + 1, tk.i32)), axis, tile)


@translates("tt.gather")
def _gather(_: Translator, op: Op, source: Tensor, indices: Tensor) -> Tensor:
    return Tensor.of(
        along_rows(tk.take, int(op.attribute("axis")), source.whole(), indices.whole())
    )
