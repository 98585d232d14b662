"""What the page's charts draw, cut down to a budget."""

from __future__ import annotations

from collections import defaultdict
from itertools import groupby
from typing import Any

import numpy as np

from opbase.reporting.activity import tracks
from opbase.reporting.activity.pipes import PIPE_ORDER, coverage_note, pipes_within
from opbase.reporting.activity.tracks import Slice, Track
from opbase.reporting.palette import shortened
from opbase.reporting.summary import RESOURCE_NAMES
from opbase.studies.explanation.explain import (
    Explanation,
    KernelGroup,
    bound_of,
    compiled_of,
    shapes_text,
)

Json = dict[str, Any]
_MAX_TRACKS = 40
_MAX_NAME = 80
_PIPE_KERNELS = 24
_MAX_INSTRUCTIONS = 50_000


class Labels:
    """Numbers each distinct name, colour and description, so that a slice is a few numbers."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[str, str, str], int] = {}

    def of(self, name: str, category: str, details: str = "") -> int:
        key = shortened(name, _MAX_NAME), category, details
        return self.numbers.setdefault(key, len(self.numbers))

    def of_slice(self, piece: Slice) -> int:
        span, details = piece.span, ""
        if span is not None and span.timing is not None:
            details = f"{shapes_text(compiled_of(span))}; bound by {bound_of(span)}"
        return self.of(piece.name, piece.category, shortened(details, 2 * _MAX_NAME))


def variant_data(explanation: Explanation, labels: Labels, budget: int) -> Json:
    """`budget` is the number of slices that the variant may put in the file."""
    trace, groups = explanation.trace, explanation.kernels
    path = [tracks.slice_of(link.span) for link in explanation.critical_path]
    engines = tracks.engine_tracks(trace)
    sections = {
        "Run": [Track("critical path", path), *tracks.folded(tracks.range_tracks(trace), 6)],
        "Streams": tracks.folded(tracks.stream_tracks(trace), _MAX_TRACKS),
        "Engines": [lane for t in engines for lane in tracks.folded(tracks.lanes(t), 4)],
    }
    most = _fair_share([len(t.slices) for ts in sections.values() for t in ts], budget * 2 // 3)
    rows = [
        _track_data(section, track, labels, most)
        for section, members in sections.items()
        for track in members
    ]
    left = budget - sum(len(row["slices"]) for row in rows)
    pipes, pipe_note = _pipe_data(groups, labels, min(left, _MAX_INSTRUCTIONS))
    used = {name for kernel in pipes for name in kernel["tracks"]}
    rows += [_track_data("Core 0", Track(n, []), labels, most) for n in PIPE_ORDER if n in used]
    notes = [pipe_note] if pipes else []
    if merged := [row["name"] for row in rows if row["aggregated"]]:
        notes.append(
            f"To keep this file small, short neighbouring slices are aggregated on these tracks: "
            f"{', '.join(merged)}. trace.json has every one of them."
        )
    return {
        "time_us": explanation.time_us,
        "critical_us": explanation.critical_us,
        "tracks": rows,
        "pipes": pipes,
        "notes": notes,
        "zooms": [_zoom(group) for group in groups[:_PIPE_KERNELS]],
        "roofline": _roofline(explanation, budget // 100),
        **_resources(explanation, min(600, budget // 10)),
    }


def _pipe_data(groups: list[KernelGroup], labels: Labels, budget: int) -> tuple[list[Json], str]:
    """Launches that share a timing share its instructions, which the page repeats for each."""
    spans = {timing: own for group in groups for timing, own in group.by_timing.items()}
    # Each kernel's usual case comes before any kernel's rarer ones.
    ranked = dict.fromkeys([*(group.timing for group in groups[:_PIPE_KERNELS]), *spans])
    found = pipes_within(list(ranked)[: 2 * _PIPE_KERNELS], max(budget * 3 // 4, 1))
    most = _fair_share([len(spans[pipes.timing]) for pipes in found], budget // 4)
    data = [
        {
            "launch_us": pipes.timing.launch_us,
            "duration_us": pipes.timing.duration_us,
            "rest": labels.of("left out", "wait") if pipes.is_cut else None,
            "launches": [
                [round(s.start_us, 3), round(s.duration_us, 3)] for s in spans[pipes.timing][:most]
            ],
            "tracks": {t.name: [_slice_data([s], labels) for s in t.slices] for t in pipes.tracks},
        }
        for pipes in found
    ]
    shown = sum(min(len(spans[pipes.timing]), most) for pipes in found)
    return data, coverage_note(found, shown, sum(map(len, spans.values())))


def _fair_share(sizes: list[int], budget: int) -> int:
    """The most that one may keep, if the small ones keep all that they have."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := budget // (len(sizes) - done)):
            return max(share, 4)
        budget -= size
    return max(sizes, default=0)


