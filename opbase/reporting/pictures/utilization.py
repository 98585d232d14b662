"""How busy each resource is over time, and the memory in use, as PNG."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from hwmodel.spec.units import format_size, format_time
from hwmodel.system.trace import Trace
from opbase.reporting.activity import tracks
from opbase.reporting.display.palette import BAND, MUTED, RESOURCE_NAMES, color_of, time_unit
from opbase.reporting.pictures.canvas import add_title, drawing

_BINS = 600
_WIDTH, _HEADER, _ROW, _FOOTER = 11.0, 0.85, 0.56, 0.4


def draw_utilization(
    path: Path, title: str, trace: Trace, time_us: float, traced: str = ""
) -> None:
    edges = np.linspace(0, time_us or 1.0, _BINS + 1)
    series, means = tracks.utilization_over_time(trace, edges), trace.utilization(time_us)
    shown = [r for r in RESOURCE_NAMES if r in series or r in ("cube", "vector", "ddr")]
    unit, scale = time_unit(time_us)
    height = _HEADER + _ROW * (len(shown) + 1) + _FOOTER
    with drawing(path, _WIDTH, height) as figure:
        subtitle = f"Share of each peak in use (a row is 0 to 100%), over {format_time(time_us)}"
        add_title(figure, title, subtitle + f", which is only {traced}" * bool(traced))
        figure.subplots_adjust(0.09, _FOOTER / height, 0.885, 1 - _HEADER / height, hspace=0.22)
        rows: list[Axes] = figure.subplots(len(shown) + 1, squeeze=False)[:, 0].tolist()
        for axes, resource in zip(rows, shown, strict=False):
            shares = series.get(resource, np.zeros(_BINS))
            axes.stairs(shares, edges / scale, fill=True, color=color_of(resource))
            axes.set_ylim(0, 1)
            _label_row(axes, RESOURCE_NAMES[resource], f"{means.get(resource, 0):.1%}", "mean")
        _draw_memory(rows[-1], tracks.memory_steps(trace, edges[-1], _BINS), scale)
        for axes in rows:
            axes.set_xlim(0, edges[-1] / scale)
        for axes in rows[:-1]:
            axes.set_xticks([])
        rows[-1].xaxis.set_major_formatter(lambda at, _: f"{at:.7g} {unit}" if at else "0")


def _draw_memory(axes: Axes, steps: tracks.Floats, scale: float) -> None:
    times, live, reserved = steps.T
    for sizes, kind in ((reserved, "pool"), (live, "live")):
        axes.fill_between(times / scale, sizes, step="post", color=color_of(kind), linewidth=0)
    axes.set_ylim(0, max(reserved.max(), live.max(), 1))
    _label_row(axes, "memory", format_size(live.max()), "peak; pale: pool")


def _label_row(axes: Axes, name: str, figure: str, meaning: str) -> None:
    axes.set_facecolor(BAND)
    axes.set_yticks([])
    axes.spines[:].set_visible(False)
    axes.text(-0.01, 0.5, name, transform=axes.transAxes, ha="right", va="center")
    axes.text(1.01, 0.5, figure, transform=axes.transAxes, weight="bold")
    axes.text(1.01, 0.14, meaning, transform=axes.transAxes, size=7.5, color=MUTED)
