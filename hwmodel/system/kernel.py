"""A kernel's program on a chip, with the engine that times it."""

from __future__ import annotations

from functools import cached_property

from hwmodel.fast.l2 import Operands
from hwmodel.fast.reuse import Use
from hwmodel.fast.stage import StageTiming, time_stage
from hwmodel.fast.timing import FastTiming
from hwmodel.fast.traffic import DdrTraffic, Footprint
from hwmodel.program.addresses import Range
from hwmodel.program.instructions import Program, Stage
from hwmodel.program.timing import CacheState, KernelTiming, LoadedProgram
from hwmodel.spec.chip import Chip

_MOST_PLACEMENTS = 256


class TimedProgram(LoadedProgram):
    """`exact` picks the event engine. Timings are remembered for each state of the cache."""

    def __init__(self, program: Program, chip: Chip, exact: bool = False) -> None:
        super().__init__(program, chip)
        self.exact = exact
        self._estimates: dict[CacheState, FastTiming] = {}
        self._stage_timings: dict[tuple[Stage, tuple[bytes, ...]], StageTiming] = {}
        self._simulations: dict[CacheState, KernelTiming] = {}
        self._operands: dict[tuple[Range, ...], Operands] = {}

    def on(self, chip: Chip) -> TimedProgram:
        """The same program on a chip that differs only in its speeds."""
        other = TimedProgram(self.program, chip, self.exact)
        other._footprint = self._footprint
        return other

    @cached_property
    def uses(self) -> list[Use]:
        return self._footprint.uses

    def operands_at(self, ranges: tuple[Range, ...]) -> Operands:
        """The memory pool gives a program's launches the same few addresses again and again."""
        operands = self._operands.get(ranges)
        if operands is None:
            if len(self._operands) >= _MOST_PLACEMENTS:
                self._operands.clear()
            operands = self._operands[ranges] = Operands(ranges, self.uses)
        return operands

    def timing(self, state: CacheState) -> KernelTiming:
        """Of a launch that has the chip to itself."""
        if not self.exact:
            return self.estimate(state)
        if state not in self._simulations:
            from hwmodel.event.alone import run_alone

            touched = [(use.low, use.high, use.size) for use in self.uses]
            self._simulations[state] = run_alone(self, state, touched)
        return self._simulations[state]

    def estimate(self, state: CacheState) -> FastTiming:
        """The same from the fast engine."""
        timing = self._estimates.get(state)
        if timing is None:
            timing = self._estimates[state] = FastTiming(self, state, self._time_stages(state))
        return timing

    def _time_stages(self, state: CacheState) -> list[StageTiming]:
        """Cold code delays only the launch."""
        other = self._estimates.get(state._replace(is_code_cold=not state.is_code_cold))
        if other is not None:
            return other.stage_timings
        each = zip(self.program.stages, self._footprint.traffic(state), strict=True)
        return [self._time_stage(stage, traffic) for stage, traffic in each]

    def _time_stage(self, stage: Stage, traffic: DdrTraffic) -> StageTiming:
        """States of the cache often differ only in what a stage does not read."""
        key = stage, traffic.key
        if key not in self._stage_timings:
            self._stage_timings[key] = time_stage(stage, self.chip, traffic)
        return self._stage_timings[key]

    @cached_property
    def _footprint(self) -> Footprint:
        return Footprint(self.program, self.chip.sram.size, self.chip.sram.sector)
