"""A replay, in the terminal and as files."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from opbase.core.files import check_output, earlier_outputs, staged
from opbase.frontends.msprof.table import column_key
from opbase.reporting import kinds
from opbase.reporting.exports.sheets import write_csv
from opbase.reporting.palette import shortened, time_text
from opbase.reporting.terminal import console, table
from opbase.studies.replay import Replay

_ADDED_COLUMNS = ("Predicted Duration(us)", "Model")
_MAX_OPERATORS = 25


def write_replay(result: Replay, path: Path) -> list[Path]:
    """The rows with their predictions, and a plot if there are measurements. Returns the files."""
    source, stale = result.profile.table, [column_key(title) for title in _ADDED_COLUMNS]
    kept = [n for n, title in enumerate(source.header) if column_key(title) not in stale]
    rows = zip(source.records, result.predicted_us, result.models, strict=True)
    picture = path.with_suffix(".png")
    has_picture = result.errors() is not None and picture != path
    files = {picture.name: kinds.PICTURE, path.name: kinds.PREDICTIONS}
    check_output(path, kinds.PREDICTIONS)
    with staged(path.parent, earlier_outputs(path.parent, files)) as draft:
        write_csv(
            draft / path.name,
            [*[source.header[n] for n in kept], *_ADDED_COLUMNS],
            (
                [*[record[n] for n in kept], "" if time is None else f"{time:.3f}", model]
                for record, time, model in rows
            ),
        )
        if has_picture:
            from opbase.reporting.pictures.agreement import draw_agreement

            draw_agreement(draft / picture.name, result)
    return [path, picture] if has_picture else [path]


def print_replay(result: Replay, written: Sequence[Path] = ()) -> None:
    out, models = console(), result.models
    out.print(f"{result.profile.table.path.name} on {result.chip.name}", style="bold")
    out.print(
        f"{models.count('kernel'):,} rows by kernels ({result.coverage:.1%} of kernel time), "
        f"{models.count('estimate'):,} estimated, {models.count('skipped'):,} skipped\n"
    )
    groups = list(result.by_operator.items())
    if len(groups) > _MAX_OPERATORS:
        rest = [n for _, numbers in groups[_MAX_OPERATORS - 1 :] for n in numbers]
        groups[_MAX_OPERATORS - 1 :] = [(f"{len(groups) - _MAX_OPERATORS + 1} others", rest)]
    groups.append(("total", [n for _, numbers in groups for n in numbers]))
    columns = ["operator", "model", ">rows", ">predicted"]
    columns += [">measured", ">total error", ">mean", ">time-weighted"] * bool(result.errors())
    out.print(table(columns, (_summary(result, *group) for group in groups)))
    _print_slowest(out, result)
    _print_estimates(out, result)
    if written:
        out.print(f"\nWrote {' and '.join(map(str, written))}")


def _summary(result: Replay, name: str, numbers: list[int]) -> list[str]:
    models = sorted({result.models[number] for number in numbers}, reverse=True)
    cells = [name, "+".join(models), f"{len(numbers):,}", time_text(result.total_us(numbers))]
    if errors := result.errors(numbers):
        cells += [time_text(errors.measured_us), f"{errors.total:+.1%}"]
        cells += [f"{errors.mean:.1%}", f"{errors.time_weighted:.1%}"]
    return cells


def _print_slowest(out: Console, result: Replay) -> None:
    source, rows = result.profile.table, []
    shapes = source.column("Input Shapes")
    for group in result.furthest_above():
        first, errors = group[0], result.errors(group)
        assert errors is not None
        times = (errors.measured_us / errors.rows, errors.predicted_us / errors.rows)
        rows.append(
            [
                result.profile.rows[first].op_type,
                shortened(shapes[first].strip('";'), 44),
                f"{source.lines[first]}",
                f"{len(group):,}",
                *map(time_text, (*times, errors.measured_us - errors.predicted_us)),
            ]
        )
    if rows:
        out.print("\nFurthest above their prediction\n", style="bold")
        columns = ("operator", "inputs", ">line", ">rows", ">measured", ">predicted", ">in all")
        out.print(table(columns, rows))


def _print_estimates(out: Console, result: Replay) -> None:
    """Why the estimates with the most time are not kernels."""
    notes = {}
    for name, numbers in result.by_operator.items():
        estimated = [number for number in numbers if result.models[number] == "estimate"]
        if result.total_us(estimated) > 0.01 * result.total_us():
            notes[name] = result.steps[estimated[0]].kernel.note
    if notes:
        out.print("\nEstimated as streaming kernels", style="bold")
    for name, note in notes.items():
        out.print(f"  {name}: {shortened(note, 110)}")
