"""What would make a run faster. Every gain comes from simulating the change."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from hwmodel.spec.chip import Chip
from hwmodel.system.trace import Trace
from opbase.core.errors import OpbaseError
from opbase.frontends.workload import Workload
from opbase.frontends.workload.running import time_needs_values
from opbase.studies.grid import Point, settings_text
from opbase.studies.tuning.kernels import Step, steps_of
from opbase.studies.tuning.tuner import Tuner, timed

_STEPS_TRIED = 3
_BUDGET = 16
WORTH_SAYING = 1.01
_ABOUT_AS_MUCH = 0.8


class Advice(NamedTuple):
    kind: Literal["tiling", "chip", "line"]
    change: str
    time_us: float  # with the change: of the whole run, or for a line of its kernel
    speedup: float


def advise(
    workload: Workload, variant: str = "default", exact: bool = False, values: bool = True
) -> list[Advice]:
    """Tilings that help, then what a better chip would give; each with the largest gain first.

    With `values`, it computes them if the time depends on them.
    """
    workload = workload.only(variant)
    values = values and time_needs_values(workload)
    before = timed(workload, values, exact)
    changes: list[tuple[Literal["tiling", "chip"], Iterator[tuple[str, Workload]]]] = [
        ("tiling", _retiled(workload, before.trace, exact)),
        ("chip", _on_better_chips(workload, before.trace)),
    ]
    advice = []
    for kind, candidates in changes:
        found = []
        for change, changed in candidates:
            with suppress(OpbaseError, ZeroDivisionError):
                time = timed(changed, values, exact).time_us
                found.append(Advice(kind, change, time, before.time_us / time))
        worthwhile = [each for each in found if kind == "chip" or each.speedup >= WORTH_SAYING]
        advice += sorted(worthwhile, key=lambda each: -each.speedup)
    return advice


def _retiled(workload: Workload, trace: Trace, exact: bool) -> Iterator[tuple[str, Workload]]:
    for step in steps_of(workload, trace)[:_STEPS_TRIED]:
        place = f"in {step.subject.name} at line {step.sources[0].line}"
        with suppress(OpbaseError):
            for shown, tiling in _better_tilings(step, workload.chip, exact):
                yield f"{settings_text(shown)} {place}", workload.with_tiling(step.sources, tiling)


def _better_tilings(step: Step, chip: Chip, exact: bool) -> Iterator[tuple[Point, Point]]:
    """What to tell the user, and the whole tiling: the best change of one key, and of all."""
    subject, given = step.subject, dict(step.subject.given)
    axes, timed = subject.axes(chip), list[tuple[float, Point]]()
    if not axes:
        return
    for key, values in axes.items():
        for value in values if len(values) <= _BUDGET else ():
            time = subject.simulate(chip, exact, {**given, key: value})
            if not isinstance(time, str):
                timed.append((time, {key: value}))
    # Of changes that save about as much, the first is the plainest: two buffers before three.
    least = min([time for time, _ in timed], default=step.time_us)
    enough = step.time_us - _ABOUT_AS_MUCH * (step.time_us - least)
    for change in [change for time, change in timed if time <= enough][:1]:
        yield change, given | change
    for best in Tuner(_BUDGET, exact=exact).search_step(step, chip, axes).trials[:1]:
        if best.time_us * WORTH_SAYING < enough:
            yield {k: v for k, v in best.point.items() if v is not None}, best.point


def _on_better_chips(workload: Workload, trace: Trace) -> Iterator[tuple[str, Workload]]:
    chip = workload.chip
    changes: dict[str, Point] = {}
    if trace.kernels:
        changes |= {
            "twice the DDR bandwidth": {"ddr.bandwidth": f"{2 * chip.ddr.bandwidth} MB/s"},
            "twice the L2 bandwidth": {"sram.bandwidth": f"{2 * chip.sram.bandwidth} MB/s"},
            "twice the L2 size": {"sram.size": 2 * chip.sram.size},
            "twice the cores": {"cores": 2 * chip.cores},
            "half the host's launch cost": {"host.launch": f"{chip.host.launch / 2} us"},
        }
    if any(span.engine in ("h2d", "d2h") for span in trace.spans):
        doubled = f"{2 * chip.host_link.bandwidth} MB/s"
        changes["twice the host link's bandwidth"] = {"host_link.bandwidth": doubled}
    for change, settings in changes.items():
        with suppress(OpbaseError):
            yield change, workload.with_settings({f"chip.{k}": v for k, v in settings.items()})
