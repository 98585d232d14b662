"""A sweep, in the terminal and in files."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rich.text import Text

from hwmodel.spec.units import format_size, format_time
from opbase.core.errors import OpbaseError, unknown
from opbase.core.files import check_outputs, earlier_outputs, output_folder, staged
from opbase.frontends.result import SERVING_FIGURES
from opbase.frontends.workload import Workload
from opbase.reporting import kinds
from opbase.reporting.display.palette import percent_text
from opbase.reporting.display.progress import showing_progress
from opbase.reporting.display.terminal import console, table
from opbase.reporting.exports.sheets import write_csv
from opbase.studies.grid import settings_text, value_text
from opbase.studies.sweeps.sweep import FAILED, INFEASIBLE, METRICS, OK, Row, Sweep, Sweeper
from opbase.studies.workers import workers

JOURNAL = "sweep.unfinished.jsonl"
_FILES = {"sweep.csv": kinds.SWEEP, "sweep.png": kinds.PICTURE}
_SERVED = {
    ">chips": "chips",
    ">P99 first token": "ttft_p99_us",
    ">P99 a token": "tpot_p99_us",
    ">requests a second": "requests_per_second",
    ">tokens a second": "tokens_per_second",
}
_MAX_ROWS, _MAX_REASONS = 40, 5


def run_sweep(
    workload: Workload,
    vary: Mapping[str, Iterable[Any]],
    out: Path | None = None,
    *,
    variants: Sequence[str] = (),
    metric: str = "time_us",
    values: bool = False,
    exact: bool = False,
    jobs: int = 1,
    scheduler: str | None = None,
) -> Sweep:
    """Runs a sweep with progress shown, and writes it into `out`."""
    metrics = (*METRICS, *SERVING_FIGURES) if workload.file_names("serve") else METRICS
    if metric not in metrics:
        raise OpbaseError(unknown("metric", metric, metrics))
    if out is not None:
        check_outputs(out, _FILES)
    sweeper = Sweeper(workload, vary, variants, values, exact, out / JOURNAL if out else None)
    with workers(jobs, scheduler) as pool, output_folder(out) if out else nullcontext():
        try:
            with showing_progress() as progress:
                sweep = sweeper.run(pool, progress)
        except KeyboardInterrupt:
            kept = f"{len(sweeper.journal.read()):,} points are saved; run it again to resume"
            console(stderr=True).print(
                f"Interrupted: {kept if out else 'only --out saves points'}."
            )
            raise
        if out is not None:
            _write_sweep(sweep, out, metric)
        sweeper.journal.discard()
    return sweep


def _write_sweep(sweep: Sweep, folder: Path, metric: str) -> None:
    from opbase.reporting.pictures.sweep_plot import draw_sweep

    rows = ([row.get(column) for column in sweep.columns] for row in sweep.rows)
    with staged(folder, earlier_outputs(folder, _FILES)) as draft:
        write_csv(draft / "sweep.csv", sweep.columns, rows)
        draw_sweep(draft / "sweep.png", sweep, metric)


def print_sweep(sweep: Sweep) -> None:
    out = console()
    by_status = {s: [r for r in sweep.rows if r["status"] == s] for s in (OK, INFEASIBLE, FAILED)}
    counts = [f"{len(rows):,} {status}" for status, rows in by_status.items() if rows]
    if sweep.resumed:
        counts.append(f"{sweep.resumed:,} resumed from an interrupted sweep")
    out.print(Text.assemble((sweep.title, "bold"), f": {', '.join(counts)}\n"))
    shown = sweep.rows
    if len(shown) > _MAX_ROWS:
        shown = sorted(by_status[OK], key=lambda row: row["time_us"])[: _MAX_ROWS // 2]
    columns = [*sweep.axes, ">time", ">cube", ">vector", ">DDR", ">memory"]
    columns, figures = [*columns, "bound by"], _figures
    if sweep.figures:
        columns, figures = [*sweep.axes, *_SERVED], _served
    rows = ([*(value_text(row[key]) for key in sweep.axes), *figures(row)] for row in shown)
    out.print(table(columns, rows))
    if shown is not sweep.rows:
        out.print(f"These are the fastest {len(shown)}; --out or --json gives all.", style="dim")
    assumed = dict.fromkeys(row["assumptions"] for row in sweep.rows if row["assumptions"])
    for assumption in [*assumed][:_MAX_REASONS]:
        out.print(assumption, style="yellow", soft_wrap=True)
    for status, style in ((FAILED, "red"), (INFEASIBLE, "dim")):
        by_reason: dict[str, list[Row]] = {}
        for row in by_status[status]:
            by_reason.setdefault(row["reason"], []).append(row)
        for reason, (first, *others) in list(by_reason.items())[:_MAX_REASONS]:
            point = settings_text({key: first[key] for key in sweep.axes})
            point += f" and {len(others):,} more" if others else ""
            out.print(f"{status} at {point}: {reason}", style=style, soft_wrap=True)


def _figures(row: Row) -> list[str]:
    if row["status"] != OK:
        return [row["status"]]
    shares = [percent_text(row[f"{unit}_utilization"]) for unit in ("cube", "vector", "ddr")]
    memory = format_size(row["peak_memory_bytes"])
    return [format_time(row["time_us"]), *shares, memory, row["bottleneck"]]


def _served(row: Row) -> list[str]:
    if row["status"] != OK:
        return [row["status"]]

    def cell(key: str) -> str:
        return format_time(row[key]) if key.endswith("_us") else f"{row[key]:,.5g}"

    return [cell(key) if key in row else "-" for key in _SERVED.values()]
