"""`opbase sweep`."""

from typing import Annotated

from typer import Option

from opbase.cli import options
from opbase.cli.exits import fail_if


def command(
    workload: options.WorkloadArgument,
    vary: options.VaryOption = None,
    chip: options.ChipOption = None,
    settings: options.SetOption = None,
    variants: Annotated[
        list[str] | None,
        Option("--variant", metavar="NAME", help="Sweep this, not the default. Repeatable."),
    ] = None,
    metric: Annotated[str, Option(metavar="COLUMN", help="What the plot shows.")] = "time_us",
    timing_only: Annotated[
        bool, Option("--timing-only/--values", help="Whether to compute and check values.")
    ] = True,
    exact: options.ExactOption = False,
    jobs: options.JobsOption = 1,
    scheduler: options.SchedulerOption = None,
    as_json: options.JsonOption = False,
    out: options.OutOption = None,
    plugins: options.PluginOption = None,
    scripts: options.ScriptOption = None,
) -> None:
    from opbase.reporting.searches.sweeps import print_sweep, run_sweep
    from opbase.studies.grid import parse_axes
    from opbase.studies.sweeps.sweep import FAILED

    axes = parse_axes(vary or ())
    loaded = options.open_workload(workload, chip, settings, plugins)
    result = run_sweep(
        loaded,
        axes,
        out,
        variants=variants or (),
        metric=metric,
        values=not timing_only,
        exact=exact,
        jobs=jobs,
        scheduler=scheduler,
    )
    if as_json:
        options.print_json(result.to_json())
    else:
        print_sweep(result)
    fail_if(any(row["status"] == FAILED for row in result.rows))
