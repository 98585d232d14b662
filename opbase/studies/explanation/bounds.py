"""What bounds one kernel, where its time goes, and how far it is from the roofline."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from hwmodel.fast.pricing import OCCUPANCY, PIPES, SCALARS
from hwmodel.fast.stage import StageTiming
from hwmodel.fast.timing import KernelTiming
from hwmodel.program.instructions import Body, MatrixProduct, Pipe, Repeat, VectorWork
from hwmodel.spec.chip import Chip

PIPE_NAMES = {
    Pipe.SCALAR: "scalar",
    Pipe.MTE2: "MTE2",
    Pipe.MTE1: "MTE1",
    Pipe.CUBE: "cube",
    Pipe.FIX: "FIX",
    Pipe.VECTOR_SCALAR: "vector scalar",
    Pipe.VECTOR_MTE2: "vector MTE2",
    Pipe.VECTOR: "vector",
    Pipe.MTE3: "MTE3",
}
WORKING = "working"
_SATURATED = 0.75
# The pipes that bring each unit its data, nearest first. A wait for one that is itself waiting
# for the next is blamed on the next.
_FED_BY = {
    Pipe.CUBE: (Pipe.MTE1, Pipe.MTE2, Pipe.MTE3, Pipe.VECTOR),
    Pipe.VECTOR: (Pipe.VECTOR_MTE2, Pipe.FIX, Pipe.CUBE),
}


class Roofline(NamedTuple):
    """A kernel against the chip's datasheet peaks."""

    unit: str  # the busier arithmetic unit, such as "cube float16"; empty if it only moves data
    operations: float  # on that unit
    peak: float  # of that unit, in operations a microsecond
    ddr_bytes: float
    least_us: float  # at the peaks of the arithmetic units, DDR and L2


@dataclass(frozen=True)
class KernelBounds:
    bound: str
    time_by_cause: dict[str, float]  # adds up to the kernel's duration
    roofline: Roofline


# Weak, since a timing holds its whole program and a sweep makes thousands.
_analysed = WeakKeyDictionary[KernelTiming, KernelBounds]()


def kernel_bounds(timing: KernelTiming) -> KernelBounds:
    """The analysis of a kernel that has the chip to itself."""
    if (bounds := _analysed.get(timing)) is None:
        bounds = _analysed[timing] = _analyse(timing)
    return bounds


def _analyse(timing: KernelTiming) -> KernelBounds:
    chip = timing.source.chip
    pipes = np.zeros(PIPES)  # of the core that finishes last
    for stage in timing.stages:
        pipes += _pipe_busy_us(stage, chip) * stage.core_cycles.max() / stage.core_cycles.mean()
    loading = max((Pipe.MTE2, Pipe.VECTOR_MTE2), key=pipes.__getitem__)
    pipes[loading] += sum(stage.miss_us.sum() for stage in timing.stages)
    busy = {
        "launch": timing.launch_us,
        **{PIPE_NAMES[pipe]: float(pipes[pipe]) for pipe in Pipe if pipes[pipe]},
        "DDR": float(sum(stage.ddr_us.sum() for stage in timing.stages)),
        "L2": float(sum(stage.sram_us.sum() for stage in timing.stages)),
    }
    causes = _time_by_cause(timing)
    bound = _bound(busy, causes, timing.duration_us - timing.launch_us)
    return KernelBounds(bound, causes, _roofline(timing))


def _bound(busy_us: dict[str, float], causes: dict[str, float], running_us: float) -> str:
    """What is nearly always busy, arithmetic first. Failing that, what is waited for longest."""
    busiest = max(busy_us, key=busy_us.__getitem__)
    if busiest == "launch":
        return "launch"
    saturated = [name for name, time in busy_us.items() if time >= _SATURATED * running_us]
    if saturated:
        arithmetic = [name for name in saturated if name in ("cube", "vector")]
        return max(arithmetic or saturated, key=busy_us.__getitem__)
    waits = {name: causes.get(f"waiting for {name}", 0.0) for name in busy_us}
    if sum(waits.values()) < (1 - _SATURATED) * running_us:
        return busiest
    # What is mostly idle is waited for only in bursts, such as a first wave of misses.
    return max((n for n in waits if 2 * busy_us[n] >= busy_us[busiest]), key=waits.__getitem__)


