"""Measurements as the fit sees them: one sample for each distinct launch."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from hwmodel.program.timing import CacheState
from hwmodel.system.kernel import TimedProgram
from opbase.studies.replay import Replay

# A profile is judged by its total time, but its short kernels are what show the launch costs.
_EQUAL_SHARE = 0.15


class Sample(NamedTuple):
    timed: TimedProgram
    cache_state: CacheState
    event_timer: bool
    measured_us: float
    weight: float


def usable_rows(replay: Replay) -> list[int]:
    """Any other row's error says more about a missing kernel, or a guess, than about the chip."""
    return [
        number
        for number, model in enumerate(replay.models)
        if model == "kernel" and replay.measured_us[number]
    ]


def samples_of(replay: Replay, numbers: Sequence[int]) -> list[Sample]:
    """The weights add up to 1: equal in a kernel table, and mostly by time in a profile."""
    times = defaultdict(list)
    for number in numbers:
        kernel, cache_state, event_timer, _ = replay.steps[number]
        measured = replay.measured_us[number]
        if kernel.compiled is not None and cache_state is not None and measured:
            times[kernel.compiled.timed, cache_state, event_timer].append(measured)
    equal = _EQUAL_SHARE if replay.profile.protocols is None else 1.0
    total = sum(len(group) * median(group) for group in times.values())
    return [
        Sample(
            *launch,
            median(group),
            len(group) * (equal / len(numbers) + (1 - equal) * median(group) / total),
        )
        for launch, group in times.items()
    ]


def thinned(samples: Sequence[Sample], count: int) -> list[Sample]:
    """At most `count` samples, drawn evenly by weight, that stand for them all."""
    if len(samples) <= count:
        return list(samples)
    ordered = sorted(samples, key=lambda sample: (sample.timed.program.kind, sample.measured_us))
    reached = np.cumsum([sample.weight for sample in ordered])
    step = reached[-1] / count
    draws = np.bincount(np.searchsorted(reached, (np.arange(count) + 0.5) * step))
    return [ordered[n]._replace(weight=float(step * draws[n])) for n in np.flatnonzero(draws)]
