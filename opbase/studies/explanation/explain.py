"""Why a run takes as long as it does."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import inf
from typing import Any

from hwmodel.program.timing import KernelTiming
from hwmodel.spec.units import format_size, format_time
from hwmodel.system.trace import Span, Trace
from opbase.runtime.device import Device
from opbase.runtime.launch.compiler import Compiled
from opbase.runtime.launch.launch import KernelDetail
from opbase.runtime.operators.registry import freeze
from opbase.studies.explanation.bounds import WORKING, Roofline, kernel_bounds
from opbase.studies.explanation.critical_path import Link, critical_path

_ENGINE_BOUNDS = {"h2d": "H2D copy", "d2h": "D2H copy", "d2d": "D2D copy", "link": "chip link"}
# What a gap in the critical path is, by what follows it.
_GAPS = {"kernel": "launch", "collective": "other ranks"}
_MAX_JSON_LINKS = 1000


def largest_first(parts: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Adds up the parts by name."""
    totals = defaultdict[str, float](float)
    for name, amount in parts:
        totals[name] += amount
    return dict(sorted(((k, v) for k, v in totals.items() if v > 1e-6), key=lambda kv: -kv[1]))


def shares_text(parts: Mapping[str, float], total: float, most: int = 3) -> str:
    """As in "cube 81%, launch 12%"."""
    shown = [(n, t / total) for n, t in list(parts.items())[:most] if t >= 0.005 * total]
    return ", ".join(f"{name} {share:.0%}" for name, share in shown)


def bound_of(span: Span) -> str:
    """The resource that decides how long the span takes."""
    if span.timing is not None:
        return kernel_bounds(span.timing).bound
    return _ENGINE_BOUNDS.get(span.engine, span.engine)


def compiled_of(span: Span) -> Compiled | None:
    return span.detail.compiled if isinstance(span.detail, KernelDetail) else None


@lru_cache(maxsize=4096)
def shapes_text(compiled: Compiled | None) -> str:
    """As in "64×512, 512 float16", or "64×512 float16 each"."""
    layouts = (compiled.inputs or compiled.outputs) if compiled else ()
    shapes = ["×".join(map(str, layout.shape)) or "scalar" for layout in layouts]
    if len(shapes) > len(set(shapes)) == 1:
        return f"{shapes[0]} {layouts[0].dtype} each"
    return f"{', '.join(shapes)} {layouts[0].dtype}" if layouts else ""


@lru_cache(maxsize=4096)
def _kind(compiled: Compiled | None) -> object:
    """Equal for launches that differ only in where their operands lie."""
    if compiled is None:
        return None
    operands = tuple((x.shape, x.dtype) for x in (*compiled.inputs, *compiled.outputs))
    return compiled.operator, operands, freeze(compiled.tiling)


