"""Collects workloads as tests: one for a workload's values, and one for each of its claims.

pytest loads this module in every project, so the simulator is imported only on finding a workload.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from opbase.core.errors import OpbaseError
from opbase.core.shipped import looks_like_workload

if TYPE_CHECKING:
    from opbase.studies.gates.claims import Verdict


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opbase")
    group.addoption("--opbase-chip", metavar="NAME|FILE", help="run workloads on this chip")
    group.addoption("--opbase-timing-only", action="store_true", help="compute no values")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> WorkloadFile | None:
    if looks_like_workload(file_path):
        return WorkloadFile.from_parent(parent, path=file_path)
    return None


class WorkloadFile(pytest.File):
    def collect(self) -> Iterator[ClaimItem]:
        from opbase.frontends.workload import load_workload
        from opbase.studies.gates.checks import CORRECTNESS, distinct
        from opbase.studies.gates.claims import bounds_of

        try:
            self.workload = load_workload(self.path, self.config.getoption("opbase_chip"))
            checks = [(b.claim.title, b.source.line) for b in bounds_of(self.workload)]
        except OpbaseError as error:
            raise self.CollectError(str(error)) from None
        names, lines = zip((CORRECTNESS, 1), *checks, strict=True)
        for number, name in enumerate(distinct(names)):
            yield ClaimItem.from_parent(self, name=name, number=number, line=lines[number])

    @cached_property
    def verdicts(self) -> list[Verdict] | OpbaseError:
        """From the one run that all of the file's tests share."""
        from opbase.studies.gates.checks import check_workload

        values = not self.config.getoption("opbase_timing_only")
        try:
            return check_workload(self.workload, values=values).verdicts
        except OpbaseError as error:
            return error


class ClaimItem(pytest.Item):
    parent: WorkloadFile

    def __init__(self, *, number: int, line: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._number, self._line = number, line

    def runtest(self) -> None:
        if isinstance(self.parent.verdicts, OpbaseError):
            pytest.fail(str(self.parent.verdicts), pytrace=False)
        verdict = self.parent.verdicts[self._number]
        if verdict.outcome == "failed":
            pytest.fail(str(verdict), pytrace=False)
        if verdict.outcome == "skipped":
            pytest.skip(verdict.reason)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._line - 1, f"{self.path.stem}: {self.name}"
