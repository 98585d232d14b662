"""A replay, in the terminal and as files."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from opbase.core.files import check_output, earlier_outputs, staged
from opbase.frontends.msprof.table import column_key
from opbase.reporting import kinds
from opbase.reporting.exports.sheets import write_csv
from opbase.reporting.overview import Overview, Rows, print_overview
from opbase.reporting.palette import shortened, time_text
from opbase.reporting.terminal import console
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
    print_overview(replay_overview(result))
    if written:
        console().print(f"\nWrote {' and '.join(map(str, written))}")


def replay_overview(result: Replay) -> Overview:
    groups = list(result.by_operator.items())
    if len(groups) > _MAX_OPERATORS:
        rest = [n for _, numbers in groups[_MAX_OPERATORS - 1 :] for n in numbers]
        groups[_MAX_OPERATORS - 1 :] = [(f"{len(groups) - _MAX_OPERATORS + 1} others", rest)]
    groups.append(("total", [n for _, numbers in groups for n in numbers]))
    devices = result.by_device if len(result.by_device) > 1 else {}
    tables = {
        "By operator": _summaries(result, "operator", groups),
        "By device": _summaries(result, "device", devices.items()),
        "Furthest above their prediction": _slowest(result),
        "Rows without a kernel of their own": _notes(result),
    }
    shown = {heading: rows for heading, rows in tables.items() if rows.rows}
    counts = ", ".join(
        f"{result.models.count(model):,} {model} ({share:.1%})"
        for model, share in result.shares.items()
        if model in result.models
    )
    subtitle = (
        f"{result.coverage:.1%} of the time is covered. Rows by model: {counts or 'none'}; "
        f"{result.models.count('skipped'):,} skipped"
    )
    return Overview(result.profile.table.path.name, result.chip.name, subtitle, shown)


def _summaries(result: Replay, title: str, groups: Iterable[tuple[str, list[int]]]) -> Rows:
    columns = [title, "model", ">rows", ">predicted"]
    if any(result.measured_us):
        columns += [">measured", ">total error", ">mean", ">time-weighted"]
    rows = []
    for name, numbers in groups:
        models = {result.models[number] for number in numbers}
        cells = [name, "several" if len(models) > 1 else "".join(models), f"{len(numbers):,}"]
        cells.append(time_text(result.total_us(numbers)))
        if measured := sum(result.measured_us[number] or 0 for number in numbers):
            cells.append(time_text(measured))
        if errors := result.errors(numbers):
            cells += [f"{errors.total:+.1%}", f"{errors.mean:.1%}", f"{errors.time_weighted:.1%}"]
        rows.append(cells)
    return Rows(columns, rows)


def _slowest(result: Replay) -> Rows:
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
    columns = ["operator", "inputs", ">line", ">rows", ">measured", ">predicted", ">in all"]
    return Rows(columns, rows if any(shapes) else [])


def _notes(result: Replay) -> Rows:
    """Every unknown row, and of the others those with a hundredth of the time."""
    rows = [
        [op_type, model, f"{result.profile.table.lines[numbers[0]]}", shortened(note, 90)]
        for (model, op_type, note), numbers in result.notes.items()
        if model == "unknown" or result.total_us(numbers) > 0.01 * result.total_us()
    ]
    return Rows(["operator", "model", ">line", "why"], rows[:_MAX_OPERATORS])
