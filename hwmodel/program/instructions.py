"""What a kernel asks of the cores: instructions in loops, spread over cores in waves.

A program holds sizes and no costs, so one program serves every chip of the same structure.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwmodel.program.addresses import Access
from hwmodel.spec.chip import Chip, RouteName

CoreKind = Literal["cube", "vector", "mixed"]


class Pipe(IntEnum):
    """In-order queues. A split chip's vector cores have a scalar unit and an MTE2 of their own."""

    SCALAR = 0
    MTE2 = 1
    MTE1 = 2
    CUBE = 3
    FIX = 4
    VECTOR_SCALAR = 5
    VECTOR_MTE2 = 6
    VECTOR = 7
    MTE3 = 8

    @cached_property
    def on_vector_side(self) -> bool:
        return self >= Pipe.VECTOR_SCALAR


# Flag n < FIRST_FLAG is raised by hardware: pipe n has finished all that it was given.
FIRST_FLAG = len(Pipe)
SLOT_FLAGS = 2

_ROUTE_PIPES: dict[RouteName, Pipe] = {
    "gm_to_l1": Pipe.MTE2,
    "gm_to_ub": Pipe.MTE2,
    "l1_to_l0a": Pipe.MTE1,
    "l1_to_l0b": Pipe.MTE1,
    "l1_to_ub": Pipe.MTE1,
    "l0c_to_gm": Pipe.FIX,
    "l0c_to_l1": Pipe.FIX,
    "l0c_to_ub": Pipe.VECTOR,
    "ub_to_ub": Pipe.VECTOR,
    "ub_to_gm": Pipe.MTE3,
    "ub_to_l1": Pipe.MTE3,
}
_SPLIT_ROUTE_PIPES = _ROUTE_PIPES | {"gm_to_ub": Pipe.VECTOR_MTE2, "l0c_to_ub": Pipe.FIX}


def route_pipe(chip: Chip, route: RouteName) -> Pipe:
    return (_SPLIT_ROUTE_PIPES if chip.is_split else _ROUTE_PIPES)[route]


def issuing_pipe(chip: Chip, pipe: Pipe) -> Pipe:
    return Pipe.VECTOR_SCALAR if chip.is_split and pipe.on_vector_side else Pipe.SCALAR


class Transfer(NamedTuple):
    """`bursts` contiguous runs of `burst_bytes`, each starting at a multiple of `alignment`."""

    route: RouteName
    bursts: int
    burst_bytes: int
    alignment: int = 512
    access: int | None = None  # index into Stage.accesses; None on chip and for workspaces
    reformat: bool = False  # between ND and the cube's fractal layout
    lanes: int = 1  # vector cores that each make this copy
    handover: bool = False  # another core waits for it
    pitch: int = 0  # the greatest power of two that divides the steps between bursts
    adjoining: bool = False  # its bursts share DDR's pages, with each other or other cores'
    scattered: bool = False  # each burst is a copy of its own, from an address that UB holds


class MatrixProduct(NamedTuple):
    m: int
    n: int
    k: int
    dtype: str


class VectorWork(NamedTuple):
    """One vector instruction for each (class, repeats) pair."""

    passes: tuple[tuple[str, int], ...]
    itemsize: int
    bank_conflict: bool = False


class ScalarWork(NamedTuple):
    loads: int = 0  # values read from global memory, or written to it
    elements: int = 0  # of a tile that the vector unit cannot work on
    ub_accesses: int = 0  # values read from UB, or written to it
    operations: int = 0  # arithmetic on registers


class CrossCoreFlag(NamedTuple):
    """Raises flags that another core waits for. They arrive a hand-over later."""


Work = Transfer | MatrixProduct | VectorWork | ScalarWork | CrossCoreFlag | None


