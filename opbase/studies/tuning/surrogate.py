"""Guesses which untried point is fastest. It only orders the search; it reports no time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwmodel.program.addresses import Floats
from opbase.studies.grid import Point

# In the logarithm of time: how far points differ beyond their bounds, and how much of that
# their settings leave unexplained.
_SPREAD, _NOISE = 0.2, 0.01
# How unlike two points become for one setting that differs, and for each doubling of a number.
_PER_CHANGE, _PER_DOUBLING = 0.02, 0.1
_OPTIMISM = 1.5
# Bounds are looser for some points than for others, so they count for only part of a guess.
_TRUST = 0.4


class Surrogate:
    """A Gaussian process for the logarithm of time, with the lower bounds as a first guess."""

    def __init__(self, grid: list[Point], bounds: Floats) -> None:
        self._floor = _TRUST * np.log(np.where(np.isfinite(bounds) & (bounds > 0), bounds, 1.0))
        self._kinds, self._sizes = _features(grid)
        self._mean = np.zeros(len(grid))
        self._variance = np.full(len(grid), _SPREAD**2)
        self._factors: list[Floats] = []
        self._waiting: list[tuple[int, Floats, float]] = []
        self._offset: float | None = None

    def choose(self, is_open: NDArray[np.bool_], count: int) -> list[int]:
        """The points that could be fastest. Each choice makes its neighbours less of a gamble."""
        is_open = is_open.copy()
        for _ in range(count):
            hope = self._floor + self._mean - _OPTIMISM * np.sqrt(np.maximum(self._variance, 0))
            chosen = int(np.where(is_open, hope.round(9), np.inf).argmin())
            is_open[chosen] = False
            self._condition_on(chosen)
        return [chosen for chosen, _, _ in self._waiting]

    def learn(self, times: Floats) -> None:
        """Takes the times of the points last chosen. An infinite one teaches nothing."""
        excess = {
            n: np.log(times[n]) - self._floor[n]
            for n, _, _ in self._waiting
            if 0 < times[n] < np.inf
        }
        if excess and self._offset is None:
            self._offset = min(excess.values())
            self._mean += self._offset
        for chosen, factor, scale in self._waiting:
            if chosen in excess:
                self._mean += factor * (excess[chosen] - self._mean[chosen]) / scale
        self._waiting.clear()

    def _condition_on(self, chosen: int) -> None:
        distance = _PER_CHANGE * (self._kinds != self._kinds[:, [chosen]]).sum(axis=0)
        distance += _PER_DOUBLING * np.abs(self._sizes - self._sizes[:, [chosen]]).sum(axis=0)
        covariance = _SPREAD**2 * np.exp(-distance)
        for earlier in self._factors:
            covariance -= earlier * earlier[chosen]
        scale = float(np.sqrt(max(covariance[chosen], 0) + _NOISE**2))
        self._factors.append(covariance / scale)
        self._variance -= self._factors[-1] ** 2
        self._waiting.append((chosen, self._factors[-1], scale))


def _features(grid: list[Point]) -> tuple[NDArray[np.intp], Floats]:
    """A row for each setting, or part of a tile: its value and, of a number, size and alignment."""
    kinds, sizes = [], [np.zeros(len(grid))]
    for key in grid[0]:
        numbers: dict[int, int] = {}
        which = np.array([numbers.setdefault(id(point[key]), len(numbers)) for point in grid])
        parts = [_parts(grid[n][key]) for n in np.unique(which, return_index=True)[1]]
        for place in range(max(map(len, parts))):
            values: list[Any] = [each[place] if place < len(each) else None for each in parts]
            kinds.append(np.unique(list(map(repr, values)), return_inverse=True)[1][which])
            if all(isinstance(value, int) and value > 0 for value in values):
                # Hardware favours multiples of large powers of two.
                sizes += [
                    np.log2(np.array(values, float))[which],
                    np.log2([v & -v for v in values])[which],
                ]
    return np.array(kinds), np.array(sizes)


def _parts(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) and value else [value]
