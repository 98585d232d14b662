"""One core: in-order pipes that advance by `max(ready, free) + cost`.

`Core` walks every instruction. `FastCore` gives the same times by remembering what a loop body
did from a given state, and by skipping whole periods once a loop's state repeats.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from hwmodel.fast.pricing import SHORT_LOOP, Fields, PricedBody, Pricer
from hwmodel.program.instructions import SLOT_FLAGS, Pipe
from hwmodel.program.lanes import PIPES, Stall
from hwmodel.program.timing import COLUMNS, WORKING

TALLY_SIZE = PIPES * COLUMNS
_CELLS = tuple(range(TALLY_SIZE))
_MISS = int(Stall.MISS)
_LAST_SLOT, _OTHER_SLOTS = slice(-SLOT_FLAGS, None), slice(-SLOT_FLAGS)

# States within this share of a body's duration count as one. Times never grow apart under
# max and plus, so this also bounds the error of each reuse.
_STATE_RESOLUTION = 1 / 512

# Cycles, flattened from a row for each pipe; without those that scalar units work.
Tally = list[float]


class Run(NamedTuple):
    durations: list[int]  # how far each task moved the core's finishing time
    drain: int  # cycles from the end of the last load to the end of all work


class Core:
    def __init__(self, pricer: Pricer) -> None:
        self._size, self._scalars = pricer.state_size, pricer.scalars
        self._lead = round(pricer.chip.scalar.queue_depth * pricer.chip.scalar.issue)
        self._loading = self._scalars + [
            pricer.drained(lane, pipe)
            for lane in range(pricer.lanes.count)
            for pipe in (Pipe.MTE2, Pipe.VECTOR_MTE2)
        ]
        self._tallies: list[Tally] = []
        self._counts: list[int] = []  # how often each of those has come about

    def run(self, bodies: Sequence[PricedBody], tasks: list[int], cores: int = 1) -> Run:
        """Runs the tasks from idle. They count in the tally for that many cores."""
        state, tally = [0] * self._size, [0.0] * TALLY_SIZE
        durations = [self._run_task(bodies[task], state, tally) for task in tasks]
        self._tallies.append(tally)
        self._counts.append(cores)
        return Run(durations, self._drain(state))

    def tally(self) -> Tally:
        """Over all runs so far."""
        total = [0.0] * TALLY_SIZE
        for tally, count in zip(self._tallies, self._counts, strict=True):
            for cell in compress(_CELLS, tally):
                total[cell] += tally[cell] * count
        return total

    def _drain(self, state: list[int]) -> int:
        return max(state) - max(map(state.__getitem__, self._loading))

    def _run_task(self, body: PricedBody, state: list[int], tally: Tally) -> int:
        before = max(state)
        self._run_body(body, state, tally)
        if body.pipes:
            # The queues are finite, so issue cannot stay far ahead of every pipe.
            earliest = min(map(state.__getitem__, body.pipes)) - self._lead
            for scalar in self._scalars:
                if state[scalar] < earliest:
                    state[scalar] = earliest
        return max(state) - before

    def _run_body(self, body: PricedBody, state: list[int], tally: Tally) -> None:
        for part in body.parts:
            if type(part) is list:
                self._run_instructions(part, state, tally)
            elif type(part) is slice:
                flags = state[part]
                state[part] = flags[_LAST_SLOT] + flags[_OTHER_SLOTS]
            elif type(part) is tuple:
                self._run_loop(part[0], part[1], state, tally)

    def _run_loop(self, body: PricedBody, times: int, state: list[int], tally: Tally) -> None:
        for _ in range(times):
            self._run_body(body, state, tally)

    def _run_instructions(self, instructions: list[Fields], state: list[int], tally: Tally) -> None:
        """start = max(issued, pipe free, flags raised); end = start + occupancy + latency"""
        for each in instructions:
            pipe, scalar, drained, row, waits, signals, issue, hold, latency, missed, early, _ = (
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
                held, late = missed
                waited = held + (late if late < (shown := end - idle_from - hold) else shown)
                if waited > 0:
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
        # Between tasks the core is an automaton, built as its states are met. A move has the state
        # that it reaches, the number of its tally, and its duration.
        self._states: list[list[int]] = [[0] * self._size]
        self._state_numbers: dict[tuple[int, ...], int] = {}
        self._moves: list[dict[int, tuple[int, int, int]]] = [{}]

    def run(self, bodies: Sequence[PricedBody], tasks: list[int], cores: int = 1) -> Run:
        moves, counts, state, durations = self._moves, self._counts, 0, []
        for task in tasks:
            state, tally, cycles = moves[state].get(task) or self._discover(state, task, bodies)
            counts[tally] += cores
            durations.append(cycles)
        return Run(durations, self._drain(self._states[state]))

    def drain_alone(self, bodies: Sequence[PricedBody], task: int) -> int:
        """The drain of one task on an idle core, where no earlier work is queued up."""
        return self.run(bodies, [task], cores=0).drain

    def _discover(
        self, number: int, task: int, bodies: Sequence[PricedBody]
    ) -> tuple[int, int, int]:
        state, tally = self._states[number].copy(), [0.0] * TALLY_SIZE
        duration = self._run_task(bodies[task], state, tally)
        # Nothing starts before it is issued, so earlier times are all alike.
        base = min(map(state.__getitem__, self._scalars))
        state = [time - base if time > base else 0 for time in state]
        quantum = _quantum(bodies[task])
        key = (quantum, *[time // quantum for time in state])
        reached = self._state_numbers.setdefault(key, len(self._states))
        if reached == len(self._states):
            self._states.append(state)
            self._moves.append({})
        move = self._moves[number][task] = reached, len(self._tallies), duration
        self._tallies.append(tally)
        self._counts.append(0)
        return move

    def _run_loop(self, body: PricedBody, times: int, state: list[int], tally: Tally) -> None:
        if body.length * times < SHORT_LOOP or not body.pipes:
            super()._run_loop(body, times, state, tally)
            return
        seen: dict[tuple[int, ...], tuple[int, int]] = {}
        outcomes: list[_Outcome] = []
        quantum = _quantum(body)
        while len(outcomes) < times:
            floor, key = _relative_state(body, state, quantum)
            if key in seen:
                first, earlier_floor = seen[key]
                period, advance = outcomes[first:], floor - earlier_floor
                periods = (times - len(outcomes)) // len(period)
                # A scalar unit slower than the pipes would catch them up during the skip.
                issue = max([cycles for _, cycles in body.issue], default=0)
                if periods and advance >= (issue - quantum) * len(period):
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
        tally: Tally,
    ) -> _Outcome:
        outcome = self._outcomes.get((body, key))
        if outcome is None:
            own = [0.0] * TALLY_SIZE
            self._run_body(body, state, own)
            outcome = self._outcomes[body, key] = _Outcome(
                [state[entry] - floor for entry in body.entries],
                [(cell, own[cell]) for cell in compress(_CELLS, own)],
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


def _relative_state(
    body: PricedBody, state: list[int], quantum: int
) -> tuple[int, tuple[int, ...]]:
    """The time before which the body can start nothing, and all that can affect it after that."""
    floor = min(map(state.__getitem__, body.pipes))
    times = map(state.__getitem__, body.entries)
    key = [(time - floor) // quantum if time > floor else 0 for time in times]
    for scalar, cycles in body.issue:
        key.append(max(state[scalar] + cycles - floor, 0) // quantum)
    return floor, tuple(key)


def _skip(
    body: PricedBody,
    period: list[_Outcome],
    periods: int,
    advance: int,
    state: list[int],
    tally: Tally,
) -> None:
    for entry in body.entries:
        state[entry] += advance * periods
    for scalar, cycles in body.issue:
        state[scalar] += cycles * len(period) * periods
    for outcome in period:
        for column, spent in outcome.tally:
            tally[column] += spent * periods
