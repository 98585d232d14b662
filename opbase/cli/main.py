"""The `opbase` command. Each subcommand has a file, which is imported only when it is chosen."""

import atexit
import gc
import sys
from importlib import import_module
from inspect import getdoc
from io import TextIOWrapper
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

# Each is the function `command` of the module of that name, whose docstring continues its help.
SUMMARIES = {
    "run": "Run every variant of a workload: time, utilisation and the value check.",
    "exec": "Run a Python script unchanged, with a simulated chip as its npu.",
    "check": "Run workloads, and check their values and their claims.",
    "tune": "Search each step's tilings, and any varied params. --out gets tuned.yaml.",
    "sweep": "Run a grid of params or chip settings. With --out, an interrupted sweep resumes.",
    "model": "Run an ONNX file, or time a language model from its Hugging Face config.",
    "serve": "Serve requests with a language model, or find the fewest chips for a load.",
    "replay": "Predict each row of a real profile, and compare with what was measured.",
    "calibrate": "Fit a chip's parameters to measurements, and check on rows kept out of the fit.",
    "accuracy": "Measure the simulator's error against the measurements of docs/accuracy.md.",
    "chips": "List the chips, and say which are validated against measurements.",
    "ops": "List the operators, with their inputs and attributes.",
    "opcheck": "Check operators against their references, on a coupled and a split chip.",
    "schema": "Print the JSON Schema of workloads or of chip files, for an editor.",
}
_PLAIN: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
}


class _Commands(TyperGroup):
    """The list of commands needs only their summaries. The chosen one is loaded."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        from opbase.cli.exits import reporting_errors

        name, _, rest = super().resolve_command(ctx, args)
        assert name is not None
        command, alone = import_module(f"opbase.cli.{name}").command, typer.Typer(**_PLAIN)
        alone.command(
            name,
            help=f"{SUMMARIES[name]}\n\n{getdoc(command) or ''}",
            # What follows a script's name is the script's own.
            context_settings={"allow_interspersed_args": name != "exec"},
        )(reporting_errors(command))
        return name, typer.main.get_command(alone), rest


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    **_PLAIN,
)
for _name, _summary in SUMMARIES.items():
    app.command(_name, short_help=_summary)(lambda: None)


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
