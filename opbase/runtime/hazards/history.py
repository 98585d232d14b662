"""The accesses to one buffer that later ones may have to follow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from opbase.core.region import Region, RegionIndex
from opbase.core.source import Source
from opbase.runtime.hazards.timeline import Ticks, Timeline

_FEW_REGIONS = 8


class Access(NamedTuple):
    timeline: Timeline
    tick: int
    seen: Ticks
    what: str
    source: Source

    def position(self) -> Ticks:
        return {**self.seen, self.timeline.number: self.tick}


@dataclass(slots=True)
class _Uses:
    """The last write to a region, and each stream's last read since."""

    write: Access | None = None
    reads: dict[int, Access] = field(default_factory=dict)


class History:
    """Most buffers stay on one stream, so accesses are only logged until another stream asks."""

    __slots__ = ("_index", "_regions", "last_uses", "last_writes", "log")

    def __init__(self) -> None:
        self.last_uses: dict[int, int] = {}  # each stream's tick
        self.last_writes: dict[int, int] = {}
        self.log: list[tuple[Region, bool, Access]] = []
        self._regions: dict[Region, _Uses] | None = None
        self._index: RegionIndex | None = None

    def conflicts(
        self, timeline: Timeline, region: Region, writes: bool
    ) -> Iterator[tuple[Access, bool]]:
        """Earlier accesses that a new one must follow and does not, each with whether it wrote."""
        regions = self._sorted_out()
        for other in regions if self._index is None else self._index.near(region):
            uses = regions[other]
            earlier = [(access, False) for access in uses.reads.values()] if writes else []
            unordered = [
                (access, wrote)
                for access, wrote in (*earlier, (uses.write, True))
                if access is not None
                and not timeline.is_after({access.timeline.number: access.tick})
            ]
            if unordered and region.overlaps(other):
                yield from unordered

    def _sorted_out(self) -> dict[Region, _Uses]:
        regions = self._regions = self._regions or {}
        for region, writes, access in self.log:
            if region not in regions:
                regions[region] = _Uses()
                if self._index is not None:
                    self._index.add(region)
            if writes:
                regions[region] = _Uses(access)
            else:
                regions[region].reads[access.timeline.number] = access
        self.log.clear()
        if self._index is None and len(regions) > _FEW_REGIONS:
            self._index = RegionIndex()
            for region in regions:
                self._index.add(region)
        return regions


# Buffers share this one until their first access, so that a long queue holds few objects.
UNUSED = History()
