"""Control of Python's cycle collector."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Iterator[None]:
    """For work that makes many objects and few cycles: looking for those could double its cost."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _RareCollection:
    """For long work that leaves cycles behind: they are collected, but in large batches."""

    _OBJECTS = 200_000  # new ones, between two collections

    def __init__(self) -> None:
        self._lock, self._holders, self._usual = threading.Lock(), 0, 0

    def __enter__(self) -> None:
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                self._usual = gc.get_threshold()[0]
                gc.set_threshold(self._usual and max(self._usual, self._OBJECTS))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                gc.set_threshold(self._usual)


collection_rare = _RareCollection()


class _Collector:
    """Tells the full collections that a program asks for from all others.

    What the others find depends on all that ran before, so no result may depend on it.
    """

    def __init__(self) -> None:
        self.is_unasked = False  # such a collection is running
        self.asked = 0  # how many the program has asked for
        gc.callbacks.append(self._note)

    def _note(self, phase: str, info: dict[str, int]) -> None:
        self.is_unasked = phase == "start" and (info["generation"] < 2 or _is_due())
        self.asked += phase == "start" and not self.is_unasked


def _is_due() -> bool:
    return gc.isenabled() and gc.get_count()[0] > gc.get_threshold()[0] > 0


collector = _Collector()
