"""Where a kernel's data lies: operands, buffers, and references to parts of them."""

from __future__ import annotations

import linecache
import re
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple

from opbase.core.dtypes import DType
from opbase.core.layout import (
    BLOCK_BYTES,
    FRACTAL_ROWS,
    Shape,
    block_elements,
    dense_strides,
    round_up,
)
from opbase.core.source import Source
from opbase.tile.ir.expr import Expr, Int, high

# "GM" is an operand; "workspace" is one core's own piece of global memory.
SpaceName = Literal["GM", "workspace", "L1", "L0A", "L0B", "L0C", "UB"]


@dataclass(eq=False)
class LoopHeader:
    """Level 0 is a stage, which every core runs once; level 1 is a grid or a plain loop."""

    source: Source
    level: int
    index: Int = 0
    count: Int = 1
    is_grid: bool = False
    is_open: bool = True  # while its body is being traced


@dataclass(eq=False)
class Storage:
    """An operand in global memory, or a buffer with its slots."""

    name: str
    space: SpaceName
    dtype: DType
    shape: tuple[Int, ...]
    source: Source
    slots: int = 1
    owner: LoopHeader | None = None  # a buffer takes its next slot in each iteration of this loop
    operand: int = -1
    allocated: bool = False  # by tk.alloc, and so perhaps larger than what it holds
    scratch_of: str = ""  # the instruction that needs it, if the kernel never names it
    vector_core: int | None = None  # whose UB holds all of it; by default each has a share of rows

    @property
    def label(self) -> str:
        """What the kernel's author calls it, for messages."""
        if self.scratch_of:
            return f"scratch of {self.scratch_of}"
        assigned = re.match(r"\s*(\w+) = ", linecache.getline(*self.source))
        return assigned[1] if assigned and self.name == "alloc" else self.name

    @cached_property
    def capacity(self) -> Shape:
        """The largest shape, with rows padded as the hardware pads them."""
        shape = [max(high(size), 0) for size in self.shape]
        block = block_elements(self.dtype)
        if self.space in ("L1", "L0A", "L0B", "L0C") and len(shape) > 1:
            height = 1 if self.space == "L1" and shape[-2] == 1 else FRACTAL_ROWS
            width = FRACTAL_ROWS if self.space == "L0C" else block
            return (*shape[:-2], round_up(shape[-2], height), round_up(shape[-1], width))
        # One value for each row, such as the result of a reduction, is stored as a single row.
        rows = [axis for axis, size in enumerate(shape) if size > 1 or self.allocated]
        if shape:
            axis = rows[-1] if rows else -1
            shape[axis] = round_up(shape[axis], block)
        return tuple(shape)

    @cached_property
    def strides(self) -> Shape:
        return dense_strides(self.capacity)

    @cached_property
    def slot_bytes(self) -> int:
        return round_up(self.dtype.nbytes(prod(self.capacity)), BLOCK_BYTES)


class Reindexing(NamedTuple):
    """How a reference to a buffer follows from the one before it."""

    kind: str  # window (start, size and step of each axis), permute, reshape or broadcast
    numbers: tuple[Int, ...]


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Ref:
    """A part of a storage. Sizes are symbolic where edge tiles clip. All counts are of elements."""

    storage: Storage
    shape: tuple[Int, ...]
    strides: Shape
    offset: Int
    steps: tuple[Reindexing, ...]
    age: int  # how many iterations ago its slot was the current one
    dtype: DType = field(init=False)
    space: SpaceName = field(init=False)
    ndim: int = field(init=False)

    def __init__(
        self,
        storage: Storage,
        shape: tuple[Int, ...],
        strides: Shape,
        offset: Int = 0,
        steps: tuple[Reindexing, ...] = (),
        age: int = 0,
    ) -> None:
        # Tracing makes many, and a frozen dataclass's own way to set fields is slow.
        self.__dict__.update(
            storage=storage, shape=shape, strides=strides, offset=offset, steps=steps, age=age,
            dtype=storage.dtype, space=storage.space, ndim=len(shape),
        )  # fmt: skip

    @property
    def dims(self) -> Shape:
        """The shape as plain numbers: the largest that each size gets."""
        return tuple([size.high if isinstance(size, Expr) else size for size in self.shape])

    @property
    def size(self) -> int:
        return prod(self.dims)

    @property
    def geometry(self) -> list[Int]:
        """The numbers that shape it. For an operand, only `offset` says where it lies."""
        return [*self.shape, *[number for step in self.steps for number in step.numbers]]

    @property
    def place(self) -> list[Int]:
        return [self.offset, *self.geometry]

    def __repr__(self) -> str:
        return f"{self.storage.name}{list(self.dims)} {self.dtype} in {self.space}"
