"""Finds the fastest point of a grid, simulating as little of it as it can.

A point is ruled out when its lower bound cannot beat the best so far. Among the rest, a small
regression on the points already simulated chooses which to try next. It only sets the order:
every time that is reported was simulated.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opbase.studies.grid import Point, points
from opbase.studies.tuning.surrogate import Surrogate

# A time in microseconds, or the reason why the point cannot run.
Outcome = float | str

# A point is not worth simulating for a smaller gain than this.
TOLERANCE = 0.005
# With no budget, the search ends after this many simulations without twice that gain,
# or after a share of the feasible points if that is more, up to a limit.
PATIENCE, _POINTS_PER_TRY, _MOST_PATIENCE = 48, 13, 100
# A neighbour is worth a last try only if its bound is this many times below the best time.
# With no bound that far below it, little is left to gain, and the search gives up sooner.
_ROOM, _LEAST_PATIENCE = 1.25, 16
EXHAUSTIVE = float("inf")  # the budget that also simulates what the bounds rule out
# The same however many workers there are, so that they all find the same point.
_ROUND = 4


class Trial(NamedTuple):
    point: Point
    time_us: float
    bound_us: float


@dataclass
class Search:
    axes: Mapping[str, Sequence[Any]]
    trials: list[Trial]  # fastest first
    infeasible: int
    pruned: int  # ruled out by their lower bounds
    untried: int  # neither simulated nor ruled out when the budget ended

    @property
    def size(self) -> int:
        return len(self.trials) + self.infeasible + self.pruned + self.untried


def search(
    axes: Mapping[str, Sequence[Any]],
    simulate: Callable[[list[Point]], list[Outcome]],
    bound: Callable[[Point], float] | None,
    budget: float | None = None,
) -> Search:
    """Simulates up to `budget` feasible points; by default, until it has long stopped gaining."""
    grid = points(axes)
    bounds = np.array([bound(point) for point in grid]) if bound else np.zeros(len(grid))
    times = np.where(np.isinf(bounds), np.inf, np.nan)  # NaN until simulated

    def try_points(chosen: list[int]) -> None:
        outcomes = simulate([grid[n] for n in chosen])
        times[chosen] = [np.inf if isinstance(outcome, str) else outcome for outcome in outcomes]

    if budget == EXHAUSTIVE:
        try_points(np.flatnonzero(np.isnan(times)).tolist())
    patience = min(max(PATIENCE, int(np.isfinite(bounds).sum()) // _POINTS_PER_TRY), _MOST_PATIENCE)
    surrogate, limit, to_beat = Surrogate(grid, bounds), budget or patience, np.inf
    while True:
        tried = np.flatnonzero(np.isfinite(times))
        best = times[tried].min(initial=np.inf)
        if budget is None and best < to_beat:
            is_close = bounds.min() * _ROOM > best
            limit, to_beat = (
                len(tried) + (_LEAST_PATIENCE if is_close else patience),
                best / (1 + 2 * TOLERANCE),
            )
        is_open = np.isnan(times) & (bounds * (1 + TOLERANCE) < best)
        untried = int(is_open.sum())
        count = int(min(_ROUND, limit - len(tried), untried))
        if count <= 0 and budget is None and 0 < len(tried) < limit + patience:
            # The regression can overlook one good value, so the best point's neighbours go last.
            is_open &= _neighbours(axes, tried[times[tried].argmin()]) & (bounds * _ROOM < best)
            count = min(_ROUND, int(is_open.sum()))
        if count <= 0:
            break
        if not len(tried):
            # A space lists its usual values first, which is a better start than the least bound.
            is_open[is_open.argmax() + 1 :], count = False, 1
        try_points(surrogate.choose(is_open, count))
        surrogate.learn(times)
    order = sorted(tried, key=times.__getitem__)
    trials = [Trial(grid[n], float(times[n]), float(bounds[n])) for n in order]
    pruned = int(np.isnan(times).sum()) - untried
    return Search(axes, trials, int(np.isinf(times).sum()), pruned, untried)


def _neighbours(axes: Mapping[str, Sequence[Any]], point: int) -> NDArray[np.bool_]:
    """Which points of the grid differ from that one in a single key."""
    places = np.indices([len(values) for values in axes.values()]).reshape(len(axes), -1)
    return np.asarray((places != places[:, [point]]).sum(axis=0) == 1)
