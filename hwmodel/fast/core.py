"""One core: in-order pipes that advance by `max(ready, free) + cost`.

`Core` walks every instruction. `FastCore` gives the same times by remembering what a loop body
did from a given state, and by skipping whole periods once a loop's state repeats.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from hwmodel.fast.pricing import PricedBody, PricedInstruction, Pricer
from hwmodel.program.addresses import Floats
from hwmodel.program.instructions import SLOT_FLAGS, Pipe
from hwmodel.program.lanes import PIPES, Stall
from hwmodel.program.timing import COLUMNS, WORKING

TALLY_SIZE = PIPES * COLUMNS
_MISS = int(Stall.MISS)

# States within this share of a body's duration count as one. Times never grow apart under
# max and plus, so this also bounds the error of each reuse.
_STATE_RESOLUTION = 1 / 512
# Below this many instructions, walking a loop is quicker than looking it up.
_WORTH_REMEMBERING = 40


class Run(NamedTuple):
    durations: list[int]  # how far each task moved the core's finishing time
    tally: Floats  # cycles, with a row for each pipe; without those that scalar units work
    drain: int  # cycles from the end of the last load to the end of all work


class Core:
    def __init__(self, pricer: Pricer) -> None:
        self._size, self._scalars = pricer.state_size, pricer.scalars
        self._lead = round(pricer.chip.scalar.queue_depth * pricer.chip.scalar.issue)
        self._loaded = [
            pricer.drained(lane, pipe)
            for lane in range(pricer.lanes.count)
            for pipe in (Pipe.MTE2, Pipe.VECTOR_MTE2)
        ]

    def run(self, bodies: Sequence[PricedBody], tasks: list[int]) -> Run:
        """Runs the tasks from idle."""
        state, tally = [0] * self._size, [0.0] * TALLY_SIZE
        durations = [self._run_task(bodies[task], state, tally) for task in tasks]
        return Run(durations, np.array(tally), self._drain(state))

    def _drain(self, state: list[int]) -> int:
        return max(state) - max([state[entry] for entry in self._loaded + self._scalars])

    def _run_task(self, body: PricedBody, state: list[int], tally: list[float]) -> int:
        before = max(state)
        self._run_body(body, state, tally)
        if body.pipes:
            # The queues are finite, so issue cannot stay far ahead of every pipe.
            earliest = min([state[pipe] for pipe in body.pipes]) - self._lead
            for scalar in self._scalars:
                state[scalar] = max(state[scalar], earliest)
        return max(state) - before

    def _run_body(self, body: PricedBody, state: list[int], tally: list[float]) -> None:
        for part in body.parts:
            if isinstance(part, list):
                self._run_instructions(part, state, tally)
            elif isinstance(part, slice):
                flags = state[part]
                state[part] = flags[-SLOT_FLAGS:] + flags[:-SLOT_FLAGS]
            else:
                self._run_loop(part[0], part[1], state, tally)

    def _run_loop(self, body: PricedBody, times: int, state: list[int], tally: list[float]) -> None:
        for _ in range(times):
            self._run_body(body, state, tally)

    def _run_instructions(
        self, instructions: list[PricedInstruction], state: list[int], tally: list[float]
    ) -> None:
        """start = max(issued, pipe free, flags raised); end = start + occupancy + latency"""
        for each in instructions:
            pipe, scalar, drained, row, issue, hold, latency, missed, early, waits, signals, _ = (
                each
            )
            start = idle_from = state[scalar]
            if pipe == scalar:
                hold += issue
            else:
                start = state[scalar] = start + issue
                idle_from = state[drained]
                if state[pipe] > start:
                    start = state[pipe]
            cause = scalar % PIPES
            for flag, raised_by in waits:
                if state[flag] > start:
                    start, cause = state[flag], raised_by
            state[pipe] = start + hold
            end = start + hold + latency
            if start > idle_from:
                tally[row + cause] += start - idle_from
                idle_from = start
            if end < idle_from:
                end = idle_from
            if pipe != scalar:
                tally[row + WORKING] += end - idle_from
            if missed:
                # Behind an earlier copy the longer latency is hidden, and only the rate shows.
                waited = min(sum(missed), max(end - idle_from - hold + missed[0], 0))
                tally[row + WORKING] -= waited
                tally[row + _MISS] += waited
            state[drained] = end
            for flag in signals:
                if end - early > state[flag]:
                    state[flag] = end - early


class _Outcome(NamedTuple):
    """What one run of a body did, relative to the time it could first start."""

    times: list[int]
    tally: list[tuple[int, float]]


class FastCore(Core):
    def __init__(self, pricer: Pricer) -> None:
        super().__init__(pricer)
        self._outcomes: dict[tuple[PricedBody, tuple[int, ...]], _Outcome] = {}
        # Between tasks the core is an automaton, built as its states are met.
        self._states: list[list[int]] = [[0] * self._size]
        self._state_numbers: dict[tuple[int, ...], int] = {}
        self._moves: list[dict[int, tuple[int, int]]] = [{}]
        self._durations: list[int] = []
        self._tallies: list[Floats] = []

    def run(self, bodies: Sequence[PricedBody], tasks: list[int]) -> Run:
        moves, state, taken = self._moves, 0, []
        for task in tasks:
            state, move = moves[state].get(task) or self._discover(state, task, bodies[task])
            taken.append(move)
        counts = Counter(taken)
        tally = np.array(list(counts.values())) @ np.array([self._tallies[move] for move in counts])
        durations = [self._durations[move] for move in taken]
        return Run(durations, tally, self._drain(self._states[state]))

    def drain_alone(self, bodies: Sequence[PricedBody], task: int) -> int:
        """The drain of one task on an idle core, where no earlier work is queued up."""
        state, _ = self._moves[0].get(task) or self._discover(0, task, bodies[task])
        return self._drain(self._states[state])

    def _discover(self, number: int, task: int, body: PricedBody) -> tuple[int, int]:
        state, tally = self._states[number].copy(), [0.0] * TALLY_SIZE
        self._durations.append(self._run_task(body, state, tally))
        self._tallies.append(np.array(tally))
        # Nothing starts before it is issued, so earlier times are all alike.
        base = min([state[scalar] for scalar in self._scalars])
        state = [time - base if time > base else 0 for time in state]
        quantum = _quantum(body)
        key = (quantum, *[time // quantum for time in state])
        reached = self._state_numbers.setdefault(key, len(self._states))
        if reached == len(self._states):
            self._states.append(state)
            self._moves.append({})
        self._moves[number][task] = reached, len(self._durations) - 1
        return self._moves[number][task]

    def _run_loop(self, body: PricedBody, times: int, state: list[int], tally: list[float]) -> None:
        if body.length * times < _WORTH_REMEMBERING or not body.pipes:
            super()._run_loop(body, times, state, tally)
            return
        seen: dict[tuple[int, ...], tuple[int, int]] = {}
        outcomes: list[_Outcome] = []
        while len(outcomes) < times:
            floor, key = _relative_state(body, state)
            if key in seen:
                first, earlier_floor = seen[key]
                period, advance = outcomes[first:], floor - earlier_floor
                periods = (times - len(outcomes)) // len(period)
                # A scalar unit slower than the pipes would catch them up during the skip.
                issue = max([cycles for _, cycles in body.issue], default=0)
                if periods and advance >= (issue - _quantum(body)) * len(period):
                    _skip(body, period, periods, advance, state, tally)
                    times -= periods * len(period)
                    seen.clear()
                    continue
            seen[key] = len(outcomes), floor
            outcomes.append(self._run_once(body, floor, key, state, tally))

    def _run_once(
        self,
        body: PricedBody,
        floor: int,
        key: tuple[int, ...],
        state: list[int],
        tally: list[float],
    ) -> _Outcome:
        outcome = self._outcomes.get((body, key))
        if outcome is None:
            own = [0.0] * TALLY_SIZE
            self._run_body(body, state, own)
            outcome = self._outcomes[body, key] = _Outcome(
                [state[entry] - floor for entry in body.entries],
                [*compress(enumerate(own), own)],
            )
        else:
            for entry, time in zip(body.entries, outcome.times, strict=True):
                state[entry] = floor + time
            for scalar, cycles in body.issue:
                state[scalar] += cycles
        for column, spent in outcome.tally:
            tally[column] += spent
        return outcome


def _quantum(body: PricedBody) -> int:
    return 1 << int(body.least_cycles * _STATE_RESOLUTION / 2).bit_length()


def _relative_state(body: PricedBody, state: list[int]) -> tuple[int, tuple[int, ...]]:
    """The time before which the body can start nothing, and all that can affect it after that."""
    floor, quantum = min([state[pipe] for pipe in body.pipes]), _quantum(body)
    key = [(state[e] - floor) // quantum if state[e] > floor else 0 for e in body.entries]
    for scalar, cycles in body.issue:
        key.append(max(state[scalar] + cycles - floor, 0) // quantum)
    return floor, tuple(key)


def _skip(
    body: PricedBody,
    period: list[_Outcome],
    periods: int,
    advance: int,
    state: list[int],
    tally: list[float],
) -> None:
    for entry in body.entries:
        state[entry] += advance * periods
    for scalar, cycles in body.issue:
        state[scalar] += cycles * len(period) * periods
    for outcome in period:
        for column, spent in outcome.tally:
            tally[column] += spent * periods
