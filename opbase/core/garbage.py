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


@contextmanager
def collection_rare() -> Iterator[None]:
    """For long work that leaves cycles behind: they are collected, but in large batches."""
    before = gc.get_threshold()
    gc.set_threshold(max(before[0], 200_000))
    try:
        yield
    finally:
        gc.set_threshold(*before)


class _FullCollections:
    """Spaces out the collections that walk every object. Those of young objects go on as usual."""

    _RARE = 100  # collections of the middle generation between two full ones

    def __init__(self) -> None:
        self._lock, self._holders, self._usual = threading.Lock(), 0, 0

    def make_rare(self) -> None:
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                young, middle, self._usual = gc.get_threshold()
                gc.set_threshold(young, middle, max(self._usual, self._RARE))

    def restore(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                young, middle, _ = gc.get_threshold()
                gc.set_threshold(young, middle, self._usual)


full_collections = _FullCollections()


class _Collector:
    """Tells the collections that a program asks for from those that Python starts by itself.

    When Python starts one depends on all that ran before, so no result may depend on it.
    """

    def __init__(self) -> None:
        self.is_unasked = False  # such a collection is running
        self.asked = 0  # how many the program has asked for
        gc.callbacks.append(self._note)

    def _note(self, phase: str, info: dict[str, int]) -> None:
        is_due = gc.isenabled() and gc.get_count()[0] > gc.get_threshold()[0] > 0
        self.is_unasked = phase == "start" and is_due
        self.asked += phase == "start" and not is_due and info["generation"] == 2


collector = _Collector()
