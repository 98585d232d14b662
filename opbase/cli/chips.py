"""`opbase chips`."""

from typing import Annotated

from typer import Argument

from opbase.cli import options


def command(
    chip: Annotated[
        str | None, Argument(metavar="NAME|FILE", help="Print every parameter of this chip.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    from opbase.core.chips import load_chip
    from opbase.core.documents import dump_yaml
    from opbase.core.shipped import shipped_files

    if chip is not None:
        data = load_chip(chip).model_dump(mode="json")
        options.print_json(data) if as_json else print(dump_yaml(data), end="")
        return
    from opbase.reporting.chips import chip_summary, print_chips

    shipped = [load_chip(path) for path in shipped_files("configs").values()]
    options.print_json(list(map(chip_summary, shipped))) if as_json else print_chips(shipped)
