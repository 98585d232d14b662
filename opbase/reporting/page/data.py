"""What the page's charts draw, cut down to a budget."""

from __future__ import annotations

from collections import Counter, defaultdict
from itertools import groupby
from typing import Any

import numpy as np

from hwmodel.system.trace import Trace
from opbase.reporting.activity import tracks
from opbase.reporting.activity.pipes import PIPE_ORDER, Pipes, coverage_note, pipes_within
from opbase.reporting.activity.tracks import Slice, Track
from opbase.reporting.display.overview import Chart, Series
from opbase.reporting.display.palette import BOUND_COLORS, RESOURCE_NAMES, SERIES, shortened
from opbase.reporting.runs.summary import operator_title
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
_MAX_RANGES = 12
_ROOFLINE_POINTS = 30
_CHART_POINTS = 4000


class Labels:
    """Numbers each distinct name, colour and description, so that a slice is a few numbers."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Any, ...], int] = {}

    def of(self, name: str, category: str, *details: str, uses: Json | None = None) -> int:
        """`uses` is how long the slice would keep each resource busy if it had all of it."""
        texts = tuple(shortened(text, _MAX_NAME) for text in details if text)
        key = shortened(name, _MAX_NAME), category, texts, tuple((uses or {}).items())
        return self._numbers.setdefault(key, len(self._numbers))

    def of_slice(self, piece: Slice, trace: Trace) -> int:
        span = piece.span
        if span is None or span.engine in ("", "host"):
            return self.of(piece.name, piece.category, piece.source)
        details = (
            (shapes_text(compiled_of(span)), f"bound by {bound_of(span)}") if span.timing else ()
        )
        return self.of(piece.name, piece.category, *details, uses=_uses([piece], trace))

    def to_json(self) -> list[Json]:
        return [
            {"name": name, "category": category, "details": details, "uses": dict(uses)}
            for name, category, details, uses in self._numbers
        ]


def view_data(explanation: Explanation, labels: Labels, budget: int) -> Json:
    """`budget` is the number of slices that the view may put in the file."""
    trace, groups = explanation.trace, explanation.kernels
    path = [tracks.slice_of(link.span) for link in explanation.critical_path]
    ranges, engines = tracks.range_tracks(trace), tracks.engine_tracks(trace)
    sections = {
        "run": [Track("critical path", path), *tracks.folded(ranges, 6)],
        "streams": tracks.folded(tracks.stream_tracks(trace), _MAX_TRACKS),
        "engines": [lane for t in engines for lane in tracks.folded(tracks.lanes(t), 4)],
    }
    every = [track for members in sections.values() for track in members]
    most = _fair_share([len(track.slices) for track in every], budget * 2 // 3)
    left = budget - sum(min(len(track.slices), most) for track in every)
    kernels, pipe_note = _kernels_data(groups, trace, labels, min(left, _MAX_INSTRUCTIONS))
    notes = [pipe_note] if kernels else []
    if merged := [track.name for track in every if len(track.slices) > most]:
        notes.append(
            f"To keep this file small, short neighbouring slices are aggregated on these tracks: "
            f"{', '.join(merged)}. trace.json has every one of them."
        )
    used = trace.utilization(explanation.time_us)
    steps = tracks.memory_steps(trace, explanation.time_us or 1.0, max(budget // 20, 10))
    return {
        "time_us": explanation.time_us,
        **{
            name: [_track_data(track, trace, labels, most, name == "engines") for track in members]
            for name, members in sections.items()
        },
        "pipes": [name for name in PIPE_ORDER if any(name in k["pipes"] for k in kernels)],
        "kernels": kernels,
        "notes": notes,
        "places": _places(ranges, groups),
        "resources": [[key, name] for key, name in RESOURCE_NAMES.items() if used[key]],
        "memory": np.round(steps, 3).T.tolist(),
        "roofline": _roofline(explanation),
    }


def chart_data(chart: Chart) -> Json:
    """Series that are resources have their colours. Of others, only a few are told apart."""
    named = [each for each in chart.series if each.name in BOUND_COLORS]
    others = [each for each in chart.series if each.name not in BOUND_COLORS]
    if len(others) > len(SERIES) and chart.style != "lines":
        others.sort(key=lambda each: -sum(each.y))
        others[len(SERIES) - 1 :] = [_others(others[len(SERIES) - 1 :], chart.style)]
    series = [*others, *named]
    colors = [SERIES[number % len(SERIES)] for number in range(len(others))]
    colors += [BOUND_COLORS[each.name] for each in named]
    drawn = []
    for (name, x, y, texts), color in zip(series, colors, strict=True):
        every = 1 + len(x) // _CHART_POINTS
        across = [at if isinstance(at, str) else float(at) for at in x[::every]]
        points = {"x": across, "y": list(map(float, y[::every])), "labels": list(texts[::every])}
        drawn.append(
            {"name": name + f" (1 point in {every})" * (every > 1), "color": color, **points}
        )
    return chart._asdict() | {"series": drawn}


def _others(series: list[Series], style: str) -> Series:
    points = [
        (x, y, each.labels[n] if each.labels else each.name)
        for each in series
        for n, (x, y) in enumerate(zip(each.x, each.y, strict=True))
    ]
    if style == "bars":
        totals = defaultdict[float | str, float](float)
        for x, y, _ in points:
            totals[x] += y
        points = [(x, y, "") for x, y in totals.items()]
    return Series(f"{len(series)} others", *([point[n] for point in points] for n in range(3)))  # type: ignore[arg-type]


def _kernels_data(
    groups: list[KernelGroup], trace: Trace, labels: Labels, budget: int
) -> tuple[list[Json], str]:
    """Launches that share a timing share its instructions, which the page repeats for each."""
    spans = {timing: own for group in groups for timing, own in group.by_timing.items()}
    # Each kernel's usual case comes before any kernel's rarer ones.
    ranked = dict.fromkeys([*(group.timing for group in groups[:_PIPE_KERNELS]), *spans])
    found = pipes_within(list(ranked)[: 2 * _PIPE_KERNELS], max(budget // 2, 1))
    most = _fair_share([len(spans[pipes.timing]) for pipes in found], budget // 4)
    data = [
        {
            "launch_us": pipes.timing.launch_us,
            "until_us": pipes.until_us,
            "duration_us": pipes.timing.duration_us,
            "launches": [
                [round(s.start_us, 3), round(s.duration_us, 3)] for s in spans[pipes.timing][:most]
            ],
            "pipes": _pipes_data(pipes, trace, labels),
        }
        for pipes in found
    ]
    shown = sum(min(len(spans[pipes.timing]), most) for pipes in found)
    return data, coverage_note(found, shown, sum(map(len, spans.values())), "their means")


def _pipes_data(pipes: Pipes, trace: Trace, labels: Labels) -> Json:
    exact = {track.name: track.slices for track in tracks.window(pipes.tracks, 0, pipes.until_us)}
    return {
        name: {
            "slices": [_slice_data([piece], trace, labels, 4) for piece in exact.get(name, ())],
            "means": [
                [labels.of("", category, "the mean over the kernel"), round(share, 4)]
                for category, share in shares.items()
            ],
        }
        for name, shares in pipes.means.items()
    }


def _fair_share(sizes: list[int], budget: int) -> int:
    """The most that one may keep, if the small ones keep all that they have."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := budget // (len(sizes) - done)):
            return max(share, 4)
        budget -= size
    return max(sizes, default=0)


