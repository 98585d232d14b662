"""The instructions of one core, as tracks."""

from collections import defaultdict
from typing import NamedTuple

from hwmodel.program.instructions import Pipe
from hwmodel.program.timing import KernelTiming
from hwmodel.system.trace import Span
from opbase.reporting.activity.tracks import Slice, Track
from opbase.studies.explanation.bounds import PIPE_NAMES

# The colour of each pipe, in the order in which data flows through a core.
_CATEGORIES = {
    Pipe.MTE2: "load",
    Pipe.MTE1: "move",
    Pipe.CUBE: "cube",
    Pipe.FIX: "store",
    Pipe.VECTOR_MTE2: "load",
    Pipe.VECTOR: "vector",
    Pipe.MTE3: "store",
    Pipe.SCALAR: "scalar",
    Pipe.VECTOR_SCALAR: "scalar",
}
PIPE_ORDER = [PIPE_NAMES[pipe] for pipe in _CATEGORIES]


class Pipes(NamedTuple):
    """A kernel's first core, timed from the kernel's start as if it had the chip to itself."""

    timing: KernelTiming
    tracks: list[Track]
    until_us: float  # the tracks are complete up to here

    @property
    def is_cut(self) -> bool:
        return self.until_us < self.timing.duration_us

    def during(self, span: Span) -> list[Track]:
        """On the run's clock. Sharing the chip stretches the instructions, but not the launch."""
        launch = self.timing.launch_us
        stretch = (span.duration_us - launch) / max(self.timing.duration_us - launch, 1e-9)

        def moved(piece: Slice) -> Slice:
            start, end = (span.start_us + launch + (t - launch) * stretch for t in piece[:2])
            return piece._replace(start_us=start, end_us=min(end, span.end_us))

        return [Track(track.name, list(map(moved, track.slices))) for track in self.tracks]


def pipes_of(timing: KernelTiming, limit: int) -> Pipes:
    """The first `limit` instructions."""
    by_pipe = defaultdict(list)
    seen = timing.expand(0, limit)
    for instruction, start, end, _ in seen:
        pipe, name = instruction.pipe, instruction.name
        by_pipe[pipe].append(Slice(start, end, name, _CATEGORIES[pipe], None, instruction.origin))
    tracks = [Track(PIPE_NAMES[pipe], by_pipe[pipe]) for pipe in _CATEGORIES if pipe in by_pipe]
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


def coverage_note(pipes: list[Pipes], shown: int, launches: int) -> str:
    note = f"Pipes are those of each kernel's first core, in {shown:,} of {launches:,} launches."
    if any(each.is_cut for each in pipes):
        note += " Long kernels show only their first instructions."
    return note
