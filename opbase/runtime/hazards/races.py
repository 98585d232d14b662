"""Finds the races that happens-before order reveals."""

from collections.abc import Sequence
from typing import Protocol

from opbase.core.errors import OpbaseError, Status
from opbase.core.region import Region
from opbase.core.source import Source
from opbase.runtime.hazards.history import UNUSED, Access, History
from opbase.runtime.hazards.timeline import HOST, Timeline


class Tracked(Protocol):
    history: History


Touches = Sequence[tuple[Tracked, Region, bool]]  # the flag says whether it writes


def check(timeline: Timeline, touches: Touches, what: str, source: Source) -> None:
    for buffer, region, writes in touches:
        history = buffer.history
        ticks = history.last_uses if writes else history.last_writes
        if not ticks or (len(ticks) == 1 and timeline.number in ticks) or timeline.is_after(ticks):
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


def record(timeline: Timeline, touches: Touches, what: str, source: Source) -> None:
    """Notes the accesses of the task that the timeline has just been given."""
    number, tick = timeline.number, timeline.tick
    access = tuple.__new__(Access, (timeline, tick, timeline.seen, what, source))
    for buffer, region, writes in touches:
        if (history := buffer.history) is UNUSED:
            history = buffer.history = History()
        history.last_uses[number] = tick
        if writes:
            history.last_writes[number] = tick
        if log := history.log:
            last_region, wrote, last = log[-1]
            if last_region is region and wrote is writes and last.timeline is timeline:
                log.pop()
        log.append((region, writes, access))
