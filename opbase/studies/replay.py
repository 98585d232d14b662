"""Predicts each row of a profile or kernel table, and compares that with what was measured."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hwmodel.fast.l2 import L2
from hwmodel.program.timing import CacheState, KernelTiming
from hwmodel.spec.chip import Chip
from opbase.core.chips import ChipLike, load_chip
from opbase.frontends.msprof.dataflow import Dataflow
from opbase.frontends.msprof.kernels import Model, RowKernel, kernel_for
from opbase.frontends.msprof.mapping.rules import family
from opbase.frontends.msprof.notation import is_written_call
from opbase.frontends.msprof.profile import Profile, read_profile
from opbase.frontends.msprof.rows import Protocol, Row
from opbase.runtime.launch.compiler import Compiled

_ALWAYS_IN_PLACE = ("adamw", "accumulate_grad")


class Step(NamedTuple):
    """A row's kernel and the cache as it finds it. Neither depends on the chip's speeds."""

    kernel: RowKernel
    cache_state: CacheState | None = None
    event_timer: bool = False

    def timing(self) -> KernelTiming | None:
        if self.kernel.compiled is None or self.cache_state is None:
            return None
        return self.kernel.compiled.timed.timing(self.cache_state)

    def predicted_us(self) -> float | None:
        timing = self.timing()
        return None if timing is None else as_timed(timing, self.event_timer)


def as_timed(timing: KernelTiming, event_timer: bool) -> float:
    """Events around a stream of launches also see the gaps, or the host if it is the slower."""
    chip = timing.source.chip
    if event_timer:
        return max(timing.duration_us + chip.launch.gap, chip.host.launch)
    return timing.duration_us


def plan_steps(profile: Profile, chip: Chip, exact: bool = False) -> list[Step]:
    rows = _with_cleared_tensors(profile.rows)
    known: dict[Row, RowKernel] = {}
    kernels = []
    for row in rows:
        key = row if is_written_call(row.name) or row.is_communication else row._replace(name="")
        if key not in known:
            known[key] = kernel_for(key, chip, exact)
        kernels.append(known[key])
    if profile.protocols is None:
        return _in_sequence(rows, kernels, chip)
    return [
        Step(kernel)
        if kernel.compiled is None
        else Step(kernel, benchmarked(kernel.compiled, how), how.event_timer)
        for kernel, how in zip(kernels, profile.protocols, strict=True)
    ]


def _with_cleared_tensors(rows: list[Row]) -> list[Row]:
    """MemSet has no shapes. It clears what the next kernel adds to: its smallest output."""
    return [
        row._replace(outputs=tuple(sorted(following.outputs, key=lambda slot: slot.size)[:1]))
        if not row.outputs and family(row.op_type) in ("memset", "atomicaddrclean")
        else row
        for row, following in zip(rows, [*rows[1:], Row("")], strict=True)
    ]


def _in_sequence(rows: list[Row], kernels: list[RowKernel], chip: Chip) -> list[Step]:
    cache, dataflow, steps = L2(chip.sram.size), Dataflow(), []
    for row, kernel in zip(rows, kernels, strict=True):
        cache_state = None
        if (compiled := kernel.compiled) is not None:
            in_place = "inplace" in row.name.lower() and "copy" not in row.name.lower()
            in_place |= compiled.operator.name in _ALWAYS_IN_PLACE
            cache_state = cache.launch(dataflow.ranges(compiled, in_place), compiled.timed.uses)
        steps.append(Step(kernel, cache_state))
    return steps


def benchmarked(compiled: Compiled, protocol: Protocol) -> CacheState:
    """The cache once a benchmark's launches have settled."""
    cache, memory, uses = L2(compiled.timed.chip.sram.size), Dataflow(), compiled.timed.uses
    layouts = compiled.kernel.operands
    ranges = [memory.fresh(layout) for layout in layouts]
    cache_state = cache.launch(ranges, uses)
    rotating = min(1, len(compiled.inputs) - 1)
    copies = [memory.fresh(layouts[rotating]) for _ in range(protocol.rotation)]
    for ranges[rotating] in copies * 3:
        cache_state = cache.launch(ranges, uses)
    return cache_state


