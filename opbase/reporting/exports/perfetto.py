"""A trace in the Chrome Trace Event format, which ui.perfetto.dev opens."""

import json
from collections.abc import Iterator, Mapping
from itertools import count
from math import ulp
from pathlib import Path
from typing import Any

from hwmodel.system.trace import Trace
from opbase.core.files import write_text
from opbase.reporting.activity import tracks
from opbase.reporting.activity.pipes import PIPE_ORDER, coverage_note, pipes_within
from opbase.reporting.activity.tracks import Slice, Track
from opbase.runtime.launch.launch import KernelDetail
from opbase.studies.explanation.explain import Explanation, KernelGroup, bound_of, shapes_text
from opbase.studies.grid import tiling_text

Event = dict[str, Any]

_PIPE_INSTRUCTIONS = 40_000
_PIPE_KERNELS = 40
_MAX_RANKS = 16
_MEMORY_SAMPLES = 20_000


def write_trace(
    path: Path, explanation: Explanation, ranks: Mapping[int, Trace] | None = None
) -> None:
    trace = explanation.trace
    pipes, note = _sampled_pipes(explanation.kernels)
    processes = {
        "Ranges": tracks.range_tracks(trace),
        "Streams": tracks.stream_tracks(trace),
        "Engines": tracks.engine_tracks(trace),
        "Pipes of core 0": pipes,
        **{
            f"Streams of rank {rank}": tracks.stream_tracks(other)
            for rank, other in list((ranks or {}).items())[:_MAX_RANKS]
            if other is not trace
        },
        "Memory": [],
    }
    threads, described = count(len(processes) + 1), dict[object, Event]()
    events: list[Event] = []
    for pid, (name, members) in enumerate(processes.items(), 1):
        if members or name == "Memory":
            events += _naming("process", name, pid, 0)
        for lane in (lane for track in members for lane in tracks.lanes(track)):
            events += _lane_events(lane, pid, next(threads), described)
    steps = tracks.memory_steps(trace, explanation.time_us, _MEMORY_SAMPLES)
    counter = {"ph": "C", "name": "device memory", "pid": len(processes), "tid": 0}
    events += [
        {**counter, "ts": _on_grid(time), "args": {"live bytes": live, "reserved bytes": reserved}}
        for time, live, reserved in steps.tolist()
    ]
    about = {"chip": trace.chip.name, "pipes": note}
    document = {"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}
    write_text(path, json.dumps(document, separators=(",", ":"), check_circular=False))


def _sampled_pipes(groups: list[KernelGroup]) -> tuple[list[Track], str]:
    """One launch of each of the longest kernels."""
    found = pipes_within([group.timing for group in groups[:_PIPE_KERNELS]], _PIPE_INSTRUCTIONS)
    merged = {name: Track(name, []) for name in PIPE_ORDER}
    for group, pipes in zip(groups, found, strict=False):
        for track in pipes.during(group.typical):
            merged[track.name].slices += track.slices
    for track in merged.values():
        track.slices.sort(key=lambda piece: piece.start_us)
    note = coverage_note(found, len(found), sum(len(group.spans) for group in groups), "no more")
    return [track for track in merged.values() if track.slices], note


def _naming(kind: str, name: str, pid: int, tid: int) -> list[Event]:
    where = {"ph": "M", "pid": pid, "tid": tid}
    return [
        {**where, "name": f"{kind}_name", "args": {"name": name}},
        {**where, "name": f"{kind}_sort_index", "args": {"sort_index": tid or pid}},
    ]


def _lane_events(
    lane: Track, pid: int, tid: int, described: dict[object, Event]
) -> Iterator[Event]:
    yield from _naming("thread", lane.name, pid, tid)
    end = 0.0
    for piece in lane.slices:
        start = max(_on_grid(piece.start_us), end)
        end = max(_on_grid(piece.end_us), start)
        event = {
            "ph": "X",
            "name": piece.name,
            "cat": piece.category,
            "pid": pid,
            "tid": tid,
            "ts": start,
            "dur": _duration(start, end),
        }
        if details := _details(piece, described):
            event["args"] = details
        yield event


def _on_grid(time_us: float) -> float:
    """Perfetto rounds `ts` and `dur` to nanoseconds apart, which would make neighbours overlap."""
    return round(time_us, 3)


def _duration(start: float, end: float) -> float:
    """Nor may they overlap for a reader who adds floats."""
    duration = _on_grid(end - start)
    return duration if start + duration <= end else duration - ulp(end)


def _details(piece: Slice, described: dict[object, Event]) -> Event:
    span = piece.span
    if span is None:
        return {"source": piece.source} if piece.source else {}
    if not isinstance(span.detail, KernelDetail):
        return {"bytes": span.size} if span.size else {}
    key = span.timing, span.detail.source
    if key not in described:
        described[key] = {
            "shapes": shapes_text(span.detail.compiled),
            "tiling": tiling_text(span.detail.compiled.tiling),
            "bound": bound_of(span),
            "source": str(span.detail.source),
        }
    return described[key]
