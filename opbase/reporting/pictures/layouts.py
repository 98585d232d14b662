"""The cost of each layout that a search simulated, against its latencies."""

from math import inf
from pathlib import Path

from matplotlib.ticker import MaxNLocator

from opbase.reporting.display.palette import INK, MUTED, SERIES
from opbase.reporting.pictures.canvas import add_title, drawing
from opbase.studies.layouts import Search

_PANELS = {"ttft": "P99 time to first token (ms)", "tpot": "P99 time per token (ms)"}


def draw_layouts(path: Path, name: str, subtitle: str, search: Search) -> None:
    """The best splits have a line over their numbers of replicas. Filled points meet the limits."""
    best = search.layouts[0]
    attempts = sorted(
        (each for each in search.attempts if each.services),
        key=lambda each: search.layouts.index(each.best) if each.best else inf,
    )
    with drawing(path, 10, 4.6) as figure:
        title = f"{name}: {best.chips} × {best.plan.chip.name} with {best.plan.parallel}"
        add_title(figure, title, subtitle)
        panels = figure.subplots(1, 2, sharey=True)
        figure.subplots_adjust(left=0.07, right=0.79, top=0.82, bottom=0.13, wspace=0.08)
        for axes, (metric, label), limit_us in zip(
            panels, _PANELS.items(), search.targets, strict=True
        ):
            for attempt, color in zip(attempts, SERIES, strict=False):
                services = sorted(attempt.services, key=lambda each: each.chips)
                points = [(getattr(each, metric).p99 / 1e3, each.chips) for each in services]
                axes.plot(*zip(*points, strict=True), color=color, label=str(attempt.plan.parallel))
                for point, each in zip(points, services, strict=True):
                    misses = search.targets.misses(each.ttft.p99, each.tpot.p99)
                    axes.plot(
                        *point, "o", color=color, markerfacecolor="white" if misses else color
                    )
            chosen = getattr(best, metric).p99 / 1e3, best.chips
            axes.plot(*chosen, "s", ms=13, mfc="none", mec=INK, label="chosen")
            if limit_us < inf:
                axes.axvline(limit_us / 1e3, color=MUTED, linestyle="--", label="limit")
                axes.set_xlim(right=min(1.05 * axes.get_xlim()[1], 3 * limit_us / 1e3))
            axes.set_xlim(left=0)
            axes.set_xlabel(label)
            axes.grid(axis="y")
        panels[0].set_ylabel("chips")
        panels[0].set_ylim(bottom=0)
        panels[0].yaxis.set_major_locator(MaxNLocator(integer=True))
        panels[1].plot([], [], "o", color=MUTED, markerfacecolor="white", label="misses a limit")
        panels[1].legend(loc="upper left", bbox_to_anchor=(1.02, 1))
