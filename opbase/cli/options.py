"""The arguments that several commands share."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

from typer import Argument, Option

from opbase.core.errors import OpbaseError

if TYPE_CHECKING:
    from opbase.frontends.workload import Workload

WorkloadArgument = Annotated[
    str, Argument(metavar="WORKLOAD", help="A file, or the name of a shipped workload.")
]
ChipOption = Annotated[
    str | None, Option("--chip", metavar="NAME|FILE", help="The chip; see `opbase chips`.")
]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Set a param, or chip.PATH. Repeatable."),
]
TimingOnlyOption = Annotated[bool, Option("--timing-only", help="Compute no values.")]
ExactOption = Annotated[bool, Option("--exact", help="Simulate every core and every copy.")]
JsonOption = Annotated[bool, Option("--json", help="Print only JSON.")]
OutOption = Annotated[
    Path | None, Option("--out", metavar="DIR", file_okay=False, help="Write results here.")
]
PluginOption = Annotated[
    list[Path] | None,
    Option(
        "--plugin", metavar="FILE", help="Run a Python file that registers kernels. Repeatable."
    ),
]


def _allow_scripts(paths: list[Path] | None) -> None:
    if paths:
        from opbase.frontends.plugins import allow_scripts

        allow_scripts(paths)


ScriptOption = Annotated[
    list[Path] | None,
    Option(
        "--script",
        metavar="FILE",
        callback=_allow_scripts,
        help="Let the workload's script steps run this file. Repeatable.",
    ),
]
VaryOption = Annotated[
    list[str] | None,
    Option(
        "--vary",
        metavar="KEY=A,B,...",
        help="Values of a param, chip or chip.PATH; also 1..8, 0..64:16 or 1..64:x2. Repeatable.",
    ),
]
JobsOption = Annotated[
    int, Option("--jobs", "-j", metavar="N", help="Processes to use; -1 is one for each CPU.")
]
SchedulerOption = Annotated[
    str | None, Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
]


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    from opbase.core.documents import parse_value

    settings = {}
    for assignment in assignments or ():
        key, _, text = assignment.partition("=")
        if not key.strip() or not text.strip():
            raise OpbaseError(f"--set needs KEY=VALUE, such as n=1024, not {assignment!r}")
        settings[key.strip()] = parse_value(text)
    return settings


def open_workload(
    workload: str, chip: str | None, assignments: list[str] | None, plugins: list[Path] | None
) -> "Workload":
    from opbase.frontends.plugins import load_plugins
    from opbase.frontends.workload import load_workload

    load_plugins(plugins or ())
    return load_workload(workload, chip, parse_settings(assignments))


_json_stream: ContextVar[TextIO | None] = ContextVar("json_stream", default=None)


@contextmanager
def only_json_on_stdout() -> Iterator[None]:
    """Sends all else that is printed, by a user's kernel for one, to standard error."""
    token = _json_stream.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _json_stream.reset(token)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2), file=_json_stream.get())
