"""Turns the bodies of a stage into flat steps with whole-cycle costs, ready to run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

from hwmodel.fast.reuse import sector_bytes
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
from hwmodel.program.prices import prices_on
from hwmodel.program.timing import COLUMNS
from hwmodel.spec.chip import Chip

SCALARS = (Pipe.SCALAR, Pipe.VECTOR_SCALAR)

# Columns of PricedBody.totals: cycles by pipe, bytes asked of L2 by pipe, and then for each access
# the cycles that it would add if all of it missed.
PIPE_BYTES, MISS_CYCLES = PIPES, 2 * PIPES
# A loop of fewer instructions than this is quicker to walk than to look up.
SHORT_LOOP = 40


class PricedInstruction(NamedTuple):
    """A core's state is a list of times, and the first three fields and the flags are places in it.

    The list has when each pipe is free, and then when each flag was raised.
    """

    pipe: int
    scalar: int  # the unit that issues it
    drained: int  # the flag that says that its pipe has finished
    row: int  # of its pipe, in a tally
    waits: list[tuple[int, int]]  # each flag with its column in a tally
    signals: list[int]
    issue: int
    occupancy: int  # with the wait for DDR
    latency: int  # likewise
    missed: tuple[int, int] | None  # the part of each that is such a wait
    early: int
    instruction: Instruction


# The fields of a PricedInstruction as a plain tuple, which Python makes and unpacks far faster.
Fields = tuple[Any, ...]
Part = list[Fields] | tuple["PricedBody", int] | slice


class PricedBody:
    """A body as runs of instructions, inner loops and flags to rotate, with its total costs."""

    def __init__(self, body: Body, pricer: Pricer) -> None:
        parts: list[Part] = []
        totals = [0.0] * (MISS_CYCLES + len(pricer.miss_shares))
        issue: dict[int, int] = {}
        run: list[Fields] = []
        length = pipes = flags = 0  # the last two have a bit for each place in a core's state
        self.has_loops = False
        for item in body.items:
            if type(item) is Instruction:
                priced, own_pipes, own_flags, amounts, issued = pricer.price_instruction(item)
                if not run:
                    parts.append(run)
                run += priced
                length, pipes, flags = length + len(priced), pipes | own_pipes, flags | own_flags
                for column, amount in amounts:
                    totals[column] += amount
                for scalar, cycles in issued:
                    issue[scalar] = issue.get(scalar, 0) + cycles
            elif type(item) is Repeat:
                inner, times = pricer.price(item.body), item.times
                if max(inner.length, 1) * times < SHORT_LOOP:
                    parts += inner.parts * times
                else:
                    parts.append((inner, times))
                run, self.has_loops = [], True
                length += inner.length * times
                pipes, flags = pipes | inner._pipes, flags | inner._flags
                for column in compress(range(len(totals)), inner.totals):
                    totals[column] += inner.totals[column] * times
                for scalar, cycles in inner._issue.items():
                    issue[scalar] = issue.get(scalar, 0) + cycles * times
            elif type(item) is Rotation:
                slices, own_flags = pricer.rotated(item)
                parts += slices
                run, flags = [], flags | own_flags
        self.parts: list[Part] = parts
        self.totals: list[float] = totals
        self.length: int = length
        self._issue: dict[int, int] = issue
        self._pipes: int = pipes
        self._flags: int = flags
        # A scalar unit that uses no flags only runs ahead. One that does is a pipe like the others.
        pipes = pipes or _mask(issue)
        self.pipes, self.entries = _places(pipes), _places(pipes | flags)
        self.issue = [each for each in issue.items() if not pipes >> each[0] & 1]
        self.least_cycles = int(max(totals[:PIPE_BYTES]))


class _Wiring(NamedTuple):
    """What an instruction's pipe and flags decide, whatever its work."""

    lanes: list[Fields]  # the first six, for each vector core that runs it
    pipes: int
    flags: int
    scalar: int
    share: float  # of each lane in a body's totals


# The fields for each lane, the bits of its pipes and of its flags, what it adds to a body's totals,
# and how long it holds each scalar unit.
_Price = tuple[list[Fields], int, int, list[tuple[int, float]], list[tuple[int, int]]]


