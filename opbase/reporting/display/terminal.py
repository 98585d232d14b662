"""The look of terminal output. Nothing printed is read as markup, so users' names stay text."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Logs and pipes have no width of their own, and wrapped cells are hard to search.
_LOG_WIDTH = 200


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _LOG_WIDTH
    return made


def table(columns: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """A column whose heading starts with `>` is aligned right."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    made.show_header = any(heading.strip(">") for heading in columns)
    for heading in columns:
        if heading.startswith(">"):
            made.add_column(Text(heading[1:]), justify="right", no_wrap=True)
        else:
            made.add_column(Text(heading), overflow="fold")
    for row in rows:
        made.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return made
