"""Times one stage: every core's pipes, then its misses, then the bandwidth that the cores share.

The pipes are simulated as if every read hit the SRAM. Reads that wait for DDR then lengthen the
load pipe, wave by wave, and where the cores together ask much of a link all of them slow down.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwmodel.fast.core import Core, FastCore
from hwmodel.fast.pricing import (
    ACCESS_BYTES,
    OCCUPANCY,
    PIPE_BYTES,
    PricedBody,
    Pricer,
    totals_table,
)
from hwmodel.fast.reuse import Floats
from hwmodel.program.instructions import Pipe, Stage
from hwmodel.spec.chip import Chip

_LOAD_PIPES = [Pipe.MTE2, Pipe.VECTOR_MTE2]


class DdrTraffic(NamedTuple):
    """What of a stage's traffic reaches DDR, by wave."""

    fetched: Floats  # the share of each access's bytes
    awaited: Floats  # the same, with reads that wait for another core's fetch
    mean_awaited: list[float]  # of each access over the whole stage
    write_back: Floats  # bytes


@dataclass
class StageTiming:
    stage: Stage
    bodies: list[PricedBody]
    totals: Floats  # PricedBody.totals over all tasks
    tally: Floats  # Core's tally over all cores
    core_cycles: Floats  # when each core would finish with memory to itself
    unshared: Floats  # boundaries of the stretches, in such cycles
    shared_us: Floats  # the same boundaries, in real time
    ddr_us: Floats  # how long each stretch keeps DDR busy
    sram_us: Floats
    miss_us: Floats  # how much longer each is for its misses, before any sharing
    ddr_read_bytes: float
    ddr_write_bytes: float

    def real_time(self, cycles: Floats) -> Floats:
        return np.interp(cycles, self.unshared, self.shared_us)


def time_stage(stage: Stage, chip: Chip, traffic: DdrTraffic, exact: bool) -> StageTiming:
    pricer = Pricer(chip, traffic.mean_awaited)
    bodies = [pricer.price(body) for body in stage.bodies]
    table = totals_table(bodies)
    columns, weights = _distinct_cores(stage, exact)
    core = Core(chip, stage.flags) if exact else FastCore(chip, stage.flags)
    runs = [core.run(bodies, tasks) for tasks in columns.tolist()]
    # Rows are distinct cores and columns are waves, from here on.
    ends = _running_total(np.array([run.durations for run in runs], np.float64) + 1e-6)
    last = int(ends[:, -1].argmax())
    demands = _link_bytes(stage, table[columns], weights, traffic) * weights[:, None]
    busy, loading, missing = _load_pipe(table[columns[last]], traffic, pricer.access_pipes)

    # Tasks draw their bytes evenly until the last load ends. What follows cannot overlap it.
    length = ends[last, -1]
    drawing = ends * (1 - min(runs[last].drain / length, 1 - 1e-6) * bool(loading.any()))
    # Without return_index, np.unique imports numpy.ma, which takes longer than a small run.
    marks = np.concatenate([drawing[last], drawing[:, -1], [length]])
    unshared, _ = np.unique(marks, return_index=True)
    reads, writes, link_reads, link_writes = (_demand(unshared, drawing, d) for d in demands)
    ddr_us = chip.ddr.busy_bytes(reads, writes) / chip.ddr.bandwidth
    sram_us = np.maximum(link_reads, link_writes) / chip.sram.bandwidth
    busy, loading, missing = (
        _demand(unshared, drawing[last, None], cycles[None]) for cycles in (busy, loading, missing)
    )
    alone = _with_misses(np.diff(unshared), busy, loading, missing)
    duty = np.minimum((loading + missing) / alone, 1.0)
    lengths = _shared(alone / chip.clock, np.maximum(ddr_us, sram_us), duty, chip.ddr.queueing)
    return StageTiming(
        stage,
        bodies,
        totals=np.bincount(stage.schedule.ravel(), minlength=len(bodies)) @ table,
        tally=weights @ np.array([run.tally for run in runs]),
        core_cycles=np.repeat(ends[:, -1], weights),
        unshared=unshared,
        shared_us=_running_total(lengths),
        ddr_us=ddr_us,
        sram_us=sram_us,
        miss_us=(alone - np.diff(unshared)) / chip.clock,
        ddr_read_bytes=float(demands[0].sum()),
        ddr_write_bytes=float(demands[1].sum()),
    )


