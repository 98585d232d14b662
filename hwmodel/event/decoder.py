"""Unrolls a core's tasks into single operations, each with the earlier ones that it waits for.

Nothing here takes simulated time. Cores with the same tasks share the result.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hwmodel.event.memory import Request
from hwmodel.program.costs import cost_of
from hwmodel.program.instructions import (
    SLOT_FLAGS,
    Body,
    Instruction,
    Repeat,
    Rotation,
    Stage,
    Transfer,
)
from hwmodel.program.lanes import PIPES, Lanes
from hwmodel.spec.chip import Chip


class PlacedInstruction(NamedTuple):
    """An instruction on one pipe of the cube core or of one vector core. Times are in µs."""

    number: int
    instruction: Instruction
    lane: int
    lanes: int  # how many vector cores share the instruction
    pipe: int  # lane * PIPES + its Pipe
    scalar: int  # likewise, the unit that issues it
    waits: list[tuple[int, int]]  # flags, each with its column in a tally
    signals: list[int]
    issue: float
    occupancy: float
    latency: float
    early: float
    request: Request | None  # if it copies to or from global memory


class Operation(NamedTuple):
    """One run of an instruction. Equal ones are one object, so they name others by distance."""

    placed: PlacedInstruction
    # For each that it waits for: how far back, how long before its end, and the column of a tally.
    needs: tuple[tuple[int, float, int], ...]
    # How far back lies the one that must start to make room in its pipe's queue, if any.
    makes_room: int


class InstructionStream(NamedTuple):
    """One core's operations in program order, and the places of each pipe's among them."""

    operations: list[Operation]
    executed_by: dict[int, Sequence[int]]
    issued_by: dict[int, Sequence[int]]
    issuers: bytes  # the scalar pipe of each


class Decoder:
    def __init__(self, stage: Stage, chip: Chip) -> None:
        self.stage, self.chip = stage, chip
        self.lanes = Lanes(stage, chip, stage.lanes(chip))
        self.placed: list[PlacedInstruction] = []
        by_instruction = {each: self._place(each) for each in stage.runs}
        self._items = {
            body: [by_instruction[x] if isinstance(x, Instruction) else x for x in body.items]
            for body in stage.all_bodies
        }
        self._streams: dict[bytes, InstructionStream] = {}
        self._operations: dict[tuple[object, ...], Operation] = {}

    def stream(self, core: int) -> InstructionStream:
        tasks = self.stage.schedule[:, core]
        if tasks.tobytes() not in self._streams:
            bodies = [self.stage.bodies[task] for task in tasks]
            self._streams[tasks.tobytes()] = self._decode(bodies)
        return self._streams[tasks.tobytes()]

    def _decode(self, bodies: list[Body]) -> InstructionStream:
        """A wait for a flag is a wait for the latest operation that raises it, on each pipe."""
        operations: list[Operation] = []
        executed_by = defaultdict[int, "array[int]"](lambda: array("i"))
        issued_by = defaultdict[int, "array[int]"](lambda: array("i"))
        # By flag and then by pipe: the operation's place, and how long before its end it is raised.
        raisers: list[dict[int, tuple[int, float]]]
        raisers = [{} for _ in range(self.lanes.count * self.stage.flags)]
        depth = self.chip.scalar.queue_depth
        for placed in self._unrolled(bodies, raisers):
            place, pipe = len(operations), placed.pipe
            needs = tuple(
                [
                    (place - earlier, early, column)
                    for flag, column in placed.waits
                    for earlier, early in raisers[flag].values()
                ]
            )
            for flag in placed.signals:
                raisers[flag][pipe] = (place, placed.early)
            # The pipe's own flag says that it has finished, however early others may go on.
            raisers[placed.lane * self.stage.flags + pipe % PIPES][pipe] = (place, 0.0)
            queue = executed_by[pipe]
            makes_room = place - queue[-depth] if len(queue) >= depth else 0
            queue.append(place)
            issued_by[placed.scalar].append(place)
            key = (placed.number, needs, makes_room)
            if key not in self._operations:
                self._operations[key] = Operation(placed, needs, makes_room)
            operations.append(self._operations[key])
        issuers = bytes([each.placed.scalar % PIPES for each in operations])
        return InstructionStream(operations, dict(executed_by), dict(issued_by), issuers)

    def _unrolled(
        self, bodies: Sequence[Body], raisers: list[dict[int, tuple[int, float]]]
    ) -> Iterator[PlacedInstruction]:
        """It moves `raisers` along as buffers move to their next slots."""
        for body in bodies:
            for item in self._items[body]:
                if isinstance(item, Repeat):
                    yield from self._unrolled([item.body] * item.times, raisers)
                elif isinstance(item, Rotation):
                    for flags in self.lanes.rotated(item):
                        slots = raisers[flags.start : flags.stop]
                        raisers[flags.start : flags.stop] = (
                            slots[-SLOT_FLAGS:] + slots[:-SLOT_FLAGS]
                        )
                else:
                    yield from item

    def _place(self, instruction: Instruction) -> list[PlacedInstruction]:
        work, clock = instruction.work, self.chip.clock
        cost, places = cost_of(work, self.chip), self.lanes.place(instruction)
        issue, occupancy, latency = cost.issue / clock, cost.occupancy / clock, cost.latency / clock
        request = None
        if isinstance(work, Transfer) and "gm" in work.route:
            is_write, link_bytes = work.route.endswith("gm"), cost.link_bytes / len(places)
            miss_us, bank_us = cost.miss_cycles / clock, cost.bank_cycles / clock
            request = Request(is_write, link_bytes, occupancy, latency, miss_us, bank_us)
        first = len(self.placed)
        for lane, scalar, waits, signals in places:
            is_scalar = scalar is instruction.pipe
            self.placed.append(
                PlacedInstruction(
                    len(self.placed),
                    instruction,
                    lane,
                    len(places),
                    lane * PIPES + instruction.pipe,
                    lane * PIPES + scalar,
                    [(flag, int(cause)) for flag, cause in waits],
                    signals,
                    0.0 if is_scalar else issue,
                    occupancy + issue * is_scalar,
                    latency,
                    cost.early / clock,
                    request,
                )
            )
        return self.placed[first:]
