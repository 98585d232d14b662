"""A traced kernel: instructions in loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from hwmodel.program.instructions import Pipe
from hwmodel.spec.chip import Chip, RouteName
from opbase.core.dtypes import Array
from opbase.core.layout import Layout
from opbase.core.source import Source
from opbase.tile.ir.expr import Expr, Int
from opbase.tile.ir.memory import LoopHeader, Ref, Storage
from opbase.tile.ir.terms import outer_parts

Atomic = bool | str  # True adds; the other operations are named in `evaluate/atomics.py`
# As kernels and Ascend C call them.
PIPE_NAMES = {pipe: pipe.name.removeprefix("VECTOR_") for pipe in Pipe} | {
    Pipe.CUBE: "M", Pipe.VECTOR: "V", Pipe.SCALAR: "S", Pipe.VECTOR_SCALAR: "S",
}  # fmt: skip


@dataclass(eq=False)
class Instruction:
    source: Source
    name: str
    pipe: Pipe
    reads: tuple[Ref, ...] = ()
    writes: tuple[Ref, ...] = ()
    sizes: tuple[Int, ...] = ()  # all that its cost depends on; it is skipped if one is 0
    vector_core: int | None = None  # of those beside a cube core; by default each takes a share
    setup: int = 0  # scalar operations before it is issued, where a compiler's library adds some

    @property
    def scalars(self) -> tuple[Any, ...]:
        """Its operands that are numbers."""
        return ()

    @property
    def places(self) -> list[Int]:
        """The numbers that say which elements it reads and writes."""
        return [number for ref in self.reads + self.writes for number in ref.place]


@dataclass(eq=False, kw_only=True)
class Copy(Instruction):
    route: RouteName
    relu: bool = False
    scale: Ref | Expr | float | None = None
    atomic: Atomic = False
    mask: Ref | None = None  # it takes the time of all elements, and touches only these

    @property
    def scalars(self) -> tuple[Any, ...]:
        return (self.scale,) if isinstance(self.scale, Expr) else ()


@dataclass(eq=False, kw_only=True)
class Mmad(Instruction):
    """Reads A and B, then their scales or a bias if it has them; `sizes` is M, N, K."""

    init: Int
    mode: str  # a key of the chip's cube.depth
    scale_block: int = 0  # K that shares a scale, if there are scales

    @property
    def scalars(self) -> tuple[Any, ...]:
        return (self.init,)


class Undefined(NamedTuple):
    """Where `condition` holds, a scalar operand has no value. The rest is as in a Guard."""

    operand: int
    condition: Int
    source: Source
    message: str
    quoted: Int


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
    undefined: tuple[Undefined, ...] = ()

    @property
    def scalars(self) -> tuple[Any, ...]:
        return tuple(operand for operand in self.operands if not isinstance(operand, Ref))


@dataclass(eq=False, kw_only=True)
class Indexed(Instruction):
    """Moves a row of `table` for each element of `indices` that the mask, if any, lets through."""

    table: Ref
    indices: Ref
    tile: Ref
    mask: Ref | None = None


@dataclass(eq=False, kw_only=True)
class Gather(Indexed):
    other: Int | float = 0  # what masked rows get

    @property
    def scalars(self) -> tuple[Any, ...]:
        return (self.other,)


@dataclass(eq=False, kw_only=True)
class Scatter(Indexed):
    atomic: Atomic = False
    old: Ref | None = None  # gets what an atomic operation found
    expected: Ref | None = None  # by a compare-and-swap


@dataclass(eq=False)
class Variable:
    """A register of the scalar unit, which lasts for one iteration of its owner."""

    source: Source
    owner: LoopHeader
    is_float: bool = False


@dataclass(eq=False)
class Definition:
    """The `payload` of a scalar that a statement makes: where it is read, and from what."""

    source: Source
    operand: int | None = None
    has_assumption: bool = False  # whether the kernel says what to take it for, without data


@dataclass(eq=False, kw_only=True)
class ScalarInstruction(Instruction):
    value: Int

    @property
    def scalars(self) -> tuple[Any, ...]:
        return (self.value,)


class ScalarLoad(ScalarInstruction):
    """Defines `value` as the one element that it reads."""

    value: Expr


class ScalarStore(ScalarInstruction):
    """Puts `value` in the one element that it writes."""


@dataclass(eq=False, kw_only=True)
class Assign(ScalarInstruction):
    variable: Variable


@dataclass(eq=False)
class Read:
    """Defines `value` as what the variable holds now."""

    variable: Variable
    value: Expr


@dataclass(eq=False, kw_only=True)
class Sync(Instruction):
    """An explicit flag from `setter` to `waiter`, or a barrier that drains `drains`.

    A flag between cores has `cores`: the vector core that sets it and the one that waits, if named.
    """

    kind: Literal["set", "wait", "barrier"]
    setter: Pipe = Pipe.SCALAR
    waiter: Pipe = Pipe.SCALAR
    flag: Int = 0
    drains: tuple[Pipe, ...] = ()
    cores: tuple[int | None, int | None] | None = None


@dataclass(eq=False)
class Guard:
    """An index that must lie in `0..size - 1`, or a tile that must be true throughout."""

    source: Source
    index: Int
    size: Int
    tensor: str
    message: str = ""  # in place of the usual one
    quoted: Int = 0  # what `{}` in the message stands for
    tile: Ref | None = None


@dataclass(eq=False)
class Print(Guard):
    """Never fails: a run with values shows the message and the tile."""

    program: tuple[Int, ...] = ()
    style: str = ""  # of integers: x for hexadecimal, and u for unsigned


@dataclass(eq=False)
class NextSlot:
    storage: Storage


@dataclass(eq=False)
class When:
    condition: Int
    body: list[Statement] = field(default_factory=list)


class EarlyExit(NamedTuple):
    """A loop ends after `limit` iterations, or after the one that clears `running`."""

    running: Variable
    limit: Int
    is_while: bool


@dataclass(eq=False)
class Loop(LoopHeader):
    cores: int | None = None
    stages: int = 1  # of its software pipeline
    early_exit: EarlyExit | None = None  # if there is one, `count` is the trips that it makes
    # A stage whose grid goes on from the barrier at which the stage before it stopped.
    resumes: bool = False
    # A stage whose memory a compiler plans: it aligns tiles, and lets any two share room in turn.
    is_planned: bool = False
    kept: list[Storage] = field(default_factory=list)  # a stage's tiles that cross such a barrier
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


Statement = Instruction | Guard | Read | NextSlot | When | Loop
_BLOCKS = (When, Loop)


@dataclass(eq=False)
class TracedKernel:
    """Stages are separated by barriers across all cores. Scratch tensors end `operands`."""

    name: str
    chip: Chip
    operands: list[Layout]
    stages: list[Loop] = field(default_factory=list)
    bypass: set[int] = field(default_factory=set)
    constants: dict[int, Callable[[], Array]] = field(default_factory=dict)  # by operand
    manual_sync: bool = False
    fetches_tiling: bool = False
    arguments: int = 0
    inputs: int = 0
    has_run_time_scalars: bool = False  # or gathers and scatters, whose indices are such
    # If it lets cores write the same values to one place: the races that the checks have found.
    shared_writes: dict[int, Exception] | None = None
    waits_at_atomics: bool = False  # its cores wait for each other through atomics, as at a lock
    findings: Sequence[Any] = ()  # of a front end: what its compiler makes slow

    @property
    def scratch(self) -> list[int]:
        """The operands that it makes for itself, and that start as garbage."""
        return [n for n in range(self.arguments, len(self.operands)) if n not in self.constants]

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
                adds = is_atomic(instruction)
                used.update(view.storage.operand for view in instruction.reads)
                (used if adds else overwritten).update(
                    v.storage.operand for v in instruction.writes
                )
        return frozenset(used - overwritten)


def is_atomic(instruction: Instruction) -> bool:
    return isinstance(instruction, Copy | Scatter) and bool(instruction.atomic)


def gives_old_values(instruction: Instruction) -> bool:
    """An atomic operation whose result is used, as at a lock."""
    return isinstance(instruction, Scatter) and instruction.old is not None


def is_selective(instruction: Instruction) -> bool:
    """Whether the contents of tiles decide which elements of global memory it touches."""
    is_masked = isinstance(instruction, Copy) and instruction.mask is not None
    return is_masked or isinstance(instruction, Indexed)


def phases(stages: Sequence[Loop]) -> Iterator[list[Loop]]:
    """The stages in groups: each with those that resume it, and so share its tiles."""
    starts = [number for number, stage in enumerate(stages) if not (number and stage.resumes)]
    return (list(stages[first:end]) for first, end in pairwise([*starts, len(stages)]))


def nested(
    body: Sequence[Statement], loops: tuple[Loop, ...] = (), conditions: tuple[Int, ...] = ()
) -> Iterator[tuple[Statement, tuple[Loop, ...], tuple[Int, ...]]]:
    """Each plain statement, with the loops and the conditions around it."""
    for statement in body:
        if isinstance(statement, Loop):
            yield from nested(statement.body, (*loops, statement), conditions)
        elif isinstance(statement, When):
            yield from nested(statement.body, loops, (*conditions, statement.condition))
        else:
            yield statement, loops, conditions


def walk(body: list[Statement]) -> list[Statement]:
    """Every statement, each before those that it holds."""
    found = []
    for statement in body:
        found.append(statement)
        if isinstance(statement, _BLOCKS):
            found += walk(statement.body)
    return found


def instructions(body: list[Statement]) -> list[Instruction]:
    return [statement for statement in walk(body) if isinstance(statement, Instruction)]
