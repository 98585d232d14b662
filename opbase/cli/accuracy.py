"""`opbase accuracy`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def accuracy(
    folder: Annotated[Path, Argument(metavar="DATA", help="The folder of measurements.")],
    page: Annotated[
        Path | None, Option("--update", metavar="PAGE.md", help="Rewrite this page's tables.")
    ] = None,
    cross: Annotated[
        bool, Option("--cross-validate", help="Also fit to half of each table (minutes).")
    ] = False,
    refit: Annotated[
        bool, Option("--refit", help="Instead, print a new fit of the 910B's figures (minutes).")
    ] = False,
) -> None:
    """Measure the simulator's error against the public measurements of docs/accuracy.md."""
    from opbase.core.documents import dump_yaml
    from opbase.reporting.accuracy import accuracy_tables, cross_validation_table, update_page
    from opbase.studies.accuracy import stock
    from opbase.studies.accuracy.figures import Figures

    figures = Figures(folder)
    if refit:
        print(dump_yaml({"extends": stock.BASE, **stock.refit(folder)}), end="")
        return
    tables = accuracy_tables(figures)
    if cross:
        tables |= cross_validation_table(stock.cross_validate(folder))
    if page is not None:
        update_page(page, tables)
    print("\n\n".join(tables.values()))