class Pricer:
    """Prices each body of a stage once.

    `miss_shares` has three shares of each access's bytes: those that it fetches from DDR, those for
    which it follows another core's fetch, and all that come late for either reason.
    Vector cores that all do the same are simulated as one.
    """

    def __init__(self, stage: Stage, chip: Chip, miss_shares: Sequence[Sequence[float]]) -> None:
        self.chip, self.miss_shares, self.cost_of = chip, miss_shares, prices_on(chip)
        self.lanes = Lanes(stage, chip, stage.lanes(chip) if stage.names_vector_cores else 1)
        self.first_flag, self._flags = self.lanes.count * PIPES, stage.flags
        self.state_size = self.first_flag + self.lanes.count * stage.flags
        self.scalars = [lane * PIPES + s for lane in range(self.lanes.count) for s in SCALARS]
        self.access_pipes = [Pipe.MTE2] * len(miss_shares)
        # For each byte of an access, by its largest copy.
        self.bank_cycles, self._largest = [0.0] * len(miss_shares), [0.0] * len(miss_shares)
        self._bodies: dict[Body, PricedBody] = {}
        self._instructions: dict[int, _Price] = {}
        self._wirings: dict[Fields, _Wiring] = {}
        self._rotations: dict[Rotation, tuple[list[slice], int]] = {}

    def price(self, body: Body) -> PricedBody:
        priced = self._bodies.get(body)
        if priced is None:
            priced = self._bodies[body] = PricedBody(body, self)
        return priced

    def price_instruction(self, instruction: Instruction) -> _Price:
        price = self._instructions.get(id(instruction))
        if price is None:
            price = self._instructions[id(instruction)] = self._price(instruction)
        return price

    def rotated(self, rotation: Rotation) -> tuple[list[slice], int]:
        """Where the buffer's flags lie in a core's state, and a bit for each."""
        found = self._rotations.get(rotation)
        if found is None:
            first, lanes = self.first_flag, self.lanes.rotated(rotation)
            slices = [slice(first + flags.start, first + flags.stop) for flags in lanes]
            bits = sum([(1 << each.stop) - (1 << each.start) for each in slices])
            found = self._rotations[rotation] = slices, bits
        return found

    def drained(self, lane: int, pipe: int) -> int:
        return self.first_flag + lane * self._flags + pipe

    def _price(self, instruction: Instruction) -> _Price:
        work, pipe = instruction.work, instruction.pipe
        key = (pipe, instruction.waits, instruction.signals, instruction.vector_core)
        lanes, pipes, flags, scalar, share = self._wirings.get(key) or self._wire(instruction, key)
        cost = self.cost_of(work)
        issue, occupancy, latency, missed = cost.issue, cost.occupancy, cost.latency, None
        amounts = [(PIPE_BYTES + pipe, cost.link_bytes)] if cost.link_bytes else []
        if type(work) is Transfer and work.access is not None:
            fetched, followed, awaited = self.miss_shares[work.access]
            held = round(fetched * cost.miss_cycles)
            late = round(followed * cost.miss_cycles + awaited * self.chip.ddr.latency)
            if held or late:
                occupancy, latency, missed = occupancy + held, latency + late, (held, late)
            amounts.append((MISS_CYCLES + work.access, cost.miss_cycles))
            self.access_pipes[work.access] = pipe
            if cost.link_bytes > self._largest[work.access]:
                self._largest[work.access] = cost.link_bytes
                touched = sector_bytes(work, self.chip.sram.sector)
                self.bank_cycles[work.access] = cost.bank_cycles / touched
        times = (issue, occupancy, latency, missed, cost.early, instruction)
        priced, issued = [], []
        for lane in lanes:
            priced.append(lane + times)
            issued.append((lane[1], issue + occupancy if pipe == scalar else issue))
            amounts += (scalar, issue * share), (pipe, occupancy * share)
        return priced, pipes, flags, amounts, issued

    def _wire(self, instruction: Instruction, key: Fields) -> _Wiring:
        pipe, first = int(instruction.pipe), self.first_flag
        lanes: list[Fields] = []
        pipes = flags = issuer = 0
        for lane, scalar, waits, signals in self.lanes.place(instruction):
            own, issuer, drained = lane * PIPES + pipe, int(scalar), self.drained(lane, pipe)
            awaited = [(first + flag, int(cause)) for flag, cause in waits]
            raised = [first + flag for flag in signals]
            lanes.append((own, lane * PIPES + issuer, drained, pipe * COLUMNS, awaited, raised))
            if pipe != scalar or waits or signals:
                pipes, flags = pipes | 1 << own, flags | _mask([drained, *raised, *dict(awaited)])
        share = 1 / self.lanes.count if instruction.pipe.on_vector_side else 1.0
        wiring = self._wirings[key] = _Wiring(lanes, pipes, flags, issuer, share)
        return wiring


def _mask(places: Iterable[int]) -> int:
    mask = 0
    for place in places:
        mask |= 1 << place
    return mask


@lru_cache(maxsize=1024)
def _places(mask: int) -> tuple[int, ...]:
    return tuple([place for place in range(mask.bit_length()) if mask >> place & 1])
