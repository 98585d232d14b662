"""Searches the block sizes and `num_stages` of the Triton kernels that a script launches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from triton.compiler.errors import CompilationError

from opbase.core.errors import OpbaseError, unknown
from opbase.core.layout import ceil_div
from opbase.frontends.triton import backend
from opbase.frontends.triton.calls import Call
from opbase.frontends.triton.trials import Trials
from opbase.runtime.operators.tolerance import outliers
from opbase.studies.grid import Axes, Point, check_size, points
from opbase.studies.tuning.search import TOLERANCE, Outcome, Search, Trial, search
from opbase.tile.checks.overlap import cover_the_same
from opbase.tile.ir.footprints import Boxes

_MOST_LAUNCHES = 8
_MOST_HALVINGS, _MOST_DOUBLINGS = 3, 5
# Another block size adds in another order. In units of the last place, by the element's bytes.
_REORDERING_ULPS = {4: 256, 2: 8, 1: 1}


class KernelTuning(NamedTuple):
    call: Call
    launches: int
    default: Point
    default_us: float
    search: Search
    chosen: Trial | None  # None where nothing beats the default
    grid: tuple[int, ...] | None  # if the chosen sizes need another than the script's tuple
    verified: bool | None  # None without values

    @property
    def tuned_us(self) -> float:
        return self.chosen.time_us if self.chosen else self.default_us

    @property
    def config(self) -> str:
        settings = dict(self.chosen.point if self.chosen else self.default)
        stages = settings.pop("num_stages")
        return f"triton.Config({settings}, num_stages={stages})"


@dataclass
class _Launches:
    """The distinct launches that take longest, each with its tensors as it found them."""

    counts: Counter[Hashable] = field(default_factory=Counter)
    kept: dict[Hashable, tuple[float, Trials]] = field(default_factory=dict)

    def note(self, call: Call) -> None:
        shapes = tuple(tensor.layout for tensor in call.operands.tensors)
        key = (call.binding.module, call.sizes, call.operator.arguments, shapes)
        self.counts[key] += 1
        if self.counts[key] == 1:
            trials = Trials(call)
            trials.contents  # noqa: B018
            self.kept[key] = trials.time_us(call), trials
            if len(self.kept) > 2 * _MOST_LAUNCHES:
                del self.kept[min(self.kept, key=lambda each: self.kept[each][0])]

    def longest(self) -> Iterator[tuple[Trials, int]]:
        order = sorted(self.kept, key=lambda key: -self.kept[key][0] * self.counts[key])
        return ((self.kept[key][1], self.counts[key]) for key in order[:_MOST_LAUNCHES])


def tune_launches(
    run: Callable[[], object],
    vary: Axes | None = None,
    keep: Collection[str] = (),
    budget: float | None = None,
) -> list[KernelTuning]:
    """Calls `run` on the current device, and tunes the launches that it makes, longest first."""
    launches = _Launches()
    backend.observers.append(launches.note)
    try:
        run()
    finally:
        backend.observers.remove(launches.note)
    subjects = [(_Subject(trials), count) for trials, count in launches.longest()]
    if not subjects:
        raise OpbaseError("the script launched no Triton kernel, so there is nothing to tune")
    names = {name for subject, _ in subjects for name in subject.constants}
    for name in {*(vary or {}), *keep} - names:
        raise OpbaseError(unknown("constant", name, sorted(names)))
    return [subject.tune(count, vary or {}, keep, budget) for subject, count in subjects]


class _Subject:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._call = trials, trials.call
        named, parameters = self._call.arguments, self._call.function.params
        self.constants = {p.name: named[p.name] for p in parameters if p.is_constexpr}
        self.constants["num_stages"] = self._call.tiling.get("buffers", 2)

    def tune(
        self, launches: int, vary: Axes, keep: Collection[str], budget: float | None
    ) -> KernelTuning:
        axes: dict[str, Sequence[Any]] = {k: _around(v) for k, v in self._call.blocks.items()}
        axes |= {"num_stages": [2, 1]} | {k: v for k, v in vary.items() if k in self.constants}
        axes |= {name: [self.constants[name]] for name in keep if name in axes}
        check_size(len(points(axes)))
        found = search(axes, lambda each: [*map(self._simulate, each)], None, budget)
        default_us, chosen = self._trials.time_us(self._call), None
        for trial in [each for each in found.trials if each.time_us < default_us * (1 - TOLERANCE)]:
            if self._is_right(self._configured(trial.point)):
                chosen = trial
                break
            found.trials.remove(trial)
            found.infeasible += 1
        sizes = self._configured(chosen.point).sizes if chosen else self._call.sizes
        is_regridded = sizes != self._call.sizes and not callable(self._call.grid)
        return KernelTuning(
            self._call, launches, {name: self.constants[name] for name in axes}, default_us, found,
            chosen, sizes[: len(self._call.grid)] if is_regridded else None,
            self._call.device.values or None,
        )  # fmt: skip

    def _configured(self, point: Point) -> Call:
        """Where a size of a fixed grid is some argument in blocks, it follows the block."""
        call = self._call.configured({"multibuffer": None, **point})
        if callable(call.grid):
            return call
        return replace(call, grid=[self._regridded(size, point) for size in call.grid])

    def _regridded(self, size: int, point: Point) -> int:
        named, blocks = self._call.arguments, self._call.blocks
        lengths = [n for name, n in named.items() if type(n) is int and name not in blocks]
        for name, block in blocks.items():
            for length in lengths if size > 1 else ():
                if ceil_div(length, block) == size:
                    return ceil_div(length, point[name])
        return size

    def _simulate(self, point: Point) -> Outcome:
        try:
            call = self._configured(point)
            if not self._touches_the_same(call):
                return "it touches other bytes than the script's own launch"
            return self._trials.time_us(call)
        except (OpbaseError, CompilationError) as error:
            return str(error)

    def _touches_the_same(self, call: Call) -> bool:
        own, other = self._own_footprint, self._trials.footprint(call)
        return all(cover_the_same(own.get(key, ()), other.get(key, ())) for key in own | other)

    @cached_property
    def _own_footprint(self) -> dict[Any, list[Boxes]]:
        return self._trials.footprint(self._call)

    @cached_property
    def _own_results(self) -> list[Any]:
        return self._trials.results(self._call)

    def _is_right(self, call: Call) -> bool:
        try:
            self._trials.check(call)
            if not call.device.values:
                return _races(call) <= _races(self._call)
            pairs = zip(self._trials.results(call), self._own_results, strict=True)
        except OpbaseError:
            return False
        return not any(
            outliers(got, own, _REORDERING_ULPS.get(got.itemsize, 0)).size for got, own in pairs
        )


def _races(call: Call) -> set[int]:
    return {*(call.compiled.kernel.shared_writes or ())}


def _around(size: int) -> list[int]:
    """The script's own size comes first."""
    smaller = [size >> n for n in range(1, _MOST_HALVINGS + 1) if size % (1 << n) == 0]
    return [size, *[size << n for n in range(1, _MOST_DOUBLINGS + 1)], *smaller]
