"""The public calls on streams and events."""

from collections.abc import Iterator
from contextlib import contextmanager

from opbase.core.errors import OpbaseError, Status
from opbase.runtime.arguments import expect
from opbase.runtime.caller import call_site
from opbase.runtime.device import active, current_device, device_of
from opbase.runtime.stream import Event, Stream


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
        stream = device.streams.create(name and str(name))
        device.host.spend("create_stream", device.chip.host.call)
        return stream


def stream_synchronize(stream: Stream | None = None) -> None:
    stream = stream_or_default(stream)
    device = device_of(stream)
    with device.lock:
        device.flush(awaited=stream is device.default_stream)
        stream.prepare((), "stream_synchronize", call_site())
        device.streams.wait_until(stream.position())
        device.host.spend("stream_synchronize", device.chip.host.synchronize)


def destroy_stream(stream: Stream) -> None:
    """Waits for the stream's work first."""
    stream = stream_or_default(stream)
    with stream.device.lock:
        if stream.table.is_built_in(stream):
            raise OpbaseError(f"{stream} belongs to the device, and cannot be destroyed")
        stream_synchronize(stream)
        stream.table.destroy(stream)


def synchronize() -> None:
    """Waits for all work on the current device."""
    current_device().synchronize()


def create_event(name: str | None = None) -> Event:
    """It lasts until destroy_event, or until nothing refers to it."""
    device = current_device()
    with device.lock:
        return device.streams.create_event(name)


def destroy_event(event: Event) -> None:
    """Waits that were already queued still hold."""
    with _open(event).device.lock:
        device_of(event).streams.destroy_event(event)


def record_event(event: Event, stream: Stream | None = None) -> None:
    stream = _stream_for(event, stream)
    with stream.device.lock:
        stream.device.flush()
        stream.table.host.spend("record_event", stream.device.chip.host.call)
        stream.record(event, call_site())


def stream_wait_event(stream: Stream | None, event: Event) -> None:
    """The stream's later work waits for what the event had captured by this call, if anything."""
    stream = _stream_for(event, stream)
    with stream.device.lock:
        stream.device.flush()
        stream.table.host.spend("stream_wait_event", stream.device.chip.host.call)
        stream.wait_for(event, call_site())


def event_synchronize(event: Event) -> None:
    device = device_of(_open(event))
    with device.lock:
        device.flush()
        device.streams.wait_until(event.position)
        device.host.spend("event_synchronize", device.chip.host.synchronize)


def event_elapsed_ms(start: Event, end: Event) -> float:
    if _open(start).device is not _open(end).device:
        raise OpbaseError(f"{start} and {end} belong to different devices")
    for event in (start, end):
        if not device_of(event).host.is_after(event.position):
            raise OpbaseError(
                f"event_elapsed_ms at {call_site()} reads {event}, which may not have happened "
                "yet; call stream_synchronize or synchronize first",
                Status.RACE,
            )
    return (end.time_us - start.time_us) / 1000


def _open(event: Event) -> Event:
    if not device_of(expect(event, Event, "an event from create_event")).streams.has_event(event):
        raise OpbaseError(f"{event} was destroyed")
    return event


def _stream_for(event: Event, stream: Stream | None) -> Stream:
    device = device_of(_open(event))
    stream = stream_or_default(stream or active.stream or device.default_stream)
    if stream.device is not device:
        raise OpbaseError(f"{event} and {stream} belong to different devices")
    return stream
