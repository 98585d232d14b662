"""Views: parts of an operand or of an on-chip buffer. Making one moves no data."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from operator import mul
from types import EllipsisType
from typing import Any, NoReturn

from opbase.core.dtypes import Format
from opbase.core.errors import Status
from opbase.core.layout import Shape, dense_strides, reshaped_strides
from opbase.core.source import is_ours
from opbase.tile.ir import expr
from opbase.tile.ir.errors import KernelError, here, in_users_code
from opbase.tile.ir.expr import Expr, Int
from opbase.tile.ir.memory import Ref, Reindexing, Storage
from opbase.tile.ir.nodes import Compute, Guard
from opbase.tile.ir.terms import cancelled, difference, sources_in, substitute
from opbase.tile.language.arithmetic import Arithmetic
from opbase.tile.language.builder import current

Index = Int | slice | EllipsisType | None


class NeedsContiguous(KernelError):
    """A kernel reshaped a strided operand. The runtime answers with a contiguous copy."""

    operand = -1


class View(Ref, Arithmetic):
    """A reference as a kernel's author holds it, with NumPy's indexing and arithmetic."""

    @property
    def format(self) -> Format:
        operand = self.storage.operand
        return Format.ND if operand < 0 else current().kernel.operands[operand].format

    @property
    def size(self) -> Any:
        """A kernel's author gets the count of an edge tile, and our own code the largest."""
        if Expr in map(type, self.shape) and is_ours(sys._getframe(1).f_code.co_filename):
            return prod(self.dims)
        return prod(self.shape)

    @property
    def T(self) -> View:
        return self.permute(*range(self.ndim - 2), self.ndim - 1, self.ndim - 2)

    def tiles(self, *tile_shape: int) -> Tiles:
        """Cuts the view into tiles. Those at the far edges are smaller."""
        tile_shape = expr.integers(tile_shape, "a tile size")
        if len(tile_shape) != self.ndim or min(tile_shape, default=1) < 1:
            raise KernelError(
                f"{self} needs {self.ndim} positive tile sizes, not {list(tile_shape)}"
            )
        return Tiles(self, tile_shape)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> View:
        """As in NumPy. Slices clip at the far end; an index out of range is an error."""
        keys = key if isinstance(key, tuple) else (key,)
        if not keys:
            return self
        indices = self._spelled_out(keys)
        axes = zip(self.shape, [index for index in indices if index is not None], strict=True)
        window = self.window(*[self._bounds(size, index) for size, index in axes])
        if all(isinstance(index, slice) for index in indices):
            return window
        pairs = iter(zip(window.shape, window.strides, strict=True))
        spelled = [(1, 1) if index is None else next(pairs) for index in indices]
        kept = [
            pair
            for pair, i in zip(spelled, indices, strict=True)
            if i is None or isinstance(i, slice)
        ]
        shape = tuple(size for size, _ in kept)
        return window._then("reshape", shape, shape, tuple(stride for _, stride in kept))

    def __setitem__(self, key: Index | tuple[Index, ...], value: object) -> None:
        """Only `tile[...] += x` comes here rightly, and has done its work by then."""
        body = current().bodies[-1]
        written = body[-1].writes if body and isinstance(body[-1], Compute) else ()
        is_update = isinstance(value, View) and any(w.steps is value.steps for w in written)
        if not (is_update and isinstance(value, View) and _same_part(value, self[key])):
            raise KernelError("a view takes no assignment; use tk.copy(tile, view[...]), or out=")

    def __iter__(self) -> NoReturn:
        raise KernelError(f"Python cannot loop over {self}; index it in a tk.loop or a tk.grid")

    def __bool__(self) -> bool:
        """`if bias:` asks whether an optional operand was given, which is all that we ever ask."""
        is_operand = self.space == "GM" and self.size > 1 and self.shape is self.storage.shape
        if is_operand or is_ours(sys._getframe(1).f_code.co_filename):
            return True
        raise KernelError(
            f"a kernel is traced once, so Python cannot branch on the values in {self}; use "
            "tk.where, tk.maximum, tk.minimum or `tk.when(tk.load(element))`, or `is not None`"
        )

    def window(self, *axes: tuple[Int, Int, int]) -> View:
        """The view with each axis cut to (start, size, step), unchecked."""
        offset, shape, strides, is_whole = self.offset, [], [], True
        for (start, size, step), whole, stride in zip(axes, self.shape, self.strides, strict=True):
            if type(start) is Expr or start:
                offset, is_whole = offset + start * stride, False
            elif is_whole:
                is_whole = step == 1 and _same(size, whole)
            shape.append(size)
            strides.append(stride * step)
        if is_whole:
            return self
        return self._then("window", sum(axes, ()), tuple(shape), tuple(strides), offset)

    def permute(self, *axes: int) -> View:
        axes = expr.integers(axes, "an axis")
        if sorted(axes) != list(range(self.ndim)):
            raise KernelError(f"{list(axes)} is not an order of the axes of {self}")
        shape = tuple(self.shape[axis] for axis in axes)
        return self._then("permute", axes, shape, tuple(self.strides[axis] for axis in axes))

    def reshape(self, *shape: Int) -> View:
        shape = expr.integers(shape, "a size")
        old, new = cancelled(self.shape, [s for s in shape if not expr.is_constant(s, -1)])
        if any(expr.is_constant(size, -1) for size in shape):
            rest = expr.apply("//", old, expr.maximum(new, 1))
            shape = tuple(rest if expr.is_constant(size, -1) else size for size in shape)
            new = new * rest
        dims = tuple(expr.high(size) for size in shape)

        def failure(why: str = "") -> str:
            return f"cannot reshape {self} to {list(dims)}{why}"

        if prod(dims) != self.size:
            raise KernelError(failure(), Status.INVALID_TENSOR)
        if self.size and not _same(old, new):
            remedy = " where it clips at an edge; use -1 or its own sizes, or tiles that divide it"
            current().add(Guard(here(), old - new, 1, "", failure(remedy)))
        if self.space == "GM" and (
            _leaves_gaps(self.shape, dims) or _leaves_gaps(shape, self.dims)
        ):
            raise KernelError(failure(": clipping leaves gaps between its rows; tk.copy it first"))
        strides = reshaped_strides(self.dims, self.strides, dims)
        if strides is None and self.space == "GM":
            error = NeedsContiguous(f"{self} is too strided to reshape to {list(dims)}")
            error.operand = self.storage.operand
            raise error
        return self._then("reshape", shape, shape, strides or dense_strides(dims))

    def broadcast_to(self, *shape: Int) -> View:
        """Repeats axes of size 1, and adds leading ones, with a stride of 0."""
        shape = expr.integers(shape, "a size")
        view = self[(None,) * (len(shape) - self.ndim)]
        pairs = list(zip(view.shape, shape, strict=True))
        if any(expr.high(old) not in (1, expr.high(new)) for old, new in pairs):
            raise KernelError(f"cannot broadcast {self} to {list(shape)}", Status.INVALID_TENSOR)
        strides = tuple(
            0 if size == 1 else s for size, s in zip(view.dims, view.strides, strict=True)
        )
        return view._then("broadcast", shape, shape, strides)

    def earlier(self, iterations: int = 1) -> View:
        """The tile as it was that many iterations ago, so that a loop can run one step ahead."""
        owner, age = self.storage.owner, self.age + iterations
        if owner is None or not 0 <= age < self.storage.slots:
            raise KernelError(f"{self} needs {age + 1} slots to keep a tile for {age} iterations")
        if owner.is_grid and age:
            raise KernelError(f"grid points run in any order, so make {self} in a tk.loop instead")

        def then(value: Int) -> Int:
            index = owner.index
            return (
                substitute(value, index, expr.maximum(index - iterations, 0))
                if isinstance(index, Expr)
                else value
            )

        steps = tuple(Reindexing(kind, tuple(map(then, numbers))) for kind, numbers in self.steps)
        return View(
            self.storage, tuple(map(then, self.shape)), self.strides, then(self.offset), steps, age
        )

    def _then(
        self,
        kind: str,
        numbers: Sequence[Int],
        shape: tuple[Int, ...],
        strides: Shape,
        offset: Int | None = None,
    ) -> View:
        steps = () if self.space == "GM" else (*self.steps, Reindexing(kind, tuple(numbers)))
        return View(
            self.storage, shape, strides, self.offset if offset is None else offset, steps, self.age
        )

    def _spelled_out(self, key: tuple[Index, ...]) -> list[Any]:
        given = sum(index is not None and index is not Ellipsis for index in key)
        if given > self.ndim:
            raise KernelError(f"{given} indices are too many for {self}")
        at = next((n for n, index in enumerate(key) if index is Ellipsis), len(key))
        return [*key[:at], *[slice(None)] * (self.ndim - given), *key[at + 1 :]]

    def _bounds(self, size: Int, index: Int | slice) -> tuple[Int, Int, int]:
        if type(size) is int and size >= 0 and _is_whole(index):
            return 0, size, 1
        if not isinstance(index, slice):
            index = _from_end(index, size)
            self.guard(index, size)
            return index, 1, 1
        step = 1 if index.step is None else index.step
        if isinstance(step, Expr) or step < 1:
            raise KernelError(f"a slice needs a plain positive step, not {step}")
        start = 0 if index.start is None else _from_end(index.start, size)
        if expr.low(start) < 0:
            self.guard(expr.minimum(start, 0), 1)
        length = size - start
        asked = None
        if index.stop is not None:
            stop = _slice_end(_from_end(index.stop, size), size)
            asked = difference(stop, start)
            length = expr.minimum(asked, length)
            if isinstance(stop, Expr) and stop.op in ("load", "read") and isinstance(size, int):
                self.guard(expr.select(asked > 0, stop - 1, 0), expr.maximum(size, 1))
        self.guard_start(start, size, asked)
        return start, expr.ceil_div(expr.maximum(length, 0), step), step

    def guard_start(self, start: Int, size: Int, length: Int | None) -> None:
        """A part clips at the far end, but data must not send the whole of it outside."""
        is_edge = isinstance(size, Expr)  # of which any part may be empty
        if is_edge or not (
            current().kernel.has_run_time_scalars and (sources := sources_in([start]))
        ):
            return
        # A loop may go on past the end of what it walks along.
        for loop in current().loops[max(source.level for source in sources) + 1 :]:
            if isinstance(loop.index, Expr):
                start = substitute(start, loop.index, 0)
        if length is None:
            self.guard(start, size + 1)
        else:
            self.guard(expr.select(length > 0, start, 0), expr.maximum(size, 1))

    def guard(self, index: Int, size: Int) -> None:
        """Checks an index now if its range settles that, and else for each iteration later."""
        if expr.low(index) >= 0 and expr.high(index) < expr.low(size):
            return
        if not isinstance(index, Expr) and not 0 <= index < expr.high(size):
            raise KernelError(f"index {index} is out of range for {self}")
        current().add(Guard(here(), index, size, self.storage.name))


