"""What both engines report about one run of a kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hwmodel.program.addresses import Floats
from hwmodel.program.costs import Cost
from hwmodel.program.instructions import Instruction, MatrixProduct, Pipe, Program, Stage
from hwmodel.program.lanes import CAUSES, PIPES, Cause, Stall
from hwmodel.program.prices import prices_on
from hwmodel.spec.chip import Chip

# A row of a tally has the time spent waiting for each cause, and then the time spent working.
WORKING = len(CAUSES)
COLUMNS = WORKING + 1
MEMORY_STALLS = [Stall.MISS, Stall.DDR, Stall.L2]
PINNED = 2.0


class CacheState(NamedTuple):
    """The caches as one launch finds them."""

    resident: tuple[float, ...]  # the share of each operand that it will find there, or PINNED
    write_back: float  # earlier kernels' dirty bytes that it evicts, for each byte that it touches
    size: int  # what pinned ranges leave for caching
    homes: tuple[int, ...] = ()  # if operands share addresses: for each, the first that has them
    is_code_cold: bool = False  # it has left the instruction caches

    def home(self, operand: int) -> int:
        return self.homes[operand] if operand < len(self.homes) else operand


class LoadedProgram:
    """A program on one chip, and all that follows from the two without running it."""

    def __init__(self, program: Program, chip: Chip) -> None:
        self.program, self.chip = program, chip
        stages = program.stages
        self.cube_cores = max([s.cores for s in stages if s.kind != "vector"], default=0)
        self.vector_cores = max(
            [s.cores * s.lanes(chip) for s in stages if s.kind != "cube"], default=0
        )

    @cached_property
    def launch_us(self) -> float:
        """Starting the cores, and the first jump to each piece of code: prefetching hides the rest.

        All cores fetch the same lines, which L2 serves in turn.
        """
        chip, program = self.chip, self.program
        cubes = chip.launch.per_cube_core * self.cube_cores
        vectors = chip.launch.per_vector_core * self.vector_cores
        # The stages of a loop around a barrier share their code.
        fetches = sum(
            len(set().union(*[stage.jumps[side] for stage in program.stages])) * cores
            for side, cores in enumerate([self.cube_cores, self.vector_cores])
        )
        fixed: float = getattr(chip.launch, program.kind)
        tilings = program.fetches_tiling * chip.launch.tiling * self.vector_cores
        return fixed + max(cubes, vectors) + tilings + chip.scalar.fetch * fetches

    @cached_property
    def executed(self) -> list[tuple[Instruction, Cost, int]]:
        """Each instruction, its price, and how often it runs. Both vector cores count as one."""
        cost_of = prices_on(self.chip)
        return [
            (instruction, cost_of(instruction.work), times)
            for stage in self.program.stages
            for instruction, times in stage.runs.items()
        ]

    @cached_property
    def instructions(self) -> int:
        return sum(cost.instructions * times for _, cost, times in self.executed)

    @cached_property
    def cube_flops(self) -> float:
        matmuls = [(i.work, n) for i, _, n in self.executed if isinstance(i.work, MatrixProduct)]
        return float(sum(2 * work.m * work.n * work.k * times for work, times in matmuls))

    @cached_property
    def sram_bytes(self) -> float:
        return float(sum(cost.link_bytes * times for _, cost, times in self.executed))


class StageProfile(NamedTuple):
    stage: Stage
    core_us: Floats  # when each core finished, from the stage's start
    pipe_us: Floats  # a tally with a row for each pipe: summed over cores, for one vector core each
    ddr_us: float  # how long it kept DDR busy
    sram_us: float


class PipeSpan(NamedTuple):
    """One instruction of one core, timed from the kernel's start."""

    instruction: Instruction
    start_us: float
    end_us: float
    waits: tuple[tuple[Cause, float], ...] = ()  # the gap before it, in order, with each length


