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
KvLength = Annotated[
    int | None,
    Option("--kv-length", metavar="N", min=1, help="The mean tokens in a sequence's KV cache."),
]
RoutedRows = Annotated[
    int | None,
    Option("--routed-rows", metavar="N", min=1, help="The rows that a rank's experts receive."),
]


def command(
    profile: Annotated[
        Path,
        Argument(metavar="PROFILE", help="op_summary, kernel_details, msprof's .db or a table."),
    ],
    chip: RequiredChip,
    out: Annotated[
        Path | None,
        Option(
            "--out",
            metavar="OUT.csv",
            dir_okay=False,
            help="Write the rows with their predictions, and a page and a plot beside them.",
        ),
    ] = None,
    kv_length: KvLength = None,
    routed_rows: RoutedRows = None,
    settings: ChipSettings = None,
    exact: options.ExactOption = False,
    as_json: options.JsonOption = False,
    plugins: options.PluginOption = None,
) -> None:
    from opbase.core.chips import load_chip
    from opbase.frontends.plugins import load_plugins
    from opbase.reporting.silicon.replay import print_replay, write_replay
    from opbase.studies.replay import replay as predict

    load_plugins(plugins or ())
    loaded = load_chip(chip, chip_settings(settings))
    result = predict(profile, loaded, exact, kv_length=kv_length, routed_rows=routed_rows)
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
