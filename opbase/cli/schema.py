"""`opbase schema`."""

from enum import StrEnum
from typing import Annotated

from typer import Argument

from opbase.cli import options


class FileKind(StrEnum):
    WORKLOAD = "workload"
    CHIP = "chip"


def command(kind: Annotated[FileKind, Argument(metavar="workload|chip")]) -> None:
    from opbase.frontends.workload.schema import chip_schema, workload_schema

    options.print_json(chip_schema() if kind is FileKind.CHIP else workload_schema())
