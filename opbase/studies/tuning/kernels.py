"""Searches the tilings of one step of a workload, on its kernels alone."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from operator import getitem
from typing import Any, NamedTuple, cast

from hwmodel.program.timing import CacheState
from hwmodel.spec.chip import Chip
from hwmodel.system.trace import Span, Trace
from opbase.core.errors import OpbaseError
from opbase.core.layout import ceil_div
from opbase.core.source import Source
from opbase.frontends.workload import Workload
from opbase.runtime.launch.compiler import Compiled, SteeringData, compile_kernel
from opbase.runtime.launch.launch import KernelDetail
from opbase.runtime.launch.tracing import Layouts
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import Frozen, freeze, make_operator, operator_class
from opbase.studies.explanation.explain import KernelGroup
from opbase.studies.grid import MAX_POINTS, Axes, Point
from opbase.studies.tuning.search import Outcome

_DATA_CASES = 4


class Case(NamedTuple):
    """Launches with the same attributes and shapes, with the L2 and the data that they find."""

    attrs: Frozen
    inputs: Layouts
    outputs: Layouts
    cache_state: CacheState
    launches: int
    data: SteeringData = ()


@dataclass(frozen=True)
class Subject:
    """All that a worker needs to time a step with another tiling. Equal steps share a search."""

    name: str
    cases: tuple[Case, ...]  # longest first
    given: Frozen  # the tiling that the step states
    complete: Frozen  # what that comes to in the first case

    @property
    def operators(self) -> list[Operator]:
        return [make_operator(self.name, dict(case.attrs)) for case in self.cases]

    def axes(
        self, chip: Chip, keep: Collection[str] = (), varied: Axes | None = None
    ) -> dict[str, Sequence[Any]]:
        """The operator's space, with the user's `varied` values over it.

        Settings that it neither offers nor derives stay as they are.
        """
        operator, inputs = self.operators[0], self.cases[0].inputs
        space = {key: list(values) for key, values in operator.tiling_space(chip, inputs).items()}
        space |= {k: list(v) for k, v in freeze(varied or {}) if k in dict(self.complete)}
        if not space:
            return {}
        if not 0 < prod(map(len, space.values())) <= MAX_POINTS:
            raise OpbaseError(
                f"the tiling space of {self.name} must hold 1 to {MAX_POINTS:,} points"
            )
        derived = operator.choose_tiling(chip, inputs, {})
        held = {key: [v] for key, v in self.given if key not in space and key not in derived}
        held |= {key: [value] for key, value in self.complete if key in keep}
        return {**space, **held}

    def written(self, point: Point) -> Point:
        """As a step would state it: without the keys that are unset anyway."""
        defaults = self.operators[0].tiling_defaults
        return {k: v for k, v in point.items() if v is not None or defaults.get(k) is not None}

    def compiled(self, chip: Chip, exact: bool, point: Point, case: int = 0) -> Compiled:
        attrs, inputs, outputs, *_ = self.cases[case]
        return compile_kernel(
            make_operator(self.name, dict(attrs)), chip, inputs, outputs, freeze(point), exact
        )

    def simulate(self, chip: Chip, exact: bool, point: Point) -> Outcome:
        total = 0.0
        for number, case in enumerate(self.cases):
            try:
                timed = self.compiled(chip, exact, point, number).timed_for(case.data)
            except (OpbaseError, AssertionError) as error:  # kernels may assert what they need
                return str(error) or "an assertion of the kernel fails"
            # A tiling brings its own workspaces, which start cold.
            state, own = case.cache_state, len(case.inputs) + len(case.outputs)
            workspaces = range(own, len(timed.program.operands))
            state = state._replace(
                resident=(*state.resident[:own], *[0.0] * len(workspaces)),
                homes=state.homes and (*state.homes[:own], *workspaces),
            )
            total += timed.timing(state).duration_us * case.launches
        return total

    def bounds(self, chip: Chip) -> Callable[[Point], float]:
        """Gives the least time of any point."""
        operators, known = self.operators, dict[str, float]()

        def bound(point: Point) -> float:
            key = repr([v for k, v in point.items() if k not in operators[0].bound_ignores])
            if key not in known:
                known[key] = sum(
                    operator.least_time_us(chip, case.inputs, point) * case.launches
                    for operator, case in zip(operators, self.cases, strict=True)
                )
            return known[key]

        return bound


class Step(NamedTuple):
    """One kernel of a workload, at each line that launches it."""

    subject: Subject
    sources: list[Source]
    shapes: str
    time_us: float  # of its kernels at one of those lines, with the chip to themselves

    @property
    def title(self) -> str:
        more = f" and {len(self.sources) - 1} more" if self.sources[1:] else ""
        return f"{self.subject.name} {self.shapes}, line {self.sources[0].line}{more}"


def with_steps_apart(workload: Workload) -> Workload:
    """A kernel knows its step by the line, so steps that share lines are numbered instead."""
    places = [keys for shared in workload.op_steps.values() for keys in shared]
    if len(places) == len(workload.op_steps):
        return workload
    lines = workload.document.lines | {keys: number for number, keys in enumerate(places, 1)}
    return replace(workload, document=replace(workload.document, lines=lines))


def steps_of(workload: Workload, trace: Trace) -> list[Step]:
    """The steps of the workload that can be given a tiling, longest in its trace first."""
    operators = _operators_by_line(workload)
    by_line: dict[Source, dict[Compiled, list[Span]]] = {}
    for span in trace.kernels:
        if isinstance(span.detail, KernelDetail):
            compiled, source = span.detail.compiled, span.detail.source
            # Not the copies around the step's own kernel, nor a fusion with other steps.
            if type(compiled.operator) is operators.get(source):
                by_line.setdefault(source, {}).setdefault(compiled, []).append(span)
    steps: dict[Subject, Step] = {}
    for source, launches in by_line.items():
        longest_first = sorted(
            launches.items(), key=lambda pair: -sum(s.duration_us for s in pair[1])
        )
        groups = [group for _, spans in longest_first for group in _by_data(spans)]
        subject, shapes = _subject(groups), groups[0].shapes
        time = sum(group.timing.duration_us * len(group.spans) for group in groups)
        steps.setdefault(subject, Step(subject, [], shapes, time)).sources.append(source)
    return sorted(steps.values(), key=lambda step: -step.time_us * len(step.sources))


def _operators_by_line(workload: Workload) -> dict[Source, type[Operator]]:
    data: Any = workload.document.data
    params, operators = workload.params_of(), {}
    for line, (keys, *others) in workload.op_steps.items():
        name = str(reduce(getitem, (*keys, "op"), data))
        with suppress(OpbaseError):  # a step that never runs may name no operator
            if not others:
                operators[line] = operator_class(params.get(name, name))
    return operators


def _by_data(spans: list[Span]) -> list[KernelGroup]:
    """Launches that are steered by different data are searched as a few cases, longest first."""
    if len({_detail(span).data for span in spans}) == 1:
        return [KernelGroup(spans)]
    spans, size = sorted(spans, key=lambda s: -s.duration_us), ceil_div(len(spans), _DATA_CASES)
    return [KernelGroup(spans[start : start + size]) for start in range(0, len(spans), size)]


def _detail(span: Span) -> KernelDetail:
    return cast(KernelDetail, span.detail)


def _subject(groups: Sequence[KernelGroup]) -> Subject:
    cases = []
    for group in groups:
        detail, cache_state = _detail(group.typical), group.timing.cache_state
        kernel, count = detail.compiled, len(group.spans)
        attrs = freeze(kernel.operator.attrs)
        cases.append(Case(attrs, kernel.inputs, kernel.outputs, cache_state, count, detail.data))
    first = _detail(groups[0].typical).compiled
    return Subject(first.operator.name, tuple(cases), first.given_tiling, freeze(first.tiling))
