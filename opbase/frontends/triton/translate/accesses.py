"""How the compiler moves a tile between global memory and a buffer.

Addresses that are linear in each axis are one strided copy, which a mask of ranges only shrinks.
Any other axis becomes a loop on the scalar unit, with one copy for each row or element.
"""

from math import prod

import opbase.tile as tk
from opbase.core.layout import BLOCK_BYTES, Shape, dense_strides
from opbase.frontends.triton.translate.linear import Box, Linear
from opbase.frontends.triton.translate.translator import Translator
from opbase.frontends.triton.translate.values import Scalar, Tensor, positions_along
from opbase.tile.ir import expr
from opbase.tile.ir.expr import Int
from opbase.tile.language.indexed import masked_copy, update
from opbase.tile.language.view import clipped


class Access:
    """One load or store of an operand. Its first `looped` axes have no fixed stride."""

    def __init__(
        self, t: Translator, operand: tk.View, offset: Tensor, mask: Tensor | None, what: str
    ) -> None:
        self._t, self._operand, self._offset, self._what = t, operand, offset, what
        self.shape = offset.shape
        self.box = (mask and mask.box) or Box.whole(self.shape)
        self.mask = None if mask is None or mask.is_box else mask  # beyond the box
        self._linear = offset.linear or Linear.uniform(0, self.shape)
        self._rest = offset.rest if offset.linear else offset
        self.looped = self._looped_axes()
        if self.looped and not t.is_slow(
            "elements" if self.looped == len(self.shape) else "rows", what
        ):
            steps = (
                dense_strides(self.shape)
                if prod(self.shape) <= operand.size
                else (*[0] * (len(self.shape) - 1), 1)
            )
            self._linear = Linear(
                0, tuple(((size, step),) for size, step in zip(self.shape, steps, strict=True))
            )
            self.looped, self.mask = 0, None
        if self.mask is not None and not self.looped and not t.is_slow("mask", what):
            self.mask = None

    @property
    def is_plain(self) -> bool:
        return not self.looped and self.mask is None

    @property
    def is_cut(self) -> Int:
        """Whether the box leaves out any of the tile."""
        cut: Int = 0
        for size, whole in zip(self.box.sizes, self.shape, strict=True):
            cut = cut | (size < whole)
        return cut

    @property
    def strides(self) -> list[int]:
        return [axis[-1][1] for axis in self._linear.axes]

    def read(self, tile: tk.View) -> None:
        """Leaves alone what lies outside the box. Inside it, what the mask leaves out is zero."""
        if self.looped:
            table, indices, mask = self._rows()
            tk.gather(table, indices, mask=mask, out=self._part(tile))
        elif self.mask is None:
            tk.copy(*self._ends(tile))
        else:
            masked_copy(*self._ends(tile), self._part(self.mask.whole()))

    def write(self, tile: tk.View, atomic: bool | str = False) -> None:
        if self.looped:
            table, indices, mask = self._rows()
            update(table, indices, self._part(tile), mask=mask, atomic=atomic)
            return
        memory, part = self._ends(tile)
        if self.mask is None and not isinstance(atomic, str):
            tk.copy(part, memory, atomic=atomic)
        else:
            mask = None if self.mask is None else self._part(self.mask.whole())
            masked_copy(part, memory, mask, atomic)

    def exchange(self, tile: tk.View, kind: str, old: tk.View, expected: tk.View | None) -> None:
        """An atomic operation that gives the old values, one element at a time."""
        self.looped = len(self.shape)
        table, indices, mask = self._rows()
        compared = None if expected is None else self._part(expected)
        update(
            table,
            indices,
            self._part(tile),
            mask=mask,
            atomic=kind,
            old=self._part(old),
            expected=compared,
        )

    def _looped_axes(self) -> int:
        linear, rest, is_store = self._linear, self._rest, self._what != "load"

        def is_looped(axis: int) -> bool:
            digits, size = linear.axes[axis], self.shape[axis]
            if len(digits) > 1 and (self.mask is not None or self.box.cuts(axis, size)):
                return True
            has_no_stride = any(step < is_store and n > 1 for n, step in digits)
            return has_no_stride or (rest is not None and rest.varies_along(axis))

        axes = range(len(self.shape))
        looped = max((axis + 1 for axis in axes if is_looped(axis)), default=int(rest is not None))
        if not looped:
            return 0
        inner = axes[looped:]
        is_row = all(len(linear.axes[axis]) == 1 for axis in inner)
        is_row &= self._operand.dtype.nbytes(prod(self.shape[looped:])) % BLOCK_BYTES == 0
        is_row &= self.mask is None or not any(map(self.mask.varies_along, inner))
        return looped if is_row else len(self.shape)

    def _part(self, tile: tk.View, axes: slice = slice(None)) -> tk.View:
        pairs = [*zip(self.box.bounds, self.box.sizes, strict=True)][axes]
        if all(expr.is_constant(first, 0) for (first, _), _ in pairs):
            return clipped(tile, [size for _, size in pairs])
        return tile.window(*[(first, size, 1) for (first, _), size in pairs])

    def _ends(self, tile: tk.View) -> tuple[tk.View, tk.View]:
        """The memory and the part of the tile that a strided copy goes between."""
        sizes: list[Int] = []
        strides: list[int] = []
        start = self._linear.start
        for digits, (first, _), size in zip(
            self._linear.axes, self.box.bounds, self.box.sizes, strict=True
        ):
            own = [size] if len(digits) == 1 else [tk.select(size > 0, n, 0) for n, _ in digits]
            sizes, start = sizes + own, start + first * digits[-1][1]
            strides += [step for _, step in digits]
        if len(sizes) > tile.ndim:
            digits_of = [n for axis in self._linear.axes for n, _ in axis]
            firsts = [
                first
                for axis, (first, _) in zip(self._linear.axes, self.box.bounds, strict=True)
                for _ in axis
            ]
            part = tile.reshape(*digits_of).window(
                *zip(firsts, sizes, [1] * len(sizes), strict=True)
            )
        else:
            part = self._part(tile)
        if self.mask is None:
            self._check_bounds(start, sizes, strides)
        if tile.space == "UB" and strides[-1] == 1 and self._is_taken_as_aligned():
            block = self._operand.dtype.elements_in(BLOCK_BYTES)
            sizes[-1] = tk.maximum(sizes[-1] // block, 1) * block
            strides[:-1] = [stride // block * block for stride in strides[:-1]]
            start = start // block * block
            part = tk.View(part.storage, (*part.shape[:-1], sizes[-1]), part.strides)
        return tk.View(self._operand.storage, tuple(sizes), tuple(strides), start), part

    def _is_taken_as_aligned(self) -> bool:
        """The padding of one tile's rows spreads to all of its width, so they make one finding."""
        *outer, width = self.shape
        if prod(outer) == 1 or width == 1 or self._operand.dtype.nbytes(width) % BLOCK_BYTES == 0:
            return False
        if width not in self._t.unaligned:
            self._t.unaligned[width] = self._t.is_slow("unaligned", self._what)
        return not self._t.unaligned[width]

    def _check_bounds(self, start: Int, sizes: list[Int], strides: list[int]) -> None:
        last: Int = start
        is_empty: Int = 0
        for size, stride in zip(sizes, strides, strict=True):
            last, is_empty = last + (size - 1) * stride, is_empty | (size <= 0)
        check_bounds(self._operand, self._what, start, last, is_empty)

    def _rows(self) -> tuple[tk.View, tk.View, tk.View | None]:
        """A table whose row n starts at element n, the rows' numbers, and their mask."""
        looped, operand = self.looped, self._operand
        corner = (slice(None),) * looped + (0,) * (len(self.shape) - looped)
        sizes, strides = self.box.sizes[looped:], self.strides[looped:]
        firsts = [first for first, _ in self.box.bounds[looped:]]
        reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        shift: Scalar = sum(first * stride for first, stride in zip(firsts, strides, strict=True))
        table = tk.View(operand.storage, (operand.size - reach, *sizes), (1, *strides))
        indices = self._row_starts(shift, self.shape[:looped], corner)
        mask = self.mask.tile()[corner].broadcast_to(*self.shape[:looped]) if self.mask else None
        outer = slice(looped)
        return table, self._part(indices, outer), None if mask is None else self._part(mask, outer)

    def _row_starts(self, shift: Scalar, shape: Shape, corner: tuple[slice | int, ...]) -> tk.View:
        """The linear axes of a row need no offsets, so only the looped ones are worked out."""
        linear, dtype = self._linear, self._offset.dtype
        if any(len(digits) > 1 for digits in linear.axes) or self._offset.linear is None:
            total = self._offset.tile()[corner]
            return (total if expr.is_constant(shift, 0) else total + shift).broadcast_to(*shape)
        dtype = tk.i64 if self._operand.size > 2**31 else dtype
        total = linear.start + shift
        if self._rest is not None:
            rest = tk.cast(self._rest.tile()[corner], dtype)
            total = rest if expr.is_constant(total, 0) else rest + total
        for axis in (axis for axis in linear.moving if axis < len(shape)):
            total = positions_along(axis, shape, dtype) * self.strides[axis] + total
        if not isinstance(total, tk.View):
            return tk.full(tk.UB(), shape, total, dtype)
        return total.broadcast_to(*shape)


def check_bounds(operand: tk.View, what: str, first: Int, last: Int, is_empty: Int = 0) -> None:
    message = (
        f"out of bounds: this {what} reaches element {{}} of {operand.storage.name}, which has "
        f"{operand.size}; mask it" + ", or work out its offset in tl.int64" * (operand.size > 2**31)
    )
    is_inside = (first >= 0) & (last < operand.size)
    tk.require(is_empty | is_inside, message, tk.select(first < 0, first, last))
