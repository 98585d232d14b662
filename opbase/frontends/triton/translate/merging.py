"""Values where control flow meets: after a branch, and at the head of a loop."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.frontends.triton.translate.linear import Linear
from opbase.frontends.triton.translate.values import (
    BlockPointer,
    Pointer,
    Scalar,
    Tensor,
    Unsupported,
    Value,
    positions_along,
)
from opbase.tile.ir import expr
from opbase.tile.ir.nodes import Statement
from opbase.tile.language.buffers import new_buffer
from opbase.tile.language.builder import current


class Parts(NamedTuple):
    """A value as what may differ between paths, which is scalars and tiles, and all the rest."""

    form: Hashable
    leaves: list[Scalar | Tensor]
    rebuild: Callable[[Iterator[Value]], Value]


def parts_of(value: Value, as_tile: bool, between: Collection[int] = ()) -> Parts:
    """Unless `as_tile`, only the start of an index may differ.

    A pointer may move `between` those operands.
    """
    if isinstance(value, BlockPointer):
        base = parts_of(value.base, as_tile, between)
        fixed = tuple(n if isinstance(n, int) else id(n) for n in value.strides)

        def block_pointer(leaves: Iterator[Value]) -> Value:
            pointer = base.rebuild(leaves)
            shape, offsets = (tuple(next(leaves) for _ in value.block) for _ in range(2))
            return value._replace(base=pointer, shape=shape, offsets=offsets)

        return Parts(
            (base.form, fixed), [*base.leaves, *value.shape, *value.offsets], block_pointer
        )
    if isinstance(value, Pointer):
        offset = parts_of(value.offset, as_tile)
        if between and (order := sorted({*between, *dict(value.operands)})):

            def pointer(leaves: Iterator[Value]) -> Value:
                operands = tuple((n, next(leaves) != 0) for n in order)
                return Pointer(operands, offset.rebuild(leaves), value.dtype)

            holds = [sum(where for m, where in value.operands if m == n) for n in order]
            return Parts((*order, offset.form), [*holds, *offset.leaves], pointer)
        form = (
            tuple(
                (n, id(where) if isinstance(where, expr.Expr) else where)
                for n, where in value.operands
            ),
            offset.form,
        )
        return Parts(
            form, offset.leaves, lambda leaves: value._replace(offset=offset.rebuild(leaves))
        )
    linear = value.linear if isinstance(value, Tensor) and not as_tile else None
    if linear is not None and all(len(axis) == 1 for axis in linear.axes):
        return Parts(
            (linear.axes, value.rest),
            [linear.start],
            lambda leaves: index_tensor(value, linear._replace(start=next(leaves))),
        )
    return Parts(value.dtype if isinstance(value, Tensor) else None, [value], next)


def index_tensor(like: Tensor, linear: Linear) -> Tensor:
    def make() -> tk.View:
        total: Value = linear.start
        for axis in linear.moving:
            ((_, step),), along = linear.axes[axis], positions_along(axis, like.shape, like.dtype)
            total = total + (along if step == 1 else along * step)
        if like.rest is not None:
            total = total + like.rest.tile()
        return (
            total
            if isinstance(total, tk.View)
            else Tensor.filled(total, like.shape, like.dtype).tile()
        )

    if not linear.moving and like.rest is None:
        return Tensor.filled(linear.start, like.shape, like.dtype)
    return Tensor(like.shape, like.dtype, make, linear=linear, rest=like.rest, varies=like.varies)


class Path(NamedTuple):
    """One way to a meeting point: when it is taken, its statements, and its values."""

    condition: Scalar
    body: list[Statement]
    values: Sequence[Value]


def merged(paths: Sequence[Path]) -> list[Value]:
    """Scalars are chosen by the conditions. Each path copies its tiles to common ones."""
    if len(paths) == 1:
        return [*paths[0].values]
    return [_merged(paths, values) for values in zip(*[path.values for path in paths], strict=True)]


def _merged(paths: Sequence[Path], values: Sequence[Value]) -> Value:
    if all(value is values[0] for value in values):
        return values[0]
    if isinstance(values[0], Pointer):
        operands = tuple(
            (operand, path.condition & where)
            for path, pointer in zip(paths, values, strict=True)
            for operand, where in pointer.operands
        )
        offset = _merged(paths, _alike([pointer.offset for pointer in values]))
        return Pointer(_simplified(operands), offset, values[0].dtype)
    parts = [parts_of(value, as_tile=False) for value in values]
    if len({part.form for part in parts}) > 1:
        parts = [parts_of(value, as_tile=True) for value in values]
    if len({part.form for part in parts}) > 1:
        raise Unsupported("block pointers that meet after a branch need one tensor and one stride")
    columns = zip(*[part.leaves for part in parts], strict=True)
    return parts[0].rebuild(iter([_merged_leaf(paths, column) for column in columns]))


def _merged_leaf(paths: Sequence[Path], leaves: Sequence[Value]) -> Value:
    first = leaves[0]
    if not isinstance(first, Tensor):
        pairs = zip(paths[:-1], leaves, strict=False)
        return reduce(
            lambda rest, x: rest if x[1] is rest else tk.select(x[0].condition, x[1], rest),
            pairs,
            leaves[-1],
        )
    tile = new_buffer(tk.UB(), first.shape, first.dtype, "merged")
    for path, leaf in zip(paths, leaves, strict=True):
        with current().continuing(path.body):
            leaf.write_to(tile)
    return Tensor.of(tile)


def selected_pointer(
    condition: Value, a: Pointer, b: Pointer, select: Callable[[Value, Value], Value]
) -> Pointer:
    if isinstance(condition, Tensor):
        if [n for n, _ in a.operands] != [n for n, _ in b.operands]:
            raise Unsupported("a tile of pointers cannot point into several tensors")
        return a._replace(offset=select(*_alike([a.offset, b.offset])))
    paths = []
    for holds, pointer in ((condition != 0, a), (condition == 0, b)):
        with tk.when(holds):
            paths.append(Path(holds, current().bodies[-1], [pointer]))
    chosen: Pointer = merged(paths)[0]
    return chosen


def _alike(offsets: list[Value]) -> list[Value]:
    """Offsets are as wide as what was added to them, which may differ between paths."""
    if len({offset.dtype for offset in offsets if isinstance(offset, Tensor)}) < 2:
        return offsets
    return [
        replace(
            x,
            dtype=DType.INT64,
            make=lambda x=x: tk.cast(x.tile(), tk.i64),
            linear=None,
            rest=None,
            _made=None,
        )
        for x in offsets
    ]


def _simplified(operands: tuple[tuple[int, Scalar], ...]) -> tuple[tuple[int, Scalar], ...]:
    return ((operands[0][0], 1),) if len({operand for operand, _ in operands}) == 1 else operands


class Mismatch(Exception):
    """An iteration gave a value of another form than the loop started with."""


class Carried:
    """A value that a loop carries, in variables and tiles."""

    def __init__(
        self, first: Value, as_tile: bool, between: Collection[int], own_tile: tk.View | None
    ) -> None:
        """`own_tile` is that of `first`, if the loop may overwrite it."""
        self._as_tile, self._between, self.first = as_tile, between, first
        self._parts = parts_of(first, as_tile, between)
        self._cells: list[tk.Var | tk.View] = [
            (own_tile if own_tile is not None and leaf is first else leaf.copied())
            if isinstance(leaf, Tensor)
            else tk.var(leaf)
            for leaf in self._parts.leaves
        ]

    @property
    def tile(self) -> tk.View | None:
        return self._cells[0] if isinstance(self._cells[0], tk.View) else None

    def read(self) -> Value:
        cells = [Tensor.of(c) if isinstance(c, tk.View) else c.value for c in self._cells]
        return self._parts.rebuild(iter(cells))

    @staticmethod
    def write_all(carried: Sequence[Carried], values: Sequence[Value]) -> None:
        """All at once: a new value may lie in the tile of another."""
        pairs: list[tuple[tk.Var | tk.View, Value]] = []
        for each, value in zip(carried, values, strict=True):
            parts = parts_of(value, each._as_tile or each.tile is not None, each._between)
            if parts.form != each._parts.form:
                raise Mismatch(each)
            pairs += zip(each._cells, parts.leaves, strict=True)
        storages = {cell.storage for cell, _ in pairs if isinstance(cell, tk.View)}
        moves = []
        for cell, leaf in pairs:
            if isinstance(cell, tk.Var):
                cell.value = leaf
            elif leaf.uniform is not None or (tile := leaf.tile()).storage not in storages:
                moves.append((cell, leaf))
            elif tile.storage is not cell.storage or tile.steps:
                moves.append((cell, Tensor.of(leaf.copied())))
        for cell, leaf in moves:
            leaf.write_to(cell)
