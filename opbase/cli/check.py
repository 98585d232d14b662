"""`opbase check`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from opbase.cli import options
from opbase.cli.exits import fail_if
from opbase.core.errors import OpbaseError
from opbase.core.files import Kind, check_output, write_text


def command(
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
    scripts: options.ScriptOption = None,
) -> None:
    from opbase.reporting.claims import RENDERERS, print_checked, print_failures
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
    reports, checks = _reports(junit, markdown, out, baseline), []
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
    for path, kind in reports.items():
        write_text(path, RENDERERS[kind](checks), kind)
    options.print_json(checks_json(checks)) if as_json else print_failures(checks)
    fail_if(any(checked.count("failed") for checked in checks))


def _reports(
    junit: Path | None, markdown: Path | None, out: Path | None, baseline: Path | None
) -> dict[Path, Kind]:
    """The files to write, checked before anything runs."""
    from opbase.reporting.kinds import CLAIMS, JUNIT

    wanted = [(junit, JUNIT), (markdown, CLAIMS)]
    wanted += [(out / "junit.xml", JUNIT), (out / "claims.md", CLAIMS)] if out else []
    reports = {path: kind for path, kind in wanted if path}
    taken = {baseline.resolve(): "the baseline"} if baseline else {}
    for path, kind in wanted:
        if path is None:
            continue
        check_output(path, kind)
        if (other := taken.setdefault(path.resolve(), kind.noun)) != kind.noun:
            raise OpbaseError(f"'{path}' cannot be both {other} and {kind.noun}; name two files")
    return reports
