"""Rough costs of launches. They propose schedules; only a rehearsal accepts one."""

from functools import lru_cache
from typing import NamedTuple

from hwmodel.l2 import Warmth
from opbase.runtime.compiler import Compiled


class Cost(NamedTuple):
    duration_us: float  # alone on the chip, with nothing in L2
    busy_us: tuple[tuple[int, float], ...]  # how long it needs the whole of each resource


CUBE_CORES, VECTOR_CORES, DDR = RESOURCES = range(3)


@lru_cache(maxsize=2048)
def cost_of(compiled: Compiled) -> Cost:
    timed = compiled.timed
    chip = timed.chip
    timing = timed.timing(Warmth((0.0,) * len(timed.uses), 0.0, chip.sram.size))
    duration = chip.launch.gap + timing.duration_us
    cube, vector = timed.cube_cores / chip.cores, timed.vector_cores / chip.vector_cores
    if not chip.is_split:
        cube, vector = max(cube, vector), 0.0
    busy = {
        CUBE_CORES: cube * duration,
        VECTOR_CORES: vector * duration,
        DDR: sum(segment.duration_us * segment.ddr for segment in timing.segments),
    }
    return Cost(duration, tuple((resource, time) for resource, time in busy.items() if time))
