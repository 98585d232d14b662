"""Which core runs an instruction of a mixed stage, and which copies of its flags it sees."""

from enum import IntEnum
from typing import NamedTuple

from hwmodel.program.instructions import (
    FIRST_FLAG,
    SLOT_FLAGS,
    Instruction,
    Pipe,
    Rotation,
    Stage,
    issuing_pipe,
)
from hwmodel.spec.chip import Chip

PIPES = len(Pipe)


class Stall(IntEnum):
    """What a pipe can wait for, besides another pipe of its core."""

    HANDOVER = PIPES  # a flag from another core: cube to vector, or back
    MISS = PIPES + 1  # bytes that L2 lacks
    DDR = PIPES + 2  # its turn at DDR
    L2 = PIPES + 3  # its turn at L2


Cause = Pipe | Stall
CAUSES: tuple[Cause, ...] = (*Pipe, *Stall)


class Placed(NamedTuple):
    """An instruction on one vector core, or on the cube core, which counts as lane 0.

    Flag f of lane v has the number v * stage.flags + f.
    """

    lane: int
    scalar: Pipe  # which issues it
    waits: list[tuple[int, Cause]]
    signals: list[int]


class Lanes:
    """Gives each of the `count` vector cores beside a cube core its instructions and flags."""

    def __init__(self, stage: Stage, chip: Chip, count: int) -> None:
        self.count, self._stage = count, stage
        self._is_mixed = stage.kind == "mixed" and chip.is_split
        self._scalars = [issuing_pipe(chip, pipe) for pipe in Pipe]

    def place(self, instruction: Instruction) -> list[Placed]:
        pipe, named = instruction.pipe, instruction.vector_core
        if self.count == 1:
            waits: list[tuple[int, Cause]] = [*instruction.waits]
            if self._is_mixed:
                waits = [(flag, self._cause(pipe, flag, by)) for flag, by in instruction.waits]
            return [Placed(0, self._scalars[pipe], waits, list(instruction.signals))]
        every = range(self.count)
        if not pipe.on_vector_side:
            return [self._on(instruction, 0, every)]
        lanes = every if named is None else [named % self.count]
        return [self._on(instruction, lane, range(lane, lane + 1)) for lane in lanes]

    def rotated(self, rotation: Rotation) -> list[range]:
        """The flags of the buffer's slots, in each lane."""
        starts = [lane * self._stage.flags + rotation.first for lane in range(self.count)]
        return [range(start, start + SLOT_FLAGS * rotation.slots) for start in starts]

    def _on(self, instruction: Instruction, lane: int, seen: range) -> Placed:
        pipe = instruction.pipe
        waits = [
            (copy, self._cause(pipe, flag, raised_by))
            for flag, raised_by in instruction.waits
            for copy in self._copies(flag, seen)
        ]
        signals = [copy for flag in instruction.signals for copy in self._copies(flag, seen)]
        return Placed(lane, self._scalars[pipe], waits, signals)

    def _copies(self, flag: int, lanes: range) -> list[int]:
        if flag in self._stage.shared_flags:
            return [flag]
        if flag < FIRST_FLAG and not Pipe(flag).on_vector_side:
            return [flag]
        return [lane * self._stage.flags + flag for lane in lanes]

    def _cause(self, pipe: Pipe, flag: int, raised_by: Pipe) -> Cause:
        if self._is_mixed and (
            pipe.on_vector_side != raised_by.on_vector_side or flag in self._stage.shared_flags
        ):
            return Stall.HANDOVER
        return raised_by
