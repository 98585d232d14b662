"""List scheduling: picks an order and a lane for each launch, by rough costs."""

from __future__ import annotations

from bisect import insort
from collections.abc import Sequence
from typing import NamedTuple

from opbase.graph.scheduling.dependencies import Dependencies, is_barrier
from opbase.graph.scheduling.estimates import RESOURCES, Estimate, estimate_of
from opbase.graph.scheduling.schedule import Schedule, ScheduledLaunch
from opbase.runtime.launch.launch import Launch
from opbase.runtime.launch.steering import steering_of
from opbase.runtime.memory.tensor import Tensor

MOST_LANES = 8
# Only the oldest few ready launches compete, so that few results are alive ahead of their turn.
_WINDOW = 6
_NO_TIME = Estimate(0.0, ())
_SLACK_US = 1e-6


class HostCosts(NamedTuple):
    launch_us: float = 0.0
    event_us: float = 0.0
    alloc_us: float = 0.0

    def allocating_us(self, outputs: Sequence[Tensor]) -> float:
        return self.alloc_us * sum([tensor.buffer.block is None for tensor in outputs])


class Proposal(NamedTuple):
    schedule: Schedule
    estimate_us: float


def one_lane(launches: Sequence[Launch], host: HostCosts) -> Proposal:
    end = issued = 0.0
    for launch, cost in zip(launches, _costs(launches), strict=True):
        issued += host.launch_us + host.allocating_us(launch.outputs)
        end = max(end, issued) + cost.duration_us
    return Proposal(Schedule.in_order(len(launches)), end)


def spread(launches: Sequence[Launch], after: Dependencies, host: HostCosts) -> Proposal:
    """Again and again, issues the ready launch that can start first."""
    followers: list[list[int]] = [[] for _ in launches]
    for number, earlier in enumerate(after):
        for other in earlier:
            followers[other].append(number)
    missing = [len(earlier) for earlier in after]
    ready = [-number for number in reversed(range(len(launches))) if not missing[number]]
    partial = _PartialSchedule(launches, after, host)
    while ready:
        position, start = -1, partial.start_of(-ready[-1])
        for other in range(-2, -min(_WINDOW, len(ready)) - 1, -1):
            if start <= partial.host_us:
                break
            if (sooner := partial.start_of(-ready[other])) < start - _SLACK_US:
                position, start = other, sooner
        number = -ready.pop(position)
        end = partial.place(number, start)
        for follower in followers[number]:
            partial.ready_us[follower] = max(partial.ready_us[follower], end)
            missing[follower] -= 1
            if not missing[follower]:
                insort(ready, -follower)
    return Proposal(Schedule(partial.steps), max(partial.lane_free_us))


def _costs(launches: Sequence[Launch]) -> list[Estimate]:
    return [
        _NO_TIME if is_barrier(launch) else estimate_of(launch.compiled, steering.data())
        for launch, steering in zip(launches, steering_of(launches), strict=True)
    ]


class _PartialSchedule:
    """The schedule so far, with when the host, each lane and each resource come free."""

    def __init__(self, launches: Sequence[Launch], after: Dependencies, host: HostCosts) -> None:
        self._after, self._host, self._costs = after, host, _costs(launches)
        self._launches = launches
        self.steps: list[ScheduledLaunch] = []
        self.host_us = host.launch_us
        self.ready_us = [0.0] * len(launches)
        self.lane_free_us = [0.0]
        self._resource_free_us = [0.0 for _ in RESOURCES]
        self._position = [0] * len(launches)
        # For each lane, what its last step follows.
        self._lane_follows = [[-1] * MOST_LANES]

    def start_of(self, launch: int) -> float:
        duration, busy = self._costs[launch]
        start = max(self.ready_us[launch], self.host_us)
        for resource, time in busy:
            start = max(start, self._resource_free_us[resource] + time - duration)
        return start

    def place(self, launch: int, start: float) -> float:
        """Returns when the launch ends."""
        duration, busy = self._costs[launch]
        earlier = sorted([self._position[other] for other in self._after[launch]], reverse=True)
        lane = self._lane_for(start, earlier) if duration else 0
        follows, waits = self._lane_follows[lane].copy(), []
        for position in earlier:
            step = self.steps[position]
            if follows[step.lane] < position:
                waits.append(step.launch)
                follows = [*map(max, follows, step.follows)]
        follows[lane] = self._position[launch] = len(self.steps)
        self._lane_follows[lane] = follows
        self.steps.append(ScheduledLaunch(launch, lane, tuple(waits), follows))
        self.host_us += 2 * len(waits) * self._host.event_us
        self.host_us += self._host.allocating_us(self._launches[launch].outputs)
        begin = max(self.ready_us[launch], self.host_us, self.lane_free_us[lane])
        for resource, time in busy:
            self._resource_free_us[resource] = max(self._resource_free_us[resource], begin) + time
        self.host_us += self._host.launch_us
        end = self.lane_free_us[lane] = max(start, begin) + duration
        return end

    def _lane_for(self, start: float, earlier: list[int]) -> int:
        """A lane that is free in time, if possible one that saves an event."""
        free = self.lane_free_us
        in_time = start + 2 * self._host.event_us + _SLACK_US
        for lane in (*[self.steps[position].lane for position in earlier], *range(len(free))):
            if free[lane] <= in_time:
                return lane
        if len(free) == MOST_LANES:
            return free.index(min(free))
        free.append(0.0)
        self._lane_follows.append([-1] * MOST_LANES)
        self.host_us += 2 * self._host.event_us
        return len(free) - 1