@dataclass
class HotLine:
    """One line of a kernel's source. Cycles are those of the average core that has its pipe."""

    file: str
    line: int
    names: list[str] = field(default_factory=list)  # of its instructions
    runs: int = 0  # of instructions, on all cores
    busy: dict[Pipe, float] = field(default_factory=lambda: defaultdict(float))
    stalls: dict[Cause, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def cycles(self) -> float:
        return sum(self.busy.values())

    @property
    def stall_cycles(self) -> float:
        return sum(self.stalls.values())


class KernelTiming(ABC):
    """The fast engine times a kernel as if it ran alone; the event engine, as it really ran."""

    duration_us: float  # as a profiler reports it: starting the cores, until the last one ends
    ddr_read_bytes: float
    ddr_write_bytes: float

    def __init__(self, source: LoadedProgram, cache_state: CacheState) -> None:
        self.source, self.cache_state = source, cache_state
        self.launch_us = source.launch_us
        if cache_state.is_code_cold:
            cores = max(source.cube_cores, source.vector_cores)
            self.launch_us += source.chip.scalar.cold_fetch * cores

    @property
    @abstractmethod
    def stages(self) -> list[StageProfile]: ...

    @abstractmethod
    def expand(self, core: int = 0, limit: int = 100_000, vector_core: int = 0) -> list[PipeSpan]:
        """The first `limit` instructions of one core; in a mixed stage, with one vector core's."""

    @abstractmethod
    def _tallies(self) -> Iterable[tuple[Stage, Instruction, Floats]]:
        """A row of cycles for each instruction, summed over all cores that run it."""

    @property
    def instructions(self) -> int:
        return self.source.instructions

    @property
    def cube_flops(self) -> float:
        return self.source.cube_flops

    @property
    def sram_bytes(self) -> float:
        return self.source.sram_bytes

    @property
    def ddr_us(self) -> float:
        """How long it keeps DDR busy."""
        return sum(stage.ddr_us for stage in self.stages)

    @cached_property
    def core_us(self) -> dict[str, float]:
        """Running time summed over the cube cores, and over the vector cores."""
        total = {"cube": 0.0, "vector": 0.0}
        for stage, core_us, *_ in self.stages:
            running = float(core_us.sum())
            total["cube"] += running * (stage.kind != "vector")
            total["vector"] += running * (stage.kind != "cube") * stage.lanes(self.source.chip)
        return total

    @cached_property
    def busy_us(self) -> dict[Pipe, float]:
        """Summed over cores. As in a profiler, a copy pipe is busy while it waits for memory."""
        busy = self._pipe_us[:, [WORKING, *MEMORY_STALLS]].sum(axis=1)
        return dict(zip(Pipe, busy.tolist(), strict=True))

    @cached_property
    def stalls_us(self) -> dict[tuple[Pipe, Cause], float]:
        """Waits summed over cores, by the pipe that waits and the cause."""
        waits = self._pipe_us[:, :WORKING]
        return {(Pipe(p), CAUSES[c]): float(waits[p, c]) for p, c in np.argwhere(waits > 0)}

    @cached_property
    def lines(self) -> list[HotLine]:
        """In the order of the source."""
        lines: dict[tuple[str, int], HotLine] = {}
        for instruction, _, times in self.source.executed:
            line = lines.setdefault(instruction.source, HotLine(*instruction.source))
            line.runs += times
            if instruction.name not in line.names:
                line.names.append(instruction.name)
        for stage, instruction, row in self._tallies():
            line = lines[instruction.source]
            cycles = (row / (stage.cores * self._lanes(stage)[instruction.pipe])).tolist()
            line.busy[instruction.pipe] += cycles[WORKING]
            for cause in CAUSES:
                if cycles[cause]:
                    line.stalls[cause] += cycles[cause]
        return [lines[place] for place in sorted(lines)]

    @cached_property
    def _pipe_us(self) -> Floats:
        each = [stage.pipe_us * self._lanes(stage.stage)[:, None] for stage in self.stages]
        return sum(each, np.zeros((PIPES, COLUMNS)))

    def _lanes(self, stage: Stage) -> Floats:
        """How many of each pipe one of the stage's cores has."""
        return np.where(_ON_VECTOR_SIDE, float(stage.lanes(self.source.chip)), 1.0)


_ON_VECTOR_SIDE = np.array([pipe.on_vector_side for pipe in Pipe])
