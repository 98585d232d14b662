"""Times one stage: every core's pipes, then the DDR and SRAM bandwidth that the cores share.

Each task draws its bytes evenly while it runs. Where the cores together ask more of a link than it
has, all of them slow down by the same factor for that stretch of time.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwmodel.chip import Chip
from hwmodel.core import TALLY_SIZE, Core, FastCore
from hwmodel.pricing import ACCESS_BYTES, PIPE_BYTES, PricedBody, Pricer, totals_table
from hwmodel.program import Stage
from hwmodel.reuse import Floats


class DdrTraffic(NamedTuple):
    """What of a stage's traffic reaches DDR, by wave."""

    access_shares: list[Floats]  # of each access's bytes
    mean_misses: list[float]  # of each read over the whole stage; 0 for a write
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
    ddr_read_bytes: float
    ddr_write_bytes: float

    def real_time(self, cycles: Floats) -> Floats:
        return np.interp(cycles, self.unshared, self.shared_us)


def time_stage(stage: Stage, chip: Chip, traffic: DdrTraffic, exact: bool) -> StageTiming:
    pricer = Pricer(chip, traffic.mean_misses)
    bodies = [pricer.price(body) for body in stage.bodies]
    table = totals_table(bodies)
    columns, weights = _distinct_cores(stage, exact)
    core = Core(chip, stage.flags) if exact else FastCore(chip, stage.flags)
    durations, tally = [], np.zeros(TALLY_SIZE)
    for tasks, weight in zip(columns.tolist(), weights, strict=True):
        cycles, core_tally = core.run(bodies, tasks)
        durations.append(cycles)
        tally += core_tally * weight

    # Rows are distinct cores and columns are waves, from here on.
    reads, writes = np.zeros(columns.shape), np.zeros(columns.shape)
    for number, (access, share) in enumerate(
        zip(stage.accesses, traffic.access_shares, strict=True)
    ):
        (writes if access.is_write else reads)[:] += table[columns, ACCESS_BYTES + number] * share
    link = table[:, PIPE_BYTES:ACCESS_BYTES].sum(axis=1)[columns]
    writes += link / np.maximum(weights @ link, 1) * traffic.write_back
    ddr = chip.ddr
    ddr_us = (reads / ddr.read_efficiency + writes / ddr.write_efficiency) / ddr.bandwidth

    ends = _running_total(np.array(durations, np.float64) + 1e-6)
    unshared = np.union1d(ends[ends[:, -1].argmax()], ends[:, -1])
    ddr_us = _demand(unshared, ends, ddr_us * weights[:, None])
    sram_us = _demand(unshared, ends, link * weights[:, None] / chip.sram.bandwidth)
    lengths = np.maximum(np.diff(unshared) / chip.clock, np.maximum(ddr_us, sram_us))
    return StageTiming(
        stage,
        bodies,
        totals=np.bincount(stage.schedule.ravel(), minlength=len(bodies)) @ table,
        tally=tally,
        core_cycles=np.repeat(ends[:, -1], weights),
        unshared=unshared,
        shared_us=_running_total(lengths),
        ddr_us=ddr_us,
        sram_us=sram_us,
        ddr_read_bytes=float(weights @ reads.sum(axis=1)),
        ddr_write_bytes=float(weights @ writes.sum(axis=1)),
    )


def _distinct_cores(
    stage: Stage, exact: bool
) -> tuple[np.typing.NDArray[np.intp], np.typing.NDArray[np.intp]]:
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
