"""Requests on SimPy: clients, a router, and pools of instances that step."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count
from math import ceil
from typing import Any, NamedTuple, Self

import numpy as np
import simpy

from opbase.core.dtypes import Array
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.serving.instance import Instance
from opbase.frontends.serving.load import Load
from opbase.frontends.serving.passes import send_us
from opbase.frontends.serving.scheduler import Request, Scheduler
from opbase.frontends.serving.service import Latencies, Service
from opbase.frontends.serving.step import US_PER_SECOND, Duration

Process = Generator[simpy.Event, Any, None]
_MIB = 1 << 20


class Pool(NamedTuple):
    instance: Instance
    plan: Deployment  # the instance's, with the number of replicas


@dataclass(eq=False)
class _Lane:
    """Schedulers that step together, each step as long as the slowest one's."""

    env: simpy.Environment
    instance: Instance
    schedulers: list[Scheduler]
    stages: list[simpy.Resource]
    port: simpy.Resource  # for sending caches to another pool
    leave: Callable[[Request, "_Lane"], None]

    def __post_init__(self) -> None:
        self._arrival = self.env.event()
        self.times_us, self.tokens = [0.0], [0.0]  # how many have come out by then
        self.env.process(self._serve())

    def submit(self, request: Request, scheduler: Scheduler) -> None:
        scheduler.submit(request)
        if not self._arrival.triggered:
            self._arrival.succeed()

    def _serve(self) -> Process:
        env, costs = self.env, self.instance.costs
        while True:
            if self._arrival.triggered:
                self._arrival = env.event()
            planned = {each: steps for each in self.schedulers if (steps := each.plan())}
            if not planned:
                yield self._arrival
                continue
            steps, began_us = min(planned.values()), env.now
            durations = [costs.duration(each.step(steps)) for each in planned]
            slowest = max(durations, key=lambda duration: duration.latency_us)
            if len(self.stages) > 1:
                left_first = env.event()
                passing = env.process(self._through_stages(slowest, left_first))
                yield passing if any(each.gives_tokens for each in planned) else left_first
            elif steps == 1:
                yield env.timeout(slowest.latency_us)
            else:
                # A request that arrives ends the stretch with the step that is under way.
                step_us = slowest.latency_us
                yield env.timeout(steps * step_us) | self._arrival
                if self._arrival.triggered:
                    steps = min(int((env.now - began_us) // step_us) + 1, steps)
                    yield env.timeout(max(began_us + steps * step_us - env.now, 0))
            self._finish(planned, steps, began_us)

    def _through_stages(self, duration: Duration, left_first: simpy.Event) -> Process:
        for stage, time_us in zip(self.stages, duration.stages_us, strict=True):
            with stage.request() as turn:
                yield turn
                yield self.env.timeout(time_us)
            if stage is self.stages[0]:
                left_first.succeed()
        yield self.env.timeout(duration.host_us)

    def _finish(self, planned: dict[Scheduler, int], steps: int, began_us: float) -> None:
        results = [each.advance(steps, self.env.now) for each in planned]
        self.times_us += [began_us, self.env.now]
        self.tokens += [self.tokens[-1], self.tokens[-1] + sum(tokens for tokens, _ in results)]
        for _, leaving in results:
            for request in leaving:
                self.leave(request, self)


class _Run:
    """Some of a load's requests, at servers that start empty. Others may keep them busy."""

    def __init__(self, load: Load, numbers: range, pool: Pool, prefill_pool: Pool | None) -> None:
        self._env, self._load, self._numbers = simpy.Environment(), load, numbers
        self._pool, self._prefill_pool = pool, prefill_pool
        self.decoders = self._open(pool, True)
        self._prefillers = self._open(prefill_pool, False) if prefill_pool else self.decoders
        self.schedulers = self.decoders | self._prefillers
        self.measured: list[Request] = []
        self._unfinished: set[Request] = set()
        self._sent, self._keeps_sending = count(), False
        self._send_us = cache(self._time_send)

    def at_arrivals(self, arrivals_us: Array) -> Self:
        def arrive() -> Process:
            for time_us in arrivals_us.tolist():
                if time_us > self._env.now:
                    yield self._env.timeout(time_us - self._env.now)
                self._route(self._next_request(), self._prefillers)

        self._env.process(arrive())
        self._env.run()
        return self

    def at_once(self) -> Self:
        """The first request wakes the engine, whose first step is then under way for the others."""
        self._route(self._next_request(), self._prefillers)
        for _ in self._numbers[1:]:
            self._env.process(self._send(self._next_request()))
        self._env.run()
        return self

    def in_steady_state(self, clients: int) -> Self:
        """Answers differ in length in practice, so each client starts at a random point of one.

        Those requests and one more of each client are not measured, nor are those that keep the
        load up until the last measured one ends.
        """
        load, rng = self._load, np.random.default_rng(self._load.seed)
        self._sent, self._keeps_sending = count(self._numbers.start - clients), True
        for number in rng.integers(len(load), size=clients):
            prompt, decode = int(load.prompts[number]), int(load.decodes[number])
            done = int(rng.integers(decode + 1))
            if done < decode:
                midway = Request(0, prompt + done, decode - done, prompt + done, first_us=0)
                self._route(midway, self.decoders)
            else:
                self._route(Request(0, prompt, decode + 1), self._prefillers)
        self._env.run()
        return self

    @property
    def window_us(self) -> list[float]:
        """From the first measured request's arrival to the last one's end."""
        return [self.measured[0].arrival_us, max(each.end_us for each in self.measured)]

    @property
    def tokens_per_second(self) -> float:
        """Of all requests, measured or not."""
        window, lanes = self.window_us, dict.fromkeys(self.schedulers.values())
        tokens = sum(np.ptp(np.interp(window, lane.times_us, lane.tokens)) for lane in lanes)
        return float(tokens * US_PER_SECOND / np.ptp(window))

    def _open(self, pool: Pool, decodes: bool) -> dict[Scheduler, _Lane]:
        """In the order that an idle pool is filled in: instances first, and lanes last."""
        instance, parallel, env = pool.instance, pool.plan.parallel, self._env
        limits, lanes = instance.limits._replace(decodes=decodes), []
        chips = [
            ([simpy.Resource(env) for _ in range(parallel.pp)], simpy.Resource(env))
            for _ in range(parallel.instances)
        ]
        for stages, port in chips * instance.lanes:
            schedulers = [Scheduler(limits) for _ in range(parallel.lockstep)]
            lanes.append(_Lane(env, instance, schedulers, stages, port, self._leave))
        return {scheduler: lane for lane in lanes for scheduler in lane.schedulers}

    def _next_request(self) -> Request:
        load, number = self._load, next(self._sent)
        prompt, decode = (int(each[number % len(load)]) for each in (load.prompts, load.decodes))
        prefix = load.cached(prompt, self._pool.plan.framework.page)
        request = Request(self._env.now, prompt, decode + 1, prefix, prefix)
        if number in self._numbers:
            self.measured.append(request)
            self._unfinished.add(request)
        return request

    def _send(self, request: Request) -> Process:
        """The engine does not wait for a client, so it has planned its next step by then."""
        yield self._env.timeout(0)
        self._route(request, self._prefillers)

    def _route(self, request: Request, schedulers: dict[Scheduler, _Lane]) -> None:
        scheduler = min(schedulers, key=lambda each: each.requests)
        schedulers[scheduler].submit(request, scheduler)

    def _leave(self, request: Request, lane: _Lane) -> None:
        if request.remaining > 0:
            self._env.process(self._hand_over(request, lane))
            return
        request.end_us = self._env.now
        self._unfinished.discard(request)
        if self._keeps_sending and (self._unfinished or len(self.measured) < len(self._numbers)):
            self._env.process(self._send(self._next_request()))

    def _hand_over(self, request: Request, lane: _Lane) -> Process:
        """The chips send their shares of the cache side by side, and the largest share decides."""
        size = max(
            each.limits.size_of(request.prompt) for each in (lane.instance, self._pool.instance)
        )
        with lane.port.request() as turn:
            yield turn
            yield self._env.timeout(self._send_us(ceil(size / _MIB) * _MIB))
        self._route(request, self.decoders)

    def _time_send(self, size: int) -> float:
        """Between the first prefill chip and the last decode chip, the pools being side by side."""
        assert self._prefill_pool is not None
        chips = self._prefill_pool.plan.parallel.chips + self._pool.plan.parallel.chips
        return send_us(self._pool.plan.chip, size, 0, chips - 1)


def simulate(load: Load, pool: Pool, prefill_pool: Pool | None = None) -> Service:
    """With a `prefill_pool`, the other pool only decodes."""
    runs = [*_runs(load, pool, prefill_pool)]
    times = [(each.arrival_us, each.first_us, each.end_us) for run in runs for each in run.measured]
    arrivals, firsts, ends = np.array(times).T
    decodes = load.decodes > 0
    peak_bytes = max(each.peak_bytes for run in runs for each in run.decoders)
    return Service(
        plan=pool.plan,
        prefill_plan=prefill_pool and prefill_pool.plan,
        load=load,
        ttft=Latencies(firsts - arrivals),
        tpot=Latencies((ends - firsts)[decodes] / load.decodes[decodes]),
        latency=Latencies(ends - arrivals),
        seconds=float(sum(np.ptp(run.window_us) for run in runs)) / US_PER_SECOND,
        tokens_per_second=runs[-1].tokens_per_second,
        memory=pool.instance.memory,
        peak_cache=peak_bytes / pool.instance.limits.cache_bytes,
        preemptions=sum(each.preemptions for run in runs for each in run.schedulers),
        overload=None if pool.instance.costs.every_step else _overload(load, pool, prefill_pool),
    )


def _runs(load: Load, pool: Pool, prefill_pool: Pool | None) -> Iterator[_Run]:
    """Clients all send their first request at once, as those of `vllm bench serve` do."""
    numbers, clients = range(len(load)), load.concurrency
    if clients is None:
        assert load.arrivals_us is not None
        yield _Run(load, numbers, pool, prefill_pool).at_arrivals(load.arrivals_us)
        return
    yield _Run(load, numbers[:clients], pool, prefill_pool).at_once()
    if later := numbers[clients:]:
        yield _Run(load, later, pool, prefill_pool).in_steady_state(clients)


def _overload(load: Load, pool: Pool, prefill_pool: Pool | None) -> str | None:
    """Why the pools cannot keep up with the load's rate, if they cannot."""
    if load.arrivals_us is None or len(load) < 2 or not load.arrivals_us[-1]:
        return None
    rate = load.rate or (len(load) - 1) * US_PER_SECOND / load.arrivals_us[-1]
    replicas = pool.plan.parallel.instances
    if prefill_pool is None:
        pace = pool.instance.best_pace(rate / replicas)
        most = pace.requests_per_second * replicas
        cause = pool.instance.limit(pace) if rate > most else ""
    else:
        prefill_us = prefill_pool.instance.pace().prefill_us
        costs = {
            "the prefill pool is full": prefill_us / prefill_pool.plan.parallel.instances,
            "the decode pool is full": pool.instance.pace().decode_us / replicas,
        }
        cause = max(costs, key=costs.__getitem__)
        most = US_PER_SECOND / costs[cause]
    if rate <= most:
        return None
    return (
        f"{rate:.3g} requests a second are more than the {most:.3g} that these chips can keep up "
        f"with, so latencies grow with the number of requests: {cause}"
    )
