"""The `opbase` command. Each subcommand has a file, and imports its machinery only when it runs."""

import atexit
import gc
import sys
from collections.abc import Callable
from io import TextIOWrapper
from typing import Annotated

import typer

from opbase.cli.accuracy import accuracy
from opbase.cli.calibrate import calibrate
from opbase.cli.check import check
from opbase.cli.chips import chips
from opbase.cli.exec import exec_
from opbase.cli.exits import reporting_errors
from opbase.cli.model import model
from opbase.cli.opcheck import opcheck
from opbase.cli.ops import ops
from opbase.cli.replay import replay
from opbase.cli.run import run
from opbase.cli.schema import schema
from opbase.cli.serve import serve
from opbase.cli.sweep import sweep
from opbase.cli.tune import tune

COMMANDS: list[Callable[..., None]] = [
    run,
    exec_,
    check,
    tune,
    sweep,
    model,
    serve,
    replay,
    calibrate,
    accuracy,
    chips,
    ops,
    opcheck,
    schema,
]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in COMMANDS:
    app.command(
        command.__name__.rstrip("_"),
        short_help=(command.__doc__ or "").partition("\n")[0],
        # What follows a script's name is the script's own.
        context_settings={"allow_interspersed_args": command is not exec_},
    )(reporting_errors(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"opbase {version('opbase')}")
        raise typer.Exit


@app.callback()
def _opbase(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Simulate Ascend NPUs: one run computes a program's values and times it.

    Exit status: 0 success; 1 a claim, value check or race check failed; 2 bad input.
    """


def main() -> None:
    # Loading libraries makes many objects and no garbage, and so does a long trace.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):  # whose encoding may lack × or a Chinese name
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="opbase")
