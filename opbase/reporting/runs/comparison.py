"""What differs between the variants of a run, and between the ranks of a variant."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from hwmodel.spec.units import format_size, format_time
from hwmodel.system.trace import Trace
from opbase.frontends.result import RunResult, VariantResult
from opbase.reporting.display.overview import Rows
from opbase.reporting.display.palette import percent_text, shortened
from opbase.studies.explanation.explain import Explanation, explain
from opbase.studies.grid import value_text

_MAX_ROWS = 24
_MAX_CELL = 60
_ABOUT_A_CHIP = ("name", "description", "validation")


def setting_rows(result: RunResult, explained: Mapping[str, Explanation]) -> Rows:
    """Params, chip figures and tiling keys that are not the same in all variants."""
    columns = [
        {
            **{key: value_text(value) for key, value in variant.params.items()},
            **dict(_chip_figures(variant.trace.chip.model_dump(mode="json"), "chip")),
            **dict(_tilings(explained[name])),
        }
        for name, variant in result.variants.items()
    ]
    rows = [
        [key, *(shortened(column.get(key, "-"), _MAX_CELL) for column in columns)]
        for key in dict.fromkeys(key for column in columns for key in column)
        if len({column[key] for column in columns if key in column}) > 1
    ]
    return Rows(["setting", *map(_heading, result.variants)], first_rows(rows))


def operator_rows(explained: Mapping[str, Explanation]) -> Rows:
    """The time of each operator in each variant, the largest difference first."""
    spent = defaultdict[str, dict[str, list[float]]](lambda: {name: [] for name in explained})
    for name, explanation in explained.items():
        for span in explanation.trace.spans:
            if span.kind in ("kernel", "collective", "copy"):
                spent[span.name][name].append(span.duration_us)

    def spread(operator: str) -> float:
        totals = list(map(sum, spent[operator].values()))
        return max(totals) - min(totals)

    rows = [
        [operator, *map(_total_text, spent[operator].values())]
        for operator in sorted(spent, key=spread, reverse=True)
    ]
    columns = ["operator", *(f">{name}" for name in explained)]
    return Rows(columns, first_rows(rows) if len(explained) > 1 else [])


def rank_rows(variant: VariantResult) -> Rows:
    def row(rank: int, trace: Trace) -> list[str]:
        used = trace.utilization(variant.time_us)
        waits = (s for s in trace.spans if s.kind == "wait" and s.name == "other ranks")
        return [
            f"rank {rank}",
            format_time(trace.end_us),
            *(percent_text(used[resource]) for resource in ("cube", "vector", "ddr", "link")),
            format_time(sum(span.duration_us for span in waits)),
            format_size(max((sample.live_bytes for sample in trace.memory), default=0)),
            explain(trace).bottleneck,
        ]

    columns = ["rank", ">ends at", ">cube", ">vector", ">DDR", ">chip link", ">waits for others"]
    rows = [row(*pair) for pair in variant.ranks.items()] if len(variant.ranks) > 1 else []
    return Rows([*columns, ">memory", "bound by"], rows)


def _chip_figures(section: Any, path: str) -> Iterator[tuple[str, str]]:
    if path == "chip":
        yield path, section["name"]
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _chip_figures(value, f"{path}.{key}")
        elif key not in _ABOUT_A_CHIP:
            is_size = key == "size" or path == "chip.buffers"
            yield f"{path}.{key}", format_size(value) if is_size else value_text(value)


def _tilings(explanation: Explanation) -> Iterator[tuple[str, str]]:
    """Of each operator's longest kernel."""
    longest = {group.name: group for group in reversed(explanation.kernels)}
    for name, group in longest.items():
        yield f"{name}: shapes", group.shapes
        yield from ((f"{name}: tiling.{k}", value_text(v)) for k, v in group.tiling.items())


def _heading(name: str) -> str:
    """A leading `>` would mark a column of numbers."""
    return f" {name}" if name.startswith(">") else name


def _total_text(times: list[float]) -> str:
    return f"{format_time(sum(times))} in {len(times):,}" if times else "-"


def first_rows(rows: list[list[str]], most: int = _MAX_ROWS) -> list[list[str]]:
    if len(rows) <= most:
        return rows
    return [*rows[:most], [f"{len(rows) - most:,} more", *[""] * (len(rows[0]) - 1)]]
