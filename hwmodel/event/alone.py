"""Runs one kernel on a chip of its own, for studies that time launches without a device."""

from collections.abc import Sequence

import numpy as np
import simpy

from hwmodel.event.kernel import MOST_KEPT, EventTiming
from hwmodel.event.l2 import SectorCache
from hwmodel.event.memory import GlobalMemory
from hwmodel.program.addresses import Range
from hwmodel.program.timing import PINNED, CacheState, LoadedProgram

# L2 is filled in this many turns, so that clean and dirty lines, and the operands, alternate.
_TURNS = 256
_ALIGNMENT = 512


def run_alone(
    source: LoadedProgram, state: CacheState, touched: Sequence[tuple[int, int, float]]
) -> EventTiming:
    """`touched` has, for each operand, the bounds and the number of the bytes that are used."""
    env, sector = simpy.Environment(), source.chip.sram.sector
    memory = GlobalMemory(env, source.chip)
    memory.l2.capacity = state.size // sector
    memory.kept = MOST_KEPT  # studies remember thousands of timings, and draw none
    ranges: list[Range] = []
    end, found, total = 0, [], 0.0
    for number, (low, high, size) in enumerate(touched):
        if state.home(number) != number:
            ranges.append(ranges[state.home(number)])
            continue
        share, span = state.resident[number], max(source.program.operands[number].size, high)
        ranges.append(Range(end, end + span, share == PINNED))
        if share != PINNED:
            found.append(((end + low) // sector, int((high - low) * share) // sector))
            total += size
        end += span + -span % _ALIGNMENT
    if state.write_back:
        held = sum(count for _, count in found)
        others = max(memory.l2.capacity - held, 1)
        evicted = min(max(total / sector - held, 1), others)
        dirty = min(state.write_back * total / sector / evicted, 1.0)
        _fill(memory.l2, [(end // sector + 1, others)], dirty)
    _fill(memory.l2, found, 0.0)
    timing = EventTiming(source, state)
    env.run(env.process(timing.run(memory, ranges)))
    return timing


def _fill(cache: SectorCache, runs: list[tuple[int, int]], dirty: float) -> None:
    """Touches each run of sectors, given by its first and their number, from its end backwards.

    What a kernel reads first is then the last to be evicted. A share of the turns write.
    """
    for turn in reversed(range(_TURNS)):
        for first, count in runs:
            low, high = count * turn // _TURNS, count * (turn + 1) // _TURNS
            if low < high:
                writes = int(dirty * (turn + 1)) > int(dirty * turn)
                cache.touch((first + low, first + high, np.arange(high - low), False), writes)
