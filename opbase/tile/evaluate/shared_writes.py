"""Cores that write the same place: their order does not matter while their values agree."""

from dataclasses import replace

import numpy as np

from opbase.core.dtypes import Array
from opbase.tile.evaluate.windows import Window


class SharedWrites:
    def __init__(self, flat: Array, race: Exception) -> None:
        self._is_written, self._race = np.zeros(len(flat), bool), race

    def write(self, window: Window, values: Array) -> None:
        marks = replace(window, flat=self._is_written)
        disagrees = (marks.read() & differ(window.read(), values)).any()
        window.write(values, add=False)
        marks.write(np.True_, add=False)  # type: ignore[arg-type]
        # Tasks of one batch write at once, so only what is left shows whether they agreed.
        if disagrees or differ(window.read(), values).any():
            raise self._race


def differ(a: Array, b: Array) -> Array:
    return np.asarray((a != b) & ((a == a) | (b == b)))
