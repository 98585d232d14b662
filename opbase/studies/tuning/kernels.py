"""Searches the tilings of one step of a workload, on its kernels alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from hwmodel.chip import Chip
from hwmodel.l2 import Warmth
from hwmodel.trace import Span, Trace
from opbase.core.errors import OpbaseError
from opbase.core.source import Source
from opbase.frontends.workload import Workload
from opbase.runtime.compiler import Compiled, Layouts, compile_kernel
from opbase.runtime.launch import KernelDetail
from opbase.runtime.operator import Operator
from opbase.runtime.registry import Frozen, freeze, make_operator, operator_classes
from opbase.studies.explain import KernelGroup
from opbase.studies.grid import MAX_POINTS, Point
from opbase.studies.tuning.search import Outcome


class Case(NamedTuple):
    """Launches with the same shapes, and the L2 as the workload leaves it for them."""

    inputs: Layouts
    outputs: Layouts
    warmth: Warmth
    launches: int


@dataclass(frozen=True)
class Subject:
    """All that a worker needs to time a step with another tiling. Equal steps share a search."""

    name: str
    attrs: Frozen
    cases: tuple[Case, ...]  # longest first
    given: Frozen  # the tiling that the step states
    complete: Frozen  # what that comes to in the first case

    @property
    def operator(self) -> Operator:
        return make_operator(self.name, dict(self.attrs))

    def axes(self, chip: Chip, keep: Collection[str] = ()) -> dict[str, Sequence[Any]]:
        """The operator's space. Settings that it neither offers nor derives stay as they are."""
        operator, inputs = self.operator, self.cases[0].inputs
        space = {key: list(values) for key, values in operator.tiling_space(chip, inputs).items()}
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

    def compiled(self, chip: Chip, exact: bool, point: Point, case: int = 0) -> Compiled:
        inputs, outputs, _, _ = self.cases[case]
        return compile_kernel(self.operator, chip, inputs, outputs, freeze(point), exact)

    def simulate(self, chip: Chip, exact: bool, point: Point) -> Outcome:
        total = 0.0
        for number, case in enumerate(self.cases):
            try:
                timed = self.compiled(chip, exact, point, number).timed
            except OpbaseError as error:
                return str(error)
            # A tiling brings its own workspaces, which start cold.
            resident = case.warmth.resident[: len(case.inputs) + len(case.outputs)]
            resident += (0.0,) * (len(timed.program.operands) - len(resident))
            total += (
                timed.timing(case.warmth._replace(resident=resident)).duration_us * case.launches
            )
        return total

    def bound(self, chip: Chip, operator: Operator, point: Point) -> float:
        return sum(operator.least_time_us(chip, c.inputs, point) * c.launches for c in self.cases)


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


def steps_of(workload: Workload, trace: Trace) -> list[Step]:
    """The steps of the workload that can be given a tiling, longest in its trace first."""
    lines = {line for line, places in workload.op_steps.items() if len(places) == 1}
    by_line: dict[Source, dict[Compiled, list[Span]]] = {}
    for span in trace.kernels:
        if isinstance(span.detail, KernelDetail) and span.detail.source in lines:
            compiled, source = span.detail.compiled, span.detail.source
            by_line.setdefault(source, {}).setdefault(compiled, []).append(span)
    steps: dict[Subject, Step] = {}
    for source, launches in by_line.items():
        groups = _own_kernels(
            {compiled: KernelGroup(spans) for compiled, spans in launches.items()}
        )
        if groups:
            subject = _subject(groups)
            time = sum(group.timing.duration_us * len(group.spans) for group in groups.values())
            shapes = next(iter(groups.values())).shapes
            steps.setdefault(subject, Step(subject, [], shapes, time)).sources.append(source)
    return sorted(steps.values(), key=lambda step: -step.time_us * len(step.sources))


def _own_kernels(groups: Mapping[Compiled, KernelGroup]) -> dict[Compiled, KernelGroup]:
    """Those of the line's operator: not the copies around it, nor a fusion with other lines."""
    ranked = sorted(groups, key=lambda c: (c.operator.name == "copy", -groups[c].total_us))
    operator = ranked[0].operator
    if operator_classes().get(operator.name) is not type(operator):
        return {}
    return {compiled: groups[compiled] for compiled in ranked if compiled.operator is operator}


def _subject(groups: Mapping[Compiled, KernelGroup]) -> Subject:
    first = next(iter(groups))
    cases = [Case(c.inputs, c.outputs, g.timing.warmth, len(g.spans)) for c, g in groups.items()]
    return Subject(
        first.operator.name,
        freeze(first.operator.attrs),
        tuple(cases),
        first.given_tiling,
        freeze(first.tiling),
    )
