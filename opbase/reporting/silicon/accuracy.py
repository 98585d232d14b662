"""The tables of docs/accuracy.md, as Markdown."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from opbase.core.errors import OpbaseError
from opbase.core.files import update_text
from opbase.core.inputs import read_text
from opbase.studies.accuracy import roofline
from opbase.studies.accuracy.figures import Figures
from opbase.studies.accuracy.ladders import busiest
from opbase.studies.accuracy.launches import errors_over, launches_of, noise_floor
from opbase.studies.accuracy.sources import FUSED_COLLECTIVES, OTHER_PROFILES, PROFILES
from opbase.studies.replay import Replay, replay

Cells = Iterator[Sequence[object]]  # the titles of the columns, and then the rows


def accuracy_tables(figures: Figures, names: Iterable[str]) -> dict[str, str]:
    cells = {name: ACCURACY_TABLES[name](figures) for name in names}
    return {name: markdown_table([*map(str, next(rows))], rows) for name, rows in cells.items()}


def update_page(path: Path, tables: Mapping[str, str]) -> None:
    """Replaces the table that follows each `<!-- NAME -->`."""
    text = read_text(path)
    for name, table in tables.items():
        found = re.search(rf"<!-- {name} -->\n((?:\|.*\n)*)", text)
        if found is None:
            raise OpbaseError(f"{path} has no line '<!-- {name} -->' to put a table under")
        text = f"{text[: found.start(1)]}{table}\n{text[found.end(1) :]}"
    update_text(path, text)


def _kernel_rows(figures: Figures) -> Cells:
    yield "Table", "Operator", "Rows", "Mean error", "Total"
    for name, each in figures.tables.items():
        yield from _table_rows(name, each)


def _table_rows(name: str, result: Replay) -> Cells:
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


def _roofline_rows(figures: Figures) -> Cells:
    yield "Mean error", *[f"`{name}`" for name in figures.tables]
    launches = [launches_of(each) for each in figures.tables.values()]
    own = [errors_over((x, x.predicted_us()) for x in each) for each in launches]
    yield "opbase, one chip file for all", *[f"{errors.mean:.1%}" for errors in own]
    for is_held_out, rows in ((False, "these rows"), (True, "every other row, on the rest")):
        errors = [roofline.for_each_operator(each, is_held_out) for each in launches]
        yield f"A roofline for each operator, fitted to {rows}", *[f"{e.mean:.1%}" for e in errors]


def _profile_rows(figures: Figures) -> Cells:
    yield "Profile", "Chip file", "Covered", "Total", "Time-weighted"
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


def _other_rows(figures: Figures) -> Cells:
    yield "Data", "Chip", "Rows", "Covered", "Total", "Mean error", "Time-weighted"
    overhead, fused = figures.fused_collectives
    others, source = figures.others.items(), FUSED_COLLECTIVES
    rows = [(f"`{name}`", each.chip.name, each.coverage, each.errors()) for name, each in others]
    rows.append((f"`{source.name}`, plus {overhead} µs", source.chip, 1, fused))
    for name, chip, coverage, errors in rows:
        assert errors is not None
        shares = f"{errors.total:+.1%}", f"{errors.mean:.1%}", f"{errors.time_weighted:.1%}"
        yield name, f"`{chip}`", errors.rows, f"{coverage:.0%}", *shares


def _held_out_rows(figures: Figures) -> Cells:
    yield "Data", "Error", "opbase", "Roofline"
    for name, both in figures.held_out.items():
        if name in [source.title for source in PROFILES]:
            yield f"`{name}`", "time-weighted", *[f"{e.time_weighted:.1%}" for e in both]
        else:
            yield f"`{name}`", "mean", *[f"{e.mean:.1%}" for e in both]


def _choice_rows(figures: Figures) -> Cells:
    yield (
        "Choice",
        "Operators",
        "Rows",
        "Mean error with",
        "without",
        "Time-weighted with",
        "without",
    )
    for choice, names, *both in figures.choices:
        errors = [f"{e.mean:.0%}" for e in both] + [f"{e.time_weighted:.0%}" for e in both]
        operators = ", ".join(f"`{name}`" for name in names) if len(names) < 4 else len(names)
        yield choice, operators, both[0].rows, *errors


def _noise_rows(figures: Figures) -> Cells:
    yield "Profile", "Time-weighted difference from the median"
    for source in (*PROFILES, *OTHER_PROFILES):
        if floor := noise_floor(figures.replays[source.title]):
            yield f"`{source.title}`", f"{floor:.1%}"


def _ladder_rows(figures: Figures) -> Cells:
    yield "Step", "Measured µs", "Error", "Busiest pipe, measured", "Simulated"
    for rung in figures.ladders:
        pipes = busiest(rung.measured_pipes), busiest(rung.pipes)
        yield f"{rung.ladder} {rung.step}", f"{rung.measured_us:,.0f}", f"{rung.error:+.1%}", *pipes


def _tiling_rows(figures: Figures) -> Cells:
    ranking = figures.ranking
    yield "Tilings", "Rank correlation", "The simulator's best is slower than the real best by"
    yield ranking.tilings, f"{ranking.correlation:.2f}", f"{ranking.regret:.1%}"


def _collective_rows(figures: Figures) -> Cells:
    yield "Ranks", *next(iter(figures.collectives.values()))
    for ranks, errors in figures.collectives.items():
        yield ranks, *[f"{error:.1%}" for error in errors.values()]


HELD_OUT = "held-out"
ACCURACY_TABLES: dict[str, Callable[[Figures], Cells]] = {
    "tables": _kernel_rows,
    "roofline": _roofline_rows,
    HELD_OUT: _held_out_rows,
    "profiles": _profile_rows,
    "others": _other_rows,
    "noise": _noise_rows,
    "ladders": _ladder_rows,
    "tilings": _tiling_rows,
    "collectives": _collective_rows,
    "choices": _choice_rows,
}


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
