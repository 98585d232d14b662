"""The landscape of a tuning: every simulated candidate, against each setting."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.gridspec import SubplotSpec

from hwmodel.spec.units import format_time
from opbase.reporting.display.palette import MUTED, SERIES, shortened, time_unit
from opbase.reporting.pictures.canvas import add_title, drawing, label_log_axis
from opbase.studies.grid import value_text
from opbase.studies.tuning.search import Search
from opbase.studies.tuning.tuner import Tuning

_MAX_SEARCHES, _MAX_VALUES = 6, 18
_WIDTH, _HEADER, _ROW = 11.0, 0.7, 3.4


def draw_landscape(path: Path, tuning: Tuning) -> None:
    searches = [(t.step.title, t.search, t.step.time_us) for t in tuning.steps]
    if tuning.params is not None:
        searches.insert(0, ("params", tuning.params, tuning.before.time_us))
    searches = [each for each in searches if each[1].trials][:_MAX_SEARCHES]
    height = _HEADER + _ROW * len(searches)
    with drawing(path, _WIDTH, height) as figure:
        change = f"{format_time(tuning.before.time_us)} → {format_time(tuning.after.time_us)}"
        key = "Each dot is a candidate alone; the star is the fastest, the line the default."
        add_title(
            figure,
            f"Tuning {tuning.workload.name} on {tuning.workload.chip.name}",
            f"The whole run: {change}. {key}",
        )
        if searches:
            figure.set_layout_engine("constrained", rect=(0.01, 0, 0.98, 1 - _HEADER / height))
            grid = figure.add_gridspec(len(searches))
            for row, (title, search, default_us) in enumerate(searches):
                _draw_search(grid[row], title, search, default_us)


def _draw_search(cell: SubplotSpec, title: str, search: Search, default_us: float) -> None:
    keys = [key for key, values in search.axes.items() if len(values) > 1] or [*search.axes][:1]
    shown = {key: _values_shown(search, key) for key in keys}
    grid = cell.subgridspec(1, len(keys), width_ratios=[len(v) + 1 for v in shown.values()])
    row: list[Axes] = grid.subplots(sharey=True, squeeze=False)[0].tolist()
    times = np.array([trial.time_us for trial in search.trials])
    unit, scale = time_unit(max(times.max(), default_us))
    for axes, (key, names) in zip(row, shown.items(), strict=True):
        settings = [value_text(trial.point[key]) for trial in search.trials]
        places = np.array([names.index(s) if s in names else np.nan for s in settings])
        jitter = 0.4 * ((np.arange(len(times)) * 0.618 + 0.5) % 1 - 0.5)
        axes.scatter(places + jitter, times / scale, 16, SERIES[0], alpha=0.55, linewidths=0)
        axes.plot(places[0], times[0] / scale, "*", color=SERIES[3], markersize=12)
        axes.axhline(default_us / scale, color=MUTED, linestyle="--", linewidth=1)
        slanted: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        labels = [shortened(name, 20) for name in names]
        axes.set_xticks(
            range(len(names)), labels, size=8, **slanted if max(map(len, names)) > 5 else {}
        )
        cut = f" (the best {len(names)} values)" * bool(np.isnan(places).any())
        axes.set(xlim=(-0.6, len(names) - 0.4), xlabel=shortened(key, 30) + cut)
        axes.grid(axis="y")
    if max(times.max(), default_us) > 10 * times.min() > 0:
        row[0].set_yscale("log")
        label_log_axis(row[0].yaxis)
    row[0].set_ylabel(f"time ({unit})")
    row[0].set_title(shortened(title, 100))


def _values_shown(search: Search, key: str) -> list[str]:
    """Those of the fastest trials, in the order of the space."""
    fastest = list(dict.fromkeys(value_text(trial.point[key]) for trial in search.trials))
    names = dict.fromkeys(map(value_text, search.axes[key]))
    return [name for name in names if name in fastest[:_MAX_VALUES]]