@dataclass(frozen=True)
class Tiles:
    """`tiles[i, j]` is one of them."""

    view: View
    tile_shape: Shape

    @property
    def counts(self) -> tuple[Int, ...]:
        return tuple(map(expr.ceil_div, self.view.shape, self.tile_shape))

    @property
    def count(self) -> Int:
        return prod(self.counts)

    @property
    def rows(self) -> Int:
        return self.counts[0]

    @property
    def cols(self) -> Int:
        return self.counts[-1]

    def __iter__(self) -> NoReturn:
        raise KernelError("Python cannot loop over tiles; write `for i in tk.grid(tiles.count):`")

    def __getitem__(self, key: Int | tuple[Int, ...]) -> View:
        indices = expr.integers((key,), "an index")
        if len(indices) != self.view.ndim:
            raise KernelError(f"a tile of {self.view} needs {self.view.ndim} indices")
        axes = []
        for index, tile, size in zip(indices, self.tile_shape, self.view.shape, strict=True):
            if expr.low(index) < 0:
                self.view.guard(expr.minimum(index, 0), 1)
            start = index * tile
            self.view.guard_start(start, size, tile)
            axes.append((start, expr.maximum(expr.minimum(size - start, tile), 0), 1))
        return self.view.window(*axes)


def whole(storage: Storage) -> View:
    return View(storage, storage.shape, storage.strides)


