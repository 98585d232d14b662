"""`opbase tune`."""

import sys
from typing import Annotated

from typer import Option

from opbase.cli import options
from opbase.cli.exits import fail_if


def tune(
    workload: options.WorkloadArgument,
    vary: options.VaryOption = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="Leave this tiling key as it is. Repeatable."),
    ] = None,
    budget: Annotated[
        int | None, Option(metavar="N", help="The most candidates to simulate for a step.")
    ] = None,
    exhaustive: Annotated[bool, Option("--exhaustive", help="Simulate every candidate.")] = False,
    top: Annotated[int, Option(metavar="N", min=1, help="How many of the best to show.")] = 5,
    chip: options.ChipOption = None,
    settings: options.SetOption = None,
    variant: Annotated[str, Option(metavar="NAME", help="The variant to tune.")] = "default",
    timing_only: options.TimingOnlyOption = False,
    exact: options.ExactOption = False,
    jobs: options.JobsOption = 1,
    scheduler: options.SchedulerOption = None,
    as_json: options.JsonOption = False,
    out: options.OutOption = None,
    plugins: options.PluginOption = None,
    scripts: options.ScriptOption = None,
) -> None:
    """Search each step's tilings, and any varied params. --out gets tuned.yaml.

    --vary tiling.KEY=A,B,... replaces the values that the operators offer for that key.
    """
    from opbase.reporting import api
    from opbase.reporting.tunings import print_tuning, tuning_json
    from opbase.studies.grid import parse_axes

    tuning = api.tune(
        options.open_workload(workload, chip, settings, plugins),
        parse_axes(vary or ()),
        out,
        variant=variant,
        keep=keep or (),
        budget=budget,
        exhaustive=exhaustive,
        values=not timing_only,
        exact=exact,
        jobs=jobs,
        scheduler=scheduler,
    )
    if as_json:
        options.print_json(tuning_json(tuning, top))
    else:
        print_tuning(tuning, top)
    if tuning.after.mismatches:
        print(f"{tuning.after.mismatches[0]}; so no file is written", file=sys.stderr)
    fail_if(bool(tuning.after.mismatches))
