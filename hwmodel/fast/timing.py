"""The timing of one kernel that has the chip to itself, and what it then asks of the chip."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hwmodel.fast import reuse
from hwmodel.fast.core import Core
from hwmodel.fast.l2 import PINNED, Use, Warmth
from hwmodel.fast.pricing import (
    ACCESS_BYTES,
    INSTRUCTIONS,
    MACS,
    OCCUPANCY,
    PIPE_BYTES,
    PIPES,
    SCALARS,
)
from hwmodel.fast.stage import DdrTraffic, StageTiming, time_stage
from hwmodel.program.instructions import Instruction, Pipe, Program, Stage
from hwmodel.spec.chip import Chip

# Unless exact, stretches merge into at most this many segments, of at least this length.
_MAX_SEGMENTS = 8
_MIN_SEGMENT_US = 10.0


class Segment(NamedTuple):
    """A stretch of a kernel, with the shares of DDR and SRAM bandwidth that it draws."""

    duration_us: float
    ddr: float
    sram: float


class PipeSpan(NamedTuple):
    """One instruction of one core, timed from the kernel's start."""

    instruction: Instruction
    start_us: float
    end_us: float


class TimedProgram:
    """A program on one chip. It remembers its timing for each state of the cache."""

    def __init__(self, program: Program, chip: Chip, exact: bool = False) -> None:
        self.program, self.chip, self.exact = program, chip, exact
        self._reuse: dict[reuse.Cache, list[reuse.Reuse]] = {}
        self._timings: dict[Warmth, KernelTiming] = {}
        vector_lanes = max(chip.vector_cores_per_core, 1)
        self.cube_cores = max((s.cores for s in program.stages if s.kind != "vector"), default=0)
        self.vector_cores = max(
            (
                s.cores * (vector_lanes if s.kind == "mixed" else 1)
                for s in program.stages
                if s.kind != "cube"
            ),
            default=0,
        )

    def on(self, chip: Chip) -> TimedProgram:
        """The same program on a chip that differs only in its speeds."""
        other = TimedProgram(self.program, chip, self.exact)
        other._reuse = self._reuse
        return other

    @cached_property
    def uses(self) -> list[Use]:
        stages = self._analysed(self.chip.sram.size)
        written = {a.operand for s in self.program.stages for a in s.accesses if a.is_write}
        return [
            Use(0 if bypass else min(size, sum(s.touched.get(n, 0) for s in stages)), n in written)
            for n, (size, bypass) in enumerate(self.program.operands)
        ]

    def timing(self, warmth: Warmth) -> KernelTiming:
        timing = self._timings.get(warmth)
        if timing is None:
            stages = [
                time_stage(stage, self.chip, traffic, self.exact)
                for stage, traffic in zip(self.program.stages, self._traffic(warmth), strict=True)
            ]
            timing = self._timings[warmth] = KernelTiming(self, stages, warmth)
        return timing

    def _cache(self, size: int) -> reuse.Cache:
        return reuse.Cache(size, self.chip.sram.conflict_free, self.chip.sram.cores_in_step)

    def _analysed(self, size: int) -> list[reuse.Reuse]:
        cache = self._cache(size)
        if cache not in self._reuse:
            stages, operands = self.program.stages, self.program.operands
            self._reuse[cache] = [reuse.analyse(s, operands, cache) for s in stages]
        return self._reuse[cache]

    def _traffic(self, warmth: Warmth) -> list[DdrTraffic]:
        analysed = self._analysed(warmth.size)
        resident = list(warmth.resident)
        touched = sum(
            u.size for u, share in zip(self.uses, resident, strict=True) if share != PINNED
        )
        write_back = warmth.write_back * touched / max(sum(s.fill.sum() for s in analysed), 1)
        traffic = []
        for stage, found in zip(self.program.stages, analysed, strict=True):
            shares = self._ddr_shares(stage, found, resident, self._cache(warmth.size))
            traffic.append(DdrTraffic(*shares, found.fill * write_back))
            kept = min(1.0, warmth.size / max(found.fill.sum(), 1))
            for operand in found.touched:
                resident[operand] = PINNED if resident[operand] == PINNED else kept
        return traffic

    def _ddr_shares(
        self, stage: Stage, found: reuse.Reuse, resident: list[float], cache: reuse.Cache
    ) -> tuple[reuse.Floats, reuse.Floats, list[float]]:
        # What was resident at the start may be pushed out before its first read comes.
        held = {n: resident[n] * size for n, size in found.touched.items() if resident[n] != PINNED}
        arriving = found.fill * (1 - sum(held.values()) / max(found.fill.sum(), 1))
        survives = 1 - cache.miss_chance(sum(held.values()) + np.cumsum(arriving) - arriving)
        fetched, awaited = np.zeros((2, len(stage.accesses), len(stage.schedule)))
        means = [0.0] * len(stage.accesses)
        for number, access in enumerate(stage.accesses):
            operand, reads = access.operand, found.reads.get(access.operand)
            if resident[operand] == PINNED:
                continue
            if access.is_write:
                fetched[number] = self.program.operands[operand].bypass
            elif reads is not None:
                absent, total = 1 - resident[operand] * survives, np.maximum(reads.total, 1)
                waiting = reads.first_awaited * absent + reads.missed_awaited
                fetched[number] = (reads.first * absent + reads.missed) / total
                awaited[number] = np.minimum(waiting / total, 1.0)
                means[number] = min(float(waiting.sum() / total.sum()), 1.0)
        return fetched, awaited, means


