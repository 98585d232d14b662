"""A script's time and memory by module, from the points at which its calls change module."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

from hwmodel.system.trace import Span, Trace

Phase = Literal["forward", "backward", "optimizer"]
OUTSIDE = "(outside modules)"


class Mark(NamedTuple):
    """From this host time on, calls belong to one module. An empty path is none."""

    time_us: float
    phase: Phase
    path: str
    sample: int  # how many samples of memory the trace had
    shares: Sequence[tuple[str, float]] = ()  # of a launch on several modules' parameters


class ModuleInfo(NamedTuple):
    kind: str
    parameter_bytes: int


@dataclass
class ModuleCost:
    """Each figure includes the module's children. Times are those of kernels, over all calls."""

    path: str
    kind: str
    depth: int
    forward_us: float = 0.0
    backward_us: float = 0.0
    optimizer_us: float = 0.0
    parameter_bytes: int = 0
    kept_bytes: int = 0  # the most that one forward call added to live memory
    peak_bytes: int = 0  # the device's peak while it ran

    @property
    def total_us(self) -> float:
        return self.forward_us + self.backward_us + self.optimizer_us


class _Call(NamedTuple):
    path: str
    first: Mark
    after: Mark


def module_costs(
    trace: Trace, marks: Sequence[Mark], known: Mapping[str, ModuleInfo]
) -> list[ModuleCost]:
    """In the order of the tree. Modules that took no time and have no parameters are left out."""
    if not known:
        return []
    costs = {path: ModuleCost(path, info.kind, path.count(".")) for path, info in known.items()}
    costs[""] = ModuleCost(OUTSIDE, "", 0)
    for path, info in known.items():
        for ancestor in _ancestors(path):
            costs[ancestor].parameter_bytes += info.parameter_bytes

    marks = _closed(trace, marks)
    starts, busy_us = [mark.time_us for mark in marks], [0.0] * len(marks)
    for span in trace.kernels:
        busy_us[max(bisect_left(starts, span.issued_us) - 1, 0)] += span.duration_us
    live = [0, *(sample.live_bytes for sample in trace.memory)]
    for (mark, after), time_us in zip(pairwise(marks), busy_us, strict=False):
        field, peak = f"{mark.phase}_us", max(live[mark.sample : after.sample + 1])
        for path, share in mark.shares or [(mark.path, 1.0)]:
            for cost in map(costs.__getitem__, _ancestors(path) or [""]):
                setattr(cost, field, getattr(cost, field) + share * time_us)
                cost.peak_bytes = max(cost.peak_bytes, peak)
    for path, first, after in _calls(marks):
        if first.phase == "forward":
            grown = live[after.sample] - live[first.sample]
            costs[path].kept_bytes = max(costs[path].kept_bytes, grown)

    order = {path: number for number, path in enumerate(costs)}
    paths = sorted(costs, key=lambda path: [order[each] for each in _ancestors(path) or [""]])
    return [costs[path] for path in paths if costs[path].total_us or costs[path].parameter_bytes]


def module_ranges(trace: Trace, marks: Sequence[Mark]) -> list[Span]:
    """A range of the host's time for each call of a module, forward and backward."""
    return [
        Span("range", f"{path} {first.phase}", "host", "", first.time_us, after.time_us)
        for path, first, after in _calls(_closed(trace, marks))
    ]


def _closed(trace: Trace, marks: Sequence[Mark]) -> list[Mark]:
    last_call = max((span.issued_us for span in trace.kernels), default=0.0)
    end = max(last_call, marks[-1].time_us if marks else 0.0)
    return [Mark(0.0, "forward", "", 0), *marks, Mark(end, "forward", "", len(trace.memory))]


def _calls(marks: Sequence[Mark]) -> Iterator[_Call]:
    """Each unbroken run of marks under one path, in one phase. An optimiser's step is one call."""
    running: list[tuple[str, Mark]] = []
    for mark in marks:
        wanted = _ancestors(mark.path)[: 1 if mark.phase == "optimizer" else None]
        while running and (running[-1][0] not in wanted or running[-1][1].phase != mark.phase):
            yield _Call(*running.pop(), mark)
        running += [(path, mark) for path in wanted[len(running) :]]


@lru_cache(maxsize=1 << 14)
def _ancestors(path: str) -> list[str]:
    """From the root down to the path itself."""
    return [path[:end] for end, letter in enumerate(f"{path}.") if letter == "." and path]
