"""Control of Python's cycle collector."""

import gc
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
