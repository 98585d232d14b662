"""A kernel's program on a chip, with the engine that times it."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from hwmodel.fast import reuse
from hwmodel.fast.l2 import Use
from hwmodel.fast.stage import DdrTraffic, time_stage
from hwmodel.fast.timing import FastTiming
from hwmodel.program.instructions import Program, Stage
from hwmodel.program.timing import PINNED, CacheState, LoadedProgram
from hwmodel.spec.chip import Chip


class TimedProgram(LoadedProgram):
    """It remembers its timing for each state of the cache."""

    def __init__(self, program: Program, chip: Chip, exact: bool = False) -> None:
        super().__init__(program, chip)
        self.exact = exact
        self._reuse: dict[reuse.Cache, list[reuse.Reuse]] = {}
        self._timings: dict[CacheState, FastTiming] = {}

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

    def timing(self, state: CacheState) -> FastTiming:
        timing = self._timings.get(state)
        if timing is None:
            stages = [
                time_stage(stage, self.chip, traffic)
                for stage, traffic in zip(self.program.stages, self._traffic(state), strict=True)
            ]
            timing = self._timings[state] = FastTiming(self, state, stages)
        return timing

    def _cache(self, size: int) -> reuse.Cache:
        return reuse.Cache(size, self.chip.sram.conflict_free, self.chip.sram.cores_in_step)

    def _analysed(self, size: int) -> list[reuse.Reuse]:
        cache = self._cache(size)
        if cache not in self._reuse:
            stages, operands = self.program.stages, self.program.operands
            self._reuse[cache] = [reuse.analyse(s, operands, cache) for s in stages]
        return self._reuse[cache]

    def _traffic(self, cache_state: CacheState) -> list[DdrTraffic]:
        analysed = self._analysed(cache_state.size)
        resident = list(cache_state.resident)
        touched = sum(
            u.size for u, share in zip(self.uses, resident, strict=True) if share != PINNED
        )
        write_back = cache_state.write_back * touched / max(sum(s.fill.sum() for s in analysed), 1)
        traffic = []
        for stage, found in zip(self.program.stages, analysed, strict=True):
            shares = self._ddr_shares(stage, found, resident, self._cache(cache_state.size))
            traffic.append(DdrTraffic(*shares, found.fill * write_back))
            kept = min(1.0, cache_state.size / max(found.fill.sum(), 1))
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
                means[number] = float(awaited[number][reads.total > 0].min(initial=1.0))
        return fetched, awaited, means
