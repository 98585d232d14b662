"""The result of tuning a script's Triton kernels, in the terminal, as JSON and as a page."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.text import Text

from hwmodel.spec.units import format_time
from opbase.core.files import earlier_outputs, staged
from opbase.reporting.display.overview import Overview
from opbase.reporting.display.terminal import console
from opbase.reporting.exports.json_files import write_json
from opbase.reporting.searches.tunings import (
    TUNING_FILES,
    ShownSearch,
    print_search,
    search_json,
    with_searches,
)

if TYPE_CHECKING:
    from opbase.studies.tuning.triton import KernelTuning

SCRIPT_TUNING_FILES = {name: TUNING_FILES[name] for name in ("tuning.json", "tuning.html")}


def tunings_json(tunings: Sequence[KernelTuning], top: int | None) -> dict[str, Any]:
    default_us, tuned_us = _totals(tunings)
    return {
        "chip": tunings[0].call.device.chip.name,
        "default_us": default_us,
        "tuned_us": tuned_us,
        "speedup": default_us / tuned_us,
        "verified": tunings[0].verified,
        "kernels": [
            {
                "name": each.call.function.__name__,
                "source": str(each.call.source),
                "launches": each.launches,
                "default_us": each.default_us,
                "tuned_us": each.tuned_us,
                "settings": each.chosen.point if each.chosen else each.default,
                "config": each.config,
                "grid": each.grid,
                **search_json(each.search, top),
            }
            for each in tunings
        ],
    }


def print_tunings(name: str, tunings: Sequence[KernelTuning], top: int) -> None:
    place = f" on {tunings[0].call.device.chip.name}: {_outcome(tunings)}"
    console().print(Text.assemble((name, "bold"), place))
    for each in tunings:
        print_search(_shown(each), top)


def write_tunings(name: str, tunings: Sequence[KernelTuning], folder: Path) -> None:
    from opbase.reporting.page.render import write_overview

    bare = Overview(name, tunings[0].call.device.chip.name, f"Tuned, {_outcome(tunings)}.", {})
    with staged(folder, earlier_outputs(folder, SCRIPT_TUNING_FILES)) as draft:
        write_json(draft / "tuning.json", tunings_json(tunings, None))
        write_overview(draft / "tuning.html", with_searches(bare, [*map(_shown, tunings)]))


def _outcome(tunings: Sequence[KernelTuning]) -> str:
    default_us, tuned_us = _totals(tunings)
    verdict = "values as before" if tunings[0].verified else "values not checked"
    change = f"{format_time(default_us)} → {format_time(tuned_us)} ({default_us / tuned_us:.2f}×)"
    return f"its Triton kernels take {change}, {verdict}"


def _shown(tuning: KernelTuning) -> ShownSearch:
    title = f"{tuning.call.function.__name__}, launched at line {tuning.call.source.line}"
    listing = tuning.config + (f"\n# with the grid {tuning.grid}" if tuning.grid else "")
    default, chosen = (
        (tuning.default, tuning.default_us),
        tuning.chosen.point if tuning.chosen else {},
    )
    return ShownSearch(title, tuning.search, *default, chosen, {"To paste": listing})


def _totals(tunings: Sequence[KernelTuning]) -> tuple[float, float]:
    default_us = sum(each.default_us * each.launches for each in tunings)
    return default_us, sum(each.tuned_us * each.launches for each in tunings)
