"""The public calls on streams and events."""

from collections.abc import Iterator
from contextlib import contextmanager

from opbase.core.errors import OpbaseError, Status
from opbase.runtime.arguments import expect
from opbase.runtime.device import Device, active, call_site, current_device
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
        _check_limit(device, "stream", len(device.open_streams), device.chip.limits.streams)
        device.spend("create_stream", device.chip.host.call)
        stream = device.new_stream(name and str(name))
        device.open_streams.add(stream)
        return stream


def stream_synchronize(stream: Stream | None = None) -> None:
    stream = stream_or_default(stream)
    device = stream.device
    with device.lock:
        device.flush(awaited=stream is device.default_stream)
        stream.prepare((), "stream_synchronize", call_site())
        device.wait_until(stream.position())
        device.spend("stream_synchronize", device.chip.host.synchronize)


def destroy_stream(stream: Stream) -> None:
    """Waits for the stream's work first."""
    stream = stream_or_default(stream)
    device = stream.device
    with device.lock:
        if stream not in device.open_streams and stream.destroyed_at is None:
            raise OpbaseError(f"{stream} belongs to the device, and cannot be destroyed")
        stream_synchronize(stream)
        stream.destroyed_at = call_site()
        device.open_streams.remove(stream)
        device.retired_streams.append(stream)


def synchronize() -> None:
    """Waits for all work on the current device."""
    current_device().synchronize()


def create_event(name: str | None = None) -> Event:
    """It lasts until destroy_event, or until nothing refers to it."""
    device = current_device()
    with device.lock:
        _check_limit(device, "event", len(device.open_events), device.chip.limits.events)
        event = Event(device, name or f"event {next(device.event_numbers)}")
        device.open_events.add(event)
        return event


def destroy_event(event: Event) -> None:
    """Waits that were already queued still hold."""
    with _open(event).device.lock:
        event.device.open_events.remove(event)


def record_event(event: Event, stream: Stream | None = None) -> None:
    stream = _stream_for(event, stream)
    with stream.device.lock:
        stream.device.flush()
        stream.device.spend("record_event", stream.device.chip.host.call)
        stream.record(event, call_site())


def stream_wait_event(stream: Stream | None, event: Event) -> None:
    """The stream's later work waits for what the event had captured by this call, if anything."""
    stream = _stream_for(event, stream)
    with stream.device.lock:
        stream.device.flush()
        stream.device.spend("stream_wait_event", stream.device.chip.host.call)
        stream.wait_for(event, call_site())


def event_synchronize(event: Event) -> None:
    device = _open(event).device
    with device.lock:
        device.flush()
        device.wait_until(event.position)
        device.spend("event_synchronize", device.chip.host.synchronize)


def event_elapsed_ms(start: Event, end: Event) -> float:
    if _open(start).device is not _open(end).device:
        raise OpbaseError(f"{start} and {end} belong to different devices")
    for event in (start, end):
        if not event.device.host.is_after(event.position):
            raise OpbaseError(
                f"event_elapsed_ms at {call_site()} reads {event}, which may not have happened "
                "yet; call stream_synchronize or synchronize first",
                Status.RACE,
            )
    return (end.time_us - start.time_us) / 1000


def _open(event: Event) -> Event:
    if expect(event, Event, "an event from create_event") not in event.device.open_events:
        raise OpbaseError(f"{event} was destroyed")
    return event


def _stream_for(event: Event, stream: Stream | None) -> Stream:
    device = _open(event).device
    stream = stream_or_default(stream or active.stream or device.default_stream)
    if stream.device is not device:
        raise OpbaseError(f"{event} and {stream} belong to different devices")
    return stream


def _check_limit(device: Device, kind: str, count: int, limit: int) -> None:
    if count >= limit:
        raise OpbaseError(
            f"no {kind}s left at {call_site()}: {device.chip.name} has a limit of {limit:,}; "
            f"reuse them, or call destroy_{kind} on those that are done",
            Status.DEVICE_ERROR,
        )
