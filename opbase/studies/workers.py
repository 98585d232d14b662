"""Runs independent simulations here, in several processes, or on a Dask cluster."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from pathlib import Path
from typing import Any, TypeVar

from opbase.core.errors import OpbaseError
from opbase.core.garbage import collection_rare
from opbase.frontends.plugins import (
    MODULE_PREFIX,
    allow_scripts,
    allowed_scripts,
    load_plugins,
    loaded_plugins,
)
from opbase.frontends.workload import Workload
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import register_kernel, users_operators

Item = TypeVar("Item")
Result = TypeVar("Result")
# Told what is being done, how many steps are finished, and how many there are.
Progress = Callable[[str, int, int], None]

MAX_JOBS = 256
_CONNECT_SECONDS = 10
# A Dask worker has threads. They share the registry and the caches, and gain nothing under the GIL.
_ONE_AT_A_TIME = threading.Lock()


def quiet(task: str, done: int, total: int) -> None:
    """The Progress that shows nothing."""


@dataclass(frozen=True)
class Workers:
    # Calls a function with the position of each item and the item, unless the work stays here.
    spread: Callable[[Callable[..., Any], Sequence[Any]], Iterator[Any]] | None = None

    def each(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        """Each item's position and result, as soon as it is ready."""
        if self.spread is None:
            return enumerate(map(function, items))
        code = loaded_plugins(), allowed_scripts(), _own_operators()
        return self.spread(partial(_work, *code, function), items)


def portable(workload: Workload) -> Workload:
    """Finds its files from any working folder, since a worker has its own."""
    path = workload.document.path.absolute()
    return replace(workload, document=replace(workload.document, path=path))


@contextmanager
def workers(jobs: int = 1, scheduler: str | None = None) -> Iterator[Workers]:
    """`jobs` processes, or one for each CPU if -1. `scheduler` is a Dask scheduler's address."""
    if jobs != -1 and not 1 <= jobs <= MAX_JOBS:
        raise OpbaseError(f"jobs is {jobs}; give 1 to {MAX_JOBS}, or -1 for one on each CPU")
    if scheduler is not None:
        with _dask_client(scheduler) as client:
            yield Workers(partial(_on_cluster, client))
    elif jobs == 1:
        with collection_rare:
            yield Workers()
    else:
        from joblib import Parallel, delayed

        # One item to a batch, so that an interruption holds back no finished result.
        with Parallel(jobs, return_as="generator_unordered", batch_size=1) as pool:
            yield Workers(
                lambda task, items: pool(delayed(task)(*pair) for pair in enumerate(items))
            )


def _on_cluster(client: Any, task: Callable[..., Any], items: Sequence[Any]) -> Iterator[Any]:
    """Not through joblib, which keeps the work here if the cluster has a single thread."""
    from distributed import as_completed

    # Dask would look inside an item, and take a tuple for a task of its own.
    calls = [partial(task, *pair) for pair in enumerate(items)]
    futures = client.map(call, calls, pure=False)
    return (result for _, result in as_completed(futures, with_results=True))  # type: ignore[no-untyped-call]


def _dask_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise OpbaseError("a scheduler needs Dask; run: pip install 'dask[distributed]'") from None
    try:
        return Client(address, timeout=_CONNECT_SECONDS)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise OpbaseError(
            f"no Dask scheduler answers at {address!r} ({error}); give the address that "
            "`dask scheduler` prints, such as tcp://127.0.0.1:8786"
        ) from None


def _own_operators() -> dict[str, type[Operator]]:
    """Those that the calling program registered. They travel to the workers with the work."""
    return {
        n: o for n, o in users_operators().items() if not o.__module__.startswith(MODULE_PREFIX)
    }


def _work(
    plugins: list[Path],
    scripts: list[Path],
    operators: dict[str, type[Operator]],
    function: Callable[[Item], Result],
    position: int,
    item: Item,
) -> tuple[int, Result]:
    with _ONE_AT_A_TIME, collection_rare:
        load_plugins(plugins)
        allow_scripts(scripts)
        for name, operator in operators.items():
            if users_operators().get(name) is not operator:
                register_kernel(name)(operator)
        return position, function(item)