def _pipe_busy_us(stage: StageTiming, chip: Chip) -> np.typing.NDArray[np.float64]:
    """On the average core, before shared bandwidth slows it."""
    cycles = stage.tally[:PIPES].copy()
    for scalar in SCALARS:
        cycles[scalar] = stage.totals[OCCUPANCY + scalar]
    return cycles / (chip.clock * stage.stage.cores)


def _time_by_cause(timing: KernelTiming) -> dict[str, float]:
    """Follows the main pipe of the average core: its arithmetic unit, if it uses one."""
    chip = timing.source.chip
    causes = {WORKING: 0.0, "launch": timing.launch_us}
    misses = float(sum(stage.miss_us.sum() for stage in timing.stages))
    causes |= {"L2 misses": misses, "waiting for DDR": timing.ddr_wait_us - misses}
    causes |= {"waiting for L2": timing.sram_wait_us}
    causes |= {"barriers": chip.launch.barrier * max(len(timing.stages) - 1, 0)}
    for stage in timing.stages:
        for cause, time in _core_time(stage, chip).items():
            causes[cause] = causes.get(cause, 0.0) + time
    return {cause: float(time) for cause, time in causes.items() if time > 1e-4}


def _core_time(stage: StageTiming, chip: Chip) -> dict[str, float]:
    busy, cores = _pipe_busy_us(stage, chip), stage.stage.cores
    arithmetic = [pipe for pipe in (Pipe.CUBE, Pipe.VECTOR) if busy[pipe]]
    main = max(arithmetic or Pipe, key=busy.__getitem__)
    idle = stage.tally[PIPES:].reshape(PIPES, PIPES) / (chip.clock * cores)
    stalls = idle[main].copy()
    for pipe, feeder in pairwise(_FED_BY.get(main, ())):
        passed_on = min(stalls[pipe], idle[pipe, feeder])
        stalls[[pipe, feeder]] += (-passed_on, passed_on)
    mean, longest = stage.core_cycles.mean() / chip.clock, stage.core_cycles.max() / chip.clock
    return {
        WORKING: busy[main],
        **{f"waiting for {PIPE_NAMES[pipe]}": stalls[pipe] for pipe in Pipe},
        "last store": mean - busy[main] - stalls.sum(),
        "uneven cores": longest - mean,
    }


def _roofline(timing: KernelTiming) -> Roofline:
    chip = timing.source.chip
    work = Counter[tuple[str, float]]()
    counted: dict[Body, Counter[tuple[str, float]]] = {}
    for stage in timing.source.program.stages:
        lanes = max(chip.vector_cores_per_core, 1) if stage.kind == "mixed" else 1
        for body, tasks in zip(stage.bodies, np.bincount(stage.schedule.ravel()), strict=False):
            for (unit, peak), count in _operations(body, chip, counted).items():
                work[unit, peak] += count * int(tasks) * (1 if "cube" in unit else lanes)
    unit, peak = max(work, key=lambda key: work[key] / key[1], default=("", 1.0))
    ddr_bytes = timing.ddr_read_bytes + timing.ddr_write_bytes
    least_us = max(
        *(
            sum(count / rate for (name, rate), count in work.items() if name.startswith(side))
            for side in ("cube", "vector")
        ),
        ddr_bytes / chip.ddr.bandwidth,
        min(sum(use.size for use in timing.source.uses), timing.sram_bytes) / chip.sram.bandwidth,
    )
    return Roofline(unit, work[unit, peak], peak, ddr_bytes, float(least_us))


def _operations(
    body: Body, chip: Chip, counted: dict[Body, Counter[tuple[str, float]]]
) -> Counter[tuple[str, float]]:
    """Operations by the unit that does them and its peak."""
    if body in counted:
        return counted[body]
    total = counted[body] = Counter()
    for item in body.items:
        if isinstance(item, Repeat):
            for key, count in _operations(item.body, chip, counted).items():
                total[key] += count * item.times
        elif isinstance(work := getattr(item, "work", None), MatrixProduct):
            peak = chip.peak_flops(work.dtype) / 1e6
            total[f"cube {work.dtype}", peak] += 2 * work.m * work.n * work.k
        elif isinstance(work, VectorWork):
            lanes = chip.vector.width // work.itemsize
            peak = lanes * chip.vector_cores * chip.clock / (chip.vector.repeat.basic or 1)
            repeats = sum(count for _, count in work.passes)
            total[f"vector {8 * work.itemsize}-bit", peak] += lanes * repeats
    return total
