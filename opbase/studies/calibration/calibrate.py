"""From measurements to a fitted chip, with the error on rows kept out of the fit."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hwmodel.spec.chip import Chip
from opbase.core.chips import ChipLike, load_chip
from opbase.core.errors import OpbaseError
from opbase.frontends.msprof.card import counted_clock
from opbase.frontends.msprof.profile import DURATION, Profile, read_profile
from opbase.studies.calibration.fit import Fit, Settings
from opbase.studies.calibration.parameters import parameters_for
from opbase.studies.calibration.samples import samples_of, thinned, usable_rows
from opbase.studies.replay import Errors, Replay, errors_of, replay

MIN_ROWS = 4
_MAX_SAMPLES = 120
_HOLD_OUT_EVERY = 4
# A kernel with this much of a profile's time is one that the fit cannot do without.
_ESSENTIAL_SHARE = 0.1


@dataclass
class Calibration:
    base: Chip
    chip: Chip
    changes: dict[str, tuple[object, str]]  # by dotted path: the value, and its origin
    fitted_rows: int
    before: Errors  # on the rows kept out of the fit
    after: Errors
    at_bounds: list[str]  # fitted figures that the data would have taken further

    def to_json(self) -> dict[str, Any]:
        return {
            "chip": self.base.name,
            "parameters": {dotted: value for dotted, (value, _) in self.changes.items()},
            "at_bounds": self.at_bounds,
            "fitted_rows": self.fitted_rows,
            "held_out": {"before": self.before.to_json(), "after": self.after.to_json()},
        }


def calibrate(
    profiles: Sequence[Profile | str | Path],
    chip: ChipLike,
    given: Mapping[str, object] | None = None,
) -> Calibration:
    """`given` fixes parameters that are known, by dotted path."""
    base, given = load_chip(chip), dict(given or {})
    read = [each if isinstance(each, Profile) else read_profile(each) for each in profiles]
    measured = clock_setting(read, base)
    start = load_chip(base, measured | given)
    replays = [replay(profile, start) for profile in read]
    _check_enough(replays)
    fitting, held_out = zip(*map(_split, replays), strict=True)
    if not any(held_out):
        raise OpbaseError("no file has two measured rows to share between the fit and its check")
    samples = [
        s for each, rows in zip(replays, fitting, strict=True) for s in samples_of(each, rows)
    ]
    parameters = parameters_for(start, any(sample.event_timer for sample in samples))
    free = [parameter for parameter in parameters if parameter.path not in measured | given]
    fitted = Fit(start, free, thinned(samples, _MAX_SAMPLES)).solve(sparing=True)
    result = load_chip(start, fitted)
    before, after = (_errors_on(read, held_out, each) for each in (base, result))
    changes = {
        dotted: (value, origin)
        for origin, settings in (("measured", measured), ("given", given), ("fitted", fitted))
        for dotted, value in settings.items()
    }
    at_bounds = [p.path for p in free if p.path in fitted and p.is_at_bound(result, start)]
    return Calibration(base, result, changes, sum(map(len, fitting)), before, after, at_bounds)


def _check_enough(replays: Sequence[Replay]) -> None:
    for each in replays:
        if not any(each.measured_us):
            raise OpbaseError(f"{each.profile.table.path}: there is no '{DURATION}' to fit to")
    usable = sum(len(usable_rows(each)) for each in replays)
    if usable < MIN_ROWS:
        raise OpbaseError(
            f"calibration needs at least {MIN_ROWS} measured rows of operators that have a kernel, "
            f"and these files have {usable}"
        )


def clock_setting(profiles: Sequence[Profile], base: Chip) -> Settings:
    clock = counted_clock([profile.table for profile in profiles], base)
    return {"clock": f"{clock} MHz"} if clock else {}


def _split(replayed: Replay) -> tuple[list[int], list[int]]:
    """Rows to fit and rows to check. A kernel's launches stay together, or the check would leak."""
    rows = usable_rows(replayed)
    groups = defaultdict(list)
    for number in rows:
        groups[replayed.steps[number].kernel.compiled].append(number)

    def time_of(numbers: list[int]) -> float:
        return sum(replayed.measured_us[number] or 0.0 for number in numbers)

    ranked = sorted(groups.values(), key=time_of, reverse=True)
    essential = time_of(rows) * _ESSENTIAL_SHARE
    spare = [group for group in ranked if time_of(group) <= essential] or ranked
    held = {number for group in spare[1::_HOLD_OUT_EVERY] for number in group}
    held = held or set(rows[1::_HOLD_OUT_EVERY])
    return [number for number in rows if number not in held], sorted(held)


def _errors_on(profiles: Sequence[Profile], rows: Sequence[list[int]], chip: Chip) -> Errors:
    pairs = []
    for profile, numbers in zip(profiles, rows, strict=True):
        steps = replay(profile, chip).steps
        pairs += [(profile.measured_us[n], steps[n].predicted_us()) for n in numbers]
    errors = errors_of(pairs)
    assert errors is not None
    return errors
