"""Streams and events as programs hold them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import simpy

from hwmodel.system import stream as hw
from hwmodel.system.tasks import RecordTask, WaitTask
from opbase.core.errors import OpbaseError
from opbase.core.source import Source
from opbase.runtime.hazards import ordering
from opbase.runtime.memory.pool import Ticks

if TYPE_CHECKING:
    from opbase.runtime.device import Device


class Event:
    """A point in a stream. Recording it again moves it, and leaves earlier waits as they were."""

    def __init__(self, device: Device, name: str) -> None:
        self.device, self.name = device, name
        self.stream: Stream | None = None
        self.reached: simpy.Event | None = None
        self.position: Ticks = {}

    def __repr__(self) -> str:
        return f"event '{self.name}'"

    def has_happened(self) -> bool:
        """By the host's time. Asking orders nothing."""
        with self.device.lock:
            now_us = self.device.now_us
            self.device.machine.clock.run_to(now_us)
            return self.reached is None or (self.reached.triggered and self.time_us <= now_us)

    @property
    def time_us(self) -> float:
        if self.reached is None:
            raise OpbaseError(f"{self} was never recorded; call record_event first")
        return cast(float, self.reached.value)


class Stream(ordering.Timeline):
    def __init__(self, device: Device, number: int, name: str, tick: int = 0) -> None:
        """One that takes over the number of a destroyed stream goes on from its `tick`."""
        super().__init__(number, f"stream '{name}'")
        self.device, self.name = device, name
        self.queue = hw.Stream(device.machine, name)
        self.tick = self.queue.submitted = self.queue.completed = tick
        self.destroyed_at: Source | None = None
        self._host_seen: Ticks = {}

    def __repr__(self) -> str:
        return self.label

    def prepare(self, touches: Sequence[ordering.Touch], what: str, source: Source) -> None:
        """Checks that a task with these accesses may come next. It changes nothing if not."""
        if self.destroyed_at is not None:
            raise OpbaseError(
                f"{what} at {source} uses {self}, which was destroyed at {self.destroyed_at}"
            )
        device = self.device
        if device.guard is not None:
            device.guard(self, touches, what, source)
        if self._host_seen is not device.host.seen:
            self._host_seen = device.host.seen
            self.follow(self._host_seen)
        device.check_access(self, touches, what, source)

    def submit(self, task: hw.Task, touches: Sequence[ordering.Touch], source: Source) -> None:
        self.tick += 1
        ordering.record(self, touches, task.name, source)
        if self.device.values:
            ordering.note_writes(touches)
        self.queue.submit(task)

    def record(self, event: Event, source: Source) -> None:
        self.prepare((), "record_event", source)
        event.stream, event.reached = self, self.device.machine.env.event()
        self.submit(RecordTask(event.name, event.reached), (), source)
        event.position = self.position()

    def wait_for(self, event: Event, source: Source) -> None:
        """Waiting for an event that was never recorded does nothing, as on hardware."""
        self.prepare((), "stream_wait_event", source)
        if event.reached is not None and event.stream is not None:
            self.follow(event.position)
            self.submit(WaitTask(f"{event} of {event.stream}", event.reached), (), source)
