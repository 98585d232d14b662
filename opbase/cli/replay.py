"""`opbase replay`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from opbase.cli import options
from opbase.core.errors import OpbaseError

RequiredChip = Annotated[
    str, Option("--chip", metavar="NAME|FILE", help="The chip; see `opbase chips`.")
]
ChipSettings = Annotated[
    list[str] | None, Option("--set", metavar="chip.PATH=VALUE", help="Change it. Repeatable.")
]


def replay(
    profile: Annotated[
        Path, Argument(metavar="PROFILE.csv", help="op_summary, kernel_details or a kernel table.")
    ],
    chip: RequiredChip,
    out: Annotated[
        Path | None,
        Option(
            "--out",
            metavar="OUT.csv",
            dir_okay=False,
            help="Write the rows with their predictions, and a plot beside them.",
        ),
    ] = None,
    settings: ChipSettings = None,
    exact: options.ExactOption = False,
    as_json: options.JsonOption = False,
    plugins: options.PluginOption = None,
) -> None:
    """Predict each row of a real profile, and compare with what was measured."""
    from opbase.core.chips import load_chip
    from opbase.frontends.plugins import load_plugins
    from opbase.reporting.replay import print_replay, write_replay
    from opbase.studies.replay import replay as predict

    load_plugins(plugins or ())
    result = predict(profile, load_chip(chip, chip_settings(settings)), exact)
    summary = result.to_json()
    written = [] if out is None else write_replay(result, out)
    if as_json:
        options.print_json(summary)
    else:
        print_replay(result, written)


def chip_settings(assignments: list[str] | None) -> dict[str, object]:
    settings = options.parse_settings(assignments)
    for key in settings:
        if not key.startswith("chip."):
            raise OpbaseError(f"--set {key!r}: a profile has no params; did you mean 'chip.{key}'?")
    return {key.removeprefix("chip."): value for key, value in settings.items()}
