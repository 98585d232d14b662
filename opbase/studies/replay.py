"""Predicts each row of a profile or kernel table, and compares that with what was measured."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_args

from hwmodel.fast.l2 import L2
from hwmodel.program.timing import CacheState, KernelTiming
from hwmodel.spec.chip import Chip
from hwmodel.system.code_cache import CodeCache
from opbase.core.chips import ChipLike, load_chip
from opbase.core.validation import Validation, validation_of
from opbase.frontends.msprof.card import mismatches
from opbase.frontends.msprof.dataflow import Dataflow
from opbase.frontends.msprof.estimate import ai_cpu_us
from opbase.frontends.msprof.kernels import Model, RowKernel, kernel_for
from opbase.frontends.msprof.neighbours import Assumptions, completed
from opbase.frontends.msprof.notation import is_written_call
from opbase.frontends.msprof.profile import Profile, read_profile, read_table
from opbase.frontends.msprof.rows import Protocol, Row
from opbase.runtime.arguments import whole_number
from opbase.runtime.launch.compiler import Compiled
from opbase.studies.whole_calls import whole_calls

_ALWAYS_IN_PLACE = ("adamw", "accumulate_grad")


class Step(NamedTuple):
    """A row's kernel and the cache as it finds it. Neither depends on the chip's speeds."""

    kernel: RowKernel
    cache_state: CacheState | None = None
    event_timer: bool = False
    other_us: float | None = None  # of a row that is not one kernel of the AI cores

    def timing(self) -> KernelTiming | None:
        if self.kernel.compiled is None or self.cache_state is None:
            return None
        return self.kernel.compiled.timed.timing(self.cache_state)

    def predicted_us(self) -> float | None:
        timing = self.timing()
        return self.other_us if timing is None else as_timed(timing, self.event_timer)


def as_timed(timing: KernelTiming, event_timer: bool) -> float:
    """Events around a stream of launches also see the gaps, or the host if it is the slower."""
    chip = timing.source.chip
    if event_timer:
        return max(timing.duration_us + chip.launch.gap, chip.host.launch)
    return timing.duration_us


def plan_steps(profile: Profile, chip: Chip, exact: bool, assumed: Assumptions) -> list[Step]:
    rows = completed(profile, assumed)
    known: dict[Row, RowKernel] = {}
    caches = defaultdict[str, tuple[L2, Dataflow]](lambda: (L2(chip.sram.size), Dataflow()))
    code = defaultdict[str, CodeCache](lambda: CodeCache(chip.scalar.cached_operators))
    steps = []
    for number, row in enumerate(rows):
        needs_name = is_written_call(row.name) or row.is_communication
        key = row._replace(name=row.name if needs_name else "", device="")
        if key not in known:
            known[key] = kernel_for(key, chip, exact)
        kernel, compiled = known[key], known[key].compiled
        if compiled is None:
            time = ai_cpu_us(row, chip) if kernel.model == "ai_cpu" else None
            steps.append(Step(kernel, other_us=time))
        elif profile.protocols is not None:
            how = profile.protocols[number]
            steps.append(Step(kernel, benchmarked(compiled, how), how.event_timer))
        else:
            cache, dataflow = caches[row.device]
            in_place = "inplace" in row.name.lower() and "copy" not in row.name.lower()
            in_place |= compiled.operator.name in _ALWAYS_IN_PLACE
            ranges = dataflow.ranges(compiled, in_place)
            state = cache.launch(ranges, compiled.timed.uses)
            steps.append(Step(kernel, code[row.device].launch(row.op_type, state)))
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
                numbers[row.op_type + " (AI CPU)" * row.is_on_ai_cpu].append(number)
        return dict(sorted(numbers.items(), key=lambda item: -self.total_us(item[1])))

    def total_us(self, numbers: Sequence[int] | None = None) -> float:
        """The predicted time of these rows, or of all."""
        return sum(self.predicted_us[n] or 0.0 for n in self._or_all(numbers))

    def errors(self, numbers: Sequence[int] | None = None) -> Errors | None:
        """Unknown rows are left out: their error is that of a guess."""
        known = [n for n in self._or_all(numbers) if self.models[n] != "unknown"]
        return errors_of((self.measured_us[n], self.predicted_us[n]) for n in known)

    @cached_property
    def shares(self) -> dict[Model, float]:
        """Each model's share of the time outside communication: measured, if there is any."""
        times = self.measured_us if any(self.measured_us) else self.predicted_us
        totals = dict.fromkeys(get_args(Model), 0.0)
        for model, time in zip(self.models, times, strict=True):
            totals[model] += time or 0.0
        del totals["skipped"]
        return {model: time / (sum(totals.values()) or 1.0) for model, time in totals.items()}

    @property
    def coverage(self) -> float:
        """The share of rows that have their own kernel or run on the AI CPU, by time."""
        return self.shares["kernel"] + self.shares["ai_cpu"]

    @cached_property
    def by_device(self) -> dict[str, list[int]]:
        numbers = defaultdict(list)
        for number, row in enumerate(self.profile.rows):
            if self.models[number] != "skipped":
                numbers[row.device].append(number)
        return dict(numbers)

    @cached_property
    def notes(self) -> dict[tuple[Model, str, str], list[int]]:
        """The rows that are not kernels, by their model, their type and the reason."""
        numbers = defaultdict(list)
        for number, (row, step) in enumerate(zip(self.profile.rows, self.steps, strict=True)):
            if step.kernel.note:
                numbers[step.kernel.model, row.op_type, step.kernel.note].append(number)
        return dict(sorted(numbers.items(), key=lambda item: -self.total_us(item[1])))

    @property
    def validation(self) -> Validation:
        """A row without a kernel of its own goes by its type, which nothing has measured."""
        times = defaultdict[str, float](float)
        for row, step, time in zip(self.profile.rows, self.steps, self.predicted_us, strict=True):
            own = step.kernel.compiled if step.kernel.model in ("kernel", "unknown") else None
            times[own.operator.name if own else row.op_type] += time or 0.0
        return validation_of(self.chip, times)

    @cached_property
    def warnings(self) -> list[str]:
        return mismatches(self.profile.table, self.chip)

    def furthest_above(self, count: int = 5) -> list[list[int]]:
        """Groups of identical launches that together ran longest beyond their prediction."""
        groups, excess = defaultdict(list), defaultdict[Row, float](float)
        for number, (real, guess) in enumerate(
            zip(self.measured_us, self.predicted_us, strict=True)
        ):
            if real and guess is not None and self.models[number] != "unknown":
                key = self.profile.rows[number]._replace(name="")
                groups[key].append(number)
                excess[key] += real - guess
        worst = sorted(excess, key=lambda key: -excess[key])[:count]
        return [groups[key] for key in worst if excess[key] > 0]

    def to_json(self) -> dict[str, Any]:
        return {
            "chip": self.chip.name,
            **self._summary(range(len(self.steps))),
            "models": {model: self.models.count(model) for model in get_args(Model)},
            "coverage": self.coverage,
            "shares": self.shares,
            "validation": self.validation.to_json(),
            "warnings": self.warnings,
            "notes": [
                {"model": model, "type": op_type, "note": note, "rows": len(numbers),
                 "line": self.profile.table.lines[numbers[0]]}
                for (model, op_type, note), numbers in self.notes.items()
            ],
            "devices": {name: self._summary(rows) for name, rows in self.by_device.items() if name},
            "operators": {name: self._summary(rows) for name, rows in self.by_operator.items()},
            "furthest_above": [
                {
                    "type": self.profile.rows[group[0]].op_type,
                    "line": self.profile.table.lines[group[0]],
                    **self._summary(group),
                }
                for group in self.furthest_above()
            ],
        }  # fmt: skip

    def _summary(self, numbers: Sequence[int]) -> dict[str, float]:
        errors = self.errors(numbers)
        compared = {} if errors is None else errors.to_json()
        unknown = [n for n in numbers if self.models[n] == "unknown"]
        if unknown:
            compared["unknown_predicted_us"] = self.total_us(unknown)
            compared["unknown_measured_us"] = sum(self.measured_us[n] or 0.0 for n in unknown)
        return compared | {"rows": len(numbers), "predicted_us": self.total_us(numbers)}

    def _or_all(self, numbers: Sequence[int] | None) -> Sequence[int]:
        return range(len(self.steps)) if numbers is None else numbers


def replay(
    profile: Profile | str | Path,
    chip: ChipLike,
    exact: bool = False,
    *,
    kv_length: int | None = None,
    routed_rows: int | None = None,
) -> Replay:
    """`kv_length` and `routed_rows` state what shapes do not show; see `Assumptions`."""
    assumed, loaded = Assumptions(kv_length, routed_rows), load_chip(chip)
    for name, value in assumed._asdict().items():
        if value is not None:
            whole_number(value, name, least=1)
    if not isinstance(profile, Profile):
        table = read_table(profile)
        if (calls := whole_calls(table, loaded, exact)) is not None:
            steps = [Step(RowKernel("kernel"), other_us=time) for _, time in calls]
            return Replay(Profile(table, [Row(name) for name, _ in calls], None), loaded, steps)
        profile = read_profile(table)
    return Replay(profile, loaded, plan_steps(profile, loaded, exact, assumed))
