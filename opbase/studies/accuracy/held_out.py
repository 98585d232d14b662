"""How well a fit carries over to operators and profiles of which it has seen nothing."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from math import sqrt
from typing import NamedTuple

from hwmodel.spec.chip import Chip
from opbase.core.chips import load_chip
from opbase.studies.accuracy import roofline
from opbase.studies.accuracy.launches import Launch, errors_over, launches_of
from opbase.studies.accuracy.sources import PROFILES, Source
from opbase.studies.accuracy.stock import BASE, PRIOR, drawn, stock_parameters
from opbase.studies.calibration.fit import Fit, Settings
from opbase.studies.replay import Errors, Replay

_FOLDS = 2
_ROUNDS = 3


class HeldOut(NamedTuple):
    simulator: Errors
    roofline: Errors  # one for the cube's operators and one for the rest, fitted to the same rows


def hold_out(replays: Mapping[Source, Replay]) -> dict[str, HeldOut]:
    """Each fold hides one profile, and half of the tables' operators wherever they occur.

    Its fit starts from the middle of the bounds, since the shipped figures have seen every row.
    """
    launches = {source: launches_of(each) for source, each in replays.items()}
    in_tables = [x for source, own in launches.items() if source not in PROFILES for x in own]
    operators = [name for name, _ in Counter(x.operator for x in in_tables).most_common()]
    simulated, baseline = defaultdict(list), defaultdict(list)
    for fold in range(_FOLDS):
        hidden, profiles = operators[fold::_FOLDS], PROFILES[fold::_FOLDS]
        seen = {
            source: [x for x in own if x.operator not in hidden]
            for source, own in launches.items()
            if source not in profiles
        }
        fitted = _fitted({source: (replays[source], own) for source, own in seen.items() if own})
        known = [x for own in seen.values() for x in own]
        for source, own in launches.items():
            asked = own if source in PROFILES else [x for x in own if x.operator in hidden]
            if source in PROFILES and source not in profiles:
                continue
            chip = _moved(replays[source].chip, fitted)
            simulated[source] += [(x, x.predicted_us(x.compiled.timed.on(chip))) for x in asked]
            for on_cube in {*map(_is_on_cube, asked)}:
                alike = ([x for x in xs if _is_on_cube(x) == on_cube] for xs in (known, asked))
                baseline[source] += roofline.predictions(*alike)
    return {
        source.title: HeldOut(errors_over(simulated[source]), errors_over(baseline[source]))
        for source in replays
    }


def _is_on_cube(launch: Launch) -> bool:
    return launch.compiled.timed.program.kind != "vector"


def _fitted(seen: Mapping[Source, tuple[Replay, list[Launch]]]) -> Chip:
    start, samples = load_chip(BASE, _middle_of_bounds()), []
    for source, (replay, launches) in seen.items():
        chip, rows = _moved(replay.chip, start), [n for each in launches for n in each.rows]
        samples += [s._replace(timed=s.timed.on(chip)) for s in drawn(source, replay, rows)]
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
