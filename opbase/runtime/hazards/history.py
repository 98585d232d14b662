"""The accesses to one buffer that later ones may have to follow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from opbase.core.region import Region
from opbase.core.source import Source
from opbase.runtime.hazards.accesses import AccessTable
from opbase.runtime.hazards.timeline import Ticks, Timeline


class Access(NamedTuple):
    timeline: Timeline
    tick: int
    seen: Ticks
    what: str
    source: Source

    def position(self) -> Ticks:
        return {**self.seen, self.timeline.number: self.tick}


class History:
    """Most buffers stay on one stream, so accesses are only logged until another stream asks."""

    __slots__ = ("_table", "last_uses", "last_writes", "log")

    def __init__(self) -> None:
        self.last_uses: dict[int, int] = {}  # each stream's tick
        self.last_writes: dict[int, int] = {}
        self.log: list[tuple[Region, bool, Access]] = []
        self._table: AccessTable[Access] | None = None

    def conflicts(
        self, timeline: Timeline, region: Region, writes: bool
    ) -> Iterator[tuple[Access, bool]]:
        """Earlier accesses that a new one must follow and does not, each with whether it wrote."""
        table = self._table = self._table or AccessTable()
        for touched, wrote, access in self.log:
            table.note(touched, wrote, access, access.timeline.number)
        self.log.clear()
        return table.conflicts(
            region, writes, lambda each: not timeline.is_after({each.timeline.number: each.tick})
        )


# Buffers share this one until their first access, so that a long queue holds few objects.
UNUSED = History()
