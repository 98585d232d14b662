"""Timelines as PNG: streams, engines, and the pipes of one core."""

from collections.abc import Mapping
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from hwmodel.program.instructions import Pipe
from hwmodel.spec.units import format_time
from opbase.reporting.activity import tracks
from opbase.reporting.activity.pipes import busy_ratio, pipes_of, stretch_of
from opbase.reporting.activity.tracks import Slice, Track
from opbase.reporting.display.palette import (
    BAND,
    CATEGORIES,
    INK,
    MUTED,
    color_of,
    percent_text,
    shortened,
    time_unit,
)
from opbase.reporting.pictures.canvas import DPI, add_title, drawing
from opbase.studies.explanation.bounds import PIPE_NAMES
from opbase.studies.explanation.explain import Explanation, KernelGroup

# Inches.
_WIDTH, _LEFT, _RIGHT, _HEADER, _ROW, _ABOVE, _BELOW = 11.0, 1.45, 0.6, 0.75, 0.27, 0.32, 0.36
_FOOTER, _BAR = 0.3, 0.74
_MAX_STREAMS, _MAX_RANGES = 14, 4
_CROWDED = 500  # slices on a track, for it to get a close-up
_BUCKET_PIXELS, _SHADED_PIXELS = 3, 8
_DENSE = 0.1  # of a track's time in slices too narrow to draw
_CLOSE_UP_SLICES = 24
_PIPE_INSTRUCTIONS = 200


class Panel(NamedTuple):
    title: str
    tracks: list[Track]
    end_us: float
    run_us: float | None = None  # what busy shares are taken of, if the axis is longer
    shares: Mapping[str, float] | None = None  # by track, where they are not of what is drawn


def draw_timeline(path: Path, title: str, explanation: Explanation, traced: str = "") -> None:
    """`traced` says what the trace holds, if that is only a part of the whole."""
    trace, end = explanation.trace, explanation.time_us or 1.0
    streams = tracks.folded(tracks.range_tracks(trace), _MAX_RANGES)
    streams += tracks.folded(tracks.stream_tracks(trace), _MAX_STREAMS)
    panels = [
        Panel("Streams", streams, end),
        Panel("Engines", tracks.engine_tracks(trace), end),
        *_close_up(streams),
        *map(pipe_panel, explanation.kernels[:1]),
    ]
    subtitle = f"{format_time(explanation.time_us)}, {explanation.headline}"
    draw_panels(path, title, f"Only {traced}" if traced else subtitle, panels)


def _close_up(streams: list[Track]) -> list[Panel]:
    """Where slices are too many to tell apart, a few from the middle show their pattern."""
    crowded = [track for track in streams if len(track.slices) > _CROWDED]
    if not crowded:
        return []
    slices = max(crowded, key=lambda track: (track.name != "host", len(track.slices))).slices
    few = slices[len(slices) // 2 :][:_CLOSE_UP_SLICES]
    start, end = few[0].start_us, few[-1].end_us
    shown = [track for track in tracks.window(streams, start, end, start) if track.slices]
    return [Panel(f"Streams in close-up, from {format_time(start)} on", shown, end - start)]


def pipe_panel(group: KernelGroup) -> Panel:
    pipes, duration = pipes_of(group.timing, _PIPE_INSTRUCTIONS), group.timing.duration_us
    shown = tracks.window(pipes.tracks, 0, pipes.until_us)
    if shown:
        shown[0].slices.insert(0, Slice(0, group.timing.launch_us, "launch", "wait"))
    kernel = shortened(f"{group.name} {group.shapes}", 60)
    part = f"the first {format_time(pipes.until_us)} of " * pipes.is_cut + format_time(duration)
    title = f"Core 0 in {kernel}, bound by {group.bound}: {part}"
    shares = {PIPE_NAMES[p]: busy_ratio(group.timing, p, stretch_of(group.typical)) for p in Pipe}
    return Panel(title, shown, pipes.until_us, shares=shares)


def draw_panels(
    path: Path, title: str, subtitle: str, panels: list[Panel], width: float = _WIDTH
) -> None:
    panels = [panel for panel in panels if panel.tracks]
    header = _HEADER if title else 0.0
    height = header + sum(_ABOVE + _ROW * len(panel.tracks) + _BELOW for panel in panels) + _FOOTER
    with drawing(path, width, height) as figure:
        if title:
            add_title(figure, title, subtitle)
        top = height - header
        for panel in panels:
            inner = _ROW * len(panel.tracks)
            top -= _ABOVE + inner
            box = (_LEFT / width, top / height, 1 - (_LEFT + _RIGHT) / width, inner / height)
            _draw_panel(figure.add_axes(box), panel, round((width - _LEFT - _RIGHT) * DPI))
            top -= _BELOW
        _add_legend(figure, panels)


def _add_legend(figure: Figure, panels: list[Panel]) -> None:
    used = {piece.category for panel in panels for t in panel.tracks for piece in t.slices}
    keys = [Patch(color=c, label=name) for key, (name, c) in CATEGORIES.items() if key in used]
    if keys:
        figure.legend(
            handles=keys,
            ncols=len(keys),
            loc="lower center",
            fontsize=8,
            handlelength=0.9,
            handletextpad=0.4,
            columnspacing=1.1,
        )


def _draw_panel(axes: Axes, panel: Panel, pixels: int) -> None:
    unit, scale = time_unit(panel.end_us)
    edges = np.linspace(0, panel.end_us, pixels + 1)
    for row, track in enumerate(panel.tracks):
        axes.axhspan(row - _BAR / 2, row + _BAR / 2, color=BAND, linewidth=0, zorder=0)
        lanes = tracks.folded(tracks.lanes(track), 4)
        for number, lane in enumerate(lanes):
            height = _BAR / len(lanes)
            _draw_lane(axes, lane, row - _BAR / 2 + number * height, height, edges, scale)
        for piece in track.slices if len(lanes) == 1 else ():
            _label(axes, row, piece, edges, scale)
        if working := [piece for piece in track.slices if piece.category != "wait"]:
            whole = np.array([0, panel.run_us or panel.end_us])
            busy = (
                panel.shares[track.name] if panel.shares else tracks.busy_shares(working, whole)[0]
            )
            place = axes.get_yaxis_transform()
            axes.text(
                1.008, row, percent_text(busy), transform=place, va="center", size=8, color=MUTED
            )
    axes.set_title(panel.title, pad=5)
    meaning = "whole\nkernel" if panel.shares else "busy"
    axes.text(1.008, 1, meaning, transform=axes.transAxes, va="bottom", size=7, color=MUTED)
    axes.set_xlim(0, panel.end_us / scale)
    axes.set_ylim(len(panel.tracks) - 0.5, -0.5)
    axes.set_yticks(range(len(panel.tracks)), [shortened(t.name, 17) for t in panel.tracks])
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:.7g} {unit}" if value else "0")
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", labelsize=8)
    axes.spines["left"].set_visible(False)


