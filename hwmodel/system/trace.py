"""The record of one simulation. Times are microseconds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from hwmodel.program.instructions import Pipe
from hwmodel.program.timing import KernelTiming
from hwmodel.spec.chip import Chip

if TYPE_CHECKING:
    import pandas as pd

SpanKind = Literal["kernel", "copy", "collective", "wait", "host", "range"]


class Span(NamedTuple):
    kind: SpanKind
    name: str
    stream: str  # "host" for the host's own work
    engine: str  # cube, vector, mixed, h2d, d2h, d2d, link or host; empty for waits and ranges
    start_us: float
    end_us: float
    issued_us: float = 0.0  # when the host handed it to its stream
    size: int = 0  # bytes of a copy or a collective
    timing: KernelTiming | None = None  # of a kernel, as if it ran alone
    detail: object = None  # whatever the submitter attached

    @property
    def duration_us(self) -> float:
        return self.end_us - self.start_us


# Every launch makes several records, and a NamedTuple's own constructor takes three times as long.
record = tuple.__new__


class MemorySample(NamedTuple):
    time_us: float
    live_bytes: int
    reserved_bytes: int


@dataclass
class Trace:
    chip: Chip
    spans: list[Span] = field(default_factory=list)
    memory: list[MemorySample] = field(default_factory=list)

    @property
    def kernels(self) -> list[Span]:
        return [span for span in self.spans if span.kind == "kernel"]

    @property
    def end_us(self) -> float:
        return max((span.end_us for span in self.spans), default=0.0)

    @property
    def device_us(self) -> float:
        """The sum of kernel durations, as a profiler reports them."""
        return sum(span.duration_us for span in self.kernels)

    @property
    def instructions(self) -> int:
        return sum(span.timing.instructions for span in self.spans if span.timing)

    def capacity_us(self, span: Span) -> dict[str, float]:
        """How long the span would keep each resource busy if it had the whole of it."""
        chip, timing = self.chip, span.timing
        if timing is not None:
            return {
                "cube": timing.busy_us[Pipe.CUBE] / chip.cores,
                "vector": timing.busy_us[Pipe.VECTOR] / chip.vector_cores,
                "ddr": (timing.ddr_read_bytes + timing.ddr_write_bytes) / chip.ddr.bandwidth,
                "sram": timing.sram_bytes / chip.sram.bandwidth,
            }
        if span.engine in ("h2d", "d2h"):
            link_us = span.size / chip.host_link.bandwidth
            return {span.engine: link_us, "ddr": span.size / chip.ddr.bandwidth}
        if span.engine == "d2d":
            return {"ddr": 2 * span.size / chip.ddr.bandwidth}
        return {span.engine: span.duration_us} if span.engine in ("host", "link") else {}

    def utilization(self, elapsed_us: float | None = None) -> dict[str, float]:
        """The share of each resource's peak that was used, from 0 to 1."""
        busy = dict.fromkeys(("cube", "vector", "ddr", "sram", "h2d", "d2h", "link", "host"), 0.0)
        for span in self.spans:
            for resource, time in self.capacity_us(span).items():
                busy[resource] += time
        elapsed = self.end_us if elapsed_us is None else elapsed_us
        return {resource: time / elapsed if elapsed else 0.0 for resource, time in busy.items()}

    def to_frame(self) -> pd.DataFrame:
        """One row for each span, in order of start."""
        import pandas as pd

        columns = ["kind", "name", "stream", "engine", "start_us", "end_us", "duration_us", "size"]
        spans = sorted(self.spans, key=lambda span: span.start_us)
        return pd.DataFrame(
            [[getattr(s, column) for column in columns] for s in spans], columns=columns
        )
