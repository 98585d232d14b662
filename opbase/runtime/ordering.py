"""Happens-before order among streams and the host, and the races that it reveals."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opbase.core.dtypes import Array, Format
from opbase.core.errors import OpbaseError, Status
from opbase.core.layout import Layout
from opbase.core.source import Source
from opbase.runtime.buffer import Buffer
from opbase.runtime.pool import Ticks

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
        seen = self.seen
        return all(n == self.number or seen.get(n, 0) >= tick for n, tick in ticks.items())

    def follow(self, ticks: Ticks) -> None:
        later = {n: tick for n, tick in ticks.items() if tick > self.seen.get(n, 0)}
        if later:
            self.seen = {**self.seen, **later}

    def position(self) -> Ticks:
        """Everything that comes before this timeline's next task."""
        return {**self.seen, self.number: self.tick}


class Region(NamedTuple):
    """The bytes of a buffer that a tensor covers."""

    offset: int
    layout: Layout

    def overlaps(self, other: Region) -> bool:
        mine, theirs = self.layout, other.layout
        end = min(self.offset + mine.span_bytes, other.offset + theirs.span_bytes)
        if max(self.offset, other.offset) >= end:
            return False
        return (mine.is_contiguous and theirs.is_contiguous) or np.shares_memory(
            self._ghost(), other._ghost()
        )

    def _ghost(self) -> Array:
        """An array at these addresses, for NumPy's exact overlap test. It is never read."""
        layout, size = self.layout, self.layout.dtype.itemsize
        shape, strides = (*layout.shape, size), (*[s * size for s in layout.strides], 1)
        if layout.format is Format.NZ:
            shape, strides = (layout.nbytes,), (1,)
        interface = {"version": 3, "typestr": "|u1", "shape": shape, "strides": strides}
        at_offset = interface | {"data": (self.offset + 1, True)}
        return np.asarray(SimpleNamespace(__array_interface__=at_offset))


class Access(NamedTuple):
    timeline: Timeline
    tick: int
    seen: Ticks
    what: str
    source: Source

    def position(self) -> Ticks:
        return {**self.seen, self.timeline.number: self.tick}


Touch = tuple[Buffer, Region, bool]  # the flag says whether it writes
# For each stream and each of reading and writing, its latest access to each region, oldest first.
History = dict[tuple[int, bool], dict[Region, Access]]


def conflicts(
    timeline: Timeline, buffer: Buffer, region: Region, writes: bool
) -> Iterator[tuple[Access, bool]]:
    """Earlier accesses that a new one has to follow and does not, each with whether it wrote."""
    for (number, wrote), accesses in buffer.history.items():
        if number == timeline.number or not (wrote or writes):
            continue
        seen = timeline.seen.get(number, 0)
        for other, access in reversed(accesses.items()):
            if access.tick <= seen:
                break
            if region.overlaps(other):
                yield access, wrote
                break


def check(timeline: Timeline, touches: Sequence[Touch], what: str, source: Source) -> None:
    for buffer, region, writes in touches:
        for earlier, wrote in conflicts(timeline, buffer, region, writes):
            kind = f"{'write' if writes else 'read'}-after-{'write' if wrote else 'read'}"
            fix = (
                "call stream_synchronize or synchronize first"
                if timeline.number == HOST
                else "record an event after the first, and make this stream wait for it"
            )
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
    access = Access(timeline, timeline.tick, timeline.seen, what, source)
    for buffer, region, writes in touches:
        accesses = buffer.history.setdefault((timeline.number, writes), {})
        accesses.pop(region, None)
        accesses[region] = access


def last_uses(buffer: Buffer) -> Ticks:
    ticks: dict[int, int] = {}
    for (number, _), accesses in buffer.history.items():
        ticks[number] = max(ticks.get(number, 0), next(reversed(accesses.values())).tick)
    return ticks
