"""Consecutive groups of rows, such as each expert's tokens, whose ends a tensor holds."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import pi, sqrt
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import ceil_div


class Groups:
    """Timing without values takes the ends to be `assumed`, or else the groups to be equal.

    If `padded`, the last group may end before the last of the rows.
    """

    def __init__(
        self, ends: tk.View, assumed: Sequence[int] | None, rows: int, padded: bool
    ) -> None:
        self._ends, self._assumed, self._rows, self._padded = ends, assumed, rows, padded
        self.count = ends.dims[0]
        self.in_use, self.typical_rows = typical_group(assumed, self.count, rows)

    def bands(
        self, group: tk.Int, lane: tk.Int, lanes: int, height: int
    ) -> Iterator[tuple[tk.Int, tk.Int]]:
        """A loop over one lane's share of a group: the first row and the count of each band."""
        rows, end = self._rows, self._end(group)
        start = tk.select(group > 0, self._end(tk.maximum(group - 1, 0)), 0)
        is_valid = (start <= end) & (end <= rows)
        if not self._padded:
            is_valid = is_valid & ((group < self.count - 1) | (end == rows))
        last = f"{'at most ' * self._padded}{rows}"
        tk.require(is_valid, f"the ends of groups must never fall, and the last must be {last}")
        start, end = (tk.minimum(tk.maximum(edge, 0), rows) for edge in (start, end))
        first = start + lane * height
        # Sizes depend on this alone, so that groups of one size are timed once.
        left = tk.maximum(end - first, 0)
        for turn in tk.loop(tk.ceil_div(left, lanes * height)):
            done = turn * lanes * height
            yield first + done, tk.maximum(tk.minimum(left - done, height), 0)

    def _end(self, group: tk.Int) -> tk.Int:
        assumed = self._assumed
        even = (group + 1) * self._rows // self.count
        end: tk.Int = tk.load(
            self._ends[group], assume=even if assumed is None else tk.lookup(assumed, group)
        )
        return end


def typical_group(ends: Sequence[int] | None, groups: int, rows: int) -> tuple[int, int]:
    """How many groups have rows, and the size of the largest, up to twice the mean."""
    largest = 0
    if ends:
        groups, rows = len({*ends} - {0}), ends[-1]
        largest = max(end - start for start, end in pairwise([0, *ends]))
    groups = max(min(groups, rows), 1)
    mean = max(ceil_div(rows, groups), 1)
    return groups, min(max(largest, mean), 2 * mean)


def even_ends(rows: int, in_use: int, groups: int) -> list[int]:
    """The groups in use are neighbours: at an even stride they could all fall to a few cores."""
    return [min(group + 1, in_use) * rows // max(in_use, 1) for group in range(groups)]


def scattered_ends(rows: int, in_use: int, groups: int) -> list[int]:
    """As `even_ends`, but by turns above and below the mean, by the mean deviation of a count.

    It matters where the mean just fills a tile: half of the groups then need another.
    """
    mean = rows // max(in_use, 1)
    deviation = min(int(sqrt(2 / pi * mean)), max(mean - 1, 0))
    ends = even_ends(rows, in_use, groups)
    return [end + deviation * (n % 2 == 0 and n + 1 < in_use) for n, end in enumerate(ends)]


def experts_reached(rows: int, experts: int, top_k: int = 1) -> int:
    """How many experts uniform routing reaches, if each token has `top_k` of the rows."""
    missed = max(1 - top_k / experts, 0) ** (rows / top_k)
    return min(max(round(experts * (1 - missed)), 1), rows)


def group_of_rows(ends: Array, rows: int) -> Array:
    """For a reference. Rows past the last end count with the last group."""
    return np.minimum(np.searchsorted(ends, np.arange(rows), "right"), len(ends) - 1)


def check_rising(operator: str, key: str, ends: Any) -> None:
    is_whole = isinstance(ends, tuple | list) and all(isinstance(end, int) for end in ends)
    if ends is not None and not (is_whole and all(a <= b for a, b in pairwise([0, *ends]))):
        raise OpbaseError(
            f"{operator}: {key} must hold the end of each group, as whole numbers that never "
            f"fall, not {ends!r}"
        )


def check_ends(
    operator: str, ends: Sequence[int] | None, groups: int, rows: int, padded: bool
) -> None:
    if ends is None:
        return
    last = (0, *ends)[-1]
    if len(ends) != groups or last > rows or (last < rows and not padded):
        raise invalid_tensor(
            f"{operator}: {list(ends)} must be {groups} ends, one for each weight, of which the "
            f"last is {'at most ' * padded}{rows}, the number of rows"
        )
