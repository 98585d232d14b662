"""Turns the bodies of a stage into flat steps with whole-cycle costs, ready to run."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hwmodel.program.costs import cost_of
from hwmodel.program.instructions import (
    FIRST_FLAG,
    SLOT_FLAGS,
    Body,
    Instruction,
    MatrixProduct,
    Pipe,
    Repeat,
    Rotation,
    Transfer,
    issuing_pipe,
)
from hwmodel.spec.chip import Chip

# A core's state is a list of times: when each pipe is free, then when each flag was raised.
PIPES = len(Pipe)
SCALARS = (int(Pipe.SCALAR), int(Pipe.VECTOR_SCALAR))

# Columns of PricedBody.totals. Link bytes follow by pipe, then bytes and miss cycles by access.
INSTRUCTIONS, MACS, OCCUPANCY = 0, 1, 2
PIPE_BYTES = OCCUPANCY + PIPES
ACCESS_BYTES = PIPE_BYTES + PIPES

# pipe, its scalar unit, issue, occupancy, latency, early, waits, signals, the instruction
Step = tuple[
    int, int, int, int, int, int, tuple[tuple[int, int], ...], tuple[int, ...], Instruction
]


class PricedBody:
    """A body as runs of steps, inner loops and flags to rotate, with the totals of its costs."""

    def __init__(self, body: Body, pricer: Pricer) -> None:
        self.parts: list[list[Step] | tuple[PricedBody, int] | slice] = []
        self.length = 0
        self._pipes: set[int] = set()
        self._flags: set[int] = set()
        totals = [0.0] * (ACCESS_BYTES + 2 * len(pricer.miss_shares))
        for item in body.items:
            if isinstance(item, Repeat):
                self._add_loop(pricer.price(item.body), item.times, totals)
            elif isinstance(item, Rotation):
                first = PIPES + item.first
                self.parts.append(slice(first, first + SLOT_FLAGS * item.slots))
                self._flags.update(range(first, first + SLOT_FLAGS * item.slots))
            else:
                self._add_step(item, pricer, totals)
        self.totals = totals
        self.issue = [int(totals[OCCUPANCY + scalar]) for scalar in SCALARS]
        self.pipes = sorted(self._pipes)
        self.entries = sorted(self._pipes | {PIPES + pipe for pipe in self._pipes} | self._flags)
        self.least_cycles = int(max(totals[OCCUPANCY:PIPE_BYTES]))

    def _add_loop(self, inner: PricedBody, times: int, totals: list[float]) -> None:
        self.parts.append((inner, times))
        self.length += inner.length * times
        self._pipes |= inner._pipes
        self._flags |= inner._flags
        totals[:] = [
            mine + theirs * times for mine, theirs in zip(totals, inner.totals, strict=True)
        ]

    def _add_step(self, instruction: Instruction, pricer: Pricer, totals: list[float]) -> None:
        work, pipe = instruction.work, int(instruction.pipe)
        access = work.access if isinstance(work, Transfer) else None
        cost = cost_of(work, pricer.chip, 0.0 if access is None else pricer.miss_shares[access])
        scalar = pricer.scalars[pipe]
        waits = tuple([(PIPES + flag, int(by)) for flag, by in instruction.waits])
        signals = tuple([PIPES + flag for flag in instruction.signals])
        if not self.parts or not isinstance(steps := self.parts[-1], list):
            steps = []
            self.parts.append(steps)
        steps.append(
            (
                pipe,
                scalar,
                cost.issue,
                cost.occupancy,
                cost.latency,
                cost.early,
                waits,
                signals,
                instruction,
            )
        )
        self.length += 1
        if pipe != scalar:
            self._pipes.add(pipe)
        self._pipes.update([flag for flag, _ in instruction.waits if flag < FIRST_FLAG])
        self._flags.update(signals, [flag for flag, _ in waits])
        totals[INSTRUCTIONS] += cost.instructions
        totals[OCCUPANCY + scalar] += cost.issue
        totals[OCCUPANCY + pipe] += cost.occupancy
        totals[PIPE_BYTES + pipe] += cost.link_bytes
        if access is not None:
            totals[ACCESS_BYTES + 2 * access] += cost.link_bytes
            totals[ACCESS_BYTES + 2 * access + 1] += cost.miss_cycles
            pricer.access_pipes[access] = pipe
        elif isinstance(work, MatrixProduct):
            totals[MACS] += work.m * work.n * work.k


class Pricer:
    """Prices each body of a stage once. `miss_shares` has an entry for each access."""

    def __init__(self, chip: Chip, miss_shares: Sequence[float]) -> None:
        self.chip = chip
        self.miss_shares = miss_shares
        self.scalars = [int(issuing_pipe(chip, pipe)) for pipe in Pipe]
        self.access_pipes = [int(Pipe.MTE2)] * len(miss_shares)
        self._priced: dict[Body, PricedBody] = {}

    def price(self, body: Body) -> PricedBody:
        if body not in self._priced:
            self._priced[body] = PricedBody(body, self)
        return self._priced[body]


def totals_table(bodies: Sequence[PricedBody]) -> np.typing.NDArray[np.float64]:
    return np.array([body.totals for body in bodies])
