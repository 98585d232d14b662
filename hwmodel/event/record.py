"""Turns the times of a core's operations into work and waits, for tallies and timelines."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from hwmodel.event.core import Core
from hwmodel.event.decoder import InstructionStream, PlacedInstruction
from hwmodel.program.addresses import Floats
from hwmodel.program.lanes import CAUSES, Stall
from hwmodel.program.timing import COLUMNS, WORKING, PipeSpan


class CoreGroup:
    """Cores that ran the same operations. Arrays have a row for each core.

    Operations on one pipe overlap, so each is charged only for what it adds to its pipe's run:
    first its wait to start, then any wait for memory, and then its work.
    """

    def __init__(self, cores: Sequence[Core], placed: list[PlacedInstruction]) -> None:
        self._placed = placed
        self._started_us = [core.started_us for core in cores]
        stream = cores[0].stream
        self._numbers = np.array([each.placed.number for each in stream.operations], np.intp)
        self._before = _earlier_on_pipe(stream)
        self._starts = np.array([core.starts for core in cores])
        self._ends = np.array([core.ends for core in cores])
        self._causes = np.array([np.frombuffer(core.causes, np.uint8) for core in cores])
        self._memory_waits = np.array([core.memory_waits for core in cores])

    @property
    def size(self) -> int:
        return self._starts.size

    def tallies(self) -> Floats:
        """A row of microseconds for each placed instruction, over all these cores."""
        total = np.zeros(len(self._placed) * COLUMNS)
        step = max(1_000_000 // max(len(self._numbers), 1), 1)
        for first in range(0, len(self._starts), step):
            for columns, times in self._parts(slice(first, first + step)):
                cells = np.broadcast_to(self._numbers * COLUMNS + columns, times.shape)
                total += np.bincount(cells.ravel(), times.ravel(), len(total))
        return total.reshape(-1, COLUMNS)

    def timeline(self, row: int, lane: int, limit: int, origin_us: float) -> list[PipeSpan]:
        """One core's first operations that do work, on the cube core and on one vector core."""
        *waits, (_, working) = self._parts(slice(row, row + 1))
        shown = [
            each.instruction.work is not None
            and (each.lane == lane or not each.instruction.pipe.on_vector_side)
            for each in self._placed
        ]
        places = np.flatnonzero(np.take(shown, self._numbers))[:limit]
        ends = self._ends[row, places] + self._started_us[row] - origin_us
        gaps = [
            zip(columns[0, places].tolist(), times[0, places].tolist(), strict=True)
            for columns, times in waits
        ]
        columns = (self._numbers[places], ends - working[0, places], ends)
        return [
            PipeSpan(
                self._placed[number].instruction,
                start,
                end,
                tuple([(CAUSES[cause], time) for cause, time in gap if time > 1e-9]),
            )
            for number, start, end, *gap in zip(*[c.tolist() for c in columns], *gaps, strict=True)
        ]

    def _parts(self, rows: slice) -> list[tuple[np.typing.NDArray[np.integer], Floats]]:
        """Each operation's wait to start, its queueing, its misses and its work, with columns."""
        starts, ends = self._starts[rows], self._ends[rows]
        drained = np.where(self._before < 0, 0.0, ends[:, self._before])
        working = ends - np.maximum(starts, drained)
        copies = self._memory_waits[rows].reshape(len(starts), -1, 4)
        spread = np.zeros((3, *starts.shape))
        at = (np.arange(len(starts))[:, None], copies[..., 0].astype(np.intp))
        for field, values in enumerate(spread, 1):
            values[at] = copies[..., field]
        queued, queue, missed = spread
        beyond = np.maximum(working - self._occupancy, 0.0)
        queued = np.minimum(queued, beyond)
        missed = np.clip(missed, 0.0, beyond - queued)
        return [
            (self._causes[rows], np.maximum(starts - drained, 0.0)),
            (queue.astype(np.intp), queued),
            (np.full(starts.shape, Stall.MISS.value), missed),
            (np.full(starts.shape, WORKING), working - queued - missed),
        ]

    @cached_property
    def _occupancy(self) -> Floats:
        return np.take([each.occupancy for each in self._placed], self._numbers)


def _earlier_on_pipe(stream: InstructionStream) -> np.typing.NDArray[np.intp]:
    """The place of the operation before each on its pipe, or -1."""
    before = np.full(len(stream.operations), -1, np.intp)
    for places in map(np.asarray, stream.executed_by.values()):
        before[places[1:]] = places[:-1]
    return before
