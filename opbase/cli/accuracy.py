"""`opbase accuracy`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    folder: Annotated[Path, Argument(metavar="DATA", help="The folder of measurements.")],
    page: Annotated[
        Path | None, Option("--update", metavar="PAGE.md", help="Rewrite this page's tables.")
    ] = None,
    cross: Annotated[
        bool, Option("--cross-validate", help="Also hold out operators and profiles.")
    ] = False,
    record: Annotated[
        bool, Option("--record", help="Instead, rewrite the errors that predictions quote.")
    ] = False,
    refit: Annotated[
        bool, Option("--refit", help="Instead, print a new fit of the 910B's figures (minutes).")
    ] = False,
    engines: Annotated[
        bool, Option("--engines", help="Whole models under vLLM, for docs/serving.md.")
    ] = False,
) -> None:
    from opbase.core.documents import dump_yaml
    from opbase.core.files import update_text
    from opbase.core.validation import RECORD, record_text
    from opbase.reporting.silicon.accuracy import (
        ACCURACY_TABLES,
        HELD_OUT,
        accuracy_tables,
        update_page,
    )
    from opbase.studies.accuracy import stock
    from opbase.studies.accuracy.figures import Figures

    figures = Figures(folder)
    if engines:
        _engines(folder, page, refit)
        return
    if refit:
        print(dump_yaml({"extends": stock.BASE, **stock.refit(folder)}), end="")
        return
    if record:
        update_text(RECORD, record_text(figures.record))
        print(f"Wrote {RECORD}")
        return
    tables = accuracy_tables(figures, [n for n in ACCURACY_TABLES if cross or n != HELD_OUT])
    if page is not None:
        update_page(page, tables)
    print("\n\n".join(tables.values()))


def _engines(folder: Path, page: Path | None, refit: bool) -> None:
    from opbase.reporting.silicon.accuracy import update_page
    from opbase.reporting.silicon.engine_accuracy import engine_tables
    from opbase.studies.accuracy.language_models import Predictor, read_rows

    rows = read_rows(folder)
    if refit:
        for key, time_us in Predictor().fit(rows).items():
            print(f"{key}: {time_us:.0f} us")
        return
    tables = engine_tables(rows)
    if page is not None:
        update_page(page, tables)
    print("\n\n".join(tables.values()))
