"""What bounds one kernel, where its time goes, and how far it is from the roofline."""

from __future__ import annotations

from collections import Counter
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary, proxy

import numpy as np

from hwmodel.program.instructions import MatrixProduct, Pipe, VectorWork
from hwmodel.program.lanes import CAUSES, PIPES, Cause, Stall
from hwmodel.program.timing import MEMORY_STALLS, KernelTiming, StageProfile
from hwmodel.program.timing import WORKING as WORKING_COLUMN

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
CAUSE_NAMES: dict[Cause, str] = {
    **{pipe: f"waiting for {name}" for pipe, name in PIPE_NAMES.items()},
    Stall.HANDOVER: "waiting for a cube-vector hand-over",
    Stall.MISS: "L2 misses",
    Stall.DDR: "waiting for DDR",
    Stall.L2: "waiting for L2",
}
WORKING = "working"
_SATURATED = 0.75
# The pipes that bring each unit its data, nearest first. A wait for one that is itself waiting
# for the next is blamed on the next.
_FED_BY = {
    Pipe.CUBE: (Pipe.MTE1, Pipe.MTE2, Pipe.MTE3, Pipe.VECTOR),
    Pipe.VECTOR: (Pipe.VECTOR_MTE2, Pipe.FIX, Pipe.CUBE),
}
_GLOBAL_COPIERS = (Pipe.MTE2, Pipe.VECTOR_MTE2, Pipe.MTE3, Pipe.FIX)


class Roofline(NamedTuple):
    """A kernel against the chip's datasheet peaks."""

    unit: str  # the busier arithmetic unit, such as "cube float16"; empty if it only moves data
    operations: float  # on that unit
    peak: float  # of that unit, in operations a microsecond
    ddr_bytes: float
    least_us: float  # at the peaks of the arithmetic units, DDR and L2


class KernelBounds:
    """Each part is worked out when it is first asked for."""

    def __init__(self, timing: KernelTiming) -> None:
        self._timing: KernelTiming = proxy(timing)

    @cached_property
    def time_by_cause(self) -> dict[str, float]:
        """It adds up to the kernel's duration."""
        return _time_by_cause(self._timing)

    @cached_property
    def roofline(self) -> Roofline:
        return _roofline(self._timing)

    @cached_property
    def bound(self) -> str:
        """What is nearly always busy, arithmetic first. Failing that, what is waited for most."""
        timing = self._timing
        busy_us, running_us = _busy_us(timing), timing.duration_us - timing.launch_us
        if max(busy_us, key=busy_us.__getitem__) == "launch":
            return "launch"
        saturated = [name for name, time in busy_us.items() if time >= _SATURATED * running_us]
        if saturated:
            arithmetic = [name for name in saturated if name in ("cube", "vector")]
            return max(arithmetic or saturated, key=busy_us.__getitem__)
        return _most_awaited(busy_us, self.time_by_cause, running_us)


# Weak, since a timing holds its whole program and a sweep makes thousands.
_analysed = WeakKeyDictionary[KernelTiming, KernelBounds]()


def kernel_bounds(timing: KernelTiming) -> KernelBounds:
    """The analysis of a kernel that has the chip to itself."""
    if (bounds := _analysed.get(timing)) is None:
        bounds = _analysed[timing] = KernelBounds(timing)
    return bounds


def _busy_us(timing: KernelTiming) -> dict[str, float]:
    pipes = np.zeros(PIPES)  # of the core that finishes last
    for stage in timing.stages:
        core_us = stage.core_us.tolist()
        own = stage.pipe_us[:, WORKING_COLUMN] + stage.pipe_us[:, Stall.MISS]
        pipes += own * max(core_us) / max(sum(core_us), 1e-9)
    return {
        "launch": timing.launch_us,
        **{PIPE_NAMES[Pipe(pipe)]: time for pipe, time in enumerate(pipes.tolist()) if time},
        "DDR": timing.ddr_us,
        "L2": sum(stage.sram_us for stage in timing.stages),
    }


