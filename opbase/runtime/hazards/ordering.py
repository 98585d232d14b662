"""Happens-before order among streams and the host, and the races that it reveals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opbase.core.errors import OpbaseError, Status
from opbase.core.region import Region
from opbase.core.source import Source
from opbase.runtime.hazards.history import UNUSED, Access, History
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.pool import Ticks

if TYPE_CHECKING:
    from opbase.runtime.device import Device

HOST = -1


class Timeline:
    """A stream or the host. `seen` counts the tasks of each other stream that it comes after.

    `seen` is replaced and never changed, so that accesses and events can share it.
    """

    def __init__(self, number: int, label: str) -> None:
        self.number, self.label = number, label
        self.tick = 0
        self.seen: Ticks = {}

    def is_after(self, ticks: Ticks) -> bool:
        for number, tick in ticks.items():
            if number != self.number and self.seen.get(number, 0) < tick:
                return False
        return True

    def follow(self, ticks: Ticks) -> None:
        later = {n: tick for n, tick in ticks.items() if tick > self.seen.get(n, 0)}
        if later:
            self.seen = {**self.seen, **later}

    def position(self) -> Ticks:
        """Everything that comes before this timeline's next task."""
        return {**self.seen, self.number: self.tick}


Touch = tuple[Buffer, Region, bool]  # the flag says whether it writes


def check(timeline: Timeline, touches: Sequence[Touch], what: str, source: Source) -> None:
    for buffer, region, writes in touches:
        history = buffer.history
        if timeline.is_after(history.last_uses if writes else history.last_writes):
            continue
        for earlier, wrote in history.conflicts(timeline, region, writes):
            kind = f"{'write' if writes else 'read'}-after-{'write' if wrote else 'read'}"
            fix = (
                "record_event after the earlier one and stream_wait_event before the later, "
                "or synchronize between them"
            )
            if timeline.number == HOST:
                fix = "call stream_synchronize or synchronize first"
            elif what == "free":
                fix = "to avoid a use after free, synchronize first, or pass that stream to free"
            raise OpbaseError(
                f"{kind} race on {buffer}: {what} on {timeline.label} at {source} is not ordered "
                f"after {earlier.what} on {earlier.timeline.label} at {earlier.source}; {fix}",
                Status.RACE,
            )


def check_alive(buffer: Buffer, what: str, source: Source) -> None:
    if buffer.freed_at is not None:
        raise OpbaseError(
            f"use after free: {what} at {source} uses {buffer}, which was freed at "
            f"{buffer.freed_at}; free it after its last use",
            Status.RACE,
        )


def check_usable(buffer: Buffer, device: Device, what: str, source: Source) -> None:
    check_alive(buffer, what, source)
    if buffer.device is not device:
        raise OpbaseError(
            f"{what} at {source} uses {buffer}, which is on another device; copy it through the "
            "host, or use a collective"
        )


def record(timeline: Timeline, touches: Sequence[Touch], what: str, source: Source) -> None:
    """Notes the accesses of the task that the timeline has just been given."""
    number, tick = timeline.number, timeline.tick
    access = Access(timeline, tick, timeline.seen, what, source)
    for buffer, region, writes in touches:
        if (history := buffer.history) is UNUSED:
            history = buffer.history = History()
        history.last_uses[number] = tick
        if writes:
            history.last_writes[number] = tick
        log = history.log
        if (
            log
            and log[-1][0] is region
            and log[-1][1] is writes
            and log[-1][2].timeline is timeline
        ):
            log.pop()
        log.append((region, writes, access))


def note_writes(touches: Sequence[Touch]) -> None:
    """Later reads of these bytes find values there."""
    for buffer, region, writes in touches:
        if writes and buffer.device.sanitize:
            buffer.contents.mark_written(region)
