"""The scheduler behind `launch_op`. It leaves one stream in order only for a rehearsed gain."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opbase.graph.dependencies import dependencies, is_barrier, is_chain
from opbase.graph.lanes import HostCosts, Proposal, one_lane, spread
from opbase.graph.liveness import find_dead
from opbase.graph.merging import Groups, merge_groups, merged
from opbase.graph.rehearsal import Outcome, rehearse
from opbase.graph.schedule import Schedule
from opbase.runtime.device import Device, InOrder
from opbase.runtime.launch import Launch
from opbase.runtime.stream import Stream

# A smaller estimated gain is not worth the rehearsals.
_LEAST_GAIN = 0.02
# Overlap may raise memory by this share of what one stream needs, or by this many bytes.
_SPARE_SHARE, _SPARE_BYTES = 0.25, 64 << 20


class Plan(NamedTuple):
    groups: Groups
    schedule: Schedule  # of the groups

    @classmethod
    def in_order(cls, count: int) -> Plan:
        return cls([[number] for number in range(count)], Schedule.in_order(count))


class Automatic(InOrder):
    """Reorders launches, spreads them over streams and merges them, where that is faster."""

    def __init__(self, streams: bool = True, merge: bool = True) -> None:
        self.streams, self.merge = streams, merge

    def schedule(self, device: Device, queue: deque[Launch]) -> None:
        plan = None
        if len(queue) > 1 and _is_predictable(device, queue):
            plan = self._faster_plan(device, queue)
        if plan is None:
            super().schedule(device, queue)
        else:
            _carry_out(device, queue, plan)

    def _faster_plan(self, device: Device, queue: deque[Launch]) -> Plan | None:
        host = HostCosts(device.chip.host.launch, device.chip.host.call)
        plans = promising_plans([*queue], host, self.streams, self.merge)
        if not plans:
            return None
        dead = find_dead(queue)
        launches = [*queue]
        baseline = rehearse(device, launches, Schedule.in_order(len(launches)), dead)
        for plan in plans:
            outcome = rehearse(device, merged(launches, plan.groups), plan.schedule, dead)
            if baseline is not None and outcome is not None and _beats(outcome, baseline):
                return plan
        return None


def promising_plans(
    launches: Sequence[Launch], host: HostCosts, streams: bool, merge: bool
) -> list[Plan]:
    """Those that rough costs expect to beat one stream in order, best first."""
    if not (streams or merge) or is_chain(launches):
        return []
    limit = one_lane(launches, host).estimate_us * (1 - _LEAST_GAIN)
    ranked = sorted(_proposals(launches, host, streams, merge), key=lambda p: p[1].estimate_us)
    return [Plan(groups, schedule) for groups, (schedule, time) in ranked if time < limit]


def within_memory(needed: int, in_order: int) -> bool:
    return needed <= in_order + max(in_order * _SPARE_SHARE, _SPARE_BYTES)


def _proposals(
    launches: Sequence[Launch], host: HostCosts, streams: bool, merge: bool
) -> Iterator[tuple[Groups, Proposal]]:
    after = dependencies(launches)
    groups = merge_groups(launches, after) if merge else []
    fewer = merged(launches, groups) if len(groups) < len(launches) else []
    if fewer:
        yield groups, one_lane(fewer, host)
        if streams:
            group_of = {launch: n for n, group in enumerate(groups) for launch in group}
            between = [{group_of[other] for n in group for other in after[n]} for group in groups]
            yield groups, spread(fewer, between, host)
    if streams:
        yield [[number] for number in range(len(launches))], spread(launches, after, host)


def _carry_out(device: Device, queue: deque[Launch], plan: Plan) -> None:
    source, count = queue[0].source, len(queue)
    pending = dict(enumerate(merged([*queue], plan.groups)))
    queue.clear()
    tasks = [(0, 0)] * count

    def submit(group: int, stream: Stream) -> None:
        # Letting go of a launch frees the buffers that it was the last to need.
        pending.pop(group).submit(stream)
        for launch in plan.groups[group]:
            tasks[launch] = (stream.number, stream.tick)

    try:
        plan.schedule.issue(device.default_stream, submit, source)
    finally:
        queue.extend(pending.values())
    reached: dict[int, int] = {}
    for stream, tick in tasks:
        reached[stream] = max(reached.get(stream, 0), tick)
        device.launched_before[stream, tick] = reached.copy()


def _is_predictable(device: Device, queue: deque[Launch]) -> bool:
    """A rehearsal is exact only if the chip is idle, and time depends on no data or other chip."""
    return device.machine not in device.machine.clock.busy_streams.values() and not any(
        is_barrier(launch) or launch.compiled.steering for launch in queue
    )


def _beats(outcome: Outcome, baseline: Outcome) -> bool:
    extra_host_us = max(outcome.host_us - baseline.host_us, 0.0)
    return (
        outcome.end_us + extra_host_us < baseline.end_us
        and within_memory(outcome.peak_bytes, baseline.peak_bytes)
        and within_memory(outcome.reserved_bytes, baseline.reserved_bytes)
    )
