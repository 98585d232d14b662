"""The tables of docs/accuracy.md, as Markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from opbase.core.errors import OpbaseError
from opbase.core.files import update_text
from opbase.core.inputs import read_text
from opbase.studies.accuracy import roofline
from opbase.studies.accuracy.figures import Figures
from opbase.studies.accuracy.ladders import busiest
from opbase.studies.accuracy.launches import errors_over, launches_of, noise_floor
from opbase.studies.accuracy.sources import FUSED_COLLECTIVES
from opbase.studies.replay import Replay, replay


def accuracy_tables(figures: Figures) -> dict[str, str]:
    ranking, bands = figures.ranking, figures.collectives
    return {
        "tables": markdown_table(
            ("Table", "Operator", "Rows", "Mean error", "Total"),
            (row for name, each in figures.tables.items() for row in _table_rows(name, each)),
        ),
        "roofline": markdown_table(("Mean error", *[f"`{n}`" for n in figures.tables]),
                                   _roofline_rows(figures)),
        "choices": markdown_table(
            ("Choice", "Operators", "Rows", "Mean error with", "without", "Time-weighted with",
             "without"),
            (
                (choice, ", ".join(f"`{name}`" for name in names), both[0].rows,
                 *[f"{e.mean:.0%}" for e in both], *[f"{e.time_weighted:.0%}" for e in both])
                for choice, names, *both in figures.choices
            ),
        ),
        "noise": markdown_table(
            ("Profile", "Time-weighted difference from the median"),
            (
                (f"`{name}`", f"{floor:.1%}")
                for name, each in figures.replays.items()
                if each.profile.protocols is None and (floor := noise_floor(each))
            ),
        ),
        "profiles": markdown_table(
            ("Profile", "Chip file", "By kernels", "Total", "Time-weighted"), _profile_rows(figures)
        ),
        "others": markdown_table(
            ("Data", "Chip", "Rows", "Covered", "Total", "Mean error", "Time-weighted"),
            _other_rows(figures),
        ),
        "ladders": markdown_table(
            ("Step", "Measured µs", "Error", "Busiest pipe, measured", "Simulated"),
            (
                (f"{r.ladder} {r.step}", f"{r.measured_us:,.0f}", f"{r.error:+.1%}",
                 busiest(r.measured_pipes), busiest(r.pipes))
                for r in figures.ladders
            ),
        ),
        "tilings": markdown_table(
            ("Tilings", "Rank correlation", "The simulator's best is slower than the real best by"),
            [(ranking.tilings, f"{ranking.correlation:.2f}", f"{ranking.regret:.1%}")],
        ),
        "collectives": markdown_table(
            ("Ranks", *next(iter(bands.values()))),
            ((ranks, *[f"{e:.1%}" for e in errors.values()]) for ranks, errors in bands.items()),
        ),
    }  # fmt: skip


def held_out_table(figures: Figures) -> dict[str, str]:
    """A table is judged by its mean error, and a profile by its time-weighted error."""
    rows = [
        (f"`{name}`", *(("mean", *[f"{e.mean:.1%}" for e in both]) if name in figures.tables
                        else ("time-weighted", *[f"{e.time_weighted:.1%}" for e in both])))
        for name, both in figures.held_out.items()
    ]  # fmt: skip
    return {"held-out": markdown_table(("Data", "Error", "opbase", "Roofline"), rows)}


def update_page(path: Path, tables: Mapping[str, str]) -> None:
    """Replaces the table that follows each `<!-- NAME -->`."""
    text = read_text(path)
    for name, table in tables.items():
        found = re.search(rf"<!-- {name} -->\n((?:\|.*\n)*)", text)
        if found is None:
            raise OpbaseError(f"{path} has no line '<!-- {name} -->' to put a table under")
        text = f"{text[: found.start(1)]}{table}\n{text[found.end(1) :]}"
    update_text(path, text)


def _table_rows(name: str, result: Replay) -> Iterable[Sequence[object]]:
    parts = result.by_operator if len(result.by_operator) > 1 else {}
    for operator, numbers in [("all", None), *sorted(parts.items())]:
        if errors := result.errors(numbers):
            mean = f"{errors.mean:.1%}" if numbers else f"**{errors.mean:.1%}**"
            yield (
                "" if numbers else f"`{name}`",
                operator,
                errors.rows,
                mean,
                f"{errors.total:+.1%}",
            )


def _roofline_rows(figures: Figures) -> Iterable[Sequence[object]]:
    launches = [launches_of(each) for each in figures.tables.values()]
    own = [errors_over((x, x.predicted_us()) for x in each) for each in launches]
    yield "opbase, one chip file for all", *[f"{errors.mean:.1%}" for errors in own]
    for is_held_out, rows in ((False, "these rows"), (True, "every other row, on the rest")):
        errors = [roofline.for_each_operator(each, is_held_out) for each in launches]
        yield f"A roofline for each operator, fitted to {rows}", *[f"{e.mean:.1%}" for e in errors]


def _profile_rows(figures: Figures) -> Iterable[Sequence[object]]:
    for name, stock in figures.profiles.items():
        fit = figures.calibrations[name]
        for chip, errors in (
            (f"`{stock.chip.name}`", stock.errors()),
            ("calibrated, all rows", replay(stock.profile, fit.chip).errors()),
            ("stock, held-out rows", fit.before),
            ("calibrated, held-out rows", fit.after),
        ):
            assert errors is not None
            first = (f"`{name}`", f"{stock.coverage:.1%}") if chip[0] == "`" else ("", "")
            yield first[0], chip, first[1], f"{errors.total:+.1%}", f"{errors.time_weighted:.1%}"


def _other_rows(figures: Figures) -> Iterable[Sequence[object]]:
    overhead, fused = figures.fused_collectives
    others, source = figures.others.items(), FUSED_COLLECTIVES
    rows = [(f"`{name}`", each.chip.name, each.coverage, each.errors()) for name, each in others]
    rows.append((f"`{source.name}`, plus {overhead} µs", source.chip, 1, fused))
    for name, chip, coverage, errors in rows:
        assert errors is not None
        shares = f"{errors.total:+.1%}", f"{errors.mean:.1%}", f"{errors.time_weighted:.1%}"
        yield name, f"`{chip}`", errors.rows, f"{coverage:.0%}", *shares


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
