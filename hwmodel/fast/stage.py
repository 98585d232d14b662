"""Times one stage: every core's pipes, then its misses, then the bandwidth that the cores share.

The pipes are simulated as if every read hit the SRAM. Reads that wait for DDR then lengthen the
load pipe, wave by wave, and where the cores together ask much of a link all of them slow down.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hwmodel.fast.core import FastCore
from hwmodel.fast.pricing import MISS_CYCLES, PIPE_BYTES, SCALARS, PricedBody, Pricer
from hwmodel.fast.traffic import DdrTraffic
from hwmodel.program.addresses import Floats
from hwmodel.program.costs import queued_time
from hwmodel.program.instructions import Pipe, Stage
from hwmodel.program.lanes import PIPES
from hwmodel.program.timing import COLUMNS, MEMORY_STALLS, WORKING, StageProfile
from hwmodel.spec.chip import Chip

Indices = NDArray[np.intp]
_LOAD_PIPES = [Pipe.MTE2, Pipe.VECTOR_MTE2]


@dataclass
class StageTiming:
    """The slowest core's tasks cut the stage into intervals, as in the last five fields."""

    stage: Stage
    pricer: Pricer
    bodies: list[PricedBody]
    tally: Floats  # Core's tally over all cores
    core_cycles: Floats  # when each core would finish with memory to itself
    ddr_read_bytes: float
    ddr_write_bytes: float
    unshared: Floats  # boundaries of the intervals, in such cycles
    shared_us: Floats  # the same boundaries, in real time
    ddr_us: Floats  # how long each keeps DDR busy
    sram_us: Floats
    miss_us: Floats  # how much longer each is for its misses, before any sharing

    def real_time(self, cycles: Floats) -> Floats:
        return np.interp(cycles, self.unshared, self.shared_us)

    @cached_property
    def totals(self) -> Floats:
        """PricedBody.totals over all tasks."""
        tasks = np.bincount(self.stage.schedule.ravel(), minlength=len(self.bodies))
        return np.asarray(tasks @ np.array([body.totals for body in self.bodies]))

    @cached_property
    def memory_pipe(self) -> Pipe:
        """The pipe that feels the waits for memory: the busier that loads, unless loads are few."""
        moved = self.totals[PIPE_BYTES:MISS_CYCLES]
        loading = max(_LOAD_PIPES, key=moved.__getitem__)
        return loading if 4 * moved[loading] >= moved.max() else Pipe(int(moved.argmax()))

    @cached_property
    def delays_us(self) -> Floats:
        """How much longer each interval is for each of MEMORY_STALLS."""
        sharing = np.diff(self.shared_us) - np.diff(self.unshared) / self.pricer.chip.clock
        sharing -= self.miss_us
        on_ddr = self.ddr_us >= self.sram_us
        return np.array([self.miss_us, sharing * on_ddr, sharing * ~on_ddr])

    def profile(self) -> StageProfile:
        clock, lanes = self.pricer.chip.clock, self.pricer.lanes.count
        core_us = self.real_time(self.core_cycles)
        pipe_us = self.tally.reshape(PIPES, COLUMNS) / clock
        pipe_us[Pipe.VECTOR_SCALAR :] /= lanes
        pipe_us[list(SCALARS), WORKING] = self.totals[list(SCALARS)] / clock
        # The memory pipe waits out the delays, and the other pipes wait for it.
        delayed = core_us.sum() - self.core_cycles.sum() / clock
        delays = self.delays_us.sum(axis=1)
        if delays.sum() > 0:
            for pipe in Pipe:
                if pipe is self.memory_pipe:
                    pipe_us[pipe, MEMORY_STALLS] += delayed * delays / delays.sum()
                elif pipe not in SCALARS and pipe_us[pipe, WORKING]:
                    pipe_us[pipe, self.memory_pipe] += delayed
        ddr_us, sram_us = float(self.ddr_us.sum()), float(self.sram_us.sum())
        return StageProfile(self.stage, core_us, pipe_us, ddr_us, sram_us)


