"""Runs a kernel on SimPy, stage by stage and core by core, and keeps what happened."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import simpy

from hwmodel.event.core import Core, Process
from hwmodel.event.decoder import Decoder, PlacedInstruction
from hwmodel.event.memory import GlobalMemory, Traffic
from hwmodel.event.record import CoreGroup
from hwmodel.event.sectors import Addresses
from hwmodel.program.addresses import Floats, Range
from hwmodel.program.instructions import Instruction, Stage
from hwmodel.program.lanes import PIPES
from hwmodel.program.timing import (
    COLUMNS,
    WORKING,
    CacheState,
    KernelTiming,
    LoadedProgram,
    PipeSpan,
    StageProfile,
)

# Once a device has kept the times of this many operations, later kernels keep only their tallies.
MOST_KEPT = 20_000_000
# The times of so many instructions in one stage take about 4 GB.
MOST_INSTRUCTIONS = 50_000_000


class _StageRecord(NamedTuple):
    profile: StageProfile
    placed: list[PlacedInstruction]
    tallies: Floats  # a row for each of those
    timelines: dict[int, tuple[CoreGroup, int]]  # by core: its group, and its row there


class EventTiming(KernelTiming):
    """`speed` is the share that it has of the cores that it asked for. They take turns."""

    def __init__(self, source: LoadedProgram, cache_state: CacheState, speed: float = 1.0) -> None:
        super().__init__(source, cache_state)
        self._speed, self._start_us = speed, 0.0
        self._free_cores: simpy.Container | None = None
        self._traffic = Traffic()
        self._records: list[_StageRecord] = []

    def run(self, memory: GlobalMemory, ranges: Sequence[Range]) -> Process:
        env, chip, program = memory.env, self.source.chip, self.source.program
        self._start_us = env.now
        memory.l2.capacity = self.cache_state.size // chip.sram.sector
        yield env.timeout(self.launch_us)
        for stage in program.stages:
            if self._records:
                yield env.timeout(chip.launch.barrier)
            addresses = Addresses(stage, program.operands, ranges, chip.sram.sector)
            yield from self._run_stage(Decoder(stage, chip), addresses, memory)
        self.duration_us = env.now - self._start_us
        self.ddr_read_bytes = self._traffic.ddr_read_bytes
        self.ddr_write_bytes = self._traffic.ddr_write_bytes

    def _run_stage(self, decoder: Decoder, addresses: Addresses, memory: GlobalMemory) -> Process:
        env, count = memory.env, decoder.stage.cores
        start_us, ddr_us = env.now, self._traffic.ddr_us
        free = self._free_cores = simpy.Container(env, count, init=ceil(count * self._speed))

        def in_turn(core: Core) -> Process:
            yield free.get(1)
            yield from core.run(memory, self._traffic)
            yield free.put(1)

        cores = [Core(number, decoder.stream(number), addresses) for number in range(count)]
        yield env.all_of([env.process(in_turn(core)) for core in cores])
        self._free_cores = None
        core_us = np.array([core.ended_us for core in cores]) - start_us
        self._keep(decoder, cores, core_us, self._traffic.ddr_us - ddr_us, memory)

    def speed_up(self, speed: float) -> None:
        """Another kernel has ended, and left it more cores."""
        if (free := self._free_cores) is not None:
            more = ceil(free.capacity * speed) - ceil(free.capacity * self._speed)
            if more > 0:
                free.put(more)
        self._speed = speed

    def _keep(
        self,
        decoder: Decoder,
        cores: list[Core],
        core_us: Floats,
        ddr_us: float,
        memory: GlobalMemory,
    ) -> None:
        alike = defaultdict(list)
        for number, core in enumerate(cores):
            alike[id(core.stream)].append(number)
        tallies = np.zeros((len(decoder.placed), COLUMNS))
        timelines: dict[int, tuple[CoreGroup, int]] = {}
        for numbers in alike.values():
            group = CoreGroup([cores[number] for number in numbers], decoder.placed)
            tallies += group.tallies()
            if memory.kept < MOST_KEPT:
                memory.kept += group.size
                timelines |= {number: (group, row) for row, number in enumerate(numbers)}
        pipe_us = _pipe_us(decoder, tallies)
        profile = StageProfile(decoder.stage, core_us, pipe_us, ddr_us, _sram_us(decoder))
        self._records.append(_StageRecord(profile, decoder.placed, tallies, timelines))

    @property
    def stages(self) -> list[StageProfile]:
        return [record.profile for record in self._records]

    def expand(self, core: int = 0, limit: int = 100_000, vector_core: int = 0) -> list[PipeSpan]:
        spans: list[PipeSpan] = []
        for record in self._records:
            if core in record.timelines and len(spans) < limit:
                group, row = record.timelines[core]
                lane = vector_core % record.profile.stage.lanes(self.source.chip)
                spans += group.timeline(row, lane, limit - len(spans), self._start_us)
        return spans

    def _tallies(self) -> Iterator[tuple[Stage, Instruction, Floats]]:
        for profile, placed, tallies, _ in self._records:
            for each, row in zip(placed, tallies * self.source.chip.clock, strict=True):
                yield profile.stage, each.instruction, row


def _pipe_us(decoder: Decoder, tallies: Floats) -> Floats:
    total, runs = np.zeros((PIPES, COLUMNS)), decoder.stage.runs
    for placed, row in zip(decoder.placed, tallies, strict=True):
        share = 1 / decoder.lanes.count if placed.instruction.pipe.on_vector_side else 1.0
        total[placed.pipe % PIPES] += row * share
        total[placed.scalar % PIPES, WORKING] += placed.issue * runs[placed.instruction] * share
    return total


def _sram_us(decoder: Decoder) -> float:
    """How long the busier of L2's two ports is busy."""
    moved = [0.0, 0.0]
    for placed in decoder.placed:
        if placed.request is not None:
            times = decoder.stage.runs[placed.instruction]
            moved[placed.request.is_write] += placed.request.link_bytes * times
    return max(moved) / decoder.chip.sram.bandwidth
