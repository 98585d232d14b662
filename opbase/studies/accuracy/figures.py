"""Every figure of docs/accuracy.md. Each is computed when it is first asked for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from opbase.core.chips import load_chip
from opbase.core.errors import OpbaseError
from opbase.core.validation import WHOLE_CHIP, Record
from opbase.studies.accuracy.choices import Effect, effects_of_choices
from opbase.studies.accuracy.collectives import Comparison, compare_collectives, mean_errors
from opbase.studies.accuracy.held_out import HeldOut, hold_out
from opbase.studies.accuracy.ladders import Rung, rungs
from opbase.studies.accuracy.launches import kernel_errors, validation_record
from opbase.studies.accuracy.paged import paged_errors
from opbase.studies.accuracy.sources import (
    COLLECTIVES,
    FUSED_COLLECTIVES,
    LADDERS,
    OTHER_PROFILES,
    OTHER_TABLES,
    PROFILES,
    TABLES,
    TILINGS,
)
from opbase.studies.accuracy.tilings import Ranking, rank_tilings
from opbase.studies.calibration.calibrate import Calibration, calibrate
from opbase.studies.replay import Errors, Replay, errors_of

_MOST_OVERHEAD_US = 400


@dataclass
class Figures:
    folder: Path

    def __post_init__(self) -> None:
        replayed = (*TABLES, *OTHER_TABLES, *PROFILES, *OTHER_PROFILES, FUSED_COLLECTIVES)
        for source in (*replayed, LADDERS, TILINGS, COLLECTIVES):
            if not source.path(self.folder).is_file():
                raise OpbaseError(f"'{self.folder}' is not the data folder: no {source.name}.csv")

    @cached_property
    def tables(self) -> dict[str, Replay]:
        return {source.name: source.replay(self.folder) for source in TABLES}

    @cached_property
    def profiles(self) -> dict[str, Replay]:
        return {source.title: source.replay(self.folder) for source in PROFILES}

    @cached_property
    def others(self) -> dict[str, Replay]:
        sources = (*OTHER_TABLES, *OTHER_PROFILES)
        return {source.title: source.replay(self.folder) for source in sources}

    @property
    def replays(self) -> dict[str, Replay]:
        return self.tables | self.profiles | self.others

    @cached_property
    def record(self) -> Record:
        return validation_record([*kernel_errors(self.replays.values()), *self.other_errors])

    @property
    def other_errors(self) -> Iterator[tuple[str, str, float]]:
        """Of paged attention, the ladders and the collectives. Only ladders count for the chip."""
        yield from paged_errors(self.tables["attention-910b2"])
        for rung in self.ladders:
            yield from ((LADDERS.chip, name, abs(rung.error)) for name in (rung.ladder, WHOLE_CHIP))
        yield from ((COLLECTIVES.chip, each.op, each.error) for each in self._collectives)

    @cached_property
    def _collectives(self) -> list[Comparison]:
        return compare_collectives(COLLECTIVES.path(self.folder), COLLECTIVES.chip)

    @cached_property
    def choices(self) -> list[Effect]:
        return [*effects_of_choices(self.replays.values())]

    @cached_property
    def held_out(self) -> dict[str, HeldOut]:
        replays = {source: self.tables[source.name] for source in TABLES}
        return hold_out(replays | {s: s.replay(self.folder, at_its_clock=True) for s in PROFILES})

    @cached_property
    def fused_collectives(self) -> tuple[int, Errors]:
        """The benchmark's fixed overhead in µs that fits best, and the errors with it added."""
        result = FUSED_COLLECTIVES.replay(self.folder)
        pairs = [*zip(result.measured_us, result.predicted_us, strict=True)]
        tried = {
            overhead: errors
            for overhead in range(0, _MOST_OVERHEAD_US + 1, 10)
            if (errors := errors_of((real, (guess or 0) + overhead) for real, guess in pairs))
        }
        return min(tried.items(), key=lambda item: item[1].mean)

    @cached_property
    def calibrations(self) -> dict[str, Calibration]:
        return {name: calibrate([each.profile], each.chip) for name, each in self.profiles.items()}

    @cached_property
    def ladders(self) -> list[Rung]:
        return rungs(LADDERS.path(self.folder), load_chip(LADDERS.chip))

    @cached_property
    def ranking(self) -> Ranking:
        return rank_tilings(TILINGS.path(self.folder), load_chip(TILINGS.chip))

    @cached_property
    def collectives(self) -> dict[str, dict[str, float]]:
        """Mean error by message size, within a server and across servers."""
        return {
            "2 to 8": mean_errors(self._collectives, range(2, 9)),
            "16 and 32": mean_errors(self._collectives, range(9, 33)),
        }
