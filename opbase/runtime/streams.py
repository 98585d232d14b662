"""The public calls on streams and events."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from opbase.core.errors import OpbaseError
from opbase.runtime.arguments import expect
from opbase.runtime.device import active, call_site, current_device
from opbase.runtime.stream import Event, Stream

_event_numbers = count(1)


def stream_or_default(stream: Stream | None) -> Stream:
    if stream is None:
        return active.stream or current_device().default_stream
    return expect(stream, Stream, "a stream from create_stream")


@contextmanager
def on_stream(stream: Stream) -> Iterator[None]:
    """In the block, this thread's launches, copies and events that name no stream use this one."""
    before, active.stream = active.stream, stream_or_default(stream)
    try:
        yield
    finally:
        active.stream = before


def create_stream(name: str | None = None) -> Stream:
    device = current_device()
    with device.lock:
        device.spend("create_stream", device.chip.host.call)
        return device.new_stream(name)


def stream_synchronize(stream: Stream | None = None) -> None:
    stream = stream_or_default(stream)
    device = stream.device
    with device.lock:
        device.flush()
        stream.prepare((), "stream_synchronize", call_site())
        device.wait_until(stream.position())
        device.spend("stream_synchronize", device.chip.host.synchronize)


def destroy_stream(stream: Stream) -> None:
    """Waits for the stream's work first."""
    if stream_or_default(stream) is stream_or_default(stream).device.default_stream:
        raise OpbaseError("the default stream cannot be destroyed")
    stream_synchronize(stream)
    stream.is_destroyed = True


def synchronize() -> None:
    """Waits for all work on the current device."""
    current_device().synchronize()


def create_event(name: str | None = None) -> Event:
    return Event(current_device(), name or f"event {next(_event_numbers)}")


def record_event(event: Event, stream: Stream | None = None) -> None:
    stream = stream_or_default(stream)
    with stream.device.lock:
        stream.device.flush()
        stream.device.spend("record_event", stream.device.chip.host.call)
        stream.record(event, call_site())


def stream_wait_event(stream: Stream | None, event: Event) -> None:
    stream = stream_or_default(stream)
    with stream.device.lock:
        stream.device.flush()
        stream.device.spend("stream_wait_event", stream.device.chip.host.call)
        stream.wait_for(event, call_site())


def event_synchronize(event: Event) -> None:
    with event.device.lock:
        event.device.flush()
        event.device.wait_until(event.position)
        event.device.spend("event_synchronize", event.device.chip.host.synchronize)


def event_elapsed_ms(start: Event, end: Event) -> float:
    times = []
    for event in (start, end):
        if event.reached is None:
            raise OpbaseError(f"event '{event.name}' was never recorded")
        if not event.device.host.is_after(event.position):
            raise OpbaseError(f"event '{event.name}' may not have happened yet; synchronize first")
        times.append(event.reached.value)
    return float(times[1] - times[0]) / 1000  # type: ignore[operator]
