"""Runs a schedule, for time only, on a copy of the device as it stands."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from copy import deepcopy
from functools import cache
from typing import NamedTuple

from opbase.core.errors import OpbaseError, Status
from opbase.graph.scheduling.dependencies import is_barrier
from opbase.graph.scheduling.liveness import buffers_of
from opbase.graph.scheduling.schedule import Schedule
from opbase.runtime.device import Device
from opbase.runtime.launch.launch import Launch
from opbase.runtime.launch.steering import UNSTEERED, Steering
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.stream import Event, Stream

# Overlap may raise memory by this share of what one stream needs, or by this many bytes.
_SPARE_SHARE, _SPARE_BYTES = 0.25, 64 << 20
# A host that does not wait may have work of its own, which hides the queue and pays for its events.
_HOST_SHARE = 0.01


class Outcome(NamedTuple):
    host_us: float  # when the host has issued the last launch
    end_us: float
    peak_bytes: int
    reserved_bytes: int


class Baseline:
    """The launches on one stream, in order."""

    def __init__(
        self,
        device: Device,
        launches: Sequence[Launch],
        dead: Collection[Buffer] = (),
        host_is_free: bool = False,
        steering: Sequence[Steering] = (),
    ) -> None:
        count = sum(not is_barrier(launch) for launch in launches)
        host_us = 0.0 if host_is_free else count * device.chip.host.launch
        least_us = max(host_us, count * device.chip.launch.gap)
        self._floor = Outcome(
            host_us, least_us, device.memory.live_bytes, device.memory.reserved_bytes
        )
        in_order = Schedule.in_order(len(launches))
        self._in_order = cache(
            lambda: dry_run(device, launches, in_order, dead, host_is_free, steering)
        )

    def is_beaten_by(self, outcome: Outcome | None, awaited: bool = True) -> bool:
        """What beats the mere cost of launching needs no dry run to compare with."""
        if outcome is None:
            return False
        return _beats(outcome, self._floor, awaited) or _beats(outcome, self._in_order(), awaited)


def _beats(outcome: Outcome, other: Outcome | None, awaited: bool) -> bool:
    if other is None:
        return False
    events_us = max(outcome.host_us - other.host_us, 0.0)
    return (
        outcome.end_us + events_us < other.end_us
        and (awaited or events_us <= _HOST_SHARE * other.end_us)
        and _within_memory(outcome.peak_bytes, other.peak_bytes)
        and _within_memory(outcome.reserved_bytes, other.reserved_bytes)
    )


def _within_memory(needed: int, in_order: int) -> bool:
    return needed <= in_order + max(in_order * _SPARE_SHARE, _SPARE_BYTES)


def dry_run(
    device: Device,
    launches: Sequence[Launch],
    schedule: Schedule,
    dead: Collection[Buffer] = (),
    host_is_free: bool = False,
    steering: Sequence[Steering] = (),
) -> Outcome | None:
    """None if memory runs out. Buffers in `dead` are freed after their last use.

    `steering` has what is known for each launch; by default nothing.
    """
    shadow = Device(device.chip, values=False, exact=device.exact, sanitize=False, warm=device.warm)
    shadow.machine.only_estimates = True
    shadow.machine.l2, shadow.machine.code = device.machine.l2.copy(), deepcopy(device.machine.code)
    shadow.launches.loaded_kernels = device.launches.loaded_kernels.copy()
    shadow.launches.may_guess = True
    if host_is_free:
        shadow.host.spend = lambda name, duration_us: None
    elif (lead_us := device.machine.env.now - device.machine.host.now_us) > 0:
        shadow.machine.env.run(lead_us)
    if not device.host.is_after(device.default_stream.position()):
        # Side lanes then have to fork from it.
        shadow.default_stream.record(Event(shadow, "earlier work"), launches[0].source)
    twins = _shadow_buffers(device, shadow, buffers_of(launches))
    last_use = {
        tensor.buffer: step.launch
        for step in schedule.steps
        for tensor in (*launches[step.launch].inputs, *launches[step.launch].outputs)
        if tensor.buffer in dead
    }

    def shadowed(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [Tensor(twins[tensor.buffer], tensor.layout, tensor.offset) for tensor in tensors]

    def submit(number: int, stream: Stream) -> None:
        launch = launches[number]
        if not is_barrier(launch):
            inputs, outputs = shadowed(launch.inputs), shadowed(launch.outputs)
            Launch(
                launch.compiled, inputs, outputs, launch.source, shadowed(launch.scratch)
            ).submit(stream, steering=steering[number] if steering else UNSTEERED)
        for tensor in (*launch.inputs, *launch.outputs):
            if last_use.get(tensor.buffer) == number:
                twins.pop(tensor.buffer, None)

    try:
        schedule.issue(shadow.default_stream, submit, launches[0].source)
    except OpbaseError as error:
        if error.status is Status.OUT_OF_MEMORY:
            return None
        raise
    host_us = shadow.machine.host.now_us
    shadow.drain()
    memory = shadow.memory
    return Outcome(host_us, shadow.machine.host.now_us, memory.peak_bytes, memory.reserved_bytes)


def _shadow_buffers(
    device: Device, shadow: Device, buffers: Sequence[Buffer]
) -> dict[Buffer, Buffer]:
    """The shadow's own buffers, at the real ones' addresses."""
    blocks = shadow.memory.imitate(device.memory, device.default_stream, buffers)
    twins = {}
    for buffer in buffers:
        twin = twins[buffer] = Buffer(shadow, buffer.size, buffer.placement, buffer.source)
        twin.block, twin.pooled = buffer.block and blocks[buffer.block], buffer.pooled
    return twins
