"""What a result says first, as data that both the terminal and the page show."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from rich.text import Text

from opbase.reporting.display.terminal import console, table


class Rows(NamedTuple):
    columns: list[str]  # a heading that starts with `>` marks a column of numbers
    rows: list[list[str]]


class Series(NamedTuple):
    name: str
    x: Sequence[float | str]
    y: Sequence[float]
    labels: Sequence[str] = ()  # of each point, shown on hovering


class Chart(NamedTuple):
    """Only the page draws it. An axis whose title ends in `(us)` gets the unit that suits it."""

    title: str
    style: Literal["points", "lines", "bars"]  # bars are stacked, with names in `x`
    x_title: str
    y_title: str
    series: Sequence[Series]
    logarithmic: bool = False
    diagonal: bool = False  # draws y = x


class Overview(NamedTuple):
    name: str
    place: str  # the chips, as in "4 × ascend910b2"
    subtitle: str
    tables: Mapping[str, Rows]  # by heading; the first one's is not printed
    notes: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    traced: str = ""  # what the trace holds if not everything, as in "3 of the 128 decode steps"
    listings: Mapping[str, str] = MappingProxyType({})  # code, by heading


def print_overview(overview: Overview) -> None:
    out = console()
    out.print(Text.assemble((overview.name, "bold"), f" on {overview.place}"))
    if overview.subtitle:
        out.print(overview.subtitle, soft_wrap=True)
    for number, (heading, rows) in enumerate(overview.tables.items()):
        out.print(f"\n{heading}" if number else "", style="bold")
        out.print(table(*rows))
    for heading, text in overview.listings.items():
        out.print(Text.assemble("\n", (heading, "bold"), "\n", text), soft_wrap=True)
    for note in overview.notes:
        out.print(note, style="dim", soft_wrap=True)
