"""Single instructions of a stage that the fast engine has timed, for timelines and hot lines.

The engine knows by how much memory delays each part of a stage. A core is walked twice: once
without those delays, and once with each copy on the memory pipe held until the delayed time of its
end. The waits of all other instructions then follow from their flags.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hwmodel.fast.core import TALLY_SIZE, Core, Tally
from hwmodel.fast.pricing import Fields, PricedInstruction
from hwmodel.fast.stage import StageTiming, distinct_cores
from hwmodel.program.addresses import Floats
from hwmodel.program.instructions import Instruction, Transfer
from hwmodel.program.lanes import CAUSES, PIPES, Stall
from hwmodel.program.timing import COLUMNS, MEMORY_STALLS, WORKING, PipeSpan


class _Walked(NamedTuple):
    priced: PricedInstruction
    released: int  # when its pipe could take the next
    end: int
    row: list[float]  # its own tally


class _Enough(Exception):
    pass


class _Walk(Core):
    """`holds` has, by an instruction's place in the walk, until when and why it holds its pipe."""

    def __init__(
        self, stage: StageTiming, core: int, limit: int, holds: dict[int, tuple[int, Stall]]
    ) -> None:
        super().__init__(stage.pricer)
        self.seen: list[_Walked] = []
        self._limit, self._holds, self._scratch = limit, holds, [0.0] * TALLY_SIZE
        with suppress(_Enough):
            self.run(stage.bodies, stage.stage.schedule[:, core].tolist())

    def _run_instructions(self, instructions: list[Fields], state: list[int], tally: Tally) -> None:
        for each in map(PricedInstruction._make, instructions):
            if len(self.seen) >= self._limit:
                raise _Enough
            columns = slice(each.row, each.row + COLUMNS)
            self._scratch[columns] = [0.0] * COLUMNS
            super()._run_instructions([each], state, self._scratch)
            row = self._scratch[columns]
            if each.pipe == each.scalar:
                row[WORKING] = each.issue + each.occupancy
            until, cause = self._holds.get(len(self.seen), (0, Stall.DDR))
            if (delay := until - state[each.pipe]) > 0:
                row[cause] += delay
                state[each.pipe] += delay
                state[each.drained] += delay
                for flag in each.signals:
                    state[flag] = max(state[flag], state[each.drained] - each.early)
            self.seen.append(_Walked(each, state[each.pipe], state[each.drained], row))


def _walk(stage: StageTiming, core: int, limit: int) -> list[_Walked]:
    undelayed = _Walk(stage, core, limit, {}).seen
    held = {
        place: released
        for place, (priced, released, _, _) in enumerate(undelayed)
        if priced.instruction.pipe is stage.memory_pipe
        and isinstance(priced.instruction.work, Transfer)
    }
    cycles = np.array(list(held.values()), np.float64)
    until = (stage.real_time(cycles) * stage.pricer.chip.clock).astype(np.int64).tolist()
    intervals = np.searchsorted(stage.unshared[1:-1], cycles)
    causes = [MEMORY_STALLS[n] for n in stage.delays_us.argmax(axis=0)[intervals]]
    return _Walk(
        stage, core, limit, dict(zip(held, zip(until, causes, strict=True), strict=True))
    ).seen


def timeline(
    stage: StageTiming, core: int, vector_core: int, limit: int, start_us: float
) -> list[PipeSpan]:
    clock, lanes = stage.pricer.chip.clock, stage.pricer.lanes.count
    spans = []
    # Instructions that only move flags are not shown, so they do not count towards the limit.
    runs = stage.stage.runs
    shown = sum(times for each, times in runs.items() if each.work is not None) / runs.total()
    for priced, _, end, row in _walk(stage, core, round(limit * lanes / max(shown, 0.01)) + 16):
        instruction, lane = priced.instruction, priced.pipe // PIPES
        elsewhere = instruction.pipe.on_vector_side and lane != vector_core % lanes
        if instruction.work is not None and not elsewhere:
            waits = tuple([(cause, row[cause] / clock) for cause in CAUSES if row[cause]])
            end_us = start_us + end / clock
            spans.append(PipeSpan(instruction, end_us - row[WORKING] / clock, end_us, waits))
    return spans[:limit]


def instruction_tallies(stage: StageTiming, limit: int) -> Iterator[tuple[Instruction, Floats]]:
    """Cycles over all cores, scaled up from a walk of `limit` instructions on the commonest ones.

    An instruction that the walk does not reach has its price, and no waits.
    """
    _, kinds = distinct_cores(stage.stage)
    rows = defaultdict[Instruction, list[list[float]]](list)
    for kind, _ in Counter(kinds).most_common():
        if limit > 0:
            seen = _walk(stage, kinds.index(kind), limit)
            limit -= len(seen)
            for each in seen:
                rows[each.priced.instruction].append(each.row)
    chip = stage.pricer.chip
    for instruction, times in stage.stage.runs.items():
        if instruction in rows:
            row = np.mean(rows[instruction], axis=0)
        else:
            row = np.zeros(COLUMNS)
            row[WORKING] = stage.pricer.cost_of(instruction.work).occupancy
        on_all_lanes = instruction.pipe.on_vector_side and instruction.vector_core is None
        yield instruction, row * times * (stage.stage.lanes(chip) if on_all_lanes else 1)
