"""The fast engine's timing of a kernel alone on the chip, and what it asks of the chip."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from hwmodel.fast.stage import StageTiming
from hwmodel.fast.timeline import instruction_tallies, timeline
from hwmodel.program.addresses import Floats
from hwmodel.program.instructions import Instruction, Stage
from hwmodel.program.timing import (
    CacheState,
    KernelTiming,
    LoadedProgram,
    PipeSpan,
    StageProfile,
)

# A stage's intervals merge into at most this many segments, of at least this length.
_MAX_SEGMENTS = 8
_MIN_SEGMENT_US = 10.0
# Hot lines come from walking about this many instructions.
_SAMPLED_INSTRUCTIONS = 60_000


class Segment(NamedTuple):
    """A part of a kernel's run, with the shares of DDR and L2 bandwidth that it draws."""

    duration_us: float
    ddr: float
    sram: float


class FastTiming(KernelTiming):
    def __init__(
        self, source: LoadedProgram, cache_state: CacheState, stages: list[StageTiming]
    ) -> None:
        super().__init__(source, cache_state)
        self.stage_timings = stages
        self.segments: list[Segment] = []
        for stage in stages:
            if self.segments:
                self.segments.append(Segment(source.chip.launch.barrier, 0.0, 0.0))
            self.segments += _segments(stage)
        self.duration_us = self.launch_us + sum([each.duration_us for each in self.segments])
        self.ddr_read_bytes = sum([stage.ddr_read_bytes for stage in stages])
        self.ddr_write_bytes = sum([stage.ddr_write_bytes for stage in stages])

    @cached_property
    def stages(self) -> list[StageProfile]:
        return [stage.profile() for stage in self.stage_timings]

    @property
    def ddr_us(self) -> float:
        return sum([segment.duration_us * segment.ddr for segment in self.segments])

    def expand(self, core: int = 0, limit: int = 100_000, vector_core: int = 0) -> list[PipeSpan]:
        spans, start_us = list[PipeSpan](), self.launch_us
        for stage in self.stage_timings:
            if core < stage.stage.cores and len(spans) < limit:
                spans += timeline(stage, core, vector_core, limit - len(spans), start_us)
            start_us += stage.shared_us[-1] + self.source.chip.launch.barrier
        return spans

    def _tallies(self) -> Iterator[tuple[Stage, Instruction, Floats]]:
        for stage in self.stage_timings:
            limit = _SAMPLED_INSTRUCTIONS // len(self.stage_timings)
            for instruction, row in instruction_tallies(stage, limit):
                yield stage.stage, instruction, row


def _segments(stage: StageTiming) -> list[Segment]:
    """The intervals that start within one stretch of time become one segment."""
    times = stage.shared_us.tolist()
    length = max(times[-1] / _MAX_SEGMENTS, _MIN_SEGMENT_US)
    stretches = [time // length for time in times[:-1]]
    cuts = [bisect_left(stretches, stretch) for stretch in dict.fromkeys(stretches)]
    ddr_us, sram_us, segments = stage.ddr_us.tolist(), stage.sram_us.tolist(), []
    for first, end in pairwise([*cuts, len(stretches)]):
        if (time := times[end] - times[first]) > 0:
            ddr, sram = sum(ddr_us[first:end]), sum(sram_us[first:end])
            segments.append(Segment(time, ddr / time, sram / time))
    return segments
