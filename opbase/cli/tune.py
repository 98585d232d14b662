"""`opbase tune`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from opbase.cli import options
from opbase.cli.exec import running
from opbase.cli.exits import fail_if
from opbase.core.errors import OpbaseError


def command(
    workload: Annotated[
        str,
        Argument(
            metavar="WORKLOAD|SCRIPT.py",
            help="A file, the name of a shipped workload, or a script with Triton kernels.",
        ),
    ],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- ARGS]...", help="A script's own arguments.")
    ] = None,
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
    """--vary tiling.KEY=A,B,... replaces the values that the operators offer for that key.

    For a script, it searches the block sizes and num_stages of its Triton kernels, and prints a
    triton.Config for each. --vary and --keep then name their constants.
    """
    from opbase.reporting.searches import api
    from opbase.reporting.searches.triton_tunings import print_tunings, tunings_json
    from opbase.reporting.searches.tunings import print_tuning, tuning_json
    from opbase.studies.grid import parse_axes

    if workload.endswith(".py"):
        if plugins or variant != "default":
            raise OpbaseError("--plugin and --variant are for workloads, not for scripts")
        with running(chip, settings, "torch", timing_only, exact, as_json):
            tunings = api.tune_script(
                workload, arguments or (), parse_axes(vary or ()), out,
                keep=keep or (), budget=budget, exhaustive=exhaustive,
            )  # fmt: skip
        if as_json:
            options.print_json(tunings_json(tunings, top))
        else:
            print_tunings(Path(workload).stem, tunings, top)
        return
    if arguments:
        raise OpbaseError(f"only a script takes arguments, such as {arguments[0]!r}")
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
