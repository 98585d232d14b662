"""Which accesses to a buffer must keep their order: those that share a byte, if one writes it.

The sanitiser, the scheduler and fusion all go by this.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

from opbase.core.region import Region, RegionIndex

T = TypeVar("T")
_FEW_REGIONS = 8


def conflict(first: Region, first_writes: bool, second: Region, second_writes: bool) -> bool:
    return (first_writes or second_writes) and (first == second or first.overlaps(second))


class _Uses(Generic[T]):
    __slots__ = ("reads", "write")

    def __init__(self, write: T | None = None) -> None:
        self.write = write
        self.reads: dict[Hashable, T] = {}


class AccessTable(Generic[T]):
    """The last write to each region of one buffer, and the reads since. They imply all earlier."""

    __slots__ = ("_index", "_uses")

    def __init__(self) -> None:
        self._uses: dict[Region, _Uses[T]] = {}
        self._index: RegionIndex | None = None

    def near(self, region: Region) -> Iterable[Region]:
        """All that overlap it, and few others."""
        return self._uses if self._index is None else self._index.near(region)

    def conflicts(
        self, region: Region, writes: bool, matters: Callable[[T], bool] | None = None
    ) -> Iterator[tuple[T, bool]]:
        """Those that a new access must follow, each with whether it wrote."""
        for other in self.near(region):
            uses = self._uses[other]
            earlier = [(read, False) for read in uses.reads.values()] if writes else []
            if uses.write is not None:
                earlier.append((uses.write, True))
            if matters is not None:  # asked first, since the overlap of strided views is dear
                earlier = [pair for pair in earlier if matters(pair[0])]
            if earlier and conflict(region, writes, other, earlier[-1][1]):
                yield from earlier

    def note(self, region: Region, writes: bool, access: T, reader: Hashable) -> None:
        """A read takes the place of the last one by the same `reader`."""
        if region not in self._uses:
            self._add(region)
        if not writes:
            self._uses[region].reads[reader] = access
            return
        self._uses[region] = _Uses(access)
        if len(self._uses) > 1 and region.layout.is_contiguous:
            for other in [*self.near(region)]:
                if other != region and region.offset <= other.offset and other.end <= region.end:
                    del self._uses[other]
                    if self._index is not None:
                        self._index.remove(other)

    def _add(self, region: Region) -> None:
        self._uses[region] = _Uses()
        if self._index is not None:
            self._index.add(region)
        elif len(self._uses) > _FEW_REGIONS:
            self._index = RegionIndex()
            for each in self._uses:
                self._index.add(each)
