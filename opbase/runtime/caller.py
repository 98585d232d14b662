"""Where in the user's program a call was made."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from opbase.core.source import PACKAGE_FOLDER, Source, caller_outside


class _Override(threading.local):
    source: Source | None = None


_override = _Override()


def call_site(depth: int = 1) -> Source:
    """Where the user's program, or the file that stands for it, made the current call.

    The search starts `depth` calls up.
    """
    return _override.source or caller_outside(PACKAGE_FOLDER, depth + 1)


@contextmanager
def called_from(source: Source) -> Iterator[None]:
    """Blames the calls in the block on a line of a file, such as a workload's step."""
    before, _override.source = _override.source, source
    try:
        yield
    finally:
        _override.source = before
