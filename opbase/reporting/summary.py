"""The rows that describe a run, shared by the terminal and the HTML report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hwmodel.spec.units import format_size, format_time
from opbase.frontends.result import RunResult
from opbase.reporting.overview import Rows
from opbase.reporting.palette import percent_text
from opbase.studies.explanation.explain import Explanation, KernelGroup, explain, shares_text

if TYPE_CHECKING:
    from opbase.studies.advice import Advice

AdviceByVariant = Mapping[str, Sequence["Advice"]]
RESOURCE_NAMES = {
    "cube": "cube",
    "vector": "vector",
    "ddr": "DDR",
    "sram": "L2",
    "h2d": "H2D",
    "d2h": "D2H",
    "link": "chip link",
    "host": "host",
}
VERDICTS = {True: "correct", False: "WRONG", None: "not checked"}


def explanations(result: RunResult) -> dict[str, Explanation]:
    return {name: explain(v.trace, v.time_us) for name, v in result.variants.items()}


def chip_names(result: RunResult) -> list[str]:
    return list(dict.fromkeys(variant.trace.chip.name for variant in result.variants.values()))


def run_json(result: RunResult, advice: AdviceByVariant | None = None) -> dict[str, Any]:
    """What `--json` prints: the result, with an explanation of each variant."""
    data = result.to_json() | {"chip": next(iter(chip_names(result)), result.chip.name)}
    for name, explanation in explanations(result).items():
        data["variants"][name]["chip"] = explanation.trace.chip.name
        data["variants"][name]["explain"] = explanation.to_json()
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


def kernel_rows(groups: list[KernelGroup]) -> Rows:
    columns = ["kernel", ">runs", ">total", "bound", ">roofline", "stalled by"]
    rows = [
        [
            f"{group.name} {group.shapes}",
            f"{len(group.spans):,}",
            format_time(group.total_us),
            group.bound,
            percent_text(group.roofline_share),
            shares_text(group.stalls_us, group.total_us, 2).replace("waiting for ", ""),
        ]
        for group in groups
    ]
    return Rows(columns, rows)


def advice_rows(advice: Sequence[Advice]) -> Rows:
    rows = [[each.change, f"{each.speedup:.2f}×", format_time(each.time_us)] for each in advice]
    return Rows(["simulated change", ">gives", ">time"], rows)