def _most_awaited(busy_us: dict[str, float], causes: dict[str, float], running_us: float) -> str:
    busiest = max(busy_us, key=busy_us.__getitem__)
    waits = {name: causes.get(f"waiting for {name}", 0.0) for name in busy_us}
    if "cube" in waits and "vector" in waits:
        # The busier unit waits for its hand-overs from the other.
        other = min("cube", "vector", key=busy_us.__getitem__)
        waits[other] += causes.get(CAUSE_NAMES[Stall.HANDOVER], 0.0)
    if sum(waits.values()) < (1 - _SATURATED) * running_us:
        return busiest
    # What is mostly idle is waited for only in bursts, such as a first wave of misses.
    return max((n for n in waits if 2 * busy_us[n] >= busy_us[busiest]), key=waits.__getitem__)


def _time_by_cause(timing: KernelTiming) -> dict[str, float]:
    """Follows the main pipe of the average core: its arithmetic unit, if it uses one."""
    barriers = timing.source.chip.launch.barrier * max(len(timing.stages) - 1, 0)
    causes = {WORKING: 0.0, "launch": timing.launch_us, "barriers": barriers}
    for stage in timing.stages:
        for cause, time in _core_time(stage).items():
            causes[cause] = causes.get(cause, 0.0) + time
    return {cause: float(time) for cause, time in causes.items() if time > 1e-4}


def _core_time(stage: StageProfile) -> dict[str, float]:
    tally = stage.pipe_us / stage.stage.cores
    busy, idle = tally[:, WORKING_COLUMN], tally[:, :WORKING_COLUMN]
    arithmetic = [pipe for pipe in (Pipe.CUBE, Pipe.VECTOR) if busy[pipe]]
    main = max(arithmetic or Pipe, key=busy.__getitem__)
    stalls = idle[main].copy()

    def pass_on(pipe: Pipe, causes: list[Cause]) -> None:
        """Blames the main pipe's waits for `pipe` on what that pipe itself waited for."""
        if (waited := idle[pipe, causes].sum()) > 0:
            passed = min(stalls[pipe], waited)
            stalls[pipe] -= passed
            stalls[causes] += passed * idle[pipe, causes] / waited

    for pipe, feeder in pairwise(_FED_BY.get(main, ())):
        pass_on(pipe, [feeder])
    for pipe in _GLOBAL_COPIERS:
        pass_on(pipe, [*MEMORY_STALLS, Stall.HANDOVER])
    mean = stage.core_us.mean()
    return {
        WORKING: busy[main],
        **{CAUSE_NAMES[cause]: stalls[cause] for cause in CAUSES},
        "last store": mean - busy[main] - stalls.sum(),
        "uneven cores": stage.core_us.max() - mean,
    }


def _roofline(timing: KernelTiming) -> Roofline:
    chip = timing.source.chip
    work = Counter[tuple[str, float]]()  # operations, by the unit that does them and its peak
    for stage in timing.source.program.stages:
        for instruction, times in stage.runs.items():
            if isinstance(each := instruction.work, MatrixProduct):
                peak = chip.peak_flops(each.dtype) / 1e6
                work[f"cube {each.dtype}", peak] += 2 * each.m * each.n * each.k * times
            elif isinstance(each, VectorWork):
                width = chip.vector.width // each.itemsize
                peak = width * chip.vector_cores * chip.clock / (chip.vector.repeat.basic or 1)
                cores = stage.lanes(chip) if instruction.vector_core is None else 1
                repeats = sum(count for _, count in each.passes) * times * cores
                work[f"vector {8 * each.itemsize}-bit", peak] += width * repeats
    unit, peak = max(work, key=lambda key: work[key] / key[1], default=("", 1.0))
    ddr_bytes = timing.ddr_read_bytes + timing.ddr_write_bytes
    least_us = max(
        *(
            sum(count / rate for (name, rate), count in work.items() if name.startswith(side))
            for side in ("cube", "vector")
        ),
        ddr_bytes / chip.ddr.bandwidth,
        min(sum(size for size, _ in timing.source.program.operands), timing.sram_bytes)
        / chip.sram.bandwidth,
    )
    return Roofline(unit, work[unit, peak], peak, ddr_bytes, float(least_us))