class KernelGroup:
    """All launches of one operator with the same shapes and tiling."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.name, self.compiled = spans[0].name, compiled_of(spans[0])
        self.total_us = sum(span.duration_us for span in spans)
        self.by_timing: dict[KernelTiming, list[Span]] = {}
        for span in spans:
            if span.timing is not None:
                self.by_timing.setdefault(span.timing, []).append(span)
        self._counts = {timing: len(own) for timing, own in self.by_timing.items()}

    @property
    def shapes(self) -> str:
        return shapes_text(self.compiled)

    @property
    def tiling(self) -> dict[str, Any]:
        return dict(self.compiled.tiling) if self.compiled else {}

    @cached_property
    def timing(self) -> KernelTiming:
        """Launches differ in what L2 holds. This is the case that takes most of the time."""
        return max(self._counts, key=lambda timing: timing.duration_us * self._counts[timing])

    @property
    def typical(self) -> Span:
        return self.by_timing[self.timing][0]

    @property
    def bound(self) -> str:
        return kernel_bounds(self.timing).bound

    @cached_property
    def time_by_cause(self) -> dict[str, float]:
        alone = [
            (cause, time * count)
            for timing, count in self._counts.items()
            for cause, time in kernel_bounds(timing).time_by_cause.items()
        ]
        stretch = self.total_us - sum(t.duration_us * n for t, n in self._counts.items())
        return largest_first([*alone, ("sharing the chip", stretch)])

    @property
    def stalls_us(self) -> dict[str, float]:
        return {cause: time for cause, time in self.time_by_cause.items() if cause != WORKING}

    @cached_property
    def roofline(self) -> Roofline:
        """Summed over the launches."""
        each = [(kernel_bounds(t).roofline, count) for t, count in self._counts.items()]
        return kernel_bounds(self.timing).roofline._replace(
            operations=sum(line.operations * count for line, count in each),
            ddr_bytes=sum(line.ddr_bytes * count for line, count in each),
            least_us=sum(line.least_us * count for line, count in each),
        )

    @property
    def roofline_share(self) -> float:
        return self.roofline.least_us / self.total_us if self.total_us else 0.0

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "shapes": self.shapes,
            "tiling": self.tiling,
            "launches": len(self.spans),
            "total_us": self.total_us,
            "bound": self.bound,
            "roofline_share": self.roofline_share,
            "stalls_us": self.stalls_us,
        }


class CollectiveGroup:
    """All calls of one collective with the same size."""

    bound = _ENGINE_BOUNDS["link"]

    def __init__(self, spans: list[Span], waiting_us: float) -> None:
        self.spans, self.name = spans, spans[0].name
        self.shapes = format_size(spans[0].size)
        self.total_us = sum(span.duration_us for span in spans)
        self.waiting_us = waiting_us  # for other ranks to arrive, which `total_us` leaves out

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "bytes": self.spans[0].size,
            "launches": len(self.spans),
            "total_us": self.total_us,
            "waiting_us": self.waiting_us,
        }


@dataclass
class Explanation:
    trace: Trace
    time_us: float

    @cached_property
    def critical_path(self) -> list[Link]:
        return critical_path(self.trace, self.time_us)

    @cached_property
    def critical_us(self) -> dict[str, float]:
        """The critical path's time by what bounds each piece, largest first."""
        return self.critical_within(0.0, inf)

    def critical_within(self, start_us: float, end_us: float) -> dict[str, float]:
        """The same for the part of the path between two times."""
        path = self.critical_path
        first = bisect_right(path, start_us, key=lambda link: link.span.end_us)
        parts = []
        for span, idle_us in path[first : bisect_left(path, end_us, key=_gap_start)]:
            begin, middle, end = (
                min(max(at, start_us), end_us)
                for at in (span.start_us - idle_us, span.start_us, span.end_us)
            )
            parts += [
                (bound_of(span), end - middle),
                (_GAPS.get(span.kind, "idle"), middle - begin),
            ]
        return largest_first(parts)

    @property
    def bottleneck(self) -> str:
        return next(iter(self.critical_us), "nothing")

    @property
    def bottleneck_text(self) -> str:
        """The host does many things, so this also names the one that takes longest."""
        if self.bottleneck != "host":
            return self.bottleneck
        calls = [span for span, _ in self.critical_path if span.engine == "host"]
        longest = next(iter(largest_first((span.name, span.duration_us) for span in calls)))
        return f"host, most of all '{longest}'"

    @cached_property
    def kernels(self) -> list[KernelGroup]:
        """Longest in total first."""
        alike = defaultdict[object, list[Span]](list)
        for span in self.trace.kernels:
            if span.timing is not None:
                alike[span.name, _kind(compiled_of(span)) or span.timing.source].append(span)
        return sorted(map(KernelGroup, alike.values()), key=lambda group: -group.total_us)

    @cached_property
    def collectives(self) -> list[CollectiveGroup]:
        """Longest in total first."""
        alike, waits = defaultdict[object, list[Span]](list), {}
        for span in self.trace.spans:
            if span.kind == "collective":
                alike[span.name, span.size].append(span)
            elif span.kind == "wait" and span.name == "other ranks":
                waits[span.stream, span.end_us] = span.duration_us
        groups = [
            CollectiveGroup(spans, sum(waits.get((s.stream, s.start_us), 0.0) for s in spans))
            for spans in alike.values()
        ]
        return sorted(groups, key=lambda group: -group.total_us)

    @property
    def operators(self) -> list[KernelGroup | CollectiveGroup]:
        groups: list[KernelGroup | CollectiveGroup] = [*self.kernels, *self.collectives]
        return sorted(groups, key=lambda group: -group.total_us)

    @property
    def stalls_us(self) -> dict[str, float]:
        return largest_first(item for group in self.kernels for item in group.stalls_us.items())

    @property
    def headline(self) -> str:
        if not self.critical_us:
            return "nothing ran"
        path = shares_text(self.critical_us, self.time_us, 4)
        return f"bound by {self.bottleneck_text} (critical path: {path})"

    @property
    def summary(self) -> str:
        """One line that names the bottleneck, and the state of the kernel that matters most."""
        text = self.headline
        if self.bottleneck == CollectiveGroup.bound and self.collectives:
            longest = self.collectives[0]
            return (
                f"{text}; {longest.name} of {longest.shapes} takes {format_time(longest.total_us)}"
            )
        alike = [group for group in self.kernels if group.bound == self.bottleneck]
        for group in (alike or self.kernels)[:1]:
            text += f"; {group.name} " + ("" if alike else f"is bound by {group.bound} and ")
            text += f"reaches {group.roofline_share:.0%} of its roofline"
            if stalls := shares_text(group.stalls_us, group.total_us, 2):
                text += f" ({stalls})"
        return text

    def to_json(self) -> dict[str, Any]:
        longest = sorted(self.critical_path, key=lambda link: -link.span.duration_us)
        listed = sorted((link.span for link in longest[:_MAX_JSON_LINKS]), key=lambda s: s.start_us)
        return {
            "bottleneck": self.bottleneck,
            "critical_us": self.critical_us,
            "critical_path": [
                {
                    "name": span.name,
                    "stream": span.stream,
                    "start_us": span.start_us,
                    "duration_us": span.duration_us,
                    "bound": bound_of(span),
                }
                for span in listed
            ],
            "critical_path_length": len(longest),
            "stalls_us": self.stalls_us,
            "kernels": [group.to_json() for group in self.kernels],
            "collectives": [group.to_json() for group in self.collectives],
        }


def _gap_start(link: Link) -> float:
    return link.span.start_us - link.idle_us


def explain(run: Trace | Device, time_us: float | None = None) -> Explanation:
    """A device first finishes its work. `time_us` is when the run ended, if not with its trace."""
    if isinstance(run, Device):
        run.finish()
        run = run.trace
    return Explanation(run, run.end_us if time_us is None else time_us)
