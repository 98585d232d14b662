"""Index tensors and masks that are known from their expressions, and so need no tile."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import opbase.tile as tk
from opbase.core.layout import Shape
from opbase.tile.ir import expr
from opbase.tile.ir.expr import Int

Digits = tuple[tuple[int, int], ...]  # an axis as sizes and steps, the outermost first


class Linear(NamedTuple):
    """`start + sum(step * index)`. `//` and `%` by a constant split an axis into digits."""

    start: Int
    axes: tuple[Digits, ...]

    @classmethod
    def uniform(cls, start: Int, shape: Shape) -> Linear:
        return cls(start, tuple(((size, 0),) for size in shape))

    @property
    def shape(self) -> Shape:
        return tuple(prod(size for size, _ in axis) for axis in self.axes)

    @property
    def moving(self) -> list[int]:
        """The axes along which it changes."""
        return [n for n, axis in enumerate(self.axes) if any(s and size > 1 for size, s in axis)]

    @property
    def reach(self) -> int:
        return sum((size - 1) * abs(step) for axis in self.axes for size, step in axis)

    def plus(self, other: Linear) -> Linear | None:
        axes = []
        for mine, theirs in zip(self.axes, other.axes, strict=True):
            mine, theirs = _split_like(mine, theirs), _split_like(theirs, mine)
            if [size for size, _ in mine] != [size for size, _ in theirs]:
                return None
            axes.append(_joined([(n, a + b) for (n, a), (_, b) in zip(mine, theirs, strict=True)]))
        return Linear(self.start + other.start, tuple(axes))

    def times(self, factor: Int) -> Linear | None:
        if not isinstance(factor, int):
            return None
        axes = tuple(tuple((size, step * factor) for size, step in axis) for axis in self.axes)
        return Linear(self.start * factor, axes)

    def divided(self, divisor: int, remainder: bool) -> Linear | None:
        """Only where the divisor cuts the one moving axis evenly."""
        if len(self.moving) != 1 or expr.low(self.start) < 0 or expr.step(self.start) % divisor:
            return None
        (axis,) = self.moving
        (size, step), *others = self.axes[axis]
        if others or step != 1 or size % divisor:
            return None
        digits = _joined([(size // divisor, int(not remainder)), (divisor, int(remainder))])
        axes = (*self.axes[:axis], digits, *self.axes[axis + 1 :])
        return Linear(0 if remainder else self.start // divisor, axes)

    def reindexed(self, sources: Sequence[int | None], shape: Shape) -> Linear:
        """Each new axis is an old one, which may be broadcast, or is new."""
        axes = [
            ((size, 0),) if source is None or self.shape[source] == 1 else self.axes[source]
            for source, size in zip(sources, shape, strict=True)
        ]
        return Linear(self.start, tuple(axes))

    def reshaped(self, shape: Shape) -> Linear | None:
        digits, axes = [*_joined([digit for axis in self.axes for digit in axis])], list[Digits]()
        for size in reversed(shape):
            axis: list[tuple[int, int]] = []
            while size > 1:
                own, step = digits.pop()
                if own % size and size % own:
                    return None
                digits += [(own // size, step * size)] if own > size else []
                axis.insert(0, (min(own, size), step))
                size //= min(own, size)
            axes.insert(0, tuple(axis) or ((1, 0),))
        return Linear(self.start, tuple(axes))


def _split_like(axis: Digits, other: Digits) -> Digits:
    if len(axis) > 1:
        return axis
    sizes = [size for size, _ in other]
    return tuple((size, axis[0][1] * prod(sizes[n + 1 :])) for n, size in enumerate(sizes))


def _joined(digits: list[tuple[int, int]]) -> Digits:
    joined: list[tuple[int, int]] = []
    for size, step in (digit for digit in digits if digit[0] > 1):
        outer = joined.pop()[0] if joined and joined[-1][1] == size * step else 1
        joined.append((outer * size, step))
    return tuple(joined) or ((1, 0),)


class Box(NamedTuple):
    """The part of a tile from `first` up to `end` on each axis; nothing unless `holds`."""

    bounds: tuple[tuple[Int, Int], ...]
    holds: Int = 1

    @classmethod
    def whole(cls, shape: Shape, holds: Int = 1) -> Box:
        return cls(tuple((0, size) for size in shape), holds)

    @classmethod
    def where_negative(cls, value: Linear) -> Box | None:
        """start + step * i < 0 holds for i < -start / step, or above that for a step < 0."""
        if len(value.moving) != 1 or len(digits := value.axes[axis := value.moving[0]]) > 1:
            return None
        ((size, step),), bounds = digits, [*cls.whole(value.shape).bounds]
        edge = tk.ceil_div(-value.start, step) if step > 0 else value.start // -step + 1
        edge = tk.minimum(tk.maximum(edge, 0), size)
        bounds[axis] = (0, edge) if step > 0 else (edge, size)
        return cls(tuple(bounds))

    @property
    def sizes(self) -> list[Int]:
        sizes = [tk.maximum(end - first, 0) for first, end in self.bounds]
        return [tk.select(self.holds, sizes[0], 0), *sizes[1:]]

    def cuts(self, axis: int, size: int) -> bool:
        first, end = self.bounds[axis]
        return expr.high(first) > 0 or expr.low(end) < size

    def intersection(self, other: Box) -> Box:
        pairs = zip(self.bounds, other.bounds, strict=True)
        bounds = tuple((tk.maximum(a[0], b[0]), tk.minimum(a[1], b[1])) for a, b in pairs)
        return Box(bounds, self.holds & other.holds)

    def reindexed(self, sources: Sequence[int | None], old: Shape, shape: Shape) -> Box:
        holds, bounds = self.holds, []
        for source, size in zip(sources, shape, strict=True):
            if source is not None and old[source] == size:
                bounds.append(self.bounds[source])
                continue
            if source is not None:
                holds = holds & (self.bounds[source][0] < self.bounds[source][1])
            bounds.append((0, size))
        return Box(tuple(bounds), holds)