@dataclass(eq=False)
class KernelTiming:
    source: TimedProgram
    stages: list[StageTiming]
    warmth: Warmth

    @cached_property
    def launch_us(self) -> float:
        """Starting the cores, and the first jump to each piece of code: prefetching hides the rest.

        All cores fetch the same lines, which the SRAM serves in turn.
        """
        source, chip = self.source, self.source.chip
        cubes = chip.launch.per_cube_core * source.cube_cores
        vectors = chip.launch.per_vector_core * source.vector_cores
        fetches = sum(
            cube * source.cube_cores + vector * source.vector_cores
            for cube, vector in (s.stage.jumps for s in self.stages)
        )
        fixed: float = getattr(chip.launch, source.program.kind)
        tilings = source.program.fetches_tiling * chip.launch.tiling * source.vector_cores
        return fixed + max(cubes, vectors) + tilings + chip.scalar.fetch * fetches

    @cached_property
    def duration_us(self) -> float:
        """As a profiler reports it: starting the cores, and running until the last one ends."""
        return self.launch_us + sum(segment.duration_us for segment in self.segments)

    @cached_property
    def segments(self) -> list[Segment]:
        segments: list[Segment] = []
        for stage in self.stages:
            if segments:
                segments.append(Segment(self.source.chip.launch.barrier, 0.0, 0.0))
            segments += _segments(stage, self.source.exact)
        return segments

    @cached_property
    def instructions(self) -> int:
        return round(sum(stage.totals[INSTRUCTIONS] for stage in self.stages))

    @cached_property
    def cube_flops(self) -> float:
        return float(2 * sum(stage.totals[MACS] for stage in self.stages))

    @cached_property
    def ddr_read_bytes(self) -> float:
        return sum(stage.ddr_read_bytes for stage in self.stages)

    @cached_property
    def ddr_write_bytes(self) -> float:
        return sum(stage.ddr_write_bytes for stage in self.stages)

    @cached_property
    def sram_bytes(self) -> float:
        return float(sum(stage.totals[PIPE_BYTES:ACCESS_BYTES].sum() for stage in self.stages))

    @cached_property
    def ddr_wait_us(self) -> float:
        """How much longer the kernel is because its reads miss and its cores share DDR."""
        return sum(float(self._waits(s).sum()) for s in self.stages) - self.sram_wait_us

    @cached_property
    def sram_wait_us(self) -> float:
        return sum(
            float((self._waits(s) - s.miss_us)[s.ddr_us < s.sram_us].sum()) for s in self.stages
        )

    @cached_property
    def core_us(self) -> dict[str, float]:
        """Running time summed over the cube cores, and over the vector cores."""
        total = {"cube": 0.0, "vector": 0.0}
        for stage in self.stages:
            running = float(stage.real_time(stage.core_cycles).sum())
            total["cube"] += running * (stage.stage.kind != "vector")
            total["vector"] += running * (stage.stage.kind != "cube") * self._lanes(stage)[-1]
        return total

    @cached_property
    def busy_us(self) -> dict[Pipe, float]:
        """Summed over cores. A copy pipe is busy while it waits for shared bandwidth."""
        clock, total = self.source.chip.clock, np.zeros(PIPES)
        for stage in self.stages:
            busy = stage.tally[:PIPES] / clock
            busy[list(SCALARS)] = stage.totals[OCCUPANCY:PIPE_BYTES][list(SCALARS)] / clock
            running = stage.real_time(stage.core_cycles).sum()
            moved = stage.totals[PIPE_BYTES:ACCESS_BYTES]
            waiting = (running - stage.core_cycles.sum() / clock) * moved / max(moved.max(), 1)
            total += np.minimum(busy + waiting, running) * self._lanes(stage)
        return dict(zip(Pipe, total.tolist(), strict=True))

    @cached_property
    def stalls_us(self) -> dict[tuple[Pipe, Pipe], float]:
        """Idle time summed over cores, by the idle pipe and the pipe that it waited for."""
        idle = np.zeros((PIPES, PIPES))
        for stage in self.stages:
            idle += stage.tally[PIPES:].reshape(PIPES, PIPES) * self._lanes(stage)[:, None]
        clock = self.source.chip.clock
        return {(Pipe(p), Pipe(q)): float(idle[p, q]) / clock for p, q in np.argwhere(idle)}

    def expand(self, core: int = 0, limit: int = 100_000) -> list[PipeSpan]:
        """The first `limit` instructions of one core, skipped periods included."""
        chip, spans, offset = self.source.chip, list[PipeSpan](), self.launch_us
        for stage in self.stages:
            if core < stage.stage.cores and len(spans) < limit:
                seen = _observe(stage, chip, core, limit - len(spans))
                times = stage.real_time(np.array([s[1:] for s in seen], np.float64)) + offset
                spans += [PipeSpan(s[0], *t) for s, t in zip(seen, times.tolist(), strict=True)]
            offset += stage.shared_us[-1] + chip.launch.barrier
        return spans

    def _waits(self, stage: StageTiming) -> reuse.Floats:
        return np.diff(stage.shared_us) - np.diff(stage.unshared) / self.source.chip.clock

    def _lanes(self, stage: StageTiming) -> reuse.Floats:
        """How many real pipes each simulated one stands for."""
        lanes = self.source.chip.vector_cores_per_core if stage.stage.kind == "mixed" else 1
        return np.array([max(lanes, 1) if pipe.on_vector_side else 1 for pipe in Pipe], np.float64)


class _Enough(Exception):
    pass


def _observe(
    stage: StageTiming, chip: Chip, core: int, limit: int
) -> list[tuple[Instruction, int, int]]:
    seen: list[tuple[Instruction, int, int]] = []

    def note(instruction: Instruction, start: int, end: int) -> None:
        if len(seen) == limit:
            raise _Enough
        if instruction.work is not None:
            seen.append((instruction, start, end))

    with suppress(_Enough):
        Core(chip, stage.stage.flags, note).run(
            stage.bodies, stage.stage.schedule[:, core].tolist()
        )
    return seen


def _segments(stage: StageTiming, exact: bool) -> list[Segment]:
    times = stage.shared_us
    cuts = np.arange(len(times) - 1)
    if not exact:
        length = max(times[-1] / _MAX_SEGMENTS, _MIN_SEGMENT_US)
        cuts = np.unique(times[:-1] // length, return_index=True)[1]
    durations, ddr, sram = (
        np.add.reduceat(values, cuts).tolist()
        for values in (np.diff(times), stage.ddr_us, stage.sram_us)
    )
    return [Segment(t, d / t, s / t) for t, d, s in zip(durations, ddr, sram, strict=True) if t > 0]
