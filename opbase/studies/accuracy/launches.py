"""The distinct launches of a replay, and what they say of chips and operators."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean, median
from typing import NamedTuple

from hwmodel.program.timing import CacheState
from hwmodel.system.kernel import TimedProgram
from opbase.core.validation import WHOLE_CHIP, Evidence, Record
from opbase.runtime.launch.compiler import Compiled
from opbase.studies.calibration.samples import usable_rows
from opbase.studies.replay import Errors, Replay, as_timed, errors_of


class Launch(NamedTuple):
    compiled: Compiled
    cache_state: CacheState
    event_timer: bool
    rows: list[int]
    measured_us: list[float]  # of each of the rows

    @property
    def operator(self) -> str:
        return self.compiled.operator.name

    def predicted_us(self, timed: TimedProgram | None = None) -> float:
        """Of its own program, or of another in its place."""
        return as_timed((timed or self.compiled.timed).timing(self.cache_state), self.event_timer)


def launches_of(replay: Replay) -> list[Launch]:
    """Only rows that have a measurement and a kernel of their own."""
    rows = defaultdict(list)
    for number in usable_rows(replay):
        kernel, cache_state, event_timer, _ = replay.steps[number]
        if kernel.compiled is not None and cache_state is not None:
            rows[kernel.compiled, cache_state, event_timer].append(number)
    return [
        Launch(*launch, numbers, [replay.measured_us[n] or 0.0 for n in numbers])
        for launch, numbers in rows.items()
    ]


def errors_over(predictions: Iterable[tuple[Launch, float]]) -> Errors:
    errors = errors_of((real, us) for launch, us in predictions for real in launch.measured_us)
    assert errors is not None
    return errors


def noise_floor(replay: Replay) -> float | None:
    """The time-weighted error of giving rows that repeat their own median time, among those."""
    times = defaultdict(list)
    for row, real, model in zip(
        replay.profile.rows, replay.measured_us, replay.models, strict=True
    ):
        if real and model not in ("skipped", "unknown"):
            times[row._replace(name="")].append(real)
    repeated = [(group, median(group)) for group in times.values() if len(group) > 1]
    errors = errors_of((real, middle) for group, middle in repeated for real in group)
    return errors and errors.time_weighted


def kernel_errors(replays: Iterable[Replay]) -> Iterator[tuple[str, str, float]]:
    """Chip, operator and error. A kernel counts once, with the median over its launches."""
    for replay in replays:
        by_kernel = defaultdict[Compiled, list[float]](list)
        for launch in launches_of(replay):
            predicted = launch.predicted_us()
            by_kernel[launch.compiled] += [abs(predicted / real - 1) for real in launch.measured_us]
        for compiled, each in by_kernel.items():
            for name in (compiled.operator.name, WHOLE_CHIP):
                yield replay.chip.name, name, median(each)


def validation_record(found: Iterable[tuple[str, str, float]]) -> Record:
    errors = defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
    for chip, name, error in found:
        errors[chip][name].append(error)
    return {
        chip: {name: Evidence(chip, len(each), fmean(each)) for name, each in operators.items()}
        for chip, operators in errors.items()
    }
