"""A traced kernel: buffers, and instructions in loops."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Literal

from hwmodel.program.instructions import Pipe
from hwmodel.spec.chip import Chip, RouteName
from opbase.core.dtypes import Array, DType
from opbase.core.layout import BLOCK_BYTES, FRACTAL_ROWS, Layout, Shape, dense_strides, round_up
from opbase.core.source import Source
from opbase.tile.ir.expr import Expr, Int, high
from opbase.tile.ir.terms import outer_parts

if TYPE_CHECKING:
    from opbase.tile.language.view import View

# "GM" is an operand; "workspace" is one core's own piece of global memory.
SpaceName = Literal["GM", "workspace", "L1", "L0A", "L0B", "L0C", "UB"]


@dataclass(eq=False)
class Storage:
    """An operand in global memory, or a buffer with its slots."""

    name: str
    space: SpaceName
    dtype: DType
    shape: tuple[Int, ...]
    source: Source
    slots: int = 1
    owner: Loop | None = None  # a buffer moves to its next slot in each iteration of this loop
    operand: int = -1
    allocated: bool = False  # by tk.alloc, and so perhaps larger than what it holds
    scratch_of: str = ""  # the instruction that needs it, if the kernel never names it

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
        block = BLOCK_BYTES // self.dtype.itemsize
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
        return round_up(prod(self.capacity) * self.dtype.itemsize, BLOCK_BYTES)


@dataclass(eq=False)
class Instruction:
    source: Source
    name: str
    pipe: Pipe
    reads: tuple[View, ...] = ()
    writes: tuple[View, ...] = ()
    sizes: tuple[Int, ...] = ()  # all that its cost depends on; it is skipped if one is 0


@dataclass(eq=False, kw_only=True)
class Copy(Instruction):
    route: RouteName
    relu: bool = False
    scale: View | float | None = None
    atomic: bool = False


@dataclass(eq=False, kw_only=True)
class Mmad(Instruction):
    """Reads A, B and perhaps a bias; `sizes` is M, N, K."""

    init: Int
    mode: str  # a key of the chip's cube.depth


@dataclass(eq=False, kw_only=True)
class Compute(Instruction):
    """`function` gets each operand as an array whose first axis runs over a batch of tasks."""

    function: Callable[..., Array]
    operands: tuple[View | Int | float, ...]
    passes: tuple[str, ...]  # the class of each vector instruction that it stands for
    itemsize: int
    reduces: int | None = None  # the axis of `sizes` that it reduces
    scratch_bytes: int = 0
    route: RouteName | None = None  # set if a copy pipe does the work, as for im2col
    gap: int = 1  # how many bytes that pipe reads for each that it keeps


@dataclass(eq=False, kw_only=True)
class ScalarLoad(Instruction):
    value: Expr


@dataclass(eq=False, kw_only=True)
class Sync(Instruction):
    """An explicit flag from `setter` to `waiter`, or a barrier that drains `drains`."""

    kind: Literal["set", "wait", "barrier"]
    setter: Pipe = Pipe.SCALAR
    waiter: Pipe = Pipe.SCALAR
    flag: Int = 0
    drains: tuple[Pipe, ...] = ()


@dataclass(eq=False)
class Guard:
    """An index that must lie in `0..size - 1`."""

    source: Source
    index: Int
    size: Int
    tensor: str
    message: str = ""  # in place of the usual one
    quoted: Int = 0  # what `{}` in the message stands for


@dataclass(eq=False)
class NextSlot:
    storage: Storage


@dataclass(eq=False)
class When:
    condition: Int
    body: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class Loop:
    """Level 0 is a stage, which every core runs once; level 1 is a grid or a plain loop."""

    source: Source
    level: int
    index: Int = 0
    count: Int = 1
    is_grid: bool = False
    cores: int | None = None
    body: list[Statement] = field(default_factory=list)
    buffers: list[Storage] = field(default_factory=list)
    is_open: bool = True
    holds_vector_cores: bool = False  # a stage that takes them without using them

    @cached_property
    def control(self) -> list[Int]:
        """Every number in the body that decides which instructions run, and at what size."""
        numbers: list[Int] = []
        for statement in walk(self.body):
            if isinstance(statement, Instruction):
                numbers += statement.sizes
                if isinstance(statement, Sync):
                    numbers.append(statement.flag)
            elif isinstance(statement, When):
                numbers.append(statement.condition)
            elif isinstance(statement, Loop):
                numbers.append(statement.count)
        return numbers

    @cached_property
    def signature(self) -> list[Expr]:
        """Iterations that agree on these run the same instructions."""
        return list(outer_parts(self.control, self.level))


Statement = Instruction | Guard | NextSlot | When | Loop


@dataclass(eq=False)
class TracedKernel:
    """Stages are separated by barriers across all cores. Scratch tensors end `operands`."""

    name: str
    chip: Chip
    operands: list[Layout]
    stages: list[Loop] = field(default_factory=list)
    bypass: set[int] = field(default_factory=set)
    in_fractals: set[int] = field(default_factory=set)
    constants: dict[int, Callable[[], Array]] = field(default_factory=dict)  # by operand
    manual_sync: bool = False
    fetches_tiling: bool = False
    arguments: int = 0

    @cached_property
    def written(self) -> dict[int, Instruction]:
        """The operands that it writes, each with an instruction that does."""
        return {
            view.storage.operand: instruction
            for stage in self.stages
            for instruction in instructions(stage.body)
            for view in instruction.writes
            if view.storage.space == "GM"
        }

    @cached_property
    def updated(self) -> frozenset[int]:
        """The operands that it reads or adds to, and never simply overwrites."""
        used, overwritten = set[int](), set[int]()
        for stage in self.stages:
            for instruction in instructions(stage.body):
                adds = isinstance(instruction, Copy) and instruction.atomic
                used.update(view.storage.operand for view in instruction.reads)
                (used if adds else overwritten).update(
                    v.storage.operand for v in instruction.writes
                )
        return frozenset(used - overwritten)


def walk(body: list[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, When | Loop):
            yield from walk(statement.body)


def instructions(body: list[Statement]) -> list[Instruction]:
    return [statement for statement in walk(body) if isinstance(statement, Instruction)]
