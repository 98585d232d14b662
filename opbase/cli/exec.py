"""`opbase exec`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from opbase.cli import options
from opbase.cli.run import show_run
from opbase.core.errors import OpbaseError


def exec_(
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
    as_json: options.JsonOption = False,
    out: options.OutOption = None,
) -> None:
    """Run a Python script unchanged, with a simulated chip as its npu.

    Options for opbase come before the script, and the script's own after it.
    """
    from opbase.core.chips import load_chip
    from opbase.core.frameworks import load_framework
    from opbase.frontends.result import RunResult, VariantResult
    from opbase.frontends.scripts import ScriptFailure, add_findings, run_script
    from opbase.runtime.device import DEFAULT_CHIP, Device

    if assume_zeros and not timing_only:
        raise OpbaseError("--assume-zeros stands in for unknown values, so it needs --timing-only")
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
            run_script(script, arguments or (), framework, assume_zeros)
    except ScriptFailure as failure:
        print(f"error: {failure}", file=sys.stderr)
        raise Exit(failure.exit_status) from None
    variant = VariantResult("default", device.now_us, device.trace, device.memory.peak_bytes)
    add_findings(variant, device)
    result = RunResult(script.stem, device.chip, {variant.name: variant})
    if out is not None:
        from opbase.reporting.outputs import write_run

        write_run(result, out)
    show_run(result, as_json, {})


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
