"""Times one stage: every core's pipes, then its misses, then the bandwidth that the cores share.

The pipes are simulated with the misses that every wave has. Further misses then lengthen the load
pipe, wave by wave, and where the cores together ask much of DDR or L2 all of them slow down.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hwmodel.fast.bursts import quiet_loops, start_delays_us
from hwmodel.fast.core import FastCore, Tally
from hwmodel.fast.delays import Intervals, overtaken
from hwmodel.fast.pricing import MISS_CYCLES, PIPE_BYTES, SCALARS, PricedBody, Pricer
from hwmodel.fast.traffic import DdrTraffic
from hwmodel.program.addresses import Floats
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
    tally: Tally  # over all cores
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
        moved = self.totals[PIPE_BYTES:MISS_CYCLES].tolist()
        loading = max(_LOAD_PIPES, key=moved.__getitem__)
        return loading if 4 * moved[loading] >= max(moved) else Pipe(moved.index(max(moved)))

    @cached_property
    def delays_us(self) -> Floats:
        """How much longer each interval is for each of MEMORY_STALLS."""
        sharing = _lengths(self.shared_us) - _lengths(self.unshared) / self.pricer.chip.clock
        # An interval may also be shorter, where the slowest core overtakes: that is no wait.
        sharing = np.maximum(sharing - self.miss_us, 0.0)
        on_ddr = self.ddr_us >= self.sram_us
        return np.array([self.miss_us, sharing * on_ddr, sharing * ~on_ddr])

    def profile(self) -> StageProfile:
        clock, lanes = self.pricer.chip.clock, self.pricer.lanes.count
        core_us = self.real_time(self.core_cycles)
        pipe_us = np.array(self.tally).reshape(PIPES, COLUMNS) / clock
        pipe_us[Pipe.VECTOR_SCALAR :] /= lanes
        for scalar in SCALARS:
            pipe_us[scalar, WORKING] = self.totals[scalar] / clock
        # The memory pipe waits out the delays, and the other pipes wait for it.
        delayed = sum(core_us.tolist()) - sum(self.core_cycles.tolist()) / clock
        delays = self.delays_us.sum(axis=1).tolist()
        if (total := sum(delays)) > 0:
            memory_pipe = self.memory_pipe
            for pipe, working in enumerate(pipe_us[:, WORKING].tolist()):
                if working and pipe != memory_pipe and pipe not in SCALARS:
                    pipe_us[pipe, memory_pipe] += delayed
            for cause, delay in zip(MEMORY_STALLS, delays, strict=True):
                pipe_us[memory_pipe, cause] += delayed * delay / total
        ddr_us, sram_us = float(self.ddr_us.sum()), float(self.sram_us.sum())
        return StageProfile(self.stage, core_us, pipe_us, ddr_us, sram_us)


def time_stage(stage: Stage, chip: Chip, traffic: DdrTraffic) -> StageTiming:
    pricer = Pricer(stage, chip, traffic.miss_shares)
    bodies = [pricer.price(body) for body in stage.bodies]
    columns, kinds = distinct_cores(stage)
    weights, core, task_lists = np.bincount(kinds), FastCore(pricer), columns.tolist()
    runs = [core.run(bodies, *each) for each in zip(task_lists, weights.tolist(), strict=True)]
    # Rows are distinct cores and columns are waves, from here on.
    ends = _running_total(np.array([run.durations for run in runs], np.float64) + 1e-6)
    slowest = int(ends[:, -1].argmax())
    tasks = np.array([body.totals for body in bodies])[columns]
    demands = np.zeros((8, *columns.shape))
    demands[:4] = _link_bytes(tasks, columns, weights, traffic) * weights[:, None]
    demands[4:7, slowest] = _load_pipe(tasks[slowest], traffic, pricer.access_pipes)
    demands[7, slowest] = traffic.body_bytes[columns[slowest]] * traffic.led.T @ pricer.bank_cycles

    # A task draws its bytes evenly until its loads end, which is its drain before its own end.
    length, own = float(ends[slowest, -1]), [*filter(None, task_lists[slowest])] or [0]
    drain = min(runs[slowest].drain, core.drain_alone(bodies, own[-1]), length)
    drawing = np.maximum(ends - drain * bool(demands[2].any()), ends * 1e-3)
    unshared = np.array(sorted({*drawing[slowest].tolist(), *drawing[:, -1].tolist(), length}))
    drawn = _by_interval(unshared, drawing, demands)
    reads, writes, link_reads, link_writes = drawn[:4]
    ddr_us = chip.ddr.busy_bytes(reads, writes) / chip.ddr.bandwidth
    sram_us = np.maximum(link_reads, link_writes) / chip.sram.bandwidth
    priced_us = _lengths(unshared) / chip.clock
    busy, loading, missing, bank_waits = drawn[4:] / chip.clock
    busy, loading = np.minimum(busy, priced_us), np.minimum(loading, priced_us)
    intervals = Intervals(priced_us, busy, loading, missing)
    alone, link_us = intervals.alone, np.maximum(ddr_us, sram_us)
    lengths = intervals.sharing(link_us, chip)
    if bank_waits.any():
        lengths = np.maximum(lengths, intervals.under_load(bank_waits * ddr_us))

    first_task, miss_us = stage.bodies[own[0]], alone - priced_us
    if bodies[own[0]].has_loops and (ddr_us > alone / 2).any():
        quiet = quiet_loops(first_task, pricer, traffic.passes)
        if quiet.cycles:
            share = min(quiet.cycles / max(runs[slowest].durations[0], 1), 1.0)
            in_turns = intervals.with_quiet_loops(quiet, share, ddr_us, sram_us, chip)
            lengths = np.maximum(lengths, in_turns)
    if len(columns) > 1:
        rates = demands[2].sum(axis=1) / weights / ends[:, -1]
        lengths = overtaken(lengths, alone, link_us, unshared, rates / (rates.max() or 1), drawing)
    # No core makes up for a late start: T ≥ its delay + its time alone
    last_of_kind = dict(zip(kinds, range(1, stage.cores + 1), strict=True))
    ranks = [last_of_kind[kind] for kind in range(len(columns))]
    delays = start_delays_us(first_task, pricer, traffic.first_wave, stage.cores, ranks)
    latest = (ends[:, -1] / chip.clock + delays).max() + miss_us.sum()
    lengths[0] += max(latest - lengths.sum(), 0.0)
    ddr_read_bytes, ddr_write_bytes = drawn[:2].sum(axis=1).tolist()
    return StageTiming(
        stage,
        pricer,
        bodies,
        tally=core.tally(),
        core_cycles=ends[:, -1].take(kinds),
        ddr_read_bytes=ddr_read_bytes,
        ddr_write_bytes=ddr_write_bytes,
        unshared=unshared,
        shared_us=_running_total(lengths),
        ddr_us=ddr_us,
        sram_us=sram_us,
        miss_us=miss_us,
    )


def _link_bytes(tasks: Floats, columns: Indices, weights: Indices, traffic: DdrTraffic) -> Floats:
    """Each task's bytes from DDR, to DDR, from L2 and to L2. Write-backs go by all its bytes."""
    body_bytes, moved = traffic.body_bytes[columns], tasks[..., PIPE_BYTES:MISS_CYCLES]
    loaded = moved[..., Pipe.MTE2] + moved[..., Pipe.VECTOR_MTE2]
    link = moved.sum(axis=-1)
    written = (
        link / np.maximum(weights @ link, 1) * traffic.write_back + body_bytes @ traffic.bypassed
    )
    return np.array([(body_bytes * traffic.fetched.T).sum(axis=-1), written, loaded, link - loaded])


