"""The result of tuning, in the terminal, as JSON and in files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from textwrap import indent
from typing import Any, NamedTuple

from rich.text import Text

from hwmodel.spec.units import format_time
from opbase.core.files import earlier_outputs, sealed, staged, write_text
from opbase.frontends.result import RunResult
from opbase.frontends.workload.writing import WRITTEN_WORKLOAD
from opbase.reporting import kinds
from opbase.reporting.display.overview import Chart, Overview, Rows, Series
from opbase.reporting.display.terminal import console, table
from opbase.reporting.exports.json_files import write_json
from opbase.reporting.runs.summary import VERDICTS, explanations, run_overview
from opbase.studies.explanation.explain import explain
from opbase.studies.grid import Point, settings_text, value_text
from opbase.studies.tuning.hardware import hardware_forms
from opbase.studies.tuning.search import Search
from opbase.studies.tuning.tuner import StepTuning, Tuning

TUNING_FILES = {
    "tuned.yaml": WRITTEN_WORKLOAD,
    "tuning.json": kinds.TUNING,
    "landscape.png": kinds.PICTURE,
    "tuning.html": kinds.PAGE,
}
_MAX_STEPS, _PAGE_STEPS, _PAGE_TRIALS = 12, 100, 10


def write_tuning(tuning: Tuning, folder: Path) -> None:
    from opbase.reporting.page.render import write_page
    from opbase.reporting.pictures.landscape import draw_landscape

    variants = {"default": tuning.before, "tuned": replace(tuning.after, name="tuned")}
    result = RunResult(tuning.workload.name, tuning.workload.chip, variants)
    explained = explanations(result)
    overview = _overview(tuning, run_overview(result, explained))
    with staged(folder, earlier_outputs(folder, TUNING_FILES)) as draft:
        write_text(draft / "tuned.yaml", sealed(tuning.workload.to_yaml(folder)))
        write_json(draft / "tuning.json", tuning_json(tuning, None))
        draw_landscape(draft / "landscape.png", tuning)
        write_page(draft / "tuning.html", result, explained, overview=overview)


def tuning_json(tuning: Tuning, top: int | None) -> dict[str, Any]:
    """With the fastest `top` trials of each search."""
    params = tuning.params
    return {
        "chip": tuning.workload.chip.name,
        "default_us": tuning.before.time_us,
        "tuned_us": tuning.after.time_us,
        "speedup": tuning.speedup,
        "verified": tuning.after.verified,
        "notes": tuning.notes,
        "params": params and {"chosen": tuning.chosen_params, **search_json(params, top)},
        "steps": [
            {
                "op": step.subject.name,
                "shapes": step.shapes,
                "lines": [source.line for source in step.sources],
                "default_us": step.time_us,
                "tuned_us": (chosen or step).time_us,
                "tiling": dict(compiled.tiling),
                **hardware_forms(compiled),
                **({"TCubeTiling_us": exported_us} if exported_us else {}),
                **search_json(search, top),
            }
            for step, search, chosen, compiled, exported_us in tuning.steps
        ],
    }


def search_json(search: Search, top: int | None) -> dict[str, Any]:
    return {"candidates": _counts(search), "best": [t._asdict() for t in search.trials[:top]]}


def _counts(search: Search) -> dict[str, int]:
    return {
        "simulated": len(search.trials),
        "infeasible": search.infeasible,
        "pruned": search.pruned,
        "untried": search.untried,
    }


def print_tuning(tuning: Tuning, top: int) -> None:
    out, after = console(), tuning.after
    verdict = f" ({tuning.speedup:.2f}×), values {VERDICTS[after.verified]}"
    place = f" on {tuning.workload.chip.name}: "
    out.print(
        Text.assemble((tuning.workload.name, "bold"), place, (_change(tuning), "bold"), verdict)
    )
    out.print(f"Now {explain(after.trace, after.time_us).summary}.", style="dim")
    for mismatch in after.mismatches[:5]:
        out.print(str(mismatch), style="red", soft_wrap=True)
    for shown in _searches(tuning, _MAX_STEPS):
        print_search(shown, top)
    if len(tuning.steps) > _MAX_STEPS:
        out.print(f"\n{len(tuning.steps) - _MAX_STEPS} shorter steps are in --json and --out.")
    for note in tuning.notes:
        out.print(note, style="yellow", soft_wrap=True)


def print_search(shown: "ShownSearch", top: int) -> None:
    out = console()
    out.print(Text.assemble("\n", (shown.title, "bold"), f": {shown.counts}"))
    columns, rows = shown.rows(top)
    styled = ([Text(cell, "bold green" * bool(row[-1])) for cell in row] for row in rows)
    out.print(table(columns, styled))
    for heading, text in shown.listings.items():
        out.print(Text.assemble("\n", (heading, "bold"), "\n", indent(text, "  ")), soft_wrap=True)


def _overview(tuning: Tuning, runs: Overview) -> Overview:
    """`runs` is that of the workload before and after."""
    subtitle = f"Tuning: {_change(tuning)} ({tuning.speedup:.2f}×)."
    runs = runs._replace(subtitle=subtitle, notes=[*tuning.notes, *runs.notes])
    return with_searches(runs, [*_searches(tuning, _PAGE_STEPS)])


def with_searches(overview: Overview, searches: list["ShownSearch"]) -> Overview:
    tables = {f"{s.title}: {s.counts}": s.rows(_PAGE_TRIALS) for s in searches}
    return overview._replace(
        tables={**overview.tables, **tables},
        charts=[*overview.charts, *[s.chart() for s in searches if s.search.trials][:3]],
        listings={
            f"{s.title}: {name}": text for s in searches for name, text in s.listings.items()
        },
    )


def _change(tuning: Tuning) -> str:
    return f"{format_time(tuning.before.time_us)} → {format_time(tuning.after.time_us)}"


class ShownSearch(NamedTuple):
    """One search, beside what it started from."""

    title: str
    search: Search
    default: Point
    default_us: float
    chosen: Point
    listings: dict[str, str]

    @property
    def counts(self) -> str:
        counts = [f"{count:,} {name}" for name, count in _counts(self.search).items() if count]
        return f"{self.search.size:,} candidates; {', '.join(counts)}"

    def rows(self, top: int) -> Rows:
        axes = self.search.axes.items()
        keys = [
            key for key, values in axes if len(values) > 1 or self.default.get(key) != values[0]
        ]

        def row(name: str, point: Point, time: float, is_chosen: bool) -> list[str]:
            cells = [name, *(value_text(point.get(key)) for key in keys), format_time(time)]
            return [*cells, f"{self.default_us / time:.2f}×" if time else "-", "chosen" * is_chosen]

        rows = [
            row(str(rank), trial.point, trial.time_us, trial.point == self.chosen)
            for rank, trial in enumerate(self.search.trials[:top], 1)
        ]
        rows.append(row("default", self.default, self.default_us, not self.chosen))
        return Rows(["", *keys, ">time", ">speed-up", ""], rows)

    def chart(self) -> Chart:
        trials = self.search.trials
        times, labels = [t.time_us for t in trials], [settings_text(t.point) for t in trials]
        place = sum(time < self.default_us for time in times) + 0.5
        series = [
            Series("simulated", range(1, len(trials) + 1), times, labels),
            Series("default", [place], [self.default_us]),
        ]
        return Chart(f"Candidates for {self.title}", "points", "rank", "time (us)", series)


def _searches(tuning: Tuning, most_steps: int) -> Iterator[ShownSearch]:
    if tuning.params is not None:
        default = tuning.written_params, tuning.before.time_us
        yield ShownSearch("params", tuning.params, *default, tuning.chosen_params, {})
    for tuned in tuning.steps[:most_steps]:
        step, chosen = tuned.step, tuned.chosen.point if tuned.chosen else {}
        default = dict(step.subject.complete), step.time_us
        yield ShownSearch(step.title, tuned.search, *default, chosen, _listings(tuned))


def _listings(tuned: StepTuning) -> dict[str, str]:
    if not (forms := hardware_forms(tuned.compiled)):
        return {}
    meaning = "for one of the step's matmuls"
    if tuned.cube_tiling_us:
        meaning = f"a rectangle and all of K for each core: {format_time(tuned.cube_tiling_us)}"
        meaning += ", without padding the operands" * bool(tuned.compiled.tiling.get("realign"))
    fields = [f"{name}={value}" for name, value in forms["TCubeTiling"].items()]
    lines = [" ".join(fields[first : first + 5]) for first in range(0, len(fields), 5)]
    return {"catlass": "\n".join(forms["catlass"]), f"TCubeTiling, {meaning}": "\n".join(lines)}
