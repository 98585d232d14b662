"""`opbase run`."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from opbase.cli import options
from opbase.cli.exits import fail_if

if TYPE_CHECKING:
    from opbase.frontends.result import RunResult


def command(
    workload: options.WorkloadArgument,
    chip: options.ChipOption = None,
    settings: options.SetOption = None,
    variants: Annotated[
        list[str] | None, Option("--variant", metavar="NAME", help="Run only this. Repeatable.")
    ] = None,
    timing_only: options.TimingOnlyOption = False,
    exact: options.ExactOption = False,
    explain: Annotated[
        bool, Option("--explain", help="Show hot lines, and what other tilings and chips gain.")
    ] = False,
    as_json: options.JsonOption = False,
    out: options.OutOption = None,
    plugins: options.PluginOption = None,
    scripts: options.ScriptOption = None,
) -> None:
    from opbase.frontends.workload import run_workload
    from opbase.studies.gates.claims import bounds_of

    loaded = options.open_workload(workload, chip, settings, plugins)
    claims = bounds_of(loaded)
    result = run_workload(loaded, values=not timing_only, exact=exact, variants=variants)
    advice = {}
    if explain:
        from opbase.studies.advice import advise

        advice = {name: advise(loaded, name, exact, not timing_only) for name in result.variants}
    if out is not None:
        from opbase.reporting.outputs import write_run

        write_run(result, out, [claim.judge(result) for claim in claims], advice)
    show_run(result, as_json, advice)


def show_run(result: "RunResult", as_json: bool, advice: Mapping[str, Any]) -> None:
    """Prints the result, and ends with status 1 if a value was wrong."""
    mismatches = [m for variant in result.variants.values() for m in variant.mismatches]
    if as_json:
        from opbase.reporting.runs.summary import run_json

        options.print_json(run_json(result, advice))
        for mismatch in dict.fromkeys(mismatches):
            print(mismatch, file=sys.stderr)
    else:
        from opbase.reporting.runs.printing import print_run

        print_run(result, advice)
    fail_if(bool(mismatches))
