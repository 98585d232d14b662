"""How a load was served, and the layouts that a search found."""

from collections.abc import Mapping, Sequence
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from hwmodel.spec.units import format_size, format_time
from opbase.core.files import Kind, check_outputs, earlier_outputs, staged
from opbase.frontends.serving.load import Load
from opbase.frontends.serving.service import Service
from opbase.reporting import kinds
from opbase.reporting.display.overview import Chart, Overview, Rows, Series
from opbase.reporting.exports.json_files import write_json
from opbase.reporting.language_models.estimates import describe_chips, describe_model
from opbase.studies.layouts import Search

_FILES = {
    "serve.json": Kind(
        "a result of serve", lambda text: kinds.ESTIMATE.recognises(text) and '"vllm_serve"' in text
    ),
    "report.html": kinds.PAGE,
    "layouts.png": kinds.PICTURE,
}


def describe_serving(
    name: str, best: Service | None, search: Search | None, commands: Sequence[str]
) -> Overview:
    """`best` is the given layout, or the first that the search found."""
    tables = _search_tables(search) if search else {}
    limits = f"; {_describe_limits(search)}" if search else ""
    if best is None:
        assert search is not None
        assert search.limit is not None
        plan = search.attempts[0].plan
        return Overview(name, plan.chip.name, describe_model(plan) + limits, tables, [search.limit])
    place = describe_chips(best.plan)
    if best.prefill_plan:
        place = f"{describe_chips(best.prefill_plan)} to prefill and {place} to decode"
    charts = [_cost_chart(search, metric) for metric in ("ttft", "tpot")] if search else []
    return Overview(
        name,
        place,
        f"{describe_model(best.plan)}; {_describe_load(best.load)}{limits}",
        {"Latency": _latencies(best), "Throughput": _throughput(best)} | tables,
        [*best.notes, str(best.validation)],
        [_spread(best), *charts],
        listings={"To run it": "\n".join(commands)},
    )


def check_folder(folder: Path) -> None:
    check_outputs(folder, _FILES)


def write_serving(
    folder: Path, overview: Overview, data: Mapping[str, Any], search: Search | None
) -> None:
    from opbase.reporting.page.render import write_overview

    with staged(folder, earlier_outputs(folder, _FILES)) as draft:
        write_json(draft / "serve.json", data)
        write_overview(draft / "report.html", overview)
        if search and search.layouts:
            from opbase.reporting.pictures.layouts import draw_layouts

            draw_layouts(draft / "layouts.png", overview.name, overview.subtitle, search)


def _describe_load(load: Load) -> str:
    lengths = f"{load.prompts.mean():,.0f} + {load.decodes.mean():,.0f} tokens"
    lengths += "" if load.is_uniform else " on average"
    pace = f"{load.rate:g} a second" if load.rate else "as traced"
    pace = f"{load.concurrency:,} at a time" if load.concurrency else pace
    return f"{len(load):,} requests of {lengths}, {pace}"


def _describe_limits(search: Search) -> str:
    named = zip(("to the first token", "a token"), search.targets, strict=True)
    return "P99 within " + " and ".join(
        f"{format_time(us)} {name}" for name, us in named if us < inf
    )


def _time(time_us: float | None) -> str:
    return format_time(time_us) if time_us else "-"


def _latencies(service: Service) -> Rows:
    figures = {
        "time to first token": service.ttft,
        "time per token": service.tpot,
        "whole request": service.latency,
    }
    rows = [[name, *map(_time, each.summary.values())] for name, each in figures.items()]
    return Rows(["", ">mean", ">P50", ">P90", ">P99"], rows)


def _throughput(service: Service) -> Rows:
    rows = {
        "requests a second": f"{service.requests_per_second:,.3g}",
        "output tokens a second": f"{service.tokens_per_second:,.1f}",
        "chip-hours a million of them": f"{service.chip_hours_per_million_tokens:.3g}",
        "weights on a chip": format_size(service.memory.weights),
        "KV cache on a chip": format_size(service.memory.cache),
        "most of it in use": f"{service.peak_cache:.0%}",
        "pre-emptions": f"{service.preemptions:,}",
    }
    return Rows(["", ">"], [[*row] for row in rows.items()])


def _search_tables(search: Search) -> dict[str, Rows]:
    found = [
        [
            str(each.plan.parallel),
            f"{each.chips}",
            _time(each.ttft.p99),
            _time(each.tpot.p99),
            f"{each.chip_hours_per_million_tokens:.3g}",
        ]
        for each in search.layouts
    ]
    failures = [each for each in search.attempts if not each.best]
    failed = [[str(each.plan.parallel), each.failure] for each in failures if each.excess < inf]
    if unfit := [each for each in failures if each.excess == inf]:
        others = f" and {len(unfit) - 1} smaller" if len(unfit) > 1 else ""
        failed.append([f"{unfit[-1].plan.parallel}{others}", unfit[-1].failure])
    columns = ["layout", ">chips", ">P99 first token", ">P99 a token", ">chip-hours a million"]
    tables = {
        "Layouts that meet the limits": Rows(columns, found),
        "Splits that do not": Rows(["split", "why not"], failed),
    }
    return {heading: table for heading, table in tables.items() if table.rows}


def _cost_chart(search: Search, metric: str) -> Chart:
    series = [
        Series(
            str(attempt.plan.parallel),
            [getattr(each, metric).p99 for each in attempt.services],
            [each.chips for each in attempt.services],
            [str(each.plan.parallel) for each in attempt.services],
        )
        for attempt in search.attempts
        if attempt.services
    ]
    name = "time to first token" if metric == "ttft" else "time per token"
    return Chart(f"Chips against {name}", "points", f"P99 {name} (us)", "chips", series)


def _spread(service: Service) -> Chart:
    shares = list(range(101))
    figures = {"time to first token": service.ttft, "time per token": service.tpot}
    series = [
        Series(name, shares, np.percentile(each.each_us, shares).tolist())
        for name, each in figures.items()
        if each.each_us.size
    ]
    return Chart("Latency by percentile", "lines", "requests (%)", "latency (us)", series)
