"""L2 as a write-back cache of real addresses: fully associative, least recently used out.

It is kept sector by sector. Each copy stamps the sectors that it touches with its own number, and
is added to a log. Eviction takes the oldest copies from the log, and drops those of their sectors
that no later copy has stamped.
"""

from __future__ import annotations

from collections import deque

import numpy as np

from hwmodel.event.sectors import Sectors
from hwmodel.program.addresses import Ints

_ABSENT = 0
_LEAST_LOG = 100_000


class SectorCache:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.held = capacity, 0  # in sectors
        self._stamps = np.zeros(0, np.int32)
        self._dirty = np.zeros(0, np.bool_)
        self._log: deque[tuple[int, Sectors]] = deque()
        self.clock, self._longest_log = 0, _LEAST_LOG

    def touch(self, sectors: Sectors, write: bool) -> tuple[int, int, int]:
        """Returns the sectors that were absent, the dirty ones that it evicted, and the stamp that
        its final sector had. Its own stamp is then `clock`.
        """
        first, end, offsets, _ = sectors
        if end > len(self._stamps):
            self._grow(2 * end)
        self.clock += 1
        stamps = self._stamps[first:end]
        before = stamps.take(offsets)
        stamps[offsets] = self.clock
        if write:
            self._dirty[first:end][offsets] = True
        self._log.append((self.clock, sectors))
        if len(self._log) > self._longest_log:
            self._shorten_log()
        absent = len(offsets) - int(np.count_nonzero(before))
        self.held += absent
        written_back = self._evict() if self.held > self.capacity else 0
        return absent, written_back, before.item(-1)

    def invalidate(self, first: int, end: int) -> None:
        """Forgets sectors that a DMA engine has overwritten in DDR."""
        held = first + np.flatnonzero(self._stamps[first:end])
        self._stamps[held], self._dirty[held] = _ABSENT, False
        self.held -= len(held)

    def _evict(self) -> int:
        dirty = 0
        while (excess := self.held - self.capacity) > 0:
            own = self._still_of(*self._log[0])
            if len(own) <= excess:
                self._log.popleft()
            own = own[:excess]
            dirty += int(np.count_nonzero(self._dirty[own]))
            self._stamps[own], self._dirty[own] = _ABSENT, False
            self.held -= len(own)
        return dirty

    def _still_of(self, stamp: int, sectors: Sectors) -> Ints:
        first, _, offsets, _ = sectors
        numbers = first + offsets
        return numbers.compress(self._stamps.take(numbers) == stamp)

    def _shorten_log(self) -> None:
        self._log = deque(entry for entry in self._log if len(self._still_of(*entry)))
        self._longest_log = max(2 * len(self._log), _LEAST_LOG)

    def _grow(self, count: int) -> None:
        # Pages of zeros take no host memory until they are written, so only held sectors move.
        held = np.flatnonzero(self._stamps)
        stamps, dirty = np.zeros(count, np.int32), np.zeros(count, np.bool_)
        stamps[held], dirty[held] = self._stamps[held], self._dirty[held]
        self._stamps, self._dirty = stamps, dirty
