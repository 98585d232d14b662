"""A lower bound on a cube kernel's time from counts of its instructions, without simulating it."""

from collections import Counter
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from hwmodel.program.instructions import MatrixProduct, Pipe, Transfer, route_pipe
from hwmodel.program.prices import prices_on
from hwmodel.spec.chip import Chip


class Tasks(NamedTuple):
    """Equal tasks, with some of the work that each of them does and how often."""

    number: int
    work: Sequence[tuple[Transfer | MatrixProduct, int]]


def least_time_us(chip: Chip, kinds: Sequence[Tasks], cores: int) -> float:
    """However the tasks are dealt, the busiest pipe of the busiest core takes this long."""
    loads = [_cycles_by_pipe(chip, kind) for kind in kinds]
    cycles = 0.0
    for pipe in {pipe for load in loads for pipe in load}:
        ranked = sorted((load[pipe], kind.number) for load, kind in zip(loads, kinds, strict=True))
        cycles = max(cycles, sum(each * number for each, number in ranked) / cores)
        # Some core gets its share of the tasks that take at least so long.
        at_least = 0
        for each, number in reversed(ranked):
            at_least += number
            cycles = max(cycles, ceil(at_least / cores) * each)
    started = min(cores, sum(kind.number for kind in kinds))
    launch = min(chip.launch.cube, chip.launch.mixed) + chip.launch.per_cube_core * started
    loaded = sum(kind.number * _loaded_bytes(kind) for kind in kinds)
    return launch + max(cycles / chip.clock, loaded / chip.sram.bandwidth)


def _loaded_bytes(kind: Tasks) -> int:
    return sum(
        work.bursts * work.burst_bytes * times
        for work, times in kind.work
        if isinstance(work, Transfer) and work.route == "gm_to_l1"
    )


def _cycles_by_pipe(chip: Chip, kind: Tasks) -> Counter[Pipe]:
    cycles, cost_of = Counter[Pipe](), prices_on(chip)
    for work, times in kind.work:
        pipe = route_pipe(chip, work.route) if isinstance(work, Transfer) else Pipe.CUBE
        cycles[pipe] += cost_of(work).occupancy * times
    return cycles
