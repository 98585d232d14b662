"""`opbase opcheck`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from opbase.cli import options
from opbase.cli.exits import fail_if

_FAILURES_SHOWN = 3


def command(
    operators: Annotated[
        list[str] | None, Argument(metavar="OP", help="By default, every operator.")
    ] = None,
    chip: options.ChipOption = None,
    plugins: options.PluginOption = None,
    seed: Annotated[int, Option("--seed", metavar="N", min=0, help="Of the random inputs.")] = 0,
    quick: Annotated[bool, Option("--quick", help="Try only a few cases of each.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    from opbase.core.chips import load_chip
    from opbase.frontends.plugins import load_plugins
    from opbase.runtime.operators.registry import operator_class, operator_classes
    from opbase.studies.opcheck import DEFAULT_CHIPS, check_operator

    load_plugins(plugins or ())
    names = [operator_class(name).name for name in operators or operator_classes()]
    chips = [load_chip(each) for each in ([chip] if chip else DEFAULT_CHIPS)]
    reports, width = [], max(22, *map(len, names)) + 2
    for name in names:
        own = [check_operator(name, each, seed=seed, quick=quick) for each in chips]
        reports += own
        if as_json:
            continue
        cases = sum(report.cases for report in own)
        failures = [f"{report.chip}: {failure}" for report in own for failure in report.failures]
        outcome = "FAILED" if failures else "ok" if cases else "skipped"
        dtypes = dict.fromkeys(dtype for report in own for dtype in report.dtypes)
        skipped = sorted({dtype for report in own for dtype in report.skipped} - {*dtypes})
        tried = [" ".join(dtypes), f"skipped {' '.join(skipped)}" if skipped else ""]
        row = f"{name:<{width}}{outcome:<8}{cases:>4} cases  {'; '.join(filter(None, tried))}"
        print(row, flush=True)
        for failure in failures[:_FAILURES_SHOWN]:
            print(f"    {failure}")
        if len(failures) > _FAILURES_SHOWN:
            print(f"    and {len(failures) - _FAILURES_SHOWN} more; --json lists them all")
    failed = {report.operator for report in reports if report.failures}
    if as_json:
        options.print_json({"passed": not failed, "results": [*map(asdict, reports)]})
    else:
        checked = {report.operator for report in reports if report.cases}
        print(
            f"{len(checked - failed)} of {len(checked)} operators passed, in "
            f"{sum(report.cases for report in reports):,} cases on "
            f"{' and '.join(each.name for each in chips)}"
        )
    fail_if(bool(failed))
