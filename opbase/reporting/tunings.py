"""The result of tuning, in the terminal, as JSON and in files."""

import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from hwmodel.spec.units import format_time
from opbase.core.files import earlier_outputs, sealed, staged, write_text
from opbase.frontends.workload.writing import WRITTEN_WORKLOAD
from opbase.reporting import kinds
from opbase.reporting.summary import VERDICTS
from opbase.reporting.terminal import console, table
from opbase.studies.explanation.explain import explain
from opbase.studies.grid import Point, value_text
from opbase.studies.tuning.hardware import hardware_forms
from opbase.studies.tuning.search import Search
from opbase.studies.tuning.tuner import StepTuning, Tuning

TUNING_FILES = {
    "tuned.yaml": WRITTEN_WORKLOAD,
    "tuning.json": kinds.TUNING,
    "landscape.png": kinds.PICTURE,
}
_MAX_STEPS = 12


def write_tuning(tuning: Tuning, folder: Path) -> None:
    from opbase.reporting.pictures.landscape import draw_landscape

    with staged(folder, earlier_outputs(folder, TUNING_FILES)) as draft:
        write_text(draft / "tuned.yaml", sealed(tuning.workload.to_yaml(folder)))
        write_text(draft / "tuning.json", json.dumps(tuning_json(tuning, None), indent=2) + "\n")
        draw_landscape(draft / "landscape.png", tuning)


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
        "params": params and {"chosen": tuning.chosen_params, **_search_json(params, top)},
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
                **_search_json(search, top),
            }
            for step, search, chosen, compiled, exported_us in tuning.steps
        ],
    }


def _search_json(search: Search, top: int | None) -> dict[str, Any]:
    return {"candidates": _counts(search), "best": [t._asdict() for t in search.trials[:top]]}


def _counts(search: Search) -> dict[str, int]:
    return {
        "simulated": len(search.trials),
        "infeasible": search.infeasible,
        "pruned": search.pruned,
        "untried": search.untried,
    }


def print_tuning(tuning: Tuning, top: int) -> None:
    out, before, after = console(), tuning.before, tuning.after
    change = f"{format_time(before.time_us)} → {format_time(after.time_us)}"
    verdict = f" ({tuning.speedup:.2f}×), values {VERDICTS[after.verified]}"
    place = f" on {tuning.workload.chip.name}: "
    out.print(Text.assemble((tuning.workload.name, "bold"), place, (change, "bold"), verdict))
    out.print(f"Now {explain(after.trace, after.time_us).summary}.", style="dim")
    for mismatch in after.mismatches[:5]:
        out.print(str(mismatch), style="red", soft_wrap=True)
    if tuning.params is not None:
        default = tuning.written_params, before.time_us
        _print_search(out, "params", tuning.params, default, tuning.chosen_params, top)
    for step in tuning.steps[:_MAX_STEPS]:
        _print_step(out, step, top)
    if len(tuning.steps) > _MAX_STEPS:
        out.print(f"\n{len(tuning.steps) - _MAX_STEPS} shorter steps are in --json and --out.")
    for note in tuning.notes:
        out.print(note, style="yellow", soft_wrap=True)


def _print_step(out: Console, tuned: StepTuning, top: int) -> None:
    step, search, chosen, compiled, exported_us = tuned
    default = dict(step.subject.complete), step.time_us
    _print_search(out, step.title, search, default, chosen.point if chosen else {}, top)
    if forms := hardware_forms(compiled):
        out.print("\ncatlass", style="bold")
        out.print("\n".join(f"  {line}" for line in forms["catlass"]), soft_wrap=True)
        meaning = (
            f"one rectangle and all of K for each core, which takes {format_time(exported_us)}"
            if exported_us
            else "for one of the step's matmuls"
        )
        out.print(Text.assemble(("TCubeTiling", "bold"), f": {meaning}"))
        fields = [f"{name}={value}" for name, value in forms["TCubeTiling"].items()]
        for first in range(0, len(fields), 5):
            out.print("  " + " ".join(fields[first : first + 5]))


def _print_search(
    out: Console, title: str, search: Search, default: tuple[Point, float], chosen: Point, top: int
) -> None:
    counts = ", ".join(f"{count:,} {name}" for name, count in _counts(search).items() if count)
    out.print(Text.assemble("\n", (title, "bold"), f": {search.size:,} candidates; {counts}"))
    keys = [
        key
        for key, values in search.axes.items()
        if len(values) > 1 or default[0].get(key) != values[0]
    ]

    def row(name: str, point: Point, time: float, is_chosen: bool) -> list[str | Text]:
        cells = [name, *(value_text(point.get(key)) for key in keys), format_time(time)]
        cells.append(f"{default[1] / time:.2f}×" if time else "-")
        return [Text(cell, "bold green" * is_chosen) for cell in [*cells, "chosen" * is_chosen]]

    rows = [
        row(str(rank), trial.point, trial.time_us, trial.point == chosen)
        for rank, trial in enumerate(search.trials[:top], 1)
    ]
    rows.append(row("default", *default, not chosen))
    out.print(table(["", *keys, ">time", ">speed-up", ""], rows))