def time_stage(stage: Stage, chip: Chip, traffic: DdrTraffic) -> StageTiming:
    is_read = np.array([not access.is_write for access in stage.accesses], np.float64)
    fetched, awaited = np.array([traffic.fetched, traffic.awaited]) * is_read[:, None]
    # The pipes run with the misses that every wave has, and with the mean delay of the data.
    least = fetched.min(axis=1, where=traffic.weights > 0, initial=1.0) * is_read
    means = (np.array([awaited - fetched, awaited]) * traffic.weights).sum(axis=2)
    pricer = Pricer(stage, chip, np.array([least, *means]).T.tolist())
    bodies = [pricer.price(body) for body in stage.bodies]
    table = np.array([body.totals for body in bodies])
    columns, kinds = distinct_cores(stage)
    weights, core = np.bincount(kinds), FastCore(pricer)
    runs = [core.run(bodies, tasks) for tasks in columns.tolist()]
    # Rows are distinct cores and columns are waves, from here on.
    ends = _running_total(np.array([run.durations for run in runs], np.float64) + 1e-6)
    last = int(ends[:, -1].argmax())
    demands = _link_bytes(table[columns], columns, weights, is_read, traffic) * weights[:, None]
    further = np.maximum(fetched.T - least, 0)
    busy, loading, missing = _load_pipe(table[columns[last]], further, pricer.access_pipes)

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
    idle = np.maximum(np.diff(unshared) - busy, 0)
    link_us = np.maximum(ddr_us, sram_us)
    lengths = _shared(
        alone / chip.clock, link_us, (loading + missing) / chip.clock, idle / chip.clock, chip
    )
    return StageTiming(
        stage,
        pricer,
        bodies,
        tally=weights @ np.array([run.tally for run in runs]),
        core_cycles=ends[kinds, -1],
        ddr_read_bytes=float(demands[0].sum()),
        ddr_write_bytes=float(demands[1].sum()),
        unshared=unshared,
        shared_us=_running_total(lengths),
        ddr_us=ddr_us,
        sram_us=sram_us,
        miss_us=(alone - np.diff(unshared)) / chip.clock,
    )


def _link_bytes(
    tasks: Floats, columns: Indices, weights: Indices, is_read: Floats, traffic: DdrTraffic
) -> Floats:
    """Each task's bytes from DDR, to DDR, from the SRAM and to the SRAM."""
    fetched = traffic.body_bytes[columns] * traffic.fetched.T
    moved = tasks[..., PIPE_BYTES:MISS_CYCLES]
    loaded, link = moved[..., _LOAD_PIPES].sum(axis=-1), moved.sum(axis=-1)
    evicted = link / np.maximum(weights @ link, 1) * traffic.write_back
    return np.array([fetched @ is_read, fetched @ (1 - is_read) + evicted, loaded, link - loaded])


def _load_pipe(
    tasks: Floats, shares: Floats, access_pipes: list[Pipe]
) -> tuple[Floats, Floats, Floats]:
    """For each task of one core: cycles of its busiest pipe, its loads, and further misses."""
    occupancy = tasks[:, :PIPE_BYTES]
    misses = tasks[:, MISS_CYCLES:] * shares
    by_pipe = [(occupancy[:, p], misses @ np.equal(access_pipes, p)) for p in _LOAD_PIPES]
    loading, missing = max(by_pipe, key=lambda pipe: (pipe[1].sum(), pipe[0].sum()))
    return occupancy.max(axis=1), loading, missing


def _with_misses(cycles: Floats, busy: Floats, loading: Floats, missing: Floats) -> Floats:
    """Misses hide behind the busiest pipe as far as the loads themselves did."""
    busy, loading = np.minimum(busy, cycles), np.minimum(loading, cycles)
    idle = cycles - busy
    exposed = np.minimum(idle / np.maximum(loading, 1e-9), 1.0)
    return idle + np.maximum(busy + exposed * missing, loading + missing)


def _shared(alone: Floats, link: Floats, loading: Floats, idle: Floats, chip: Chip) -> Floats:
    """The time T of an interval in which the cores ask `link` of DDR or L2, by Newton's method.

    T = max(alone, queued_time(link, pace)), where pace = loading / (T - idle)
    """
    time = np.maximum(alone, link)
    for _ in range(3):
        in_flight = np.maximum(time - idle, 1e-9)
        served = queued_time(link, np.minimum(loading / in_flight, 1.0), chip)
        time = time + np.maximum(served - time, 0) / (1 + 2 * (served - link) / in_flight)
    return time


def distinct_cores(stage: Stage) -> tuple[Indices, Indices]:
    """The different lists of tasks that cores have, and which of them each core has."""
    columns = np.ascontiguousarray(stage.schedule.T)
    firsts: dict[bytes, int] = {}
    first = [firsts.setdefault(tasks.tobytes(), core) for core, tasks in enumerate(columns)]
    distinct = list(firsts.values())
    return columns[distinct], np.searchsorted(distinct, first)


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
