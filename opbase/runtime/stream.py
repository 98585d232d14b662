"""Streams and events, and the table of them that each device has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import cast
from weakref import WeakSet

import simpy

from hwmodel.system import stream as hw
from hwmodel.system.machine import Deadlock, Machine
from hwmodel.system.tasks import RecordTask, WaitTask
from opbase.core.errors import OpbaseError, Status
from opbase.core.source import Source
from opbase.runtime.caller import call_site
from opbase.runtime.hazards import races
from opbase.runtime.hazards.timeline import Ticks, Timeline
from opbase.runtime.host import Host
from opbase.runtime.memory.allocator import Allocator
from opbase.runtime.memory.buffer import Owner, Touch
from opbase.runtime.memory.unwritten import note_writes

_DEADLOCK_REMEDY = "Call the collectives on every rank, in one order, before waiting on any rank"


class Event:
    """A point in a stream. Recording it again moves it, and leaves earlier waits as they were."""

    def __init__(self, device: Owner, name: str) -> None:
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
            if self.stream is not None:
                self.stream.table.machine.clock.run_to(now_us)
            return self.reached is None or (self.reached.triggered and self.time_us <= now_us)

    @property
    def time_us(self) -> float:
        if self.reached is None:
            raise OpbaseError(f"{self} was never recorded; call record_event first")
        return cast(float, self.reached.value)


class Stream(Timeline):
    def __init__(self, table: StreamTable, number: int, name: str, tick: int = 0) -> None:
        """One that takes over the number of a destroyed stream goes on from its `tick`."""
        super().__init__(number, f"stream '{name}'")
        self.table, self.device, self.name = table, table.device, name
        self.queue = hw.Stream(table.machine, name)
        self.tick = self.queue.submitted = self.queue.completed = tick
        self.destroyed_at: Source | None = None
        self._host_seen: Ticks = {}

    def __repr__(self) -> str:
        return self.label

    def prepare(self, touches: Sequence[Touch], what: str, source: Source) -> None:
        """Checks that a task with these accesses may come next. It changes nothing if not."""
        if self.destroyed_at is not None:
            raise OpbaseError(
                f"{what} at {source} uses {self}, which was destroyed at {self.destroyed_at}"
            )
        table = self.table
        if table.guard is not None:
            table.guard(self, touches, what, source)
        if self._host_seen is not table.host.seen:
            self._host_seen = table.host.seen
            self.follow(self._host_seen)
        table.check_access(self, touches, what, source)

    def submit(self, task: hw.Task, touches: Sequence[Touch], source: Source) -> None:
        self.tick += 1
        races.record(self, touches, task.name, source)
        for buffer, region, writes in touches:
            if buffer.known is not None and writes:
                buffer.note_write(region)  # a caller that knows the values then says so
        if self.device.values:
            note_writes(touches)
        self.queue.submit(task)

    def record(self, event: Event, source: Source) -> None:
        self.prepare((), "record_event", source)
        event.stream, event.reached = self, self.table.machine.env.event()
        self.submit(RecordTask(event.name, event.reached), (), source)
        event.position = self.position()

    def wait_for(self, event: Event, source: Source) -> None:
        """Waiting for an event that was never recorded does nothing, as on hardware."""
        self.prepare((), "stream_wait_event", source)
        if event.reached is not None and event.stream is not None:
            self.follow(event.position)
            self.submit(WaitTask(f"{event} of {event.stream}", event.reached), (), source)


class StreamTable:
    """A device's streams and events, and the host's waits for them."""

    def __init__(self, device: Owner, machine: Machine, host: Host, memory: Allocator) -> None:
        self.device, self.machine, self.host, self._memory = device, machine, host, memory
        self._by_number: list[Stream] = []
        self._retired: list[Stream] = []  # destroyed, so that their numbers are free
        self._created: set[Stream] = set()  # by the program
        self._events: WeakSet[Event] = WeakSet()
        self._event_numbers = count(1)
        self.default = self._new("default")
        self.blocking_copies = self._new("blocking copies")
        # Waiting for a task that the scheduler moved (its stream and tick) also waits for those
        # that were launched before it, as it would on one stream.
        self.launched_before: dict[tuple[int, int], Ticks] = {}
        # A graph that is being captured sees the work of streams and the host, and may refuse it.
        self.guard: Callable[[Stream | None, Sequence[Touch], str, Source], None] | None = None
        # In a cluster, it starts the other ranks' queued launches before time moves on.
        self.before_wait: Callable[[], None] | None = None

    def __iter__(self) -> Iterator[Stream]:
        return iter(self._by_number)

    def create(self, name: str | None) -> Stream:
        self._check_limit("stream", len(self._created), self.machine.chip.limits.streams)
        stream = self._new(name)
        self._created.add(stream)
        return stream

    def is_built_in(self, stream: Stream) -> bool:
        return stream not in self._created and stream.destroyed_at is None

    def built_in(self, name: str) -> Stream:
        """A stream that comes with the device, as the default one does, and so costs nothing."""
        known = (stream for stream in self if stream.name == name and self.is_built_in(stream))
        return next(known, None) or self._new(name)

    def destroy(self, stream: Stream) -> None:
        stream.destroyed_at = call_site()
        self._created.remove(stream)
        self._retired.append(stream)

    def create_event(self, name: str | None) -> Event:
        self._check_limit("event", len(self._events), self.machine.chip.limits.events)
        event = Event(self.device, name or f"event {next(self._event_numbers)}")
        self._events.add(event)
        return event

    def has_event(self, event: Event) -> bool:
        return event in self._events

    def destroy_event(self, event: Event) -> None:
        self._events.remove(event)

    def check_access(
        self, timeline: Timeline, touches: Sequence[Touch], what: str, source: Source
    ) -> None:
        """Raises unless these accesses may come next on a stream, or on the host."""
        device = self.device
        for buffer, _, _ in touches:
            if buffer.freed_at is not None or buffer.device is not device:
                buffer.check_usable(device, what, source)
        if device.sanitize:
            races.check(timeline, touches, what, source)

    def wait_until(self, position: Ticks) -> None:
        """Blocks the host until each stream has got that far, and orders it after them."""
        implied = [self.launched_before.pop(task, {}) for task in position.items()]
        for ticks in (position, *filter(None, implied)):
            self._block(ticks)
            self.host.follow(ticks)
        self._memory.collect(fully=len(position) == len(self._by_number))

    def wait_for_all(self) -> None:
        self.launched_before.clear()
        self.wait_until(self._everything())

    def drain(self) -> None:
        """Lets all work finish. The program did not ask for it, so it orders nothing."""
        self._block(self._everything())

    def _new(self, name: str | None) -> Stream:
        if self._retired:
            retired = self._retired.pop()
            number, tick = retired.number, retired.tick
        else:
            number, tick = len(self._by_number), 0
        stream = Stream(self, number, name or f"stream {number - 1}", tick)
        self._by_number[number : number + 1] = [stream]
        return stream

    def _everything(self) -> Ticks:
        return {stream.number: stream.tick for stream in self}

    def _block(self, position: Ticks) -> None:
        if self.before_wait is not None:
            self.before_wait()
        seen = self.host.seen
        try:
            for number, tick in position.items():
                if tick > seen.get(number, 0):
                    self.machine.host.wait(self._by_number[number].queue, tick)
        except Deadlock as deadlock:
            raise OpbaseError(
                f"{deadlock}\n{_DEADLOCK_REMEDY}, as at {call_site()}", Status.DEADLOCK
            ) from None

    def _check_limit(self, kind: str, in_use: int, limit: int) -> None:
        if in_use >= limit:
            raise OpbaseError(
                f"no {kind}s left at {call_site()}: {self.machine.chip.name} has a limit of "
                f"{limit:,}; reuse them, or call destroy_{kind} on those that are done",
                Status.DEVICE_ERROR,
            )
