"""The fit behind the shipped 910B files."""

from collections.abc import Sequence
from pathlib import Path

from opbase.core.chips import load_chip
from opbase.studies.accuracy.ladders import cold_cache, rungs
from opbase.studies.accuracy.sources import LADDERS, PROFILES, TABLES, Source
from opbase.studies.calibration.fit import Fit, Settings
from opbase.studies.calibration.parameters import Parameter, parameters_for
from opbase.studies.calibration.samples import Sample, samples_of, thinned, usable_rows
from opbase.studies.replay import Replay

BASE = "ascend910b2"
# These belong to the design and not to one card, so `calibrate` leaves them alone.
_OF_THE_DESIGN = (
    Parameter("ddr.queueing", 0.05, 1.0, 0.5),
    Parameter("sram.reformat_latency", 0.5, 8, 0.5),
    Parameter("ddr.bank_wait", 1, 20, 0.5),
    Parameter("scalar.cold_fetch", 0.01, 0.15, 0.5),
    Parameter("ddr.burst", 0.2, 8, 0.7),
    Parameter("sram.bank_wait", 0.5, 12, 0.7),
    Parameter("sram.realign", 0.5, 40, 1.0),
    Parameter("routes.gm_to_ub.burst", 0.5, 30, 0.7),
    Parameter("routes.ub_to_gm.burst", 0.5, 30, 0.7),
    Parameter("vector.padding", 2, 150, 0.7),
    Parameter("launch.barrier", 0.5, 10, 0.7),
    Parameter("vector.repeat.transpose", 1, 16, 0.5),
)
# Documented, measured or set by hand, so the refit leaves them alone.
_KNOWN = (
    "clock", "routes.gm_to_ub.width", "routes.ub_to_gm.width",
    "vector.startup", "launch.vector",
)  # fmt: skip
# With this much data the starting point hardly needs defending.
PRIOR = 0.0035


def stock_parameters() -> list[Parameter]:
    found = parameters_for(load_chip(BASE), has_events=True)
    return [*[parameter for parameter in found if parameter.path not in _KNOWN], *_OF_THE_DESIGN]


def refit(folder: Path, rounds: int = 3) -> Settings:
    """One fit over the tables, the profiles and the ladders, from the shipped figures."""
    replays = {source: source.replay(folder, at_its_clock=True) for source in TABLES + PROFILES}
    samples = [
        s for source, each in replays.items() for s in drawn(source, each, usable_rows(each))
    ]
    samples += _ladder_samples(folder)
    return Fit(load_chip(BASE), stock_parameters(), samples, PRIOR).solve(rounds)


def drawn(source: Source, replayed: Replay, rows: Sequence[int]) -> Sequence[Sample]:
    found = thinned(samples_of(replayed, rows), source.samples)
    return [sample._replace(weight=sample.weight * source.weight) for sample in found]


def _ladder_samples(folder: Path) -> list[Sample]:
    found = rungs(LADDERS.path(folder), load_chip(LADDERS.chip))
    weight = LADDERS.weight / len(found)
    return [
        Sample(rung.compiled.timed, cold_cache(rung.compiled), False, rung.measured_us, weight)
        for rung in found
    ]
