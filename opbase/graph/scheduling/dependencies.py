"""Which launches must wait for which, from the bytes that each touches."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from opbase.core.dtypes import DType
from opbase.core.layout import Layout
from opbase.core.region import Region
from opbase.runtime.launch.launch import Launch
from opbase.runtime.memory.buffer import Buffer

Dependencies = list[set[int]]
# An access near more regions than this counts as a write to them all, which keeps the cost linear.
_MOST_NEIGHBOURS = 64
_START = attrgetter("start")


def is_barrier(queued: object) -> bool:
    """Anything but a plain launch, such as a collective, keeps its place among the others."""
    return type(queued) is not Launch


def dependencies(launches: Sequence[Launch]) -> Dependencies:
    """For each launch, earlier ones that it must follow. Those imply all the rest."""
    buffers: dict[Buffer, _Accesses] = defaultdict(_Accesses)
    found: Dependencies = []
    barrier = None
    for number, launch in enumerate(launches):
        earlier: set[int] = set()
        for tensor in launch.inputs:
            buffers[tensor.buffer].note(tensor.region, number, False, earlier)
        for tensor in launch.outputs:
            buffers[tensor.buffer].note(tensor.region, number, True, earlier)
        earlier.discard(number)
        if is_barrier(launch):
            earlier.update(range(barrier or 0, number))
            barrier = number
        elif barrier is not None:
            earlier.add(barrier)
        found.append(earlier)
    return found


def is_chain(launches: Iterable[Launch]) -> bool:
    """A quick test for the common case that each launch uses the result of the one before."""
    produced = None
    for launch in launches:
        if produced is not None:
            for tensor in (*launch.inputs, *launch.outputs):
                if tensor.buffer is produced.buffer and tensor.offset == produced.offset:
                    break
            else:
                return False
        produced = launch.outputs[0] if launch.outputs else None
    return True


@dataclass(eq=False, slots=True)
class _Use:
    """The last write to a region, and the reads since."""

    region: Region
    start: int = 0
    end: int = 0
    writer: int | None = None
    readers: list[int] = field(default_factory=list)

    def add(self, launch: int, writes: bool) -> None:
        if writes:
            self.writer, self.readers = launch, []
        else:
            self.readers.append(launch)

    def collect(self, writes: bool, into: set[int]) -> None:
        if self.writer is not None:
            into.add(self.writer)
        if writes:
            into.update(self.readers)


class _Accesses:
    """The uses of one buffer. Most buffers have one region, and never need the index."""

    __slots__ = ("_by_length", "_only")

    def __init__(self) -> None:
        self._only: _Use | None = None
        self._by_length: dict[int, list[_Use]] = {}  # by the length's bits, in order of start

    def note(self, region: Region, launch: int, writes: bool, into: set[int]) -> None:
        if not self._by_length:
            only = self._only = self._only or _Use(region)
            if only.region == region:
                only.collect(writes, into)
                only.add(launch, writes)
                return
            self._index(only)
        start, end = region.offset, region.offset + region.layout.span_bytes
        near = self._near(start, end)
        if len(near) > _MOST_NEIGHBOURS:
            start, end = min(start, *map(_START, near)), max(end, *[use.end for use in near])
            region, writes = Region(start, Layout.dense((end - start,), DType.UINT8)), True
            near = self._near(start, end)
        covers, own = writes and region.layout.is_contiguous, None
        for use in near:
            if use.region == region:
                own = use
            elif not region.overlaps(use.region):
                continue
            use.collect(writes, into)
            if covers and use is not own and start <= use.start and use.end <= end:
                self._by_length[(use.end - use.start).bit_length()].remove(use)
        (own or self._index(_Use(region))).add(launch, writes)

    def _index(self, use: _Use) -> _Use:
        length = use.region.layout.span_bytes
        use.start, use.end = use.region.offset, use.region.offset + length
        insort(self._by_length.setdefault(length.bit_length(), []), use, key=_START)
        return use

    def _near(self, start: int, end: int) -> list[_Use]:
        near = []
        for bits, uses in self._by_length.items():
            first = bisect_left(uses, start - (1 << bits), key=_START)
            near += [u for u in uses[first : bisect_left(uses, end, key=_START)] if u.end > start]
        return near