def clipped(view: View, shape: Sequence[Int]) -> View:
    """The corner of a view, for instructions that use less than all of it."""
    return View(view.storage, tuple(shape), view.strides, view.offset, view.steps, view.age)


def _is_whole(index: Int | slice) -> bool:
    return type(index) is slice and index.start is index.stop is index.step is None


def _same(a: Int, b: Int) -> bool:
    return a is b or (not isinstance(b, Expr) and expr.is_constant(a, b))


def _same_part(a: View, b: View) -> bool:
    numbers = zip((a.offset, *a.shape), (b.offset, *b.shape), strict=False)
    is_alike = a.storage is b.storage and (a.strides, a.age) == (b.strides, b.age)
    return is_alike and all(_same(*pair) for pair in numbers)


def _leaves_gaps(shape: Sequence[Int], other: Shape) -> bool:
    """Whether an axis clips that, in the other shape, is joined to the one before it."""
    return any(
        isinstance(size, Expr)
        and prod(map(expr.high, shape[:axis])) not in accumulate(other, mul, initial=1)
        for axis, size in enumerate(shape)
    )


def _slice_end(stop: Int, size: Int) -> Int:
    """A symbol counts from the end as in `x[:-i]`, unless it has both signs."""
    if not isinstance(stop, Expr) or stop.low >= 0 or not in_users_code():
        return stop
    if stop.high <= 0:
        return expr.select(stop < 0, size + stop, 0)
    message = "a slice ends at {}; write tk.maximum(end, 0), or add the size to count from the end"
    current().add(Guard(here(), stop < 0, 1, "", message, stop))
    return stop


def _from_end(index: Int, size: Int) -> Int:
    index = expr.integer(index, "an index")
    return size + index if not isinstance(index, Expr) and index < 0 else index