def _load_pipe(
    tasks: Floats, traffic: DdrTraffic, access_pipes: list[Pipe]
) -> tuple[Floats, Floats, Floats]:
    """For each task of one core: cycles of its busiest pipe, its loads, and further misses."""
    misses = tasks[:, MISS_CYCLES:] * traffic.further.T
    pipes = [pipe for pipe in _LOAD_PIPES if pipe in access_pipes] or _LOAD_PIPES
    by_pipe = [(tasks[:, pipe], misses @ [own is pipe for own in access_pipes]) for pipe in pipes]
    if len(by_pipe) > 1:
        by_pipe.sort(key=lambda pipe: (pipe[1].sum(), pipe[0].sum()))
    return tasks[:, :PIPE_BYTES].max(axis=1), *by_pipe[-1]


def distinct_cores(stage: Stage) -> tuple[Indices, list[int]]:
    """The different lists of tasks that cores have, and which of them each core has."""
    tasks, numbers = stage.schedule.T.astype(np.intp, copy=False).tobytes(), dict[bytes, int]()
    size = len(tasks) // stage.cores
    kinds = [
        numbers.setdefault(tasks[n : n + size], len(numbers)) for n in range(0, len(tasks), size)
    ]
    return np.frombuffer(b"".join(numbers), np.intp).reshape(len(numbers), -1), kinds


def _lengths(boundaries: Floats) -> Floats:
    return boundaries[1:] - boundaries[:-1]


def _running_total(values: Floats) -> Floats:
    totals = np.zeros((*values.shape[:-1], values.shape[-1] + 1))
    values.cumsum(axis=-1, out=totals[..., 1:])
    return totals


def _by_interval(boundaries: Floats, ends: Floats, amounts: Floats) -> Floats:
    """What all cores draw between each boundary and the next, if each task draws evenly."""
    cores, waves = np.arange(len(ends))[:, None], np.arange(ends.shape[1])
    reached = np.array([np.interp(boundaries, times, waves) for times in ends])
    wave = np.minimum(reached.astype(np.intp), len(waves) - 2)
    drawn = _running_total(amounts)[:, cores, wave] + amounts[:, cores, wave] * (reached - wave)
    total: Floats = drawn.sum(axis=1)
    return np.maximum(total[:, 1:] - total[:, :-1], 0.0)
