"""Where in the user's program a call was made."""

import threading

from opbase.core.source import PACKAGE_FOLDER, Source, caller_outside


class _Override(threading.local):
    source: Source | None = None


_override = _Override()


def call_site(depth: int = 1) -> Source:
    """Where the user's program, or the file that stands for it, made the current call.

    The search starts `depth` calls up.
    """
    return _override.source or caller_outside(PACKAGE_FOLDER, depth + 1)


class called_from:
    """Blames the calls in the block on a line of a file, such as a workload's step."""

    __slots__ = ("_before", "_source")

    def __init__(self, source: Source) -> None:
        self._source = source

    def __enter__(self) -> None:
        self._before, _override.source = _override.source, self._source

    def __exit__(self, *_: object) -> None:
        _override.source = self._before
