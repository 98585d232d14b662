"""`opbase exec`."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from opbase.cli import options
from opbase.cli.run import show_run
from opbase.core.errors import OpbaseError

if TYPE_CHECKING:
    from opbase.core.frameworks import Framework
    from opbase.runtime.device import Device

_WALL_CLOCK = re.compile(rb"\b(time\.time|perf_counter|monotonic|timeit)\b")


def command(
    script: Annotated[Path, Argument(metavar="SCRIPT.py", help="A Python file.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[ARGS]...", help="The script's own arguments.")
    ] = None,
    chip: options.ChipOption = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Set chip.PATH or engine.KEY. Repeatable."),
    ] = None,
    engine: Annotated[
        str, Option("--engine", metavar="NAME|FILE", help="The host's cost for each eager call.")
    ] = "torch",
    timing_only: options.TimingOnlyOption = False,
    assume_zeros: Annotated[
        bool, Option("--assume-zeros", help="With --timing-only, read unknown values as 0.")
    ] = False,
    exact: options.ExactOption = False,
    explain: Annotated[
        bool, Option("--explain", help="Show hot lines, and advice on those of Triton kernels.")
    ] = False,
    as_json: options.JsonOption = False,
    out: options.OutOption = None,
) -> None:
    """Options for opbase come before the script, and the script's own after it."""
    from opbase.frontends.result import RunResult, VariantResult
    from opbase.frontends.scripts import add_findings, run_script

    if assume_zeros and not timing_only:
        raise OpbaseError("--assume-zeros stands in for unknown values, so it needs --timing-only")
    with running(chip, settings, engine, timing_only, exact, as_json) as (device, framework):
        run_script(script, arguments or (), framework, assume_zeros)
    variant = VariantResult("default", device.now_us, device.trace, device.memory.peak_bytes)
    add_findings(variant, device)
    if _WALL_CLOCK.search(script.read_bytes()):
        variant.notes.append(
            "the script's clock shows this computer's time; events show the chip's"
        )
    result = RunResult(script.stem, device.chip, {variant.name: variant})
    advice = {}
    if explain:
        from opbase.studies.line_advice import advise_lines

        advice[variant.name] = advise_lines(variant.trace, variant.time_us)
    if out is not None:
        from opbase.reporting.outputs import write_run

        write_run(result, out, advice=advice)
    show_run(result, as_json, advice)


@contextmanager
def running(
    chip: str | None,
    settings: list[str] | None,
    engine: str,
    timing_only: bool,
    exact: bool,
    as_json: bool,
) -> Iterator[tuple["Device", "Framework"]]:
    """The device for a script. If the script fails, the command ends with its status."""
    from opbase.core.chips import load_chip
    from opbase.core.frameworks import load_framework
    from opbase.frontends.scripts import ScriptFailure
    from opbase.runtime.device import DEFAULT_CHIP, Device

    changes: dict[str, dict[str, object]] = {"chip": {}, "engine": {}}
    for key, value in options.parse_settings(settings).items():
        owner, _, path = key.partition(".")
        if owner not in changes or not path:
            raise OpbaseError(f"--set takes chip.PATH or engine.KEY here, not {key!r}")
        changes[owner][path] = value
    framework = load_framework(engine, changes["engine"])
    device = Device(load_chip(chip or DEFAULT_CHIP, changes["chip"]), not timing_only, exact)
    try:
        with device, _processes_print_to_stderr() if as_json else nullcontext():
            yield device, framework
    except ScriptFailure as failure:
        print(f"error: {failure}", file=sys.stderr)
        raise Exit(failure.exit_status) from None


@contextmanager
def _processes_print_to_stderr() -> Iterator[None]:
    """Child processes and compiled code write to the descriptor, past `sys.stdout`."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        if sys.__stdout__ is not None:
            sys.__stdout__.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
