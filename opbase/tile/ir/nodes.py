"""A traced kernel: instructions in loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from hwmodel.program.instructions import Pipe
from hwmodel.spec.chip import Chip, RouteName
from opbase.core.dtypes import Array
from opbase.core.layout import Layout
from opbase.core.source import Source
from opbase.tile.ir.expr import Expr, Int
from opbase.tile.ir.memory import LoopHeader, Ref, Storage
from opbase.tile.ir.terms import outer_parts


@dataclass(eq=False)
class Instruction:
    source: Source
    name: str
    pipe: Pipe
    reads: tuple[Ref, ...] = ()
    writes: tuple[Ref, ...] = ()
    sizes: tuple[Int, ...] = ()  # all that its cost depends on; it is skipped if one is 0


@dataclass(eq=False, kw_only=True)
class Copy(Instruction):
    route: RouteName
    relu: bool = False
    scale: Ref | float | None = None
    atomic: bool = False


@dataclass(eq=False, kw_only=True)
class Mmad(Instruction):
    """Reads A, B and perhaps a bias; `sizes` is M, N, K."""

    init: Int
    mode: str  # a key of the chip's cube.depth


@dataclass(eq=False, kw_only=True)
class Compute(Instruction):
    """`name` is its opcode, whose meaning is in `evaluate/opcodes.py`."""

    operands: tuple[Ref | Int | float, ...]
    attrs: tuple[int, ...] = ()  # what the opcode needs besides, such as an axis
    passes: tuple[str, ...]  # the class of each vector instruction that it stands for
    itemsize: int
    reduces: int | None = None  # the axis of `sizes` that it reduces
    scratch_bytes: int = 0
    route: RouteName | None = None  # set if a copy pipe does the work, as for im2col
    gap: int = 1  # how many bytes that pipe reads for each that it keeps


@dataclass(eq=False, kw_only=True)
class ScalarLoad(Instruction):
    value: Expr
    has_assumption: bool = False  # whether the kernel says what to take it for, without data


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
class Loop(LoopHeader):
    cores: int | None = None
    body: list[Statement] = field(default_factory=list)
    buffers: list[Storage] = field(default_factory=list)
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