def _track_data(track: Track, trace: Trace, labels: Labels, most: int, is_engine: bool) -> Json:
    """The page works out utilisation from the engines and the host, so only those need `uses`."""
    keep = 6 if is_engine or track.name == "host" else 5
    is_long = len(track.slices) > most
    runs = _neighbours(track.slices, most) if is_long else [[piece] for piece in track.slices]
    return {"name": track.name, "slices": [_slice_data(run, trace, labels)[:keep] for run in runs]}


def _neighbours(slices: list[Slice], most: int) -> list[list[Slice]]:
    """At most that many runs of slices. A slice longer than a run's time stays by itself."""
    step = (max(piece.end_us for piece in slices) - slices[0].start_us) / (most // 2)
    runs = groupby(slices, lambda s: (s.start_us // step, s.end_us - s.start_us > step))
    return [list(run) for _, run in runs]


def _slice_data(run: list[Slice], trace: Trace, labels: Labels, places: int = 3) -> list[Any]:
    """[start, duration, label]. An aggregate adds [count, busy share, what it uses]."""
    start, end = run[0].start_us, max(piece.end_us for piece in run)
    place = [round(start, places), max(round(end - start, places), 10**-places)]
    if len(run) == 1:
        return [*place, labels.of_slice(run[0], trace)]
    busy = defaultdict[str, float](float)
    for piece in [piece for piece in run if piece.category != "wait"] or run:
        busy[piece.category] += piece.end_us - piece.start_us
    label = labels.of("", max(busy, key=busy.__getitem__))
    share = round(min(sum(busy.values()) / (end - start), 1), 3)
    return [*place, label, len(run), share, _uses(run, trace)]


def _uses(run: list[Slice], trace: Trace) -> Json:
    total = Counter[str]()
    for piece in run:
        total.update(trace.capacity_us(piece.span) if piece.span else {})
    return {resource: float(f"{time:.4g}") for resource, time in total.items() if time}


def _places(ranges: list[Track], groups: list[KernelGroup]) -> list[Json]:
    """What the zoom menu offers: the first of each outermost range, and the longest kernels."""
    firsts: dict[str, Slice] = {}
    for piece in ranges[0].slices if ranges else ():
        firsts.setdefault(shortened(piece.name, _MAX_NAME), piece)
    named = [*firsts.items()][:_MAX_RANGES]
    for group in groups[:_PIPE_KERNELS]:
        named.append((f"the pipes of {operator_title(group)}", tracks.slice_of(group.typical)))
    return [{"name": name, "range": [piece.start_us, piece.end_us]} for name, piece in named]


def _roofline(explanation: Explanation) -> Json:
    """In operations a byte and tera-operations a second."""
    drawn = [
        (number, group)
        for number, group in enumerate(explanation.operators, 1)
        if isinstance(group, KernelGroup)
        and group.roofline.operations
        and group.roofline.ddr_bytes >= 1
    ]
    points = [
        {
            "number": number,
            "name": shortened(group.name, _MAX_NAME),
            "shapes": shortened(group.shapes, _MAX_NAME),
            "unit": group.roofline.unit,
            "peak": group.roofline.peak / 1e6,
            "intensity": group.roofline.operations / group.roofline.ddr_bytes,
            "rate": group.roofline.operations / group.total_us / 1e6,
            "weight": group.total_us / drawn[0][1].total_us,
        }
        for number, group in drawn[:_ROOFLINE_POINTS]
    ]
    return {"bandwidth": explanation.trace.chip.ddr.bandwidth / 1e6, "points": points}
