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

from opbase.studies.grid import Point, points
from opbase.studies.tuning.surrogate import Surrogate

# A time in microseconds, or the reason why the point cannot run.
Outcome = float | str

# A point is not worth simulating for a smaller gain than this.
TOLERANCE = 0.005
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
    budget: int | None,
) -> Search:
    """Simulates at most `budget` feasible points, or with None every point that fits."""
    grid = points(axes)
    bounds = np.array([bound(point) for point in grid]) if bound else np.zeros(len(grid))
    times = np.where(np.isinf(bounds), np.inf, np.nan)  # NaN until simulated
    surrogate = Surrogate(grid, bounds)
    while True:
        is_open, tried = np.isnan(times), np.isfinite(times)
        if budget is not None and tried.any():
            is_open &= bounds * (1 + TOLERANCE) < times[tried].min()
        left = len(grid) if budget is None else budget - int(tried.sum())
        if not is_open.any() or left <= 0:
            break
        chosen = np.flatnonzero(is_open).tolist()
        if budget is not None:
            chosen = surrogate.choose(is_open, min(_ROUND, left, len(chosen)))
        outcomes = simulate([grid[n] for n in chosen])
        times[chosen] = [np.inf if isinstance(outcome, str) else outcome for outcome in outcomes]
        surrogate.learn(times)
    order = sorted(np.flatnonzero(tried), key=times.__getitem__)
    trials = [Trial(grid[n], float(times[n]), float(bounds[n])) for n in order]
    untried = int(is_open.sum())
    return Search(
        axes, trials, int(np.isinf(times).sum()), int(np.isnan(times).sum()) - untried, untried
    )
