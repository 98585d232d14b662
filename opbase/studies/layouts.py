"""The fewest chips that serve a load within limits on its latency."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby, product
from math import ceil, inf
from typing import Any, NamedTuple

import numpy as np

from hwmodel.spec.units import TIME, format_size, format_time
from opbase.core.errors import OpbaseError
from opbase.frontends.huggingface.deployment import Deployment, counted
from opbase.frontends.serving.estimate import prefill_us
from opbase.frontends.serving.instance import Instance
from opbase.frontends.serving.load import Load
from opbase.frontends.serving.memory import resident_memory
from opbase.frontends.serving.service import Service
from opbase.frontends.serving.simulation import Pool, simulate
from opbase.frontends.serving.step import Step
from opbase.studies.workers import Progress, quiet, workers

DEFAULT_MAX_CHIPS, _MOST_CHIPS = 256, 1024
_POWERS = [1 << n for n in range(11)]


class Targets(NamedTuple):
    """For the 99th percentiles."""

    ttft_us: float = inf
    tpot_us: float = inf

    @classmethod
    def parsed(cls, ttft: str | None, tpot: str | None) -> "Targets":
        """From times with units, such as `2s` and `50ms`."""
        try:
            times_us = [inf if each is None else TIME.parse(each) for each in (ttft, tpot)]
        except ValueError as error:
            raise OpbaseError(f"a limit on latency: {error}") from None
        if min(times_us) <= 0:
            raise OpbaseError("a limit on latency must be above 0")
        return cls(*times_us)

    def misses(self, ttft_us: float, tpot_us: float) -> str:
        """Empty if both are met."""
        figures = zip(("to the first token", "a token"), (ttft_us, tpot_us), self, strict=True)
        return " and ".join(f"{format_time(us)} {name}" for name, us, most in figures if us > most)


class Attempt(NamedTuple):
    """What came of one way to split the model."""

    plan: Deployment
    services: list[Service]  # with each number of replicas that was simulated
    best: Service | None = None  # with the fewest that meet the targets
    failure: str = ""
    excess: float = inf  # of a failure: the worse latency over its target, if it ran


@dataclass
class Search:
    targets: Targets
    attempts: list[Attempt]

    @property
    def layouts(self) -> list[Service]:
        """Fewest chips first, and then the most room under the targets."""
        found = [each.best for each in self.attempts if each.best]
        return sorted(found, key=lambda s: (s.chips, _excess(self.targets, s.ttft.p99, s.tpot.p99)))

    @property
    def limit(self) -> str | None:
        """Why no layout meets the targets, from the one that comes nearest."""
        if self.layouts:
            return None
        nearest = min(reversed(self.attempts), key=lambda each: each.excess)
        return (
            f"no layout meets the limits; the nearest is {nearest.plan.parallel}: {nearest.failure}"
        )

    def to_json(self) -> dict[str, Any]:
        layouts = [each.to_json() for each in self.layouts]
        failed = [each for each in self.attempts if not each.best]
        return {
            **(layouts[0] if layouts else self.attempts[0].plan.to_json() | {"chips": None}),
            "limits_us": {k[:4]: us for k, us in self.targets._asdict().items() if us < inf},
            "layouts": layouts,
            "rejected": [{**vars(e.plan.parallel), "reason": e.failure} for e in failed],
            "limit": self.limit,
        }


def search_layouts(
    plan: Deployment,
    load: Load,
    targets: Targets,
    fixed: Mapping[str, int | None] | None = None,
    *,
    max_chips: int | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    progress: Progress = quiet,
) -> Search:
    """`fixed` has any of tp, dp, pp and ep that are not to be searched.

    Splits within a server come first. Larger ones follow only until one works, or while experts
    spread over more chips may still save some.
    """
    most = counted("max_chips", max_chips, 1, _MOST_CHIPS, DEFAULT_MAX_CHIPS)
    given = {key: size for key, size in (fixed or {}).items() if size is not None}
    server = plan.chip.cluster.server.chips if plan.chip.cluster else 1
    splits = sorted(_splits(plan, given, server, most), key=lambda each: each.parallel.ranks)
    if not splits:
        split = plan.split(**given).parallel  # which raises if the model cannot be split so
        raise OpbaseError(f"{split} takes {split.chips} chips, and the most to search is {most}")
    search = Search(targets, [])
    with workers(jobs, scheduler) as pool:
        for size, alike in groupby(splits, lambda each: max(each.parallel.ranks, server)):
            batch, found = [*alike], search.layouts
            if found:
                batch = [e for e in batch if e.parallel.lockstep > 1 and size <= found[0].chips]
            attempt = partial(_attempt, load=load, targets=targets, most=most, fixed="dp" in given)
            done = {}
            for position, result in pool.each(attempt, batch):
                done[position] = result
                progress(f"layouts of up to {min(size, most)} chips", len(done), len(batch))
            search.attempts += [done[position] for position in sorted(done)]
    return search


def _splits(
    plan: Deployment, given: dict[str, int], server: int, most: int
) -> Iterator[Deployment]:
    """Layers are split within a server or two, and pipelines join servers. As in vLLM, experts are
    either split like dense layers, or dealt out over all chips of a stage."""
    widths = [
        n for n in plan.model.rank_counts if n <= 2 * server and not (server % n and n % server)
    ]
    widest = max(n for n in widths if n <= server)
    for tp, pp, ep in product(
        [given["tp"]] if "tp" in given else widths,
        [given["pp"]] if "pp" in given else _POWERS[:5],
        [given["ep"]] if "ep" in given else sorted({*_POWERS, *widths}),
    ):
        is_deep = pp > 1 and "pp" not in given
        if (1 < ep < tp and "ep" not in given) or (
            is_deep and (ep > tp or tp != given.get("tp", widest))
        ):
            continue
        with suppress(OpbaseError):  # the model cannot be split so
            split = plan.split(tp=tp, pp=pp, ep=ep, dp=given.get("dp"))
            if split.parallel.chips <= most:
                yield split


def _attempt(plan: Deployment, load: Load, targets: Targets, most: int, fixed: bool) -> Attempt:
    need, usable = (
        resident_memory(plan, 1, load.longest.tokens),
        plan.framework.usable_bytes(plan.chip),
    )
    if need.total > usable:
        sizes = f"{format_size(need.total)} of memory on each chip, which has {format_size(usable)}"
        return Attempt(plan, [], failure=f"the weights and one request need {sizes}")
    try:
        instance = Instance(plan, load)
        return _alone(instance, load, targets) or _replicated(instance, load, targets, most, fixed)
    except OpbaseError as error:
        return Attempt(plan, [], failure=str(error))


def _alone(instance: Instance, load: Load, targets: Targets) -> Attempt | None:
    """The failure, if a request misses the targets even with the chips to itself."""
    prompt = int(np.percentile(load.prompts, 99, method="lower"))
    chunks, decode = instance.chunks(prompt), Step((), np.full(1, np.median(load.prompts)))
    ttft_us = prefill_us(instance.costs, 1, chunks, prompt)
    tpot_us = instance.costs.duration(decode).latency_us / instance.limits.gain * load.decodes.any()
    if not (misses := targets.misses(ttft_us, tpot_us)):
        return None
    mostly = instance.mostly(Step(chunks[-1:]) if ttft_us > targets.ttft_us else decode)
    failure = f"even one request alone takes {misses}, {mostly}"
    return Attempt(instance.plan, [], None, failure, _excess(targets, ttft_us, tpot_us))


def _replicated(
    instance: Instance, load: Load, targets: Targets, most: int, fixed: bool
) -> Attempt:
    """Gallops up from the fewest replicas that could keep up, and then bisects."""
    parallel, services = instance.plan.parallel, []

    @cache
    def served(replicas: int) -> Service:
        plan = replace(instance.plan, parallel=replace(parallel, dp=replicas * parallel.lockstep))
        services.append(simulate(load, Pool(instance, plan)))
        return services[-1]

    def meets(replicas: int) -> bool:
        return not targets.misses(served(replicas).ttft.p99, served(replicas).tpot.p99)

    top = parallel.instances if fixed else most // parallel.ranks
    least = top if fixed else 1
    if load.rate is not None:
        # A short run can pass on too few chips, since its queues have no time to grow.
        pace = instance.best_pace(load.rate / least, targets.tpot_us)
        least = max(ceil(load.rate / pace.requests_per_second), least)
        if least > top:
            failure = f"{top * parallel.ranks} chips cannot keep up; {instance.limit(pace)}"
            return Attempt(instance.plan, [], None, failure, least / top)
    failing, passing, stride = least - 1, least, 1
    while not meets(passing):
        if passing == top:
            ttft_us, tpot_us = served(top).ttft.p99, served(top).tpot.p99
            failure = f"on {top * parallel.ranks} chips it takes {targets.misses(ttft_us, tpot_us)}"
            failure += f"; {instance.limit(instance.best_pace(inf, targets.tpot_us))}"
            return Attempt(
                instance.plan, services, None, failure, _excess(targets, ttft_us, tpot_us)
            )
        failing, passing, stride = passing, min(passing + stride, top), stride * 2
    while passing - failing > 1:
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if meets(middle) else (middle, passing)
    return Attempt(instance.plan, services, served(passing))


def _excess(targets: Targets, ttft_us: float, tpot_us: float) -> float:
    return max(ttft_us / targets.ttft_us, tpot_us / targets.tpot_us)
