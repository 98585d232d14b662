"""Matplotlib set-up for every PNG: one style, no global state, and users' names as plain text."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from opbase.core.files import replacing
from opbase.reporting.display.palette import INK, MUTED, RULE, shortened
from opbase.reporting.kinds import PICTURE

DPI = 130
_CHINESE_FONTS = (
    "Noto Sans CJK SC", "Noto Sans CJK JP", "Source Han Sans SC", "PingFang SC", "Hiragino Sans GB",
    "Microsoft YaHei", "SimHei", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Arial Unicode MS",
)  # fmt: skip


@cache
def _style() -> dict[Any, Any]:
    installed = set(font_manager.get_font_names())
    return {
        "font.family": ["DejaVu Sans", *[name for name in _CHINESE_FONTS if name in installed][:1]],
        "font.size": 9,
        "text.parse_math": False,
        "text.usetex": False,
        "text.color": INK,
        "axes.edgecolor": RULE,
        "axes.labelcolor": MUTED,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 9.5,
        "axes.axisbelow": True,
        "grid.color": RULE,
        "legend.frameon": False,
        "xtick.color": RULE,
        "ytick.color": RULE,
        "xtick.labelcolor": MUTED,
        "ytick.labelcolor": INK,
    }


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure of that many inches, saved when the block ends."""
    with matplotlib.rc_context(_style()), warnings.catch_warnings():
        # Without a font for some script the picture shows boxes, which says as much.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(width, height), dpi=DPI)
        yield figure
        with replacing(path, PICTURE) as draft:
            figure.savefig(draft, format="png", metadata={"Software": None})


def add_title(figure: Figure, title: str, subtitle: str = "") -> None:
    width, height = figure.get_size_inches()
    left = 0.2 / width
    figure.text(left, 1 - 0.32 / height, shortened(title, int(width * 8)), size=13, weight="bold")
    figure.text(left, 1 - 0.55 / height, shortened(subtitle, int(width * 14)), color=MUTED)


def label_log_axis(axis: Axis) -> None:
    """Plain numbers. Matplotlib's own labels are mathtext, which is off here."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    axis.set_major_formatter(lambda value, _: f"{value:,.7g}")
    axis.set_minor_locator(NullLocator())
