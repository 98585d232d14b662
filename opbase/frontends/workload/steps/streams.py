"""Steps on streams and events."""

from pydantic import Field

from hwmodel.spec.units import format_time
from opbase.frontends.workload.fields import Reference
from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.steps.base import Step
from opbase.runtime.calls import streams


class CreateStream(Step):
    """Makes a stream during the run, at its cost to the host."""

    key = "create_stream"
    create_stream: Reference

    def run(self, scope: Scope) -> None:
        name = scope.name(self.create_stream, self.key)
        scope.streams[name] = streams.create_stream(name)


class DestroyStream(Step):
    """Waits for a stream's work, and ends the stream."""

    key = "destroy_stream"
    destroy_stream: Reference

    def run(self, scope: Scope) -> None:
        streams.destroy_stream(scope.named(scope.streams, "stream", self.destroy_stream, self.key))


class RecordEvent(Step):
    """Marks a point in a stream. The event is made when it is first recorded."""

    key = "record_event"
    record_event: Reference
    stream: Reference | None = None

    def run(self, scope: Scope) -> None:
        name = scope.name(self.record_event, self.key)
        if name not in scope.events:
            scope.events[name] = streams.create_event(name)
        streams.record_event(scope.events[name], scope.stream(self.stream))


class WaitEvent(Step):
    """Holds a stream back until an event has happened."""

    key = "wait_event"
    wait_event: Reference
    stream: Reference | None = None

    def run(self, scope: Scope) -> None:
        event = scope.named(scope.events, "event", self.wait_event, self.key)
        streams.stream_wait_event(scope.stream(self.stream), event)


class DestroyEvent(Step):
    """Ends an event. Waits that were already queued still hold."""

    key = "destroy_event"
    destroy_event: Reference

    def run(self, scope: Scope) -> None:
        streams.destroy_event(scope.named(scope.events, "event", self.destroy_event, self.key))
        scope.events.pop(scope.name(self.destroy_event, self.key), None)


class EventElapsed(Step):
    """Notes in the report the time from one event to another, once both have happened."""

    key = "event_elapsed"
    event_elapsed: Reference
    to: Reference

    def run(self, scope: Scope) -> None:
        start = scope.named(scope.events, "event", self.event_elapsed, self.key)
        end = scope.named(scope.events, "event", self.to, "to")
        elapsed = format_time(1000 * streams.event_elapsed_ms(start, end))
        scope.notes.append(f"from {start.name} to {end.name}: {elapsed}")


class Synchronize(Step):
    """Blocks the host until a stream, an event or the whole device is done."""

    key = "synchronize"
    synchronize: Reference = Field("all", description="A stream, an event, or all")

    def run(self, scope: Scope) -> None:
        name = scope.name(self.synchronize, self.key)
        if name in scope.events:
            streams.event_synchronize(scope.events[name])
        elif name in ("all", "device") and name not in scope.streams:
            streams.synchronize()
        else:
            streams.stream_synchronize(scope.stream(self.synchronize, self.key))
