"""The scheduler behind `launch_op`. It leaves one stream in order only for a sure gain."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from opbase.core.errors import OpbaseError
from opbase.core.garbage import collection_paused
from opbase.graph.scheduling.dependencies import dependencies, is_barrier, is_chain
from opbase.graph.scheduling.dry_run import Baseline, dry_run
from opbase.graph.scheduling.lanes import HostCosts, Proposal, one_lane, spread
from opbase.graph.scheduling.liveness import find_dead
from opbase.graph.scheduling.merging import Groups, merge_groups, merged
from opbase.graph.scheduling.schedule import Schedule
from opbase.runtime.device import Device, InOrder
from opbase.runtime.launch.launch import Launch
from opbase.runtime.launch.steering import steering_of
from opbase.runtime.stream import Stream

# A smaller estimated gain is not worth the dry runs.
_LEAST_GAIN = 0.02
# Merging a long queue needs no dry run if the result, with L2 cold, takes under this share of the
# time that the host needs just to launch the parts. Allocating costs the same either way.
_LONG_QUEUE, _CERTAIN_SHARE = 512, 1 / 3


class Plan(NamedTuple):
    groups: Groups
    schedule: Schedule  # of the groups
    is_certain: bool = False

    @classmethod
    def in_order(cls, count: int) -> Plan:
        return cls([[number] for number in range(count)], Schedule.in_order(count))


class Automatic(InOrder):
    """Reorders launches, spreads them over streams and merges them, where that is faster."""

    def __init__(self, streams: bool = True, merge: bool = True) -> None:
        self.streams, self.merge = streams, merge

    def schedule(self, device: Device, queue: deque[Launch], awaited: bool) -> None:
        with collection_paused():
            if not is_chain(queue) and _is_predictable(device, queue, awaited):
                plan = self._faster_plan(device, queue, awaited)
                if plan is not None:
                    _carry_out(device, queue, plan)
            super().schedule(device, queue, awaited)

    def _faster_plan(self, device: Device, queue: deque[Launch], awaited: bool) -> Plan | None:
        costs = device.chip.host
        host = HostCosts(costs.launch, costs.call, costs.pool_alloc)
        plans = promising_plans([*queue], host, self.streams, self.merge)
        if not plans or plans[0].is_certain:
            return next(iter(plans), None)
        if _is_busy(device):
            # The queue starts after this work, whose end and whose effect on L2 it needs to know.
            device.machine.clock.run_until(device.default_stream.queue, device.default_stream.tick)
        dead = find_dead(queue)
        launches = [*queue]
        baseline = Baseline(device, launches, dead, steering=steering_of(launches))
        for plan in plans:
            fewer = merged(launches, plan.groups)
            outcome = dry_run(device, fewer, plan.schedule, dead, steering=steering_of(fewer))
            if baseline.is_beaten_by(outcome, awaited):
                return plan
        return None


def promising_plans(
    launches: Sequence[Launch], host: HostCosts, streams: bool, merge: bool
) -> list[Plan]:
    """Those that rough costs expect to beat one stream in order, best first."""
    if not (streams or merge) or is_chain(launches):
        return []
    certain_us = 0.0
    if len(launches) >= _LONG_QUEUE:
        allocating_us = host.allocating_us([t for launch in launches for t in launch.outputs])
        certain_us = allocating_us + len(launches) * host.launch_us * _CERTAIN_SHARE
    timed = []
    for groups, (schedule, time) in _proposals(launches, host, streams, merge):
        if schedule.lanes == 1 and time < certain_us:
            return [Plan(groups, schedule, is_certain=True)]
        timed.append((time, Plan(groups, schedule)))
    limit = one_lane(launches, host).estimate_us * (1 - _LEAST_GAIN)
    return [plan for time, plan in sorted(timed, key=lambda pair: pair[0]) if time < limit]


def _proposals(
    launches: Sequence[Launch], host: HostCosts, streams: bool, merge: bool
) -> Iterator[tuple[Groups, Proposal]]:
    after = dependencies(launches)
    groups = merge_groups(launches, after) if merge else []
    fewer: list[Launch] = []
    if len(groups) < len(launches):
        # Kernels that compile alone may not compile together; they then stay apart.
        with suppress(OpbaseError):
            fewer = merged(launches, groups)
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
        task = (stream.number, stream.tick)
        for launch in plan.groups[group]:
            tasks[launch] = task

    try:
        plan.schedule.issue(device.default_stream, submit, source)
    finally:
        queue.extend(pending.values())
    reached: dict[int, int] = {}
    for task in tasks:
        if task[1] > reached.get(task[0], 0):
            reached = {**reached, task[0]: task[1]}
        device.streams.launched_before[task] = reached


def _is_predictable(device: Device, queue: deque[Launch], awaited: bool) -> bool:
    """A dry run is exact only if nothing runs beside it, and needs no rank or unknown data."""
    if _is_busy(device):
        running = {s.number: s.tick for s in device.streams if s.queue.completed < s.tick}
        if not (awaited and device.cluster is None and device.default_stream.is_after(running)):
            return False
    return not any(map(is_barrier, queue)) and all(
        load.operands <= steering.operands
        for launch, steering in zip(queue, steering_of(queue), strict=True)
        for load in launch.compiled.steering_loads
    )


def _is_busy(device: Device) -> bool:
    return device.machine in device.machine.clock.busy_streams.values()