class Instruction(NamedTuple):
    """Starts once `waits` are raised, and raises `signals` when done. No work means only flags.

    A wait is for all earlier instructions that raise the flag. On a scalar pipe, an instruction
    holds up the issue of later ones while it waits and works.
    """

    pipe: Pipe
    work: Work
    waits: tuple[tuple[int, Pipe], ...] = ()  # each flag with the pipe that raises it
    signals: tuple[int, ...] = ()
    name: str = ""
    origin: object = None  # whatever the compiler wants back in traces and checks
    vector_core: int | None = None  # in a mixed stage, the only vector core that runs it
    source: tuple[str, int] = ("", 0)  # the kernel's file and line


class Rotation(NamedTuple):
    """Moves a buffer on to its next slot. Slots own SLOT_FLAGS flags each, newest first."""

    first: int
    slots: int


class Repeat(NamedTuple):
    body: Body
    times: int


Item = Instruction | Repeat | Rotation


@dataclass(eq=False)
class Body:
    """One iteration of a loop. Equal iterations share one object."""

    items: tuple[Item, ...] = ()


@dataclass(eq=False)
class Stage:
    """The work between two barriers. `schedule[wave, core]` indexes `bodies`; body 0 is idle.

    In a mixed stage a core is a cube core with its vector cores. Each vector core has its own copy
    of every flag but the `shared_flags`; the cube core raises all copies and waits for them all.
    """

    kind: CoreKind
    bodies: list[Body]
    schedule: NDArray[np.intp]
    accesses: list[Access]
    flags: int
    shared_flags: frozenset[int] = frozenset()

    @property
    def cores(self) -> int:
        return int(self.schedule.shape[1])

    def lanes(self, chip: Chip) -> int:
        """The vector cores in each of `cores`."""
        return max(chip.vector_cores_per_core, 1) if self.kind == "mixed" else 1

    @cached_property
    def all_bodies(self) -> list[Body]:
        """Those of tasks and those of the loops inside them, each before those that it holds."""
        found: dict[Body, None] = {}

        def visit(body: Body) -> None:
            for item in body.items:
                if isinstance(item, Repeat) and item.body not in found:
                    visit(item.body)
            found[body] = None

        for body in self.bodies:
            visit(body)
        return list(found)[::-1]

    @cached_property
    def runs(self) -> Counter[Instruction]:
        """How often each instruction runs, over all tasks."""
        tasks = np.bincount(self.schedule.ravel(), minlength=len(self.bodies)).tolist()
        times = dict.fromkeys(self.all_bodies, 0) | dict(zip(self.bodies, tasks, strict=True))
        runs: dict[Instruction, int] = {}
        for body in self.all_bodies:
            for item in body.items:
                if isinstance(item, Repeat):
                    times[item.body] += times[body] * item.times
                elif isinstance(item, Instruction):
                    runs[item] = runs.get(item, 0) + times[body]
        return Counter(runs)

    @cached_property
    def names_vector_cores(self) -> bool:
        return self.kind == "mixed" and any(
            isinstance(item, Instruction) and item.vector_core is not None
            for body in self.all_bodies
            for item in body.items
        )

    @cached_property
    def jumps(self) -> tuple[set[object], set[object]]:
        """The places where straight-line code starts, on a cube core and on a vector core."""
        starts: tuple[set[object], set[object]] = (set(), set())
        for body in self.all_bodies:
            entered: set[bool] = set()
            for item in body.items:
                if isinstance(item, Repeat):
                    entered.clear()
                elif isinstance(item, Instruction) and item.work is not None:
                    on_vector = self.kind == "vector" or item.pipe.on_vector_side
                    if on_vector not in entered:
                        entered.add(on_vector)
                        starts[on_vector].add(item.origin or item)
        return starts


class Operand(NamedTuple):
    size: int
    bypass: bool = False


@dataclass(eq=False)
class Program:
    stages: list[Stage]
    operands: list[Operand] = field(default_factory=list)
    fetches_tiling: bool = False

    @cached_property
    def kind(self) -> CoreKind:
        kinds = {stage.kind for stage in self.stages} or {"vector"}
        return kinds.pop() if len(kinds) == 1 else "mixed"