def _draw_lane(
    axes: Axes, lane: Track, top: float, height: float, edges: tracks.Floats, scale: float
) -> None:
    """The inked area is the busy time: slices too narrow to draw fill buckets that high."""
    pixel = edges[1] - edges[0]
    lengths = np.array([piece.end_us - piece.start_us for piece in lane.slices]) / pixel
    # Thin bars would hide the buckets between them.
    is_dense = lengths[lengths < 2].sum() > _DENSE * lengths.sum()
    is_wide = lengths >= (2 * _BUCKET_PIXELS if is_dense else 2)
    wide = list(compress(lane.slices, is_wide))
    # Neighbours that touch differ in shade, since a gap would misstate the idle time.
    colors, is_pale = [], False
    for number, piece in enumerate(wide):
        before, is_long = wide[number - 1], piece.end_us - piece.start_us > _SHADED_PIXELS * pixel
        touches = number > 0 and piece.start_us - before.end_us < pixel
        is_pale = touches and is_long and before.category == piece.category and not is_pale
        colors.append((color_of(piece.category), 0.75 if is_pale else 1.0))
    bars = [(s.start_us / scale, (s.end_us - s.start_us) / scale) for s in wide]
    axes.broken_barh(bars, (top, height), facecolors=colors, linewidth=0, snap=False)
    narrow = Track("", list(compress(lane.slices, ~is_wide)))
    buckets = np.linspace(edges[0], edges[-1], len(edges) // _BUCKET_PIXELS)
    groups, floor = narrow.by_category(), np.full(len(buckets) - 1, top + height)
    for category in sorted(groups, key=lambda category: (category in ("wait", "stall"), category)):
        shares = tracks.busy_shares(groups[category], buckets)
        # Rare work keeps half a pixel of height.
        heights = np.where(shares > 1e-6, np.maximum(shares * height, 0.5 / (_ROW * DPI)), 0)
        level = np.maximum(floor - heights, top)
        look: dict[str, Any] = {
            "color": color_of(category),
            "linewidth": 0,
            "zorder": 0.5,
            "snap": False,
        }
        axes.stairs(level, buckets / scale, baseline=floor, fill=True, **look)
        floor = level


def _label(axes: Axes, row: int, piece: Slice, edges: tracks.Floats, scale: float) -> None:
    end = min(piece.end_us, edges[-1])
    # Chinese characters are twice as wide, and take three bytes.
    letters = (len(piece.name) + len(piece.name.encode())) / 2
    if (end - piece.start_us) / (edges[1] - edges[0]) > 8 * letters + 10:
        color = INK if piece.category in ("wait", "range", "stall") else "white"
        middle = (piece.start_us + end) / 2 / scale
        axes.text(middle, row, piece.name, ha="center", va="center_baseline", size=7.5, color=color)
