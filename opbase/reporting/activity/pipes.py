"""The instructions of one core, as tracks."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from hwmodel.program.instructions import Pipe
from hwmodel.program.timing import MEMORY_STALLS, KernelTiming
from hwmodel.system.trace import Span
from opbase.reporting.activity.tracks import Slice, Track
from opbase.studies.explanation.bounds import CAUSE_NAMES, PIPE_NAMES

# The colour of each pipe, in the order in which data flows through a core.
PIPE_CATEGORIES = {
    Pipe.MTE2: "load",
    Pipe.MTE1: "move",
    Pipe.CUBE: "cube",
    Pipe.FIX: "fix",
    Pipe.VECTOR_MTE2: "vector_load",
    Pipe.VECTOR: "vector",
    Pipe.MTE3: "store",
    Pipe.SCALAR: "scalar",
    Pipe.VECTOR_SCALAR: "scalar",
}
PIPE_ORDER = [PIPE_NAMES[pipe] for pipe in PIPE_CATEGORIES]


class Pipes(NamedTuple):
    """A kernel's first core, timed from the kernel's start as if it had the chip to itself."""

    timing: KernelTiming
    tracks: list[Track]
    until_us: float  # the tracks are complete up to here

    @property
    def is_cut(self) -> bool:
        return self.until_us < self.timing.duration_us

    @property
    def means(self) -> dict[str, dict[str, float]]:
        """For each pipe, the share of the whole kernel in each category, on the average core."""
        timing, drawn, means = self.timing, {track.name for track in self.tracks}, {}
        for pipe, category in PIPE_CATEGORIES.items():
            # A scalar unit is also busy issuing instructions, which no slice shows.
            if (busy := timing.busy_us[pipe]) and (
                category != "scalar" or PIPE_NAMES[pipe] in drawn
            ):
                stalled = sum(timing.stalls_us.get((pipe, c), 0.0) for c in MEMORY_STALLS) / busy
                ratio = busy_ratio(timing, pipe)
                shares = {category: ratio * (1 - stalled), "stall": ratio * stalled}
                means[PIPE_NAMES[pipe]] = {key: share for key, share in shares.items() if share}
        return means

    def during(self, span: Span) -> list[Track]:
        """On the run's clock. Sharing the chip stretches the instructions, but not the launch."""
        launch = self.timing.launch_us
        stretch = (span.duration_us - launch) / max(self.timing.duration_us - launch, 1e-9)

        def moved(piece: Slice) -> Slice:
            start, end = (span.start_us + launch + (t - launch) * stretch for t in piece[:2])
            return piece._replace(start_us=start, end_us=min(end, span.end_us))

        return [Track(track.name, list(map(moved, track.slices))) for track in self.tracks]


def running_us(timing: KernelTiming, pipe: Pipe, stretch_us: float = 0.0) -> tuple[float, int]:
    """The running time of all cores that have the pipe, and their number.

    `stretch_us` is how much longer the kernel ran because it shared the chip.
    """
    source = timing.source
    is_vector = pipe.on_vector_side if source.chip.is_split else not source.cube_cores
    cores = source.vector_cores if is_vector else source.cube_cores
    return timing.core_us["vector" if is_vector else "cube"] + stretch_us * cores, cores


def busy_ratio(timing: KernelTiming, pipe: Pipe, stretch_us: float = 0.0) -> float:
    """As a profiler counts it: of the cores' running time, with a copy's waits for memory."""
    running, _ = running_us(timing, pipe, stretch_us)
    return min(timing.busy_us[pipe] / running, 1.0) if running else 0.0


def stretch_of(span: Span) -> float:
    assert span.timing is not None
    return round(max(span.duration_us - span.timing.duration_us, 0.0), 3)


def pipes_of(timing: KernelTiming, limit: int) -> Pipes:
    """The first `limit` instructions."""
    by_pipe = defaultdict[Pipe, list[Slice]](list)
    seen = timing.expand(0, limit)
    for instruction, start, end, waits in seen:
        own, (file, line) = by_pipe[instruction.pipe], instruction.source
        source = f"{Path(file).name}:{line}" if file else ""
        # Other waits are gaps. A profiler counts these as the copy's own time, so they show.
        at = start - sum(length for _, length in waits)
        for cause, length in waits:
            if cause in MEMORY_STALLS:
                own.append(Slice(at, at + length, CAUSE_NAMES[cause], "stall", None, source))
            at += length
        category = PIPE_CATEGORIES[instruction.pipe]
        own.append(Slice(start, end, instruction.name, category, None, source))
    tracks = [Track(PIPE_NAMES[pipe], by_pipe[pipe]) for pipe in PIPE_CATEGORIES if pipe in by_pipe]
    if len(seen) < limit:
        return Pipes(timing, tracks, timing.duration_us)
    # Some pipes run ahead of others, and some are seldom used.
    ends = [t.slices[-1].end_us for t in tracks if len(t.slices) * len(Pipe) >= limit]
    return Pipes(timing, tracks, min(ends, default=0.0))


def pipes_within(timings: list[KernelTiming], limit: int) -> list[Pipes]:
    """Shares `limit` instructions out. The shortest kernels leave what they do not need."""
    found: dict[KernelTiming, Pipes] = {}
    for timing in sorted(timings, key=lambda timing: timing.instructions):
        found[timing] = pipes_of(timing, limit // (len(timings) - len(found)))
        limit -= sum(len(track.slices) for track in found[timing].tracks)
    return [found[timing] for timing in timings]


def coverage_note(pipes: list[Pipes], shown: int, launches: int, then: str) -> str:
    note = f"Pipes are those of each kernel's first core, in {shown:,} of {launches:,} launches."
    if any(each.is_cut for each in pipes):
        note += f" Long kernels show their first instructions, and then {then}."
    return note
