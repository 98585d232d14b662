"""Timelines as PNG: streams, engines, and the pipes of one core."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from hwmodel.units import format_time
from opbase.reporting import tracks
from opbase.reporting.canvas import DPI, add_title, drawing, shortened
from opbase.reporting.palette import BAND, INK, MUTED, color_of, time_unit
from opbase.reporting.tracks import ENGINE_NAMES, Slice, Track
from opbase.studies.explain import Explanation, KernelGroup

# Inches.
_WIDTH, _LEFT, _RIGHT, _HEADER, _ROW, _ABOVE, _BELOW = 11.0, 1.45, 0.6, 0.75, 0.27, 0.32, 0.36
_BAR = 0.74
_MAX_STREAMS, _MAX_RANGES = 14, 4
# A track with more slices than this is shaded by how busy it is, pixel by pixel.
_MAX_BARS = 500
_PIPE_INSTRUCTIONS = 360
_LEGEND = {**ENGINE_NAMES, "host": "host", "wait": "waiting"}


class Panel(NamedTuple):
    title: str
    tracks: list[Track]
    start_us: float
    end_us: float


def draw_timeline(path: Path, title: str, explanation: Explanation) -> None:
    trace, end = explanation.trace, explanation.time_us or 1.0
    streams = tracks.folded(tracks.range_tracks(trace), _MAX_RANGES)
    streams += tracks.folded(tracks.stream_tracks(trace), _MAX_STREAMS)
    panels = [
        Panel("Streams", streams, 0, end),
        Panel("Engines", tracks.engine_tracks(trace), 0, end),
    ]
    panels += [_pipe_panel(group) for group in explanation.kernels[:1]]
    subtitle = f"{format_time(explanation.time_us)}, {explanation.summary}"
    draw_panels(path, title, subtitle, panels)


def _pipe_panel(group: KernelGroup) -> Panel:
    span = group.typical
    pipes = tracks.pipe_tracks(span, _PIPE_INSTRUCTIONS)
    end = tracks.shown_until(pipes, span, _PIPE_INSTRUCTIONS)
    part = f"the first {format_time(end - span.start_us)} of " if end < span.end_us else ""
    title = f"Pipes of core 0 in {shortened(f'{group.name} {group.shapes}', 70)}"
    return Panel(f"{title}: {part}{format_time(span.duration_us)}", pipes, span.start_us, end)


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
    edges = np.linspace(panel.start_us, panel.end_us, pixels + 1)
    for row, track in enumerate(panel.tracks):
        axes.axhspan(row - _BAR / 2, row + _BAR / 2, color=BAND, linewidth=0, zorder=0)
        if len(track.slices) > _MAX_BARS:
            _shade(axes, row, track, edges, scale)
        else:
            _draw_bars(axes, row, track, edges, scale)
        if working := [piece for piece in track.slices if piece.category != "wait"]:
            busy = f"{tracks.busy_shares(working, edges).mean():.0%}"
            place = axes.get_yaxis_transform()
            axes.text(1.008, row, busy, transform=place, va="center", size=8, color=MUTED)
    shaded = any(len(track.slices) > _MAX_BARS for track in panel.tracks)
    axes.set_title(panel.title + " (darker is busier)" * shaded, pad=5)
    axes.set_xlim(panel.start_us / scale, panel.end_us / scale)
    axes.set_ylim(len(panel.tracks) - 0.5, -0.5)
    axes.set_yticks(range(len(panel.tracks)), [shortened(t.name, 17) for t in panel.tracks])
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:.7g} {unit}" if value else "0")
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", labelsize=8)
    axes.spines["left"].set_visible(False)


def _draw_bars(axes: Axes, row: int, track: Track, edges: tracks.Floats, scale: float) -> None:
    pixel = edges[1] - edges[0]
    lanes = tracks.folded(tracks.lanes(track), 4)
    height = _BAR / len(lanes)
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


def _shade(axes: Axes, row: int, track: Track, edges: tracks.Floats, scale: float) -> None:
    groups = track.by_category()
    shares = np.array([tracks.busy_shares(slices, edges) for slices in groups.values()])
    total = shares.sum(axis=0)
    colors = shares.T @ [to_rgb(color_of(c)) for c in groups] / np.maximum(total, 1e-12)[:, None]
    opacity = np.where(total > 1e-6, 0.15 + 0.85 * np.minimum(total, 1), 0)
    image = np.clip(np.column_stack([colors, opacity]), 0, 1)[None]
    extent = (edges[0] / scale, edges[-1] / scale, row + _BAR / 2, row - _BAR / 2)
    axes.imshow(image, extent=extent, aspect="auto", interpolation="nearest")
