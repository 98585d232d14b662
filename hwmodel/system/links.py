"""Links whose bandwidth is shared fairly, moment by moment, among the flows that use them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import simpy

_EPSILON = 1e-9


@dataclass(eq=False, frozen=True)
class Link:
    name: str
    bandwidth: float  # bytes a microsecond


Usage = Sequence[tuple[Link, float]]


class Flow(simpy.Event):
    """Work that takes `remaining` microseconds at full speed, when it uses `usage` of each link.

    It is the event of its own end.
    """

    def __init__(self, env: simpy.Environment, duration: float, usage: Usage, limit: float) -> None:
        super().__init__(env)
        self.remaining, self.usage, self.limit = duration, usage, limit
        self.speed = 0.0


class Network:
    """All the links on one clock, and the flows on them."""

    def __init__(self, env: simpy.Environment) -> None:
        self.env = env
        self._flows: list[Flow] = []
        self._queues: dict[Link, Flow] = {}
        self._settled = 0.0
        self._timer: simpy.Event | None = None

    @property
    def is_idle(self) -> bool:
        return not self._flows

    def start(self, duration: float, usage: Usage, limit: float = 1.0) -> Flow:
        """Each share in `usage` is at most 1. The flow never runs faster than `limit`."""
        flow = Flow(self.env, duration, usage, limit)
        self._settle()
        self._flows.append(flow)
        self._share()
        return flow

    def transfer(self, size: float, links: Sequence[Link], cap: float = float("inf")) -> Flow:
        """Moves bytes over several links at once, at `cap` bytes a microsecond or less."""
        rate = min(cap, *(link.bandwidth for link in links))
        return self.start(size / rate, [(link, rate / link.bandwidth) for link in links])

    def squeeze_in(self, link: Link, busy_us: float) -> float:
        """How long work that needs all of a link for `busy_us` takes beside the flows on it.

        Such work queues up in one flow, so it slows the others for as long as there is any.
        """
        queue = self._queues.get(link)
        if not any(on is link for flow in self._flows if flow is not queue for on, _ in flow.usage):
            return busy_us
        if queue is None or queue.triggered:
            queue = self._queues[link] = self.start(busy_us, [(link, 1.0)])
        else:
            self._settle()
            queue.remaining += busy_us
            self._share()
        return busy_us / queue.speed

    def set_limit(self, flow: Flow, limit: float) -> None:
        if flow.triggered:
            return
        self._settle()
        flow.limit = limit
        self._share()

    def _settle(self) -> None:
        now = self.env.now
        elapsed, self._settled = now - self._settled, now
        for flow in self._flows:
            flow.remaining -= flow.speed * elapsed

    def _share(self) -> None:
        flows = self._flows
        if not flows:
            return
        if len(flows) == 1:
            first = flows[0]
            first.speed = first.limit
        else:
            _fill(flows)
            first = min(flows, key=lambda flow: flow.remaining / flow.speed)
        self._timer = self.env.timeout(max(first.remaining / first.speed, 0.0), first)
        self._timer.callbacks.append(self._finish)

    def _finish(self, timer: simpy.Event) -> None:
        # A timer is stale if the speeds changed after it was set.
        if timer is self._timer and isinstance(flow := timer.value, Flow):
            self._settle()
            self._flows.remove(flow)
            flow.succeed()
            self._share()


def _fill(flows: list[Flow]) -> None:
    """Max-min fairness: on a full link no flow gets more than another that wants more."""
    spare: dict[Link, float] = {link: 1.0 for flow in flows for link, _ in flow.usage}
    while flows:
        wanted: dict[Link, list[float]] = {link: [] for link in spare}
        for flow in flows:
            for link, share in flow.usage:
                wanted[link].append(share * flow.limit)
        levels = {link: _fair_share(shares, spare[link]) for link, shares in wanted.items()}
        for flow in flows:
            allowed = [levels[link] / share for link, share in flow.usage if share]
            flow.speed = max(min([flow.limit, *allowed]), _EPSILON)
        # The flows that are held back most keep their speed; the others share what those leave.
        least = min(flow.speed / flow.limit for flow in flows) * (1 + _EPSILON)
        for flow in flows:
            if flow.speed / flow.limit <= least:
                for link, share in flow.usage:
                    spare[link] -= share * flow.speed
        flows = [flow for flow in flows if flow.speed / flow.limit > least]


def _fair_share(wanted: list[float], spare: float) -> float:
    """The most that any one user gets, when those who want less get what they want."""
    for served, share in enumerate(sorted(wanted)):
        if share * (len(wanted) - served) > spare:
            return spare / (len(wanted) - served)
        spare -= share
    return float("inf")
