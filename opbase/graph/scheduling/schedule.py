"""A schedule: an order of launches, each on one of a few lanes, and the events between lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from opbase.core.source import Source
from opbase.runtime.stream import Event, Stream


class ScheduledLaunch(NamedTuple):
    launch: int
    lane: int = 0  # 0 is the stream that the schedule is issued on
    waits: tuple[int, ...] = ()  # for these launches, which are on other lanes
    follows: Sequence[int] = ()  # for each lane, its latest step that this one is ordered after


@dataclass
class Schedule:
    steps: list[ScheduledLaunch]

    @classmethod
    def in_order(cls, count: int) -> Schedule:
        return cls([ScheduledLaunch(number) for number in range(count)])

    @cached_property
    def lanes(self) -> int:
        return 1 + max((step.lane for step in self.steps), default=0)

    @cached_property
    def awaited(self) -> set[int]:
        return {launch for step in self.steps for launch in step.waits}

    def issue(self, main: Stream, submit: Callable[[int, Stream], None], source: Source) -> None:
        """Side lanes fork from `main` and join it, so others see the work of one stream."""
        sides = [main.table.built_in(f"scheduler {lane}") for lane in range(1, self.lanes)]
        streams = [main, *sides]
        if sides and not main.table.host.is_after(main.position()):
            fork = _record(main, "fork", source)
            for stream in sides:
                _wait(stream, fork, source)
        awaited, events = self.awaited, dict[int, Event]()
        try:
            for launch, lane, waits, _ in self.steps:
                stream = streams[lane]
                for other in waits:
                    _wait(stream, events[other], source)
                submit(launch, stream)
                if launch in awaited:
                    events[launch] = _record(stream, f"after launch {launch}", source)
        finally:
            for stream in sides:
                if not main.is_after({stream.number: stream.tick}):
                    _wait(main, _record(stream, "join", source), source)


def _record(stream: Stream, name: str, source: Source) -> Event:
    event = Event(stream.device, name)
    stream.table.host.spend("record_event", stream.device.chip.host.call)
    stream.record(event, source)
    return event


def _wait(stream: Stream, event: Event, source: Source) -> None:
    stream.table.host.spend("stream_wait_event", stream.device.chip.host.call)
    stream.wait_for(event, source)
