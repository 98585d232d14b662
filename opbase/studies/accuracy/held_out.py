"""How well a fit carries over to operators and profiles of which it has seen nothing."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from math import sqrt
from typing import NamedTuple

from hwmodel.spec.chip import Chip
from opbase.core.chips import load_chip
from opbase.studies.accuracy import roofline
from opbase.studies.accuracy.launches import Launch, launches_of
from opbase.studies.accuracy.sources import PROFILES, TABLES, Source
from opbase.studies.accuracy.stock import BASE, PRIOR, drawn, stock_parameters
from opbase.studies.calibration.fit import Fit, Settings
from opbase.studies.replay import Errors, Replay, errors_of

_FOLDS = 2
_ROUNDS = 3
# Of the launches that the shipped fit draws, to keep this to minutes.
_SHARE_DRAWN = 0.6

Times = tuple[float, float, float]  # of a row: measured, simulated, and by the roofline


class HeldOut(NamedTuple):
    simulator: Errors
    roofline: Errors  # one for the cube's operators and one for the rest, fitted to the same rows


def hold_out(replays: Mapping[Source, Replay]) -> dict[str, HeldOut]:
    """Over both folds, each row is predicted once."""
    folds = [predict_fold(replays, fold) for fold in range(_FOLDS)]
    found = {}
    for source in replays:
        rows = [row for fold in folds for row in fold.get(source.title, ())]
        ours, theirs = (errors_of((row[0], row[n]) for row in rows) for n in (1, 2))
        assert ours is not None and theirs is not None
        found[source.title] = HeldOut(ours, theirs)
    return found


def predict_fold(replays: Mapping[Source, Replay], fold: int) -> dict[str, list[Times]]:
    """A fold hides one profile, and half of the tables' operators wherever they occur.

    Its fit starts from the middle of the bounds, since the shipped figures have seen every row.
    """
    launches = {source: launches_of(each) for source, each in replays.items()}
    in_tables = Counter(x.operator for s, own in launches.items() if s in TABLES for x in own)
    hidden = [name for name, _ in in_tables.most_common()][fold::_FOLDS]
    asked = {s: [x for x in launches[s] if x.operator in hidden] for s in TABLES}
    asked |= {source: launches[source] for source in PROFILES[fold::_FOLDS]}
    seen = {
        source: [x for x in own if x.operator not in hidden]
        for source, own in launches.items()
        if source not in PROFILES[fold::_FOLDS]
    }
    fitted = _fitted({source: (replays[source], own) for source, own in seen.items() if own})
    known = [x for own in seen.values() for x in own]
    found: dict[str, list[Times]] = defaultdict(list)
    for source, own in asked.items():
        chip = _moved(replays[source].chip, fitted)
        for on_cube in {*map(_is_on_cube, own)}:
            alike = ([x for x in each if _is_on_cube(x) == on_cube] for each in (known, own))
            for launch, baseline_us in roofline.predictions(*alike):
                ours_us = launch.predicted_us(launch.compiled.timed.on(chip))
                found[source.title] += [(us, ours_us, baseline_us) for us in launch.measured_us]
    return found


def _is_on_cube(launch: Launch) -> bool:
    return launch.compiled.timed.program.kind != "vector"


def _fitted(seen: Mapping[Source, tuple[Replay, list[Launch]]]) -> Chip:
    start, samples = load_chip(BASE, _middle_of_bounds()), []
    for source, (replay, launches) in seen.items():
        chip, rows = _moved(replay.chip, start), [n for each in launches for n in each.rows]
        fewer = source._replace(samples=round(source.samples * _SHARE_DRAWN))
        samples += [s._replace(timed=s.timed.on(chip)) for s in drawn(fewer, replay, rows)]
    return load_chip(start, Fit(start, stock_parameters(), samples, PRIOR).solve(_ROUNDS))


def _moved(chip: Chip, like: Chip) -> Chip:
    """The chip, with each fitted figure changed in the ratio by which `like` differs from BASE."""
    base, settings = load_chip(BASE), Settings()
    for parameter in stock_parameters():
        (own, unit), (new, _), (old, _) = map(parameter.written, (chip, like, base))
        value = own * new / old
        settings[parameter.path] = f"{value} {unit}" if unit else value
    return load_chip(chip, settings)


def _middle_of_bounds() -> Settings:
    settings: Settings = {}
    for parameter in stock_parameters():
        value, unit = parameter.written(load_chip(BASE))
        middle = value if parameter.relative else sqrt(parameter.low * parameter.high)
        settings[parameter.path] = f"{middle} {unit}" if unit else middle
    return settings
