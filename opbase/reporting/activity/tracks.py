"""A trace laid out as tracks of slices, for every kind of timeline."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwmodel.system.trace import MemorySample, Span, Trace

Floats = NDArray[np.float64]

ENGINE_NAMES = {
    "h2d": "H2D copy",
    "cube": "cube kernels",
    "vector": "vector kernels",
    "mixed": "mixed kernels",
    "d2d": "D2D copy",
    "link": "chip link",
    "d2h": "D2H copy",
}


class Slice(NamedTuple):
    start_us: float
    end_us: float
    name: str
    category: str  # decides the colour
    span: Span | None = None
    source: str = ""  # the file and line of an instruction


@dataclass
class Track:
    name: str
    slices: list[Slice]  # in order of start

    def by_category(self) -> dict[str, list[Slice]]:
        groups = defaultdict(list)
        for piece in self.slices:
            groups[piece.category].append(piece)
        return groups


def slice_of(span: Span) -> Slice:
    label = f"wait for {span.name}" if span.kind == "wait" else span.name
    return Slice(span.start_us, span.end_us, label, span.engine or span.kind, span)


def stream_tracks(trace: Trace) -> list[Track]:
    """The host first, then each stream that did something."""
    spans = [span for span in trace.spans if span.kind != "range"]
    tracks = _grouped((span.stream, span) for span in spans)
    return sorted(tracks, key=lambda track: (track.name != "host", track.slices[0].start_us))


def engine_tracks(trace: Trace) -> list[Track]:
    """Slices of one engine may overlap: kernels share the cores, and copies the link."""
    spans = [span for span in trace.spans if span.engine in ENGINE_NAMES]
    tracks = _grouped((ENGINE_NAMES[span.engine], span) for span in spans)
    return sorted(tracks, key=lambda track: list(ENGINE_NAMES.values()).index(track.name))


def range_tracks(trace: Trace) -> list[Track]:
    """The program's named ranges, with inner ones on later tracks."""
    ranges = _grouped(("ranges", span) for span in trace.spans if span.kind == "range")
    return [lane for track in ranges for lane in lanes(track)]


def lanes(track: Track) -> list[Track]:
    """Splits a track into as few as keep its slices from overlapping."""
    made: list[Track] = []
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for piece in track.slices:
        while busy and busy[0][0] <= piece.start_us + 1e-9:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(made))
            made.append(Track(f"{track.name} ({len(made) + 1})" if made else track.name, []))
        lane = heapq.heappop(free)
        made[lane].slices.append(piece)
        heapq.heappush(busy, (piece.end_us, lane))
    return made


def folded(tracks: list[Track], most: int) -> list[Track]:
    """At most that many tracks. The last one then holds all the rest."""
    if len(tracks) <= most:
        return tracks
    rest = [piece for track in tracks[most - 1 :] for piece in track.slices]
    rest.sort(key=lambda piece: piece.start_us)
    return [*tracks[: most - 1], Track(f"{len(tracks) - most + 1:,} more", rest)]


def window(tracks: list[Track], start_us: float, end_us: float, zero_us: float = 0) -> list[Track]:
    """The parts of the slices between two times, on a clock that starts at `zero_us`."""
    return [
        Track(
            track.name,
            [
                piece._replace(
                    start_us=max(piece.start_us, start_us) - zero_us,
                    end_us=min(piece.end_us, end_us) - zero_us,
                )
                for piece in track.slices
                if piece.end_us > start_us and piece.start_us < end_us
            ],
        )
        for track in tracks
    ]


def binned(starts: Floats, ends: Floats, rates: Floats, edges: Floats) -> Floats:
    """The mean in each bin of the sum of `rates`, each of which lasts from its start to its end."""
    times = np.concatenate([starts, ends])
    if not len(times):
        return np.zeros(len(edges) - 1)
    order = np.argsort(times, kind="stable")
    times, level = times[order], np.cumsum(np.concatenate([rates, -rates])[order])
    area = np.concatenate([[0.0], np.cumsum(level[:-1] * np.diff(times))])
    means: Floats = np.diff(np.interp(edges, times, area)) / np.diff(edges)
    return np.maximum(means, 0.0)


def busy_shares(slices: list[Slice], edges: Floats) -> Floats:
    starts, ends = np.array([piece[:2] for piece in slices]).T
    return np.minimum(binned(starts, ends, np.ones(len(slices)), edges), 1.0)


def utilization_over_time(trace: Trace, edges: Floats) -> dict[str, Floats]:
    """Each span counts as drawing on its resources evenly."""
    draws = defaultdict(list)
    for span in trace.spans:
        if span.end_us > span.start_us:
            for resource, time in trace.capacity_us(span).items():
                if time:
                    draws[resource].append((span.start_us, span.end_us, time / span.duration_us))
    columns = {resource: np.array(rows).T for resource, rows in draws.items()}
    return {r: np.minimum(binned(c[0], c[1], c[2], edges), 1.0) for r, c in columns.items()}


def memory_steps(trace: Trace, end_us: float, most: int) -> Floats:
    """Rows of time, live bytes and reserved bytes. Thinning to about `most` keeps the peaks."""
    samples = np.array(trace.memory or [MemorySample(0.0, 0, 0)], np.float64)
    if len(samples) > most:
        cuts = np.unique(samples[:, 0] // (end_us / most), return_index=True)[1]
        samples = np.column_stack([samples[cuts, 0], np.maximum.reduceat(samples[:, 1:], cuts)])
    return np.vstack([samples, [max(end_us, samples[-1, 0]), *samples[-1, 1:]]])


def _grouped(named: Iterable[tuple[str, Span]]) -> list[Track]:
    groups = defaultdict(list)
    for name, span in named:
        if span.end_us > span.start_us:
            groups[name].append(slice_of(span))
    return [
        Track(name, sorted(slices, key=lambda piece: (piece.start_us, -piece.end_us)))
        for name, slices in groups.items()
    ]
