"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from opbase.reporting.display.terminal import console
from opbase.studies.workers import Progress

_LOG_SECONDS = 5.0


@contextmanager
def showing_progress() -> Iterator[Progress]:
    out = console(stderr=True)
    if not out.is_terminal:
        last = time.monotonic()

        def log(task: str, done: int, total: int) -> None:
            nonlocal last
            if time.monotonic() - last >= _LOG_SECONDS:
                last = time.monotonic()
                out.print(f"{task}: {done:,} of {total:,}")

        yield log
        return
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=out, transient=True) as bar:
        row = bar.add_task("starting", total=None)
        yield lambda task, done, total: bar.update(
            row, description=task, completed=done, total=total
        )