class Errors(NamedTuple):
    """Rows that have both a measurement and a prediction. Errors are shares of the measured."""

    rows: int
    measured_us: float
    predicted_us: float
    mean: float  # of each row's absolute error
    time_weighted: float  # Σ |error| / Σ measured

    @property
    def total(self) -> float:
        return self.predicted_us / self.measured_us - 1

    def to_json(self) -> dict[str, float]:
        return {
            "rows": self.rows,
            "measured_us": self.measured_us,
            "predicted_us": self.predicted_us,
            "total_error": self.total,
            "mean_error": self.mean,
            "time_weighted_error": self.time_weighted,
        }


def errors_of(pairs: Iterable[tuple[float | None, float | None]]) -> Errors | None:
    """Takes (measured, predicted) pairs."""
    known = [(real, guess) for real, guess in pairs if real and guess is not None]
    if not known:
        return None
    measured = sum(real for real, _ in known)
    return Errors(
        len(known),
        measured,
        sum(guess for _, guess in known),
        sum(abs(guess / real - 1) for real, guess in known) / len(known),
        sum(abs(guess - real) for real, guess in known) / measured,
    )


@dataclass
class Replay:
    profile: Profile
    chip: Chip
    steps: list[Step]

    @cached_property
    def predicted_us(self) -> list[float | None]:
        return [step.predicted_us() for step in self.steps]

    @property
    def measured_us(self) -> list[float | None]:
        return self.profile.measured_us

    @cached_property
    def models(self) -> list[Model]:
        return [step.kernel.model for step in self.steps]

    @cached_property
    def by_operator(self) -> dict[str, list[int]]:
        """The numbers of each type's rows, the type with the most predicted time first."""
        numbers = defaultdict(list)
        for number, row in enumerate(self.profile.rows):
            if self.models[number] != "skipped":
                numbers[row.op_type].append(number)
        return dict(sorted(numbers.items(), key=lambda item: -self.total_us(item[1])))

    def total_us(self, numbers: Sequence[int] | None = None) -> float:
        """The predicted time of these rows, or of all."""
        return sum(self.predicted_us[n] or 0.0 for n in self._or_all(numbers))

    def errors(self, numbers: Sequence[int] | None = None) -> Errors | None:
        return errors_of((self.measured_us[n], self.predicted_us[n]) for n in self._or_all(numbers))

    @property
    def coverage(self) -> float:
        """The share of kernel time that real kernels stand for: measured time, if there is any."""
        times = self.measured_us if any(self.measured_us) else self.predicted_us
        shares = dict.fromkeys(("kernel", "estimate", "skipped"), 0.0)
        for model, time in zip(self.models, times, strict=True):
            shares[model] += time or 0.0
        return shares["kernel"] / (shares["kernel"] + shares["estimate"] or 1.0)

    def furthest_above(self, count: int = 5) -> list[list[int]]:
        """Groups of identical launches that together ran longest beyond their prediction."""
        groups, excess = defaultdict(list), defaultdict[Row, float](float)
        for number, (real, guess) in enumerate(
            zip(self.measured_us, self.predicted_us, strict=True)
        ):
            if real and guess is not None:
                key = self.profile.rows[number]._replace(name="")
                groups[key].append(number)
                excess[key] += real - guess
        worst = sorted(excess, key=lambda key: -excess[key])[:count]
        return [groups[key] for key in worst if excess[key] > 0]

    def to_json(self) -> dict[str, Any]:
        return {
            "chip": self.chip.name,
            **self._summary(range(len(self.steps))),
            "models": {m: self.models.count(m) for m in ("kernel", "estimate", "skipped")},
            "coverage": self.coverage,
            "operators": {name: self._summary(rows) for name, rows in self.by_operator.items()},
            "furthest_above": [
                {
                    "type": self.profile.rows[group[0]].op_type,
                    "line": self.profile.table.lines[group[0]],
                    **self._summary(group),
                }
                for group in self.furthest_above()
            ],
        }

    def _summary(self, numbers: Sequence[int]) -> dict[str, float]:
        errors = self.errors(numbers)
        compared = {} if errors is None else errors.to_json()
        return compared | {"rows": len(numbers), "predicted_us": self.total_us(numbers)}

    def _or_all(self, numbers: Sequence[int] | None) -> Sequence[int]:
        return range(len(self.steps)) if numbers is None else numbers


def replay(profile: Profile | str | Path, chip: ChipLike, exact: bool = False) -> Replay:
    if not isinstance(profile, Profile):
        profile = read_profile(profile)
    loaded = load_chip(chip)
    return Replay(profile, loaded, plan_steps(profile, loaded, exact))
