"""Streams and events."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch

from opbase.frontends.torch.context import context_of, npu, stream_of
from opbase.frontends.torch.modules import script_line
from opbase.frontends.torch.tensors import NPU
from opbase.frontends.torch.torch_npu.npu.devices import DeviceLike, simulated
from opbase.runtime import stream as ours
from opbase.runtime.caller import called_from
from opbase.runtime.calls import streams as calls
from opbase.runtime.device import active, device_of

_POOL = 32  # torch_npu deals out so many streams in turn
_NPU_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1)


class Stream(torch.Stream):
    simulated: ours.Stream

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **options: Any) -> Any:
        if (stream := options.get("simulated")) is None:
            with simulated(device).current() as owner, called_from(script_line()):
                context = context_of(owner)
                number, context.streams_made = context.streams_made, context.streams_made + 1
                stream = owner.streams.built_in(f"stream {number % _POOL + 1}")
        self = super().__new__(cls, stream_id=stream.number, device_index=0, device_type=_NPU_TYPE)
        self.simulated, self._outer = stream, []
        return self

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def __repr__(self) -> str:
        return f"<torch.npu.Stream '{self.simulated.name}'>"

    def __enter__(self) -> Stream:
        self._outer.append(active.stream)
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        active.stream = self._outer.pop()

    @property
    def npu_stream(self) -> int:
        return self.simulated.number

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        with called_from(script_line()):
            calls.stream_synchronize(self.simulated)

    def query(self) -> bool:
        return self.record_event().query()


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self.enable_timing, self.device = enable_timing, NPU

    @cached_property
    def simulated(self) -> ours.Event:
        with npu().current():
            return calls.create_event()

    def record(self, stream: Stream | None = None) -> None:
        with called_from(script_line()):
            calls.record_event(self.simulated, (stream or current_stream()).simulated)

    def wait(self, stream: Stream | None = None) -> None:
        with called_from(script_line()):
            calls.stream_wait_event((stream or current_stream()).simulated, self.simulated)

    def synchronize(self) -> None:
        with called_from(script_line()):
            calls.event_synchronize(self.simulated)

    def query(self) -> bool:
        """Asking takes the host's time, so a loop that polls ends. A yes orders the host after."""
        device = device_of(self.simulated)
        with device.lock:
            device.host.spend("query event", device.chip.host.call)
            if has_happened := self.simulated.has_happened():
                device.streams.wait_until(self.simulated.position)
        return has_happened

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds. As in torch_npu, it waits for both events."""
        if not (self.enable_timing and end_event.enable_timing):
            raise RuntimeError("Both events must be created with enable_timing=True")
        self.synchronize()
        end_event.synchronize()
        return calls.event_elapsed_ms(self.simulated, end_event.simulated)


def current_stream(device: DeviceLike = None) -> Stream:
    return Stream(simulated=stream_of(simulated(device)))


def default_stream(device: DeviceLike = None) -> Stream:
    return Stream(simulated=simulated(device).default_stream)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        is_default = stream.simulated is device_of(stream.simulated).default_stream
        active.stream = None if is_default else stream.simulated


class StreamContext:
    """Not a generator, which `torch.compile` would trace through, losing the stream."""

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        self._outer = active.stream
        set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        active.stream = self._outer


stream = StreamContext
