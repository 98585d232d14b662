"""Runs a workload over a grid of params and chip settings."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbase.core.errors import OpbaseError, Status
from opbase.core.inputs import recording_inputs
from opbase.frontends.result import SERVING_FIGURES
from opbase.frontends.workload import Workload, run_variant
from opbase.frontends.workload.spec import CHIP_PREFIX
from opbase.runtime.launch.compiler import forget_kernels, kernels_reused
from opbase.runtime.operators.registry import users_operators
from opbase.studies.explanation.explain import explain
from opbase.studies.grid import Axes, Point, check_size, checked_axes, points
from opbase.studies.sweeps.journal import Journal, digest, opened_files
from opbase.studies.workers import Progress, Workers, portable, quiet

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]
Case = tuple[str, Point]  # a variant, at a point
OK, INFEASIBLE, FAILED = "ok", "infeasible", "failed"
METRICS = (
    "time_us", "device_us", "cycles", "instructions", "peak_memory_bytes", "cube_utilization",
    "vector_utilization", "ddr_utilization",
)  # fmt: skip
RESULTS = ("status", *METRICS, "bottleneck", "verified", "reason", "assumptions")
# Points whose kernels are kept: a few if they share none, and else at most so many.
_FEW_POINTS, _MOST_POINTS = 2, 128


@dataclass
class Sweep:
    name: str
    chip: str
    axes: Axes
    rows: list[Row]  # one for each point, in the grid's order
    resumed: int  # points that an earlier, interrupted sweep had finished

    @property
    def title(self) -> str:
        return self.name if "chip" in self.axes else f"{self.name} on {self.chip}"

    @property
    def columns(self) -> list[str]:
        return [*self.axes, *self.figures, *RESULTS]

    @property
    def figures(self) -> list[str]:
        """Those that a `serve` step gave."""
        return [key for key in SERVING_FIGURES if any(key in row for row in self.rows)]

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.rows, columns=self.columns)

    def to_json(self) -> dict[str, Any]:
        return {"chip": self.chip, "vary": self.axes, "resumed": self.resumed, "rows": self.rows}


class Sweeper:
    """Checks a sweep at once, and runs it on request."""

    def __init__(
        self,
        workload: Workload,
        vary: Mapping[str, Iterable[Any]],
        variants: Sequence[str] = (),
        values: bool = False,
        exact: bool = False,
        journal: Path | None = None,
    ) -> None:
        if not vary:
            raise OpbaseError("a sweep needs something to vary, such as --vary n=512,1024")
        self.workload, self.axes = workload, checked_axes(workload, vary)
        alone = {name: portable(workload).only(name) for name in variants or ["default"]}
        self._cases = [(name, _located(point)) for name in alone for point in points(self.axes)]
        check_size(len(self._cases))
        watch = journal is not None and bool(users_operators() or workload.file_names("script"))
        self._measure = partial(_recorded, partial(measure, alone, values, exact), watch)
        self._variants = alone
        self.journal = Journal(journal, (values, exact))

    def run(self, workers: Workers, progress: Progress = quiet) -> Sweep:
        saved, cases = self.journal.read(), self._cases
        keys = enumerate(map(self._key, cases if saved else ()))
        done = {number: saved[key] for number, key in keys if key in saved}
        resumed, left = len(done), [n for n in range(len(cases)) if n not in done]
        # Points that differ only in chip settings share kernels, so they run one after another.
        left.sort(key=_groups(cases).__getitem__)
        progress("sweeping", resumed, len(cases))
        for position, (result, inputs) in workers.each(self._measure, [cases[n] for n in left]):
            done[left[position]] = result
            if self.journal.path:
                self.journal.add(self._key(cases[left[position]]), result, inputs)
            progress("sweeping", len(done), len(cases))
        return self._collected([done[n] for n in range(len(cases))], resumed)

    def _key(self, case: Case) -> str:
        variant, point = case
        try:
            return digest(self._variants[variant].with_settings(point))
        except OpbaseError as error:
            return str(error)

    def _collected(self, results: list[Row], resumed: int) -> Sweep:
        if all(result["status"] == INFEASIBLE for result in results):
            self.journal.discard()
            raise OpbaseError(f"no point of the sweep can run. The first: {results[0]['reason']}")
        names = [
            f"params.{key}" if key in ("variant", *RESULTS, *SERVING_FIGURES) else key
            for key in self.axes
        ]
        axes = {"variant": list(self._variants)} if len(self._variants) > 1 else {}
        axes |= dict(zip(names, self.axes.values(), strict=True))
        rows = [point | result for point, result in zip(points(axes), results, strict=True)]
        chips = dict.fromkeys(variant.chip.name for variant in self._variants.values())
        if "chip" in axes:
            chips = dict.fromkeys(map(str, axes["chip"]))
        return Sweep(self.workload.name, ", ".join(chips), axes, rows, resumed)


def _groups(cases: Sequence[Case]) -> list[int]:
    """For each case, the first that differs from it in nothing but chip settings."""
    firsts: dict[str, int] = {}
    params = [
        (variant, [value for key, value in point.items() if not key.startswith(CHIP_PREFIX)])
        for variant, point in cases
    ]
    return [firsts.setdefault(repr(each), number) for number, each in enumerate(params)]


def _located(point: Point) -> Point:
    file = Path(str(point.get("chip", "")))
    return point | {"chip": file.absolute()} if file.is_file() else point


def _recorded(run: Callable[[Case], Row], watch: bool, case: Case) -> tuple[Row, set[Path]]:
    """The row, and the files that it may depend on."""
    opened = opened_files() if watch else set()
    with recording_inputs() as inputs:
        return run(case), inputs | opened


class _KeptKernels:
    """Garbage is several times cheaper to collect while it is still in the processor's cache."""

    def __init__(self) -> None:
        self._points = 0

    def next_point(self, point: Point) -> None:
        # Among chips, the next one that can share a trace may be many points away.
        may_share = kernels_reused() or any(key.startswith(CHIP_PREFIX) for key in point)
        if self._points >= (_MOST_POINTS if may_share else _FEW_POINTS):
            forget_kernels()
            gc.collect(1)
            self._points = 0
        self._points += 1


_kept = _KeptKernels()


def measure(variants: Mapping[str, Workload], values: bool, exact: bool, case: Case) -> Row:
    variant, point = case
    _kept.next_point(point)
    row: Row = dict.fromkeys(RESULTS)
    try:
        result = run_variant(variants[variant].with_settings(point), values=values, exact=exact)
    except OpbaseError as error:
        is_finding = error.status in (Status.RACE, Status.DEADLOCK)
        return row | {"status": FAILED if is_finding else INFEASIBLE, "reason": str(error)}
    shares = result.utilization
    return row | {
        **{name: getattr(result, name) for name in ("time_us", "cycles", "peak_memory_bytes")},
        **{f"{name}_utilization": shares[name] for name in ("cube", "vector", "ddr")},
        "device_us": result.trace.device_us,
        "instructions": result.trace.instructions,
        "verified": result.verified,
        **result.figures,
        "status": FAILED if result.mismatches else OK,
        "bottleneck": explain(result.trace, result.time_us).bottleneck,
        "assumptions": "; ".join(result.assumptions) or None,
        "reason": str(result.mismatches[0]) if result.mismatches else None,
    }
