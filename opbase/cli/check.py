"""`opbase check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from opbase.cli import options
from opbase.cli.exits import fail_if
from opbase.core.errors import OpbaseError

if TYPE_CHECKING:
    from opbase.studies.gates.checks import Checked


def check(
    paths: Annotated[
        list[str], Argument(metavar="PATH", help="Workloads, or folders to search for them.")
    ],
    chip: options.ChipOption = None,
    settings: options.SetOption = None,
    timing_only: options.TimingOnlyOption = False,
    exact: options.ExactOption = False,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Also fail on a regression.")
    ] = None,
    update: Annotated[bool, Option("--update", help="Save the figures as the baseline.")] = False,
    threshold: Annotated[
        str, Option(metavar="PERCENT", help="How much a figure may exceed the baseline.")
    ] = "2%",
    junit: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Write JUnit XML.")
    ] = None,
    markdown: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Write a Markdown table.")
    ] = None,
    as_json: options.JsonOption = False,
    out: options.OutOption = None,
    plugins: options.PluginOption = None,
) -> None:
    """Run workloads, and check their values and their claims."""
    from opbase.reporting.claims import print_checked, print_failures
    from opbase.studies.gates.baselines import open_baseline, parse_threshold
    from opbase.studies.gates.checks import (
        check_workload,
        checks_json,
        find_workloads,
        with_shared_settings,
    )

    if update and baseline is None:
        raise OpbaseError("--update needs --baseline FILE, the file to write")
    allowed = parse_threshold(threshold)
    found = [
        options.open_workload(str(path), chip, None, plugins) for path in find_workloads(paths)
    ]
    workloads = with_shared_settings(found, options.parse_settings(settings))
    saved = open_baseline(baseline, allowed, workloads, update) if baseline else None
    checks = []
    for workload in workloads:
        checks.append(
            check_workload(
                workload, values=not timing_only, exact=exact, baseline=saved, update=update
            )
        )
        if not as_json:
            print_checked(checks[-1])
    if saved is not None and update:
        saved.save()
    _write_reports(checks, junit, markdown, out)
    options.print_json(checks_json(checks)) if as_json else print_failures(checks)
    fail_if(any(checked.count("failed") for checked in checks))


def _write_reports(
    checks: list["Checked"], junit: Path | None, markdown: Path | None, out: Path | None
) -> None:
    from opbase.core.files import write_text
    from opbase.reporting import claims

    for render, path, name in (
        (claims.junit, junit, "junit.xml"),
        (claims.markdown, markdown, "claims.md"),
    ):
        for target in filter(None, (path, out and out / name)):
            write_text(target, render(checks))
