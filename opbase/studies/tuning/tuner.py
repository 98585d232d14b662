"""Tunes a workload: its params first, and then the tiling of each step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any, NamedTuple

from hwmodel.spec.chip import Chip
from opbase.core.errors import OpbaseError, unknown
from opbase.frontends.result import VariantResult
from opbase.frontends.workload import Workload, run_variant
from opbase.frontends.workload.running import time_needs_values
from opbase.runtime.launch.compiler import Compiled
from opbase.studies.grid import Axes, Point, checked_axes, distinct_axes
from opbase.studies.tuning.hardware import cube_tiling_point
from opbase.studies.tuning.kernels import Step, steps_of, with_steps_apart
from opbase.studies.tuning.search import PATIENCE, Outcome, Search, Trial, search
from opbase.studies.workers import Progress, Workers, portable, quiet

# A tiling that is fastest alone may lose beside other kernels, so a few get their chance.
_FINALISTS = 3
_TILING = "tiling."


class StepTuning(NamedTuple):
    step: Step
    search: Search
    chosen: Trial | None  # None if the step keeps the tiling that it had
    compiled: Compiled  # with the tiling to ship
    cube_tiling_us: float | None = None  # of a matmul, as its TCubeTiling divides the work


@dataclass
class Tuning:
    workload: Workload  # the tuned one
    before: VariantResult
    after: VariantResult
    params: Search | None = None
    written_params: Point = field(default_factory=dict)
    chosen_params: Point = field(default_factory=dict)
    steps: list[StepTuning] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    needs_values: bool = False  # to be timed, since they steer some of the work

    @property
    def speedup(self) -> float:
        return self.before.time_us / self.after.time_us if self.after.time_us else 1.0


@dataclass(frozen=True)
class Tuner:
    """`budget` is that of each search."""

    budget: float | None = None
    keep: Collection[str] = ()  # tiling keys that stay as they are
    exact: bool = False
    workers: Workers = field(default_factory=Workers)
    progress: Progress = quiet

    def tune(
        self,
        workload: Workload,
        vary: Mapping[str, Iterable[Any]] | None = None,
        values: bool = True,
    ) -> Tuning:
        """Tunes the default variant. With `values`, it checks those of the result."""
        if self.budget is not None and self.budget < 1:
            raise OpbaseError(f"the budget is {self.budget}; allow at least 1 simulation")
        needs_values = values and time_needs_values(workload)
        before = timed(workload, needs_values, self.exact)
        tuning = Tuning(with_steps_apart(workload), before, before, needs_values=needs_values)
        if tuning.workload is not workload:
            tuning.after = timed(tuning.workload, needs_values, self.exact)
            tuning.notes.append(
                "Steps share lines in the file, so line N here is the Nth `op` step."
            )
        axes = distinct_axes(vary or {})
        varied = {k.removeprefix(_TILING): v for k, v in axes.items() if k.startswith(_TILING)}
        if params := {k: v for k, v in axes.items() if not k.startswith(_TILING)}:
            self._tune_params(tuning, checked_axes(workload, params))
        steps = steps_of(tuning.workload, tuning.after.trace)
        _check_keys(steps, [*self.keep, *varied])
        for step in steps:
            self._tune_step(tuning, step, varied)
        named = {step.subject.name for step in steps}
        if left := sorted({span.name for span in tuning.after.trace.kernels} - named):
            tuning.notes.append(
                f"Not tuned: {', '.join(left)}. Only a kernel that is a whole `op` step can be "
                "given a tiling."
            )
        if values:
            self.progress("checking values", 0, 1)
            tuning.after = run_variant(tuning.workload, exact=self.exact)
        tuning.notes += tuning.after.assumptions
        return tuning

    def search_step(self, step: Step, chip: Chip, axes: Mapping[str, Sequence[Any]]) -> Search:
        subject = step.subject
        simulate = partial(subject.simulate, chip, self.exact)
        return self._search(subject.name, axes, simulate, subject.bounds(chip))

    def _tune_params(self, tuning: Tuning, axes: Mapping[str, Sequence[Any]]) -> None:
        simulate = partial(_time_at, portable(tuning.workload), tuning.needs_values, self.exact)
        tuning.params = self._search("params", axes, simulate, None)
        if not tuning.params.trials:
            reason = simulate({key: values[0] for key, values in axes.items()})
            raise OpbaseError(f"none of the varied params can run. The first: {reason}")
        tuning.written_params = dict.fromkeys(axes, "as it is") | tuning.workload.params_of()
        best = tuning.params.trials[0].point
        if self._adopts(tuning, partial(tuning.workload.with_settings, best)):
            tuning.chosen_params = best

    def _tune_step(self, tuning: Tuning, step: Step, varied: Axes) -> None:
        subject, chip = step.subject, tuning.workload.chip
        axes = subject.axes(chip, self.keep, varied)
        if not axes:
            tuning.notes.append(_without_space(step))
            return
        found = self.search_step(step, chip, axes)
        if not found.trials:
            reason = subject.simulate(chip, self.exact, {key: v[0] for key, v in axes.items()})
            tuning.notes.append(f"No candidate for {step.title} can run. The first: {reason}")
        finalists = [t for t in found.trials[:_FINALISTS] if t.time_us < step.time_us]
        chosen = next((t for t in finalists if self._retiles(tuning, step, t.point)), None)
        if finalists and not chosen:
            tuning.notes.append(
                f"{step.title} keeps its tiling: those that are faster alone do not shorten the "
                "whole workload."
            )
        point = dict(subject.given) if chosen is None else chosen.point
        compiled = subject.compiled(chip, self.exact, point)
        exported = cube_tiling_point(compiled)
        time = subject.simulate(chip, self.exact, exported) if exported else None
        tuning.steps.append(
            StepTuning(step, found, chosen, compiled, time if isinstance(time, float) else None)
        )

    def _search(
        self,
        name: str,
        axes: Mapping[str, Sequence[Any]],
        simulate: Callable[[Point], Outcome],
        bound: Callable[[Point], float] | None,
    ) -> Search:
        expected, done = int(min(prod(map(len, axes.values())), self.budget or PATIENCE)), 0

        def simulate_all(batch: list[Point]) -> list[Outcome]:
            nonlocal done
            outcomes = {}
            for position, outcome in self.workers.each(simulate, batch):
                outcomes[position], done = outcome, done + 1
                self.progress(f"tuning {name}", done, max(expected, done))
            return [outcomes[position] for position in range(len(batch))]

        return search(axes, simulate_all, bound, self.budget)

    def _retiles(self, tuning: Tuning, step: Step, point: Point) -> bool:
        tiling = step.subject.written(point)
        return self._adopts(tuning, partial(tuning.workload.with_tiling, step.sources, tiling))

    def _adopts(self, tuning: Tuning, make: Callable[[], Workload]) -> bool:
        """Keeps a change only if the whole workload gains, or its kernels gain at no cost to it."""
        try:
            candidate = make()
            result = timed(candidate, tuning.needs_values, self.exact)
        except OpbaseError:
            return False
        if _cost(result) >= _cost(tuning.after):
            return False
        tuning.workload, tuning.after = candidate, result
        return True


def timed(workload: Workload, values: bool, exact: bool) -> VariantResult:
    return run_variant(workload, values=values, exact=exact, check=False)


def _check_keys(steps: list[Step], keys: Iterable[str]) -> None:
    known = {key for step in steps for key, _ in step.subject.complete}
    for key in keys:
        if key not in known:
            raise OpbaseError(f"no step can be tuned so: {unknown('tiling key', key, known)}")


def _without_space(step: Step) -> str:
    defaults = step.subject.operators[0].tiling_defaults
    counts = [(key, value) for key, value in defaults.items() if type(value) is int and value > 0]
    examples = " ".join(f"--vary {_TILING}{key}={n}..{4 * n}:x2" for key, n in counts[:2])
    remedy = f"; give it one, or values to try, as in {examples}" if examples else ""
    return f"Not tuned: {step.title}. It declares no `tiling_space`{remedy}."


def _cost(result: VariantResult) -> tuple[float, float]:
    return round(result.time_us, 6), round(result.trace.device_us, 6)


def _time_at(workload: Workload, values: bool, exact: bool, point: Point) -> Outcome:
    try:
        return timed(workload.with_settings(point), values, exact).time_us
    except OpbaseError as error:
        return str(error)