def _link_bytes(
    stage: Stage, tasks: Floats, weights: NDArray[np.intp], traffic: DdrTraffic
) -> Floats:
    """Each task's bytes from DDR, to DDR, from the SRAM and to the SRAM."""
    fetched = tasks[..., ACCESS_BYTES::2] * traffic.fetched.T
    is_write = np.array([access.is_write for access in stage.accesses], np.float64)
    moved = tasks[..., PIPE_BYTES:ACCESS_BYTES]
    loaded, link = moved[..., _LOAD_PIPES].sum(axis=-1), moved.sum(axis=-1)
    evicted = link / np.maximum(weights @ link, 1) * traffic.write_back
    return np.array([fetched @ (1 - is_write), fetched @ is_write + evicted, loaded, link - loaded])


def _load_pipe(
    tasks: Floats, traffic: DdrTraffic, access_pipes: list[int]
) -> tuple[Floats, Floats, Floats]:
    """For each task of one core: cycles of its busiest pipe, of its loads, and of their misses."""
    occupancy = tasks[:, OCCUPANCY:PIPE_BYTES]
    misses = tasks[:, ACCESS_BYTES + 1 :: 2] * traffic.awaited.T
    by_pipe = [(occupancy[:, p], misses @ np.equal(access_pipes, p)) for p in _LOAD_PIPES]
    loading, missing = max(by_pipe, key=lambda pipe: (pipe[1].sum(), pipe[0].sum()))
    return occupancy.max(axis=1), loading, missing


def _with_misses(cycles: Floats, busy: Floats, loading: Floats, missing: Floats) -> Floats:
    """Misses hide behind the busiest pipe as far as the loads themselves did."""
    busy, loading = np.minimum(busy, cycles), np.minimum(loading, cycles)
    idle = cycles - busy
    exposed = np.minimum(idle / np.maximum(loading, 1e-9), 1.0)
    return idle + np.maximum(busy + exposed * missing, loading + missing)


def _shared(alone: Floats, link: Floats, duty: Floats, queueing: float) -> Floats:
    """The longer of the two times, and more where they are close, because queues form.

    `duty` is the share of the time in which the cores are loading, and so feel the queue.
    """
    longer, shorter = np.maximum(alone, link), np.minimum(alone, link)
    return longer * (1 + queueing * duty * (shorter / longer) ** 2)


def _distinct_cores(stage: Stage, exact: bool) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The task list of each core that needs simulating, and how many cores it stands for."""
    columns = np.ascontiguousarray(stage.schedule.T)
    if exact:
        return columns, np.ones(len(columns), np.intp)
    alike = defaultdict(list)
    for core, tasks in enumerate(columns):
        alike[tasks.tobytes()].append(core)
    groups = alike.values()
    return columns[[cores[0] for cores in groups]], np.array([len(cores) for cores in groups])


def _running_total(values: Floats) -> Floats:
    totals = np.zeros((*values.shape[:-1], values.shape[-1] + 1))
    np.cumsum(values, axis=-1, out=totals[..., 1:])
    return totals


def _demand(boundaries: Floats, ends: Floats, amounts: Floats) -> Floats:
    """How much all cores draw between each boundary and the next."""
    drawn = np.zeros(len(boundaries))
    for times, totals in zip(ends, _running_total(amounts), strict=True):
        drawn += np.interp(boundaries, times, totals)
    return np.diff(drawn)
