"""Descriptions of tensors, whose dynamic dimensions get their sizes at launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opbase.core.dtypes import DTypeLike, Format, as_dtype, as_format
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.runtime.arguments import as_shape, expect, whole_number

DYNAMIC = -1


@dataclass(frozen=True)
class ShapeRange:
    """The sizes that a dynamic dimension may take, both ends included. No `max` means any."""

    min: int = 0
    max: int | None = None

    def __post_init__(self) -> None:
        whole_number(self.min, "the min of a ShapeRange")
        if self.max is not None:
            whole_number(self.max, "the max of a ShapeRange", self.min)

    def __contains__(self, size: int) -> bool:
        return self.min <= size and (self.max is None or size <= self.max)

    def __str__(self) -> str:
        return f"{self.min}..{'' if self.max is None else self.max}"


Ranges = ShapeRange | Sequence[ShapeRange] | None


class TensorDesc:
    """A shape, a dtype and a format. `ranges` has a ShapeRange for each -1, or one for all."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        format: Format | str = "ND",
        ranges: Ranges = None,
    ) -> None:
        self.shape = as_shape(shape, least=DYNAMIC)
        self.dtype, self.format = as_dtype(dtype), as_format(format)
        self.format.check_shape(self.shape)
        self.ranges = _one_for_each(ranges, self.shape)

    def __repr__(self) -> str:
        ranges = iter(self.ranges)
        sizes = [str(next(ranges) if size == DYNAMIC else size) for size in self.shape]
        return f"TensorDesc([{', '.join(sizes)}], {self.dtype}, {self.format})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorDesc) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    @property
    def is_dynamic(self) -> bool:
        return bool(self.ranges)

    @property
    def largest(self) -> Shape:
        """Dimensions with no upper end count as empty."""
        ranges = iter(self.ranges)
        return tuple((next(ranges).max or 0) if size == DYNAMIC else size for size in self.shape)

    def admits(self, shape: Shape) -> bool:
        ranges = iter(self.ranges)
        return len(shape) == len(self.shape) and all(
            size in next(ranges) if wanted == DYNAMIC else size == wanted
            for size, wanted in zip(shape, self.shape, strict=True)
        )

    def layout(self, shape: Shape) -> Layout:
        if not self.admits(shape):
            raise invalid_tensor(f"shape {list(shape)} does not fit {self}")
        return Layout.dense(shape, self.dtype, self.format)


def _one_for_each(ranges: Ranges, shape: Shape) -> tuple[ShapeRange, ...]:
    count = shape.count(DYNAMIC)
    if ranges is None:
        return (ShapeRange(),) * count
    listed = ranges if isinstance(ranges, list | tuple) else [ranges] * max(count, 1)
    if len(listed) != count:
        raise OpbaseError(
            f"shape {list(shape)} has {count} dynamic dimensions (-1), but there are "
            f"{len(listed)} ranges"
        )
    return tuple(expect(each, ShapeRange, "a ShapeRange") for each in listed)