def _track_data(section: str, track: Track, labels: Labels, most: int) -> Json:
    """A slice is [start, duration, label], and an aggregate adds [count, busy share]."""
    aggregated = len(track.slices) > most
    runs = _neighbours(track.slices, most) if aggregated else [[piece] for piece in track.slices]
    return {
        "section": section,
        "name": shortened(track.name, 28),
        "aggregated": aggregated,
        "slices": [_slice_data(run, labels) for run in runs],
    }


def _neighbours(slices: list[Slice], most: int) -> list[list[Slice]]:
    """At most that many runs of slices. A slice longer than a run's time stays by itself."""
    step = (max(piece.end_us for piece in slices) - slices[0].start_us) / (most // 2)
    runs = groupby(slices, lambda s: (s.start_us // step, s.end_us - s.start_us > step))
    return [list(run) for _, run in runs]


def _slice_data(run: list[Slice], labels: Labels) -> list[float]:
    start, end = run[0].start_us, max(piece.end_us for piece in run)
    place = [round(start, 3), round(end - start, 3)]
    if len(run) == 1:
        return [*place, labels.of_slice(run[0])]
    busy = defaultdict[str, float](float)
    for piece in run:
        busy[piece.category] += piece.end_us - piece.start_us
    label = labels.of("", max(busy, key=busy.__getitem__))
    return [*place, label, len(run), round(min(sum(busy.values()) / (end - start), 1), 2)]


def _zoom(group: KernelGroup) -> Json:
    span = group.typical
    return {"name": _title(group), "range": [span.start_us, span.end_us]}


def _title(group: KernelGroup) -> str:
    return shortened(f"{group.name} {group.shapes}", _MAX_NAME)


def _roofline(explanation: Explanation, most: int) -> Json:
    """In operations a byte and tera-operations a second."""
    drawn = [g for g in explanation.kernels if g.roofline.operations and g.roofline.ddr_bytes >= 1]
    points = [
        {
            "name": _title(group),
            "unit": group.roofline.unit,
            "peak": group.roofline.peak / 1e6,
            "intensity": group.roofline.operations / group.roofline.ddr_bytes,
            "rate": group.roofline.operations / group.total_us / 1e6,
            "weight": group.total_us / drawn[0].total_us,
        }
        for group in drawn[:most]
    ]
    return {"bandwidth": explanation.trace.chip.ddr.bandwidth / 1e6, "points": points}


def _resources(explanation: Explanation, bins: int) -> Json:
    trace, edges = explanation.trace, np.linspace(0, explanation.time_us or 1.0, bins + 1)
    series = tracks.utilization_over_time(trace, edges)
    return {
        "utilization": [
            {"key": key, "name": name, "percent": np.round(100 * series[key], 1).tolist()}
            for key, name in RESOURCE_NAMES.items()
            if key in series
        ],
        "memory": np.round(tracks.memory_steps(trace, edges[-1], bins), 3).T.tolist(),
    }
