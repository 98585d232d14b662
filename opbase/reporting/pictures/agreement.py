"""Predicted against measured time, as PNG."""

from pathlib import Path

import numpy as np

from opbase.reporting.display.palette import BAND, MUTED, SERIES, shortened
from opbase.reporting.pictures.canvas import add_title, drawing
from opbase.studies.replay import Replay

_BAND = 0.15


def draw_agreement(path: Path, result: Replay) -> None:
    errors = result.errors()
    assert errors is not None
    groups = list(result.by_operator.items())
    if len(groups) > len(SERIES):
        rest = [n for _, numbers in groups[len(SERIES) - 1 :] for n in numbers]
        groups[len(SERIES) - 1 :] = [("others", rest)]
    times = np.array([result.measured_us, result.predicted_us], np.float64)
    known = (times[0] > 0) & (times[1] > 0) & (np.array(result.models) != "unknown")
    ends = np.array([times[:, known].min() / 1.5, times[:, known].max() * 1.5])
    with drawing(path, 6.6, 6.8) as figure:
        add_title(
            figure,
            f"{result.profile.table.path.name} on {result.chip.name}",
            f"{errors.rows:,} rows: total {errors.total:+.1%}, mean error {errors.mean:.1%}, "
            f"time-weighted {errors.time_weighted:.1%}. The band is ±{_BAND:.0%}.",
        )
        axes = figure.add_axes((0.12, 0.08, 0.84, 0.8), xscale="log", yscale="log")
        axes.fill_between(ends, ends * (1 - _BAND), ends * (1 + _BAND), fc=BAND, ec=MUTED, lw=0.3)
        axes.plot(ends, ends, color=MUTED, linewidth=0.6)
        dots = [
            axes.plot(
                *times[:, numbers][:, known[numbers]], ".", color=color, alpha=0.65, zorder=9 - n
            )[0]
            for n, ((_, numbers), color) in enumerate(zip(groups, SERIES, strict=False))
        ]
        axes.legend(dots, [shortened(name, 32) for name, _ in groups], loc="upper left")
        axes.set(xlim=ends, ylim=ends, xlabel="measured (us)", ylabel="predicted (us)")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter("{x:,g}" if ends[1] < 10 * ends[0] else "")
        axes.grid(linewidth=0.5)
