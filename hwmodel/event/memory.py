"""Global memory as the cores meet it: L2, and a queue at each of L2's ports and at DDR."""

from collections.abc import Callable
from math import exp
from typing import NamedTuple

import simpy

from hwmodel.event.l2 import SectorCache
from hwmodel.event.sectors import Sectors
from hwmodel.program.costs import queued_time
from hwmodel.program.lanes import Stall
from hwmodel.spec.chip import Chip

# The mix of reads and writes that turns DDR's bus around is that of about so many recent bytes.
_MIX_BYTES = 16 << 20
# DDR's load is its busy share of about this long.
_LOAD_US = 3.0
_MOST_FETCHES = 4096


class Channel:
    """Serves copies one after another, in the order in which they start.

    `shared` stretches a service time if DMA engines or collectives are using the link too.
    """

    def __init__(self, chip: Chip, shared: Callable[[float], float] | None = None) -> None:
        self._chip, self._shared = chip, shared
        self._free_us = 0.0

    def serve(self, now: float, busy_us: float, alone_us: float) -> float:
        """How long until a copy that would take `alone_us` by itself has had its turn."""
        wait = self._free_us - now if self._free_us > now else 0.0
        pace = alone_us / (wait + busy_us) if wait + busy_us > alone_us else 1.0
        service = queued_time(busy_us, pace, self._chip)
        turn = wait + (service if self._shared is None else self._shared(service))
        self._free_us = now + turn
        return turn


class Request(NamedTuple):
    """One core's copy to or from global memory. Times are those of a hit, unless they say so."""

    is_write: bool
    link_bytes: float
    occupancy_us: float
    latency_us: float
    miss_us: float  # how much longer it holds its pipe if all of it misses
    bank_us: float = 0.0  # how much longer again, if DDR is fully busy


class Traffic:
    """What one kernel has asked of memory."""

    def __init__(self) -> None:
        self.ddr_read_bytes = self.ddr_write_bytes = self.ddr_us = 0.0


class GlobalMemory:
    def __init__(
        self, env: simpy.Environment, chip: Chip, share_ddr: Callable[[float], float] | None = None
    ) -> None:
        self.env, self.chip = env, chip
        self.l2 = SectorCache(chip.sram.size // chip.sram.sector)
        self._ddr = Channel(chip, share_ddr)
        self._ports = (Channel(chip), Channel(chip))  # for reads, and for writes
        self._recent = (0.0, 0.0)  # bytes read from DDR, and written to it
        self._load = (0.0, 0.0)  # of DDR, and when that was
        self._arrivals: dict[int, float] = {}  # of fetches, by stamp
        self.kept = 0  # operations whose times its kernels have kept for their timelines

    def copy(
        self, request: Request, sectors: Sectors | None, traffic: Traffic
    ) -> tuple[float, float, float, Stall]:
        """A copy that starts now. With no `sectors` it is to memory that never leaves the SRAM.

        Returns how long it holds its pipe, when it lands, how long it queues, and where.

        own = occupancy + miss share * miss time
        held = max(own + miss share * bank waits * DDR's load, its turn at L2, its turn at DDR)
        landed = max(held + latency + miss share * DDR latency, arrival of another core's fetch)
        """
        now, chip = self.env.now, self.chip
        is_write, link_bytes, alone, latency, miss_us, bank_us = request
        fetched = written_back = last_user = 0
        is_cached_read, miss_share = False, 0.0
        if sectors is not None:
            _, _, offsets, bypass = sectors
            is_cached_read = not (bypass or is_write)
            if bypass:
                fetched, written_back = len(offsets), len(offsets) * is_write
            else:
                fetched, written_back, last_user = self.l2.touch(sectors, is_write)
            if is_write:
                fetched = 0  # sectors have byte masks, so a write never reads
            elif fetched:
                miss_share = fetched / len(offsets)
                alone += miss_share * miss_us
                latency += miss_share * chip.ddr.latency / chip.clock

        turn = self._ports[is_write].serve(now, link_bytes / chip.sram.bandwidth, alone)
        queue = Stall.L2
        if fetched or written_back:
            busy_us = self._ddr_us(fetched, written_back, traffic)
            bank_waits = miss_share * bank_us * self._add_load(busy_us)
            at_ddr = max(self._ddr.serve(now, busy_us, alone), alone + bank_waits)
            if at_ddr > turn:
                turn, queue = at_ddr, Stall.DDR
        held = turn if turn > alone else alone
        landed = held + latency
        if is_cached_read:
            awaited = self._arrivals.get(last_user, 0.0) - now
            if awaited > landed:
                landed = awaited
            if fetched or awaited > 0:
                self._expect(now + (landed if fetched else awaited))
        return held, landed, held - alone, queue

    def _add_load(self, busy_us: float) -> float:
        load, then = self._load
        load = load * exp((then - self.env.now) / _LOAD_US) + busy_us / _LOAD_US
        self._load = load, self.env.now
        return min(load, 1.0)

    def _expect(self, arrival_us: float) -> None:
        """Notes when the sectors of the latest copy will have come from DDR."""
        if len(self._arrivals) > _MOST_FETCHES:
            self._arrivals = {s: t for s, t in self._arrivals.items() if t > self.env.now}
        self._arrivals[self.l2.clock] = arrival_us

    def _ddr_us(self, fetched: int, written_back: int, traffic: Traffic) -> float:
        """What these sectors add to the time that DDR's recent traffic takes."""
        ddr, sector = self.chip.ddr, self.chip.sram.sector
        read, written = fetched * sector, written_back * sector
        decay = exp(-(read + written) / _MIX_BYTES)
        before = (self._recent[0] * decay, self._recent[1] * decay)
        self._recent = (before[0] + read, before[1] + written)
        busy_us = (ddr.busy_bytes(*self._recent) - ddr.busy_bytes(*before)) / ddr.bandwidth
        traffic.ddr_read_bytes += read
        traffic.ddr_write_bytes += written
        traffic.ddr_us += busy_us
        return busy_us
