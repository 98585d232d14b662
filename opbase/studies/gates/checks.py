"""Finds workloads, runs them, and gathers every verdict on each."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from opbase.core.errors import OpbaseError, Status
from opbase.core.shipped import find_file, looks_like_workload, shipped_folder
from opbase.core.source import Source
from opbase.frontends.result import RunResult
from opbase.frontends.workload import Workload, run_workload
from opbase.studies.gates.baselines import Baseline
from opbase.studies.gates.claims import Verdict, bounds_of

CORRECTNESS = "runs correctly"
_VERSION = 1
_MAX_MISMATCHES = 5


@dataclass
class Checked:
    label: str
    path: Path
    verdicts: list[Verdict]
    seconds: float  # of real time

    def count(self, outcome: str) -> int:
        return sum(verdict.outcome == outcome for verdict in self.verdicts)


def checks_json(checks: Sequence[Checked]) -> dict[str, Any]:
    return {
        "version": _VERSION,
        **{o: sum(check.count(o) for check in checks) for o in ("passed", "failed", "skipped")},
        "workloads": [
            {"name": c.label, "file": str(c.path), "checks": [v.to_json() for v in c.verdicts]}
            for c in checks
        ],
    }


def distinct(names: Iterable[str]) -> list[str]:
    """The names of a workload's checks, with their place added to any that came before."""
    taken: dict[str, None] = {}
    for number, name in enumerate(names):
        while name in taken:
            name += f" ({number})"
        taken[name] = None
    return list(taken)


def find_workloads(paths: Iterable[str]) -> list[Path]:
    """Each is a file, a folder to search, a shipped workload, or `workloads` for all of those."""
    found: dict[Path, Path] = {}
    for name in paths:
        is_shipped = name == "workloads" and not os.path.exists(name)
        folder = shipped_folder("workloads") if is_shipped else Path(name)
        files = _search(folder) if os.path.isdir(folder) else [find_file("workloads", name)]
        if not files:
            raise OpbaseError(f"'{name}' holds no workloads: .yaml files with `steps`")
        found |= {file.resolve(): file for file in files}
    return list(found.values())


def _search(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(filter(looks_like_workload, files))


def with_shared_settings(
    workloads: Sequence[Workload], settings: Mapping[str, Any]
) -> list[Workload]:
    """Sets a param in the workloads that have it. One that none has is an error."""
    params = {name for workload in workloads for name in workload.spec.params}
    return [
        w.with_settings(
            {k: v for k, v in settings.items() if k in w.spec.params or k not in params}
        )
        for w in workloads
    ]


def check_workload(
    workload: Workload,
    *,
    values: bool = True,
    exact: bool = False,
    baseline: Baseline | None = None,
    update: bool = False,
) -> Checked:
    """With `update`, a run whose values are right goes into the baseline instead of against it."""
    start, label, bounds = perf_counter(), workload.label, bounds_of(workload)
    source = workload.document.locate(("steps",))
    try:
        result = run_workload(workload, values=values, exact=exact)
    except OpbaseError as error:
        if error.status not in (Status.RACE, Status.DEADLOCK):
            raise
        verdicts = [Verdict(CORRECTNESS, source, "failed", reason=str(error))]
        verdicts += [bound.skipped("the run did not end") for bound in bounds]
    else:
        verdicts = [_correctness(result, source), *(bound.judge(result) for bound in bounds)]
        if baseline is not None and not update:
            verdicts += baseline.judge(workload, result, source)
        elif baseline is not None and verdicts[0].outcome == "passed":
            baseline.record(label, result)
    return Checked(label, workload.document.path, verdicts, perf_counter() - start)


def _correctness(result: RunResult, source: Source) -> Verdict:
    variants = result.variants.values()
    wrong = list(dict.fromkeys(str(m) for variant in variants for m in variant.mismatches))
    if wrong:
        reason = "\n".join(wrong[:_MAX_MISMATCHES])
        return Verdict(CORRECTNESS, source, "failed", reason=reason)
    checked = all(variant.verified for variant in variants)
    value = "no races, right values" if checked else "no races; values not checked"
    return Verdict(CORRECTNESS, source, "passed", value=value)
