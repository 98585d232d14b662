"""The result of tuning a script's Triton kernels, in the terminal and as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.text import Text

from hwmodel.spec.units import format_time
from opbase.reporting.display.terminal import console
from opbase.reporting.searches.tunings import ShownSearch, print_search, search_json

if TYPE_CHECKING:
    from opbase.studies.tuning.triton import KernelTuning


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
    out, (default_us, tuned_us) = console(), _totals(tunings)
    change = f"{format_time(default_us)} → {format_time(tuned_us)}"
    verdict = "values as before" if tunings[0].verified else "values not checked"
    place = f" on {tunings[0].call.device.chip.name}: its Triton kernels take "
    gain = f" ({default_us / tuned_us:.2f}×), {verdict}"
    out.print(Text.assemble((name, "bold"), place, (change, "bold"), gain))
    for each in tunings:
        title = f"{each.call.function.__name__}, launched at line {each.call.source.line}"
        listing = each.config + (f"\n# with the grid {each.grid}" if each.grid else "")
        chosen = each.chosen.point if each.chosen else {}
        default = each.default, each.default_us
        print_search(ShownSearch(title, each.search, *default, chosen, {"To paste": listing}), top)


def _totals(tunings: Sequence[KernelTuning]) -> tuple[float, float]:
    default_us = sum(each.default_us * each.launches for each in tunings)
    return default_us, sum(each.tuned_us * each.launches for each in tunings)
