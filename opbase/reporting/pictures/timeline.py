"""Timelines as PNG: streams, engines, and the pipes of one core."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from opbase.reporting.activity import tracks
from opbase.reporting.activity.pipes import pipes_of
from opbase.reporting.activity.tracks import ENGINE_NAMES, Slice, Track
from opbase.reporting.palette import (
    BAND,
    INK,
    MUTED,
    color_of,
    percent_text,
    shortened,
    time_text,
    time_unit,
)
from opbase.reporting.pictures.canvas import DPI, add_title, drawing
from opbase.studies.explanation.explain import Explanation, KernelGroup

# Inches.
_WIDTH, _LEFT, _RIGHT, _HEADER, _ROW, _ABOVE, _BELOW = 11.0, 1.45, 0.6, 0.75, 0.27, 0.32, 0.36
_BAR = 0.74
_MAX_STREAMS, _MAX_RANGES = 14, 4
# A track with more slices than this shows how busy it is instead.
_MAX_BARS = 500
_CLOSE_UP_SLICES = 24
_PIPE_INSTRUCTIONS = 200
_LEGEND = {**ENGINE_NAMES, "host": "host", "wait": "waiting"}


class Panel(NamedTuple):
    title: str
    tracks: list[Track]
    end_us: float
    run_us: float | None = None  # what busy shares are taken of, if the axis is longer


def draw_timeline(path: Path, title: str, explanation: Explanation) -> None:
    trace, end = explanation.trace, explanation.time_us or 1.0
    streams = tracks.folded(tracks.range_tracks(trace), _MAX_RANGES)
    streams += tracks.folded(tracks.stream_tracks(trace), _MAX_STREAMS)
    panels = [
        Panel("Streams", streams, end),
        Panel("Engines", tracks.engine_tracks(trace), end),
        *_close_up(streams),
        *map(pipe_panel, explanation.kernels[:1]),
    ]
    subtitle = f"{time_text(explanation.time_us)}, {explanation.headline}"
    draw_panels(path, title, subtitle, panels)


def _close_up(streams: list[Track]) -> list[Panel]:
    """Where slices are too many to tell apart, a few from the middle show their pattern."""
    crowded = [track for track in streams if len(track.slices) > _MAX_BARS]
    if not crowded:
        return []
    slices = max(crowded, key=lambda track: (track.name != "host", len(track.slices))).slices
    few = slices[len(slices) // 2 :][:_CLOSE_UP_SLICES]
    start, end = few[0].start_us, few[-1].end_us
    shown = [track for track in tracks.window(streams, start, end, start) if track.slices]
    return [Panel(f"Streams in close-up, from {time_text(start)} on", shown, end - start)]


def pipe_panel(group: KernelGroup) -> Panel:
    pipes, duration = pipes_of(group.timing, _PIPE_INSTRUCTIONS), group.timing.duration_us
    shown = tracks.window(pipes.tracks, 0, pipes.until_us)
    if shown:
        shown[0].slices.insert(0, Slice(0, group.timing.launch_us, "launch", "wait"))
    kernel = shortened(f"{group.name} {group.shapes}", 60)
    part = f"the first {time_text(pipes.until_us)} of " * pipes.is_cut + time_text(duration)
    return Panel(f"Core 0 in {kernel}, bound by {group.bound}: {part}", shown, pipes.until_us)


def draw_panels(
    path: Path, title: str, subtitle: str, panels: list[Panel], width: float = _WIDTH
) -> None:
    panels = [panel for panel in panels if panel.tracks]
    header = _HEADER if title else 0.0
    height = header + sum(_ABOVE + _ROW * len(panel.tracks) + _BELOW for panel in panels) + 0.05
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
    used = {s.category for panel in panels for t in panel.tracks for s in t.slices if s.span}
    keys = [Patch(color=color_of(key), label=name) for key, name in _LEGEND.items() if key in used]
    if keys:
        figure.axes[0].legend(
            handles=keys,
            ncols=len(keys),
            loc="lower right",
            bbox_to_anchor=(1, 1),
            borderaxespad=0,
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
        if len(track.slices) > _MAX_BARS:
            _stack(axes, row, track, edges, scale)
        else:
            _draw_bars(axes, row, track, edges, scale)
        if working := [piece for piece in track.slices if piece.category != "wait"]:
            whole = np.array([0, panel.run_us or panel.end_us])
            busy = percent_text(tracks.busy_shares(working, whole)[0])
            place = axes.get_yaxis_transform()
            axes.text(1.008, row, busy, transform=place, va="center", size=8, color=MUTED)
    stacked = any(len(track.slices) > _MAX_BARS for track in panel.tracks)
    axes.set_title(panel.title + " (height is the share of time busy)" * stacked, pad=5)
    axes.set_xlim(0, panel.end_us / scale)
    axes.set_ylim(len(panel.tracks) - 0.5, -0.5)
    axes.set_yticks(range(len(panel.tracks)), [shortened(t.name, 17) for t in panel.tracks])
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:.7g} {unit}" if value else "0")
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", labelsize=8)
    axes.spines["left"].set_visible(False)


def _draw_bars(axes: Axes, row: int, track: Track, edges: tracks.Floats, scale: float) -> None:
    pixel = edges[1] - edges[0]
    lanes = tracks.folded(tracks.lanes(track), 4)
    height = _BAR / max(len(lanes), 1)
    for number, lane in enumerate(lanes):
        # Slivers are widened to be seen, and wide bars give up a pixel to stand apart.
        pixels = np.array([(piece.end_us - piece.start_us) / pixel for piece in lane.slices])
        widths = np.where(pixels > 3, pixels - 1, np.maximum(pixels, 0.6)) * pixel / scale
        axes.broken_barh(
            [(s.start_us / scale, width) for s, width in zip(lane.slices, widths, strict=True)],
            (row - _BAR / 2 + number * height, height),
            facecolors=[color_of(piece.category) for piece in lane.slices],
            linewidth=0,
            snap=False,
        )
    if len(lanes) == 1:
        for piece in track.slices:
            _label(axes, row, piece, edges, scale)


def _label(axes: Axes, row: int, piece: Slice, edges: tracks.Floats, scale: float) -> None:
    end = min(piece.end_us, edges[-1])
    # Chinese characters are twice as wide, and take three bytes.
    letters = (len(piece.name) + len(piece.name.encode())) / 2
    if (end - piece.start_us) / (edges[1] - edges[0]) > 8 * letters + 10:
        color = {"wait": MUTED, "range": INK}.get(piece.category, "white")
        middle = (piece.start_us + end) / 2 / scale
        axes.text(middle, row, piece.name, ha="center", va="center_baseline", size=7.5, color=color)


def _stack(axes: Axes, row: int, track: Track, edges: tracks.Floats, scale: float) -> None:
    edges = np.linspace(edges[0], edges[-1], len(edges) // 2)
    groups = track.by_category()
    floor = np.full(len(edges) - 1, row + _BAR / 2)
    for category in sorted(groups, key=lambda category: (category == "wait", category)):
        shares = tracks.busy_shares(groups[category], edges)
        # Rare work keeps a visible height.
        heights = np.where(shares > 1e-6, np.maximum(shares, 0.04), 0) * _BAR
        top = np.maximum(floor - heights, row - _BAR / 2)
        axes.stairs(top, edges / scale, baseline=floor, fill=True, color=color_of(category))
        floor = top
