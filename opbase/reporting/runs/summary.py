"""The rows that describe a run, shared by the terminal and the HTML report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hwmodel.spec.units import format_size, format_time
from opbase.frontends.result import RunResult
from opbase.reporting.display.overview import Chart, Overview, Rows, Series
from opbase.reporting.display.palette import RESOURCE_NAMES, percent_text, shortened
from opbase.reporting.runs.hot_lines import KERNELS_WITH_LINES, hot_lines_json
from opbase.studies.explanation.explain import (
    CollectiveGroup,
    Explanation,
    KernelGroup,
    explain,
    shares_text,
)

if TYPE_CHECKING:
    from opbase.studies.advice import Advice

AdviceByVariant = Mapping[str, Sequence["Advice"]]
_MAX_SHAPES = 64
VERDICTS = {True: "correct", False: "WRONG", None: "not checked"}


def explanations(result: RunResult) -> dict[str, Explanation]:
    return {name: explain(v.trace, v.time_us) for name, v in result.variants.items()}


def chip_names(result: RunResult) -> list[str]:
    return list(dict.fromkeys(variant.trace.chip.name for variant in result.variants.values()))


def run_json(result: RunResult, advice: AdviceByVariant | None = None) -> dict[str, Any]:
    """What `--json` prints: the result, with an explanation of each variant."""
    data = result.to_json()
    data["chip"] = next(iter(chip_names(result)), result.chip.name)
    for name, explanation in explanations(result).items():
        data["variants"][name]["chip"] = explanation.trace.chip.name
        data["variants"][name]["explain"] = explanation.to_json()
        if advice and name in advice:
            kernels = data["variants"][name]["explain"]["kernels"]
            for described, group in zip(
                kernels[:KERNELS_WITH_LINES], explanation.kernels, strict=False
            ):
                described["hot_lines"] = hot_lines_json(group)
    for name, pieces in (advice or {}).items():
        data["variants"][name]["advice"] = [piece._asdict() for piece in pieces]
    return data


def variant_rows(result: RunResult) -> Rows:
    """Speed-ups are against the slowest variant."""
    variants = result.variants
    used = {name: variant.utilization for name, variant in variants.items()}
    shown = ["cube", "vector", "ddr"]
    shown += [r for r in ("h2d", "d2h", "link") if any(u.get(r, 0) >= 0.005 for u in used.values())]
    slowest = max((variant.time_us for variant in variants.values()), default=0.0)
    compared = len(variants) > 1
    has_chips = len(chip_names(result)) > 1
    columns = ["variant", *["chip"] * has_chips, ">time", *[">speed-up"] * compared]
    columns += [*(f">{RESOURCE_NAMES[r]}" for r in shown), ">memory", "values"]
    rows = [
        [
            name,
            *[variant.trace.chip.name] * has_chips,
            format_time(variant.time_us),
            *[f"{slowest / variant.time_us:.2f}×" if variant.time_us else "-"] * compared,
            *(percent_text(used[name].get(resource, 0)) for resource in shown),
            format_size(variant.peak_memory_bytes),
            VERDICTS[variant.verified],
        ]
        for name, variant in variants.items()
    ]
    return Rows(columns, rows)


def run_overview(result: RunResult, explained: Mapping[str, Explanation]) -> Overview:
    bounds = dict.fromkeys(bound for each in explained.values() for bound in each.critical_us)
    series = [
        Series(bound, [*explained], [e.critical_us.get(bound, 0.0) for e in explained.values()])
        for bound in bounds
    ]
    chart = Chart("Critical path, by what bounds each piece", "bars", "", "time (us)", series)
    chips = {variant.trace.chip.name: variant.trace.chip for variant in result.variants.values()}
    about = "; ".join(chip.description for chip in chips.values() if chip.description)
    notes = [*dict.fromkeys(str(variant.validation) for variant in result.variants.values())]
    return Overview(
        result.name, ", ".join(chips), about, {"Summary": variant_rows(result)}, notes, [chart]
    )


def operator_title(group: KernelGroup | CollectiveGroup) -> str:
    return f"{group.name} {shortened(group.shapes, _MAX_SHAPES)}"


def kernel_rows(groups: Sequence[KernelGroup | CollectiveGroup]) -> Rows:
    columns = ["kernel", ">runs", ">total", "bound", ">roofline", "stalled by"]
    rows = [
        [operator_title(g), f"{len(g.spans):,}", format_time(g.total_us), g.bound, *_losses(g)]
        for g in groups
    ]
    return Rows(columns, rows)


def _losses(group: KernelGroup | CollectiveGroup) -> tuple[str, str]:
    if isinstance(group, CollectiveGroup):
        return "-", f"other ranks, {format_time(group.waiting_us)} more" if group.waiting_us else ""
    stalls = shares_text(group.stalls_us, group.total_us, 2)
    return percent_text(group.roofline_share), stalls.replace("waiting for ", "")


def advice_rows(advice: Sequence[Advice]) -> Rows:
    rows = [[each.change, f"{each.speedup:.2f}×", format_time(each.time_us)] for each in advice]
    return Rows(["simulated change", ">gives", ">time"], rows)
