"""Turns the bodies of a stage into flat steps with whole-cycle costs, ready to run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hwmodel.program.costs import cost_of
from hwmodel.program.instructions import (
    Body,
    Instruction,
    Pipe,
    Repeat,
    Rotation,
    Stage,
    Transfer,
)
from hwmodel.program.lanes import PIPES, Lanes
from hwmodel.program.timing import COLUMNS
from hwmodel.spec.chip import Chip

SCALARS = (Pipe.SCALAR, Pipe.VECTOR_SCALAR)

# Columns of PricedBody.totals: cycles by pipe, bytes asked of L2 by pipe, and then for each access
# the cycles that it would add if all of it missed.
PIPE_BYTES, MISS_CYCLES = PIPES, 2 * PIPES


class PricedInstruction(NamedTuple):
    """A core's state is a list of times, and the first three fields and the flags are places in it.

    The list has when each pipe is free, and then when each flag was raised.
    """

    pipe: int
    scalar: int  # the unit that issues it
    drained: int  # the flag that says that its pipe has finished
    row: int  # of its pipe, in a tally
    issue: int
    occupancy: int  # with the wait for DDR
    latency: int  # likewise
    missed: tuple[int, int] | None  # the part of each that is such a wait
    early: int
    waits: list[tuple[int, int]]  # each flag with its column in a tally
    signals: list[int]
    instruction: Instruction


class PricedBody:
    """A body as runs of instructions, inner loops and flags to rotate, with its total costs."""

    def __init__(self, body: Body, pricer: Pricer) -> None:
        self.parts: list[list[PricedInstruction] | tuple[PricedBody, int] | slice] = []
        self.length, self.has_loops = 0, False
        self.totals = [0.0] * (MISS_CYCLES + len(pricer.miss_shares))
        self._issue: dict[int, int] = {}
        self._pipes: set[int] = set()
        self._flags: set[int] = set()
        for item in body.items:
            if isinstance(item, Repeat):
                self._add_loop(pricer.price(item.body), item.times)
            elif isinstance(item, Rotation):
                for flags in pricer.rotated(item):
                    self.parts.append(flags)
                    self._flags.update(range(flags.start, flags.stop))
            else:
                self._add_instruction(item, pricer)
        # A scalar unit that uses no flags only runs ahead. One that does is a pipe like the others.
        self.pipes = sorted(self._pipes or self._issue)
        self.issue = [each for each in self._issue.items() if each[0] not in self.pipes]
        self.entries = sorted({*self.pipes, *self._flags})
        self.least_cycles = int(max(self.totals[:PIPE_BYTES]))

    def _add_loop(self, inner: PricedBody, times: int) -> None:
        self.parts.append((inner, times))
        self.length, self.has_loops = self.length + inner.length * times, True
        self._pipes |= inner._pipes
        self._flags |= inner._flags
        for scalar, cycles in inner._issue.items():
            self._issue[scalar] = self._issue.get(scalar, 0) + cycles * times
        for column, amount in enumerate(inner.totals):
            if amount:
                self.totals[column] += amount * times

    def _add_instruction(self, instruction: Instruction, pricer: Pricer) -> None:
        priced, pipes, flags, amounts, issue = pricer.price_instruction(instruction)
        if self.parts and isinstance(last := self.parts[-1], list):
            last += priced
        else:
            self.parts.append(priced.copy())
        self.length += len(priced)
        self._pipes.update(pipes)
        self._flags.update(flags)
        for scalar, cycles in issue:
            self._issue[scalar] = self._issue.get(scalar, 0) + cycles
        for column, amount in amounts:
            self.totals[column] += amount


class _Price(NamedTuple):
    priced: list[PricedInstruction]  # for each vector core that runs it
    pipes: list[int]
    flags: list[int]
    amounts: list[tuple[int, float]]  # to add to a body's totals
    issue: list[tuple[int, int]]  # how long it holds each scalar unit


class Pricer:
    """Prices each body of a stage once.

    `miss_shares` has three shares of each access's bytes: those that it fetches from DDR, those for
    which it follows another core's fetch, and all that come late for either reason.
    Vector cores that all do the same are simulated as one.
    """

    def __init__(self, stage: Stage, chip: Chip, miss_shares: Sequence[Sequence[float]]) -> None:
        self.chip, self.miss_shares = chip, miss_shares
        self.lanes = Lanes(stage, chip, stage.lanes(chip) if stage.names_vector_cores else 1)
        self.first_flag, self._flags = self.lanes.count * PIPES, stage.flags
        self.state_size = self.first_flag + self.lanes.count * stage.flags
        self.scalars = [lane * PIPES + s for lane in range(self.lanes.count) for s in SCALARS]
        self.access_pipes = [Pipe.MTE2] * len(miss_shares)
        self._bodies: dict[Body, PricedBody] = {}
        self._instructions: dict[int, _Price] = {}
        self._rotations: dict[Rotation, list[slice]] = {}

    def price(self, body: Body) -> PricedBody:
        if body not in self._bodies:
            self._bodies[body] = PricedBody(body, self)
        return self._bodies[body]

    def price_instruction(self, instruction: Instruction) -> _Price:
        price = self._instructions.get(id(instruction))
        if price is None:
            price = self._instructions[id(instruction)] = self._price(instruction)
        return price

    def rotated(self, rotation: Rotation) -> list[slice]:
        """Where the buffer's flags lie in a core's state."""
        if rotation not in self._rotations:
            first, lanes = self.first_flag, self.lanes.rotated(rotation)
            self._rotations[rotation] = [slice(first + f.start, first + f.stop) for f in lanes]
        return self._rotations[rotation]

    def drained(self, lane: int, pipe: int) -> int:
        return self.first_flag + lane * self._flags + pipe

    def _price(self, instruction: Instruction) -> _Price:
        work, pipe, first = instruction.work, int(instruction.pipe), self.first_flag
        cost = cost_of(work, self.chip)
        price = _Price(
            [], [], [], [(PIPE_BYTES + pipe, cost.link_bytes)] if cost.link_bytes else [], []
        )
        held = late = 0
        if isinstance(work, Transfer) and work.access is not None:
            fetched, followed, awaited = self.miss_shares[work.access]
            held = round(fetched * cost.miss_cycles)
            late = round(followed * cost.miss_cycles + awaited * self.chip.ddr.latency)
            price.amounts.append((MISS_CYCLES + work.access, cost.miss_cycles))
            self.access_pipes[work.access] = instruction.pipe
        share_of_lanes = 1 / self.lanes.count if instruction.pipe.on_vector_side else 1.0
        for lane, scalar, waits, signals in self.lanes.place(instruction):
            priced = PricedInstruction(
                lane * PIPES + pipe,
                lane * PIPES + scalar,
                self.drained(lane, pipe),
                pipe * COLUMNS,
                cost.issue,
                cost.occupancy + held,
                cost.latency + late,
                (held, late) if held or late else None,
                cost.early,
                [(first + flag, int(cause)) for flag, cause in waits],
                [first + flag for flag in signals],
                instruction,
            )
            price.priced.append(priced)
            price.issue.append((priced.scalar, cost.issue + priced.occupancy * (pipe == scalar)))
            price.amounts.append((scalar, cost.issue * share_of_lanes))
            price.amounts.append((pipe, priced.occupancy * share_of_lanes))
            if pipe != scalar or waits or signals:
                price.pipes.append(priced.pipe)
                price.flags.extend([priced.drained, *priced.signals, *[f for f, _ in priced.waits]])
        return price
