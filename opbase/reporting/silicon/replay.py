"""A replay, in the terminal and as files."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from hwmodel.spec.units import format_time
from opbase.core.files import check_output, earlier_outputs, staged
from opbase.frontends.msprof.table import column_key
from opbase.reporting import kinds
from opbase.reporting.display.overview import Chart, Overview, Rows, Series, print_overview
from opbase.reporting.display.palette import shortened
from opbase.reporting.display.terminal import console
from opbase.reporting.exports.sheets import write_csv
from opbase.studies.replay import Replay

_ADDED_COLUMNS = ("Predicted Duration(us)", "Model")
_MAX_OPERATORS = 25


def write_replay(result: Replay, path: Path) -> list[Path]:
    """The rows with their predictions, a page, and a plot of any measurements."""
    from opbase.reporting.page.render import write_overview

    source, stale = result.profile.table, [column_key(title) for title in _ADDED_COLUMNS]
    kept = [n for n, title in enumerate(source.header) if column_key(title) not in stale]
    rows = zip(source.records, result.predicted_us, result.models, strict=True)
    picture, page = path.with_suffix(".png"), path.with_suffix(".html")
    has_picture = result.errors() is not None and picture != path
    files = {picture.name: kinds.PICTURE, page.name: kinds.PAGE, path.name: kinds.PREDICTIONS}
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
        if page != path:
            write_overview(
                draft / page.name, replay_overview(result)._replace(charts=_charts(result))
            )
        return [path.with_name(file.name) for file in sorted(draft.iterdir())]


def print_replay(result: Replay, written: Sequence[Path] = ()) -> None:
    print_overview(replay_overview(result))
    if written:
        console().print(f"\nWrote {', '.join(map(str, written))}")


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
    notes = [str(result.validation), *result.warnings]
    return Overview(result.profile.table.path.name, result.chip.name, subtitle, shown, notes)


def _charts(result: Replay) -> list[Chart]:
    lines, measured, predicted = result.profile.table.lines, result.measured_us, result.predicted_us
    totals, points = [], []
    for name, numbers in result.by_operator.items():
        times = {"predicted": result.total_us(numbers)}
        if any(measured):
            times["measured"] = sum(measured[n] or 0 for n in numbers if predicted[n] is not None)
        totals.append(Series(name, [*times], [*times.values()]))
        if both := [n for n in numbers if measured[n] and predicted[n]]:
            x, y = ([side[n] or 0 for n in both] for side in (measured, predicted))
            points.append(Series(name, x, y, [f"{name}, line {lines[n]}" for n in both]))
    charts = [
        Chart("Time of the rows with a prediction", "bars", "", "time (us)", totals),
        Chart("Each row", "points", "measured (us)", "predicted (us)", points, True, True),
    ]
    return [chart for chart in charts if chart.series]


def _summaries(result: Replay, title: str, groups: Iterable[tuple[str, list[int]]]) -> Rows:
    columns = [title, "model", ">rows", ">predicted"]
    if any(result.measured_us):
        columns += [">measured", ">total error", ">mean", ">time-weighted"]
    rows = []
    for name, numbers in groups:
        models = {result.models[number] for number in numbers}
        cells = [name, "several" if len(models) > 1 else "".join(models), f"{len(numbers):,}"]
        cells.append(format_time(result.total_us(numbers)))
        if measured := sum(result.measured_us[number] or 0 for number in numbers):
            cells.append(format_time(measured))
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
                *map(format_time, (*times, errors.measured_us - errors.predicted_us)),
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
