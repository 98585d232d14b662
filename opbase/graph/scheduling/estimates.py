"""Rough times of launches. They propose schedules, and weigh a fused kernel against its parts."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from hwmodel.fast.l2 import L2
from hwmodel.program.addresses import Range
from hwmodel.program.timing import CacheState
from opbase.runtime.launch.compiler import Compiled, SteeringData
from opbase.runtime.launch.launch import Launch


class Estimate(NamedTuple):
    duration_us: float  # alone on the chip, with nothing in L2
    busy_us: tuple[tuple[int, float], ...]  # how long it needs the whole of each resource


CUBE_CORES, VECTOR_CORES, DDR = RESOURCES = range(3)
_BUFFER_SPACING = 1 << 48


@lru_cache(maxsize=2048)
def estimate_of(compiled: Compiled, data: SteeringData = ()) -> Estimate:
    timed = compiled.timed_for(data)
    chip = timed.chip
    timing = timed.estimate(CacheState((0.0,) * len(timed.uses), 0.0, chip.sram.size))
    duration = chip.launch.gap + timing.duration_us
    cube, vector = timed.cube_cores / chip.cores, timed.vector_cores / chip.vector_cores
    if not chip.is_split:
        cube, vector = max(cube, vector), 0.0
    busy = {
        CUBE_CORES: cube * duration,
        VECTOR_CORES: vector * duration,
        DDR: timing.ddr_us,
    }
    return Estimate(duration, tuple((resource, time) for resource, time in busy.items() if time))


def sequence_us(launches: Iterable[Launch]) -> float:
    """One after another, through L2: the mean of a first round, which starts cold, and a second."""
    buffers: dict[object, int] = {}
    steps = []
    for launch in launches:
        tensors = (*launch.inputs, *launch.outputs)
        starts = [buffers.setdefault(t.buffer, len(buffers)) * _BUFFER_SPACING for t in tensors]
        scratch = [-(n + 1) * _BUFFER_SPACING for n in range(len(launch.compiled.scratch))]
        offsets = [start + t.offset for start, t in zip(starts, tensors, strict=True)]
        steps.append((launch.compiled, (*offsets, *scratch)))
    return _two_rounds_us(tuple(steps)) / 2


@lru_cache(maxsize=2048)
def _two_rounds_us(steps: tuple[tuple[Compiled, tuple[int, ...]], ...]) -> float:
    chip = steps[0][0].timed.chip
    cache, total = L2(chip.sram.size), 0.0
    for compiled, starts in steps * 2:
        layouts = zip(starts, (*compiled.inputs, *compiled.outputs, *compiled.scratch), strict=True)
        ranges = [Range(start, start + layout.span_bytes) for start, layout in layouts]
        timing = compiled.timed.estimate(cache.launch(ranges, compiled.timed.uses))
        total += chip.launch.gap + timing.duration_us
    return total
