"""`ob.sweep` and `ob.tune`, which the commands also call."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbase.core.errors import OpbaseError
from opbase.core.files import check_outputs
from opbase.core.inputs import note_input, recording_inputs
from opbase.frontends.scripts import run_script
from opbase.frontends.triton import install as install_triton
from opbase.frontends.workload import Workload, load_workload
from opbase.reporting.display.progress import showing_progress
from opbase.reporting.searches.sweeps import run_sweep
from opbase.reporting.searches.triton_tunings import SCRIPT_TUNING_FILES, write_tunings
from opbase.reporting.searches.tunings import TUNING_FILES, write_tuning
from opbase.studies.grid import distinct_axes
from opbase.studies.tuning.search import EXHAUSTIVE
from opbase.studies.tuning.tuner import Tuner, Tuning
from opbase.studies.workers import workers

if TYPE_CHECKING:
    import pandas as pd

    from opbase.studies.tuning.triton import KernelTuning


def sweep(
    workload: Workload | str | Path,
    vary: Mapping[str, Iterable[Any]],
    out: str | Path | None = None,
    **options: Any,
) -> pd.DataFrame:
    """One row for each point of the grid. The options are those of `opbase sweep`."""
    return run_sweep(_loaded(workload), vary, Path(out) if out else None, **options).to_frame()


def tune(
    workload: Workload | str | Path,
    vary: Mapping[str, Iterable[Any]] | None = None,
    out: str | Path | None = None,
    *,
    variant: str = "default",
    keep: Collection[str] = (),
    budget: int | None = None,
    exhaustive: bool = False,
    values: bool = True,
    exact: bool = False,
    jobs: int = 1,
    scheduler: str | None = None,
) -> Tuning:
    """As `opbase tune`. Nothing is written if the tuned workload's values are wrong."""
    limit = _search_limit(budget, exhaustive)
    alone = _loaded(workload).only(variant)
    if out is not None:
        with recording_inputs():
            note_input(alone.document.path)
            check_outputs(Path(out), TUNING_FILES)
    with workers(jobs, scheduler) as pool, showing_progress() as progress:
        tuning = Tuner(limit, keep, exact, pool, progress).tune(alone, vary, values)
    if out is not None and not tuning.after.mismatches:
        write_tuning(tuning, Path(out))
    return tuning


def _loaded(workload: Workload | str | Path) -> Workload:
    return workload if isinstance(workload, Workload) else load_workload(workload)


def tune_script(
    script: str | Path,
    arguments: Sequence[str] = (),
    vary: Mapping[str, Iterable[Any]] | None = None,
    out: str | Path | None = None,
    *,
    keep: Collection[str] = (),
    budget: int | None = None,
    exhaustive: bool = False,
) -> list[KernelTuning]:
    """As `opbase tune SCRIPT.py`, on the current device."""
    limit = _search_limit(budget, exhaustive)
    install_triton()
    from opbase.studies.tuning.triton import tune_launches

    if out is not None:
        check_outputs(Path(out), SCRIPT_TUNING_FILES)
    run = partial(run_script, Path(script), arguments)
    tunings = tune_launches(run, distinct_axes(vary or {}), keep, limit)
    if out is not None:
        write_tunings(Path(script).stem, tunings, Path(out))
    return tunings


def _search_limit(budget: int | None, exhaustive: bool) -> float | None:
    if exhaustive and budget is not None:
        raise OpbaseError("an exhaustive search has no budget; give one or the other")
    return EXHAUSTIVE if exhaustive else budget
