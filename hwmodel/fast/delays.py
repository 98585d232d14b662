"""How much longer memory makes the intervals of a stage. Each array has a time for each."""

import numpy as np

from hwmodel.fast.bursts import Quiet
from hwmodel.program.addresses import Floats
from hwmodel.program.costs import queued_time
from hwmodel.spec.chip import Chip

_LIGHT_LOAD = 0.5


class Intervals:
    """The slowest core in each interval, which takes `priced` with the misses that all waves have.

    Its busiest pipe is `busy`, and its loads take `loading`, and `missing` more for further misses.
    If that pipe is idle for as long as the loads take, none of a longer load is hidden:

    idle = priced - busy, and exposed = min(idle / loading, 1)
    alone = max(priced + exposed * missing, idle + loading + missing)
    """

    def __init__(self, priced: Floats, busy: Floats, loading: Floats, missing: Floats) -> None:
        self._priced, self._loading, self._with_misses = priced, loading, loading + missing
        self._idle = idle = priced - busy
        self._exposed = np.minimum(idle / (loading + 1e-12), 1.0)
        self._terms = priced + self._exposed * missing, idle + self._with_misses
        self.alone: Floats = np.maximum(*self._terms)

    def sharing(self, link: Floats, chip: Chip) -> Floats:
        """When all cores together keep DDR or L2 busy for `link`."""
        return _shared(self.alone, link, self._with_misses, self._idle, chip)

    def under_load(self, delay: Floats) -> Floats:
        """With waits for DDR's banks. These are delay / T, as DDR's load is.

        Each term of the maximum becomes T = a + b / T, and so T = a / 2 + √(a² / 4 + b).
        """
        half = np.array(self._terms) / 2
        times = half + np.sqrt(half * half + np.array([self._exposed * delay, delay]))
        return np.asarray(np.maximum(times[0], times[1]))

    def with_quiet_loops(
        self, quiet: Quiet, share: float, ddr: Floats, sram: Floats, chip: Chip
    ) -> Floats:
        """DDR stands idle during quiet loops, which are that `share` of a task.

        T = the rest's time + their time - the overlap
        """
        own, idle, rest = self._priced * share, self._idle, 1 - share
        others = _shared(self.alone - own, ddr, self._with_misses * rest, idle * rest, chip)
        hits = _shared(own, sram * quiet.byte_share, self._loading * share, idle * share, chip)
        return others + hits - ddr * quiet.overlap


def _shared(alone: Floats, link: Floats, loading: Floats, idle: Floats, chip: Chip) -> Floats:
    """The time T of an interval in which the cores ask `link` of DDR or L2, by Newton's method.

    T = max(alone, queued_time(link, pace)), where pace = loading / (T - idle)
    """
    time = np.maximum(alone, link)
    for _ in range(2):
        in_flight = time - idle + 1e-12
        served = queued_time(link, np.minimum(loading / in_flight, 1.0), chip)
        time = time + np.maximum(served - time, 0) / (1 + 2 * (served - link) / in_flight)
    return time


def overtaken(
    lengths: Floats, alone: Floats, link: Floats, boundaries: Floats, rates: Floats, ends: Floats
) -> Floats:
    """A slowest core that loads at a small share of the others' rate hardly feels their queue.

    It gains min(T, alone / share) - alone in each interval, and has that much less left at the end.
    """
    share = rates[ends[:, -1].argmax()]
    if share >= _LIGHT_LOAD or not (is_heavy := rates >= _LIGHT_LOAD).any():
        return lengths
    gained = (np.minimum(lengths, alone / (share + 1e-9)) - alone).sum()
    spare = (lengths - link) * (boundaries[:-1] >= ends[is_heavy, -1].max() * (1 - 1e-9))
    return np.asarray(lengths - spare * min(gained / (spare.sum() + 1e-12), 0.999))
