"""A sweep as a line plot, or as a heat map where lines would be too many."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from opbase.reporting.activity.tracks import Floats
from opbase.reporting.display.palette import BAND, INK, MUTED, SERIES, shortened, time_unit
from opbase.reporting.pictures.canvas import add_title, drawing, label_log_axis
from opbase.studies.grid import value_text
from opbase.studies.sweeps.sweep import OK, Sweep

_MAX_LINES, _MAX_TICKS, _MAX_LABELLED_CELLS = 4, 16, 200
_LETTERS_ACROSS = 84
_WIDE_RANGE = 30  # from which on a scale is logarithmic


def draw_sweep(path: Path, sweep: Sweep, metric: str) -> None:
    keys = list(sweep.axes)
    values = np.array(
        [row.get(metric) if row["status"] == OK else np.nan for row in sweep.rows], float
    )
    label, scale = _unit(metric, float(np.nan_to_num(values).max()))
    # The two keys with most values are drawn. Of the others, each point shows the best.
    order = sorted(range(len(keys)), key=lambda n: -len(sweep.axes[keys[n]]))
    cube = values.reshape([len(axis) for axis in sweep.axes.values()]).transpose(order) / scale
    best = np.fmax if metric.endswith(("utilization", "per_second")) else np.fmin
    table = best.reduce(cube.reshape(*(*cube.shape, 1)[:2], -1), axis=2)
    across, *others = [keys[n] for n in order]
    hidden = [key for key in others[1:] if len(sweep.axes[key]) > 1]
    remarks = [f"{len(values):,} points", *[f"the best over {', '.join(hidden)}"] * bool(hidden)]
    remarks += ["× marks where none can run"] * bool(np.isnan(table).any())
    with drawing(path, 8.5, 5.2) as figure:
        add_title(figure, sweep.title, "; ".join(remarks))
        figure.set_layout_engine("constrained", rect=(0.01, 0.01, 0.98, 0.85))
        axes = figure.add_subplot()
        axes.set_xlabel(shortened(across, 60))
        if table.shape[1] <= _MAX_LINES:
            names = [f"{key}: {value_text(v)}" for key in others[:1] for v in sweep.axes[key]]
            _draw_lines(axes, sweep.axes[across], table, names)
            axes.set_ylabel(label)
        else:
            _draw_map(figure, axes, table.T, label)
            _name_ticks(axes.xaxis, range(table.shape[0]), sweep.axes[across])
            _name_ticks(axes.yaxis, range(table.shape[1]), sweep.axes[others[0]])
            axes.set_ylabel(shortened(others[0], 40))
        _slant_if_tight(axes)


def _unit(metric: str, largest: float) -> tuple[str, float]:
    if metric.endswith("_us"):
        name = {"device_us": "device time"}
        unit, scale = time_unit(largest)
        return f"{name.get(metric, metric[:-3].replace('_', ' '))} ({unit})", scale
    if metric.endswith("utilization"):
        return f"{metric.split('_')[0]} utilisation (%)", 0.01
    return ("peak memory (MiB)", 2**20) if metric.endswith("bytes") else (metric, 1)


def _is_wide(values: Floats) -> bool:
    known = values[np.isfinite(values)]
    return bool(known.size and 0 < known.min() * _WIDE_RANGE <= known.max())


def _draw_lines(axes: Axes, settings: list[Any], table: Floats, names: list[str]) -> None:
    are_numbers = all(type(value) in (int, float) for value in settings)
    places = np.array(settings if are_numbers else range(len(settings)), float)
    order = np.argsort(places)
    marker = "o" if len(places) <= 60 else ""
    lines = []
    for column, color in zip(table.T, SERIES, strict=False):
        lines += axes.plot(places[order], column[order], color=color, marker=marker, markersize=4)
        missing = places[np.isnan(column)]
        on_axis = axes.get_xaxis_transform()
        axes.plot(missing, [0.02] * len(missing), "x", color=color, transform=on_axis)
    # Values that double from one to the next are spread evenly by a logarithmic scale.
    if len(places) > 3 and places.min() > 0 and np.median(places) < np.ptp(places) / 3:
        axes.set_xscale("log")
        label_log_axis(axes.xaxis)
    if not are_numbers or len(places) <= _MAX_TICKS:
        _name_ticks(axes.xaxis, places.tolist(), settings)
    if _is_wide(table):
        axes.set_yscale("log")
        label_log_axis(axes.yaxis)
    else:
        axes.set_ylim(0, 1.08 * np.nan_to_num(table).max() or 1)
    axes.grid(axis="y")
    if len(names) > 1:
        axes.legend(lines, [shortened(name, 50) for name in names])


def _draw_map(figure: Figure, axes: Axes, table: Floats, label: str) -> None:
    norm = LogNorm() if _is_wide(table) else Normalize()
    image = axes.imshow(table, cmap="YlGnBu", norm=norm, aspect="auto", origin="lower")
    axes.set_facecolor(BAND)
    bar = figure.colorbar(image, label=label)
    if _is_wide(table):
        label_log_axis(bar.ax.yaxis)
    rows, cols = np.nonzero(np.isnan(table))
    axes.plot(cols, rows, "x", color=MUTED, markersize=min(6, 150 / max(table.shape)))
    if table.size <= _MAX_LABELLED_CELLS and table.shape[1] <= _MAX_TICKS:
        for row, col in np.argwhere(np.isfinite(table)):
            color = "white" if norm(table[row, col]) > 0.55 else INK
            text = f"{table[row, col]:.4g}"
            axes.text(col, row, text, ha="center", va="center", size=7.5, color=color)


def _name_ticks(axis: Axis, places: Sequence[float], settings: list[Any]) -> None:
    every = -(-len(places) // _MAX_TICKS)
    names = [shortened(value_text(value), 20) for value in settings[::every]]
    axis.set_ticks(places[::every], names)


def _slant_if_tight(axes: Axes) -> None:
    labels = axes.get_xticklabels()
    if max(len(label.get_text()) for label in labels) * len(labels) > _LETTERS_ACROSS:
        for label in labels:
            label.set(rotation=30, ha="right")
