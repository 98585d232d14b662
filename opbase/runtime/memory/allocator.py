"""A device's memory: placing buffers, taking them back, and keeping count."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable, Sequence

from hwmodel.spec.units import format_size
from hwmodel.system.machine import Machine
from hwmodel.system.trace import MemorySample, record
from opbase.core.errors import OpbaseError, Status
from opbase.core.garbage import collector
from opbase.core.log import log
from opbase.core.source import Source
from opbase.runtime.hazards.timeline import HOST, Ticks, Timeline
from opbase.runtime.host import Host
from opbase.runtime.memory.buffer import Buffer, Observer, Placement
from opbase.runtime.memory.pool import Block, Pool
from opbase.runtime.memory.usage import MemoryStats

_PINNED_CAPACITY = 1 << 40
_BLOCKS_A_WAIT = 32
_GARBAGE_GROWTH, _GARBAGE_BYTES = 1.25, 256 << 20


class Allocator:
    def __init__(self, machine: Machine, host: Host, warm: bool, drain: Callable[[], None]) -> None:
        """`drain` lets all work finish. A `warm` pool grows in no time."""
        self._machine, self._host, self._warm, self._drain = machine, host, warm, drain
        chip = machine.chip
        self._alloc_us = chip.host.pool_alloc
        self.live_bytes = self.peak_bytes = self._waits = 0
        capacities = {"ddr": chip.ddr.size, "sram": chip.sram.size, "pinned": _PINNED_CAPACITY}
        self._pools = {
            placement: Pool(capacity, number << 56, self._grow)
            for number, (placement, capacity) in enumerate(capacities.items(), 1)
        }
        self._ddr, self._sram = self._pools["ddr"], self._pools["sram"]
        # A finaliser can run at any point of any thread, so it only leaves a note.
        self._abandoned: deque[tuple[Block, Placement, bool, Ticks]] = deque()
        # What only cycles of garbage held stays in use until the program asks for a collection.
        self._in_garbage: list[tuple[Block, Placement, bool, Ticks]] = []
        self._collections = collector.asked
        self._garbage_limit: float | None = None
        self.observer: Observer | None = None
        self.unfreed: dict[Buffer, None] = {}  # from malloc, which only `free` gives back

    @property
    def reserved_bytes(self) -> int:
        return self._ddr.reserved + self._sram.reserved

    def stats(self) -> MemoryStats:
        self.reclaim()
        largest = max(self._ddr.largest_free, self._sram.largest_free)
        return MemoryStats(self.live_bytes, self.peak_bytes, self.reserved_bytes, largest)

    def place(self, buffer: Buffer, owner: Timeline | None = None) -> None:
        """Gives a buffer memory that nothing unordered with `owner`, or the host, still uses."""
        owner = owner or self._host
        if self._abandoned or self._collections != collector.asked:
            self.reclaim()
        if self.observer is not None:
            self.observer.on_allocation(buffer)
        if not buffer.size:
            return
        block = self._take(buffer, owner)
        if block is None:
            self._wait_for_memory(buffer)
            gc.collect()
            self.reclaim()
            self._pools[buffer.placement].collect(lambda _: True)
            block = self._take(buffer, owner)
        if block is None:
            raise self.out_of_memory(buffer)
        buffer.block = block
        self._count(buffer.placement, block.size)

    def release(self, buffer: Buffer, source: Source) -> None:
        self.abandon(buffer)
        self.unfreed.pop(buffer, None)
        buffer.block, buffer.freed_at = None, source
        self.reclaim()

    def abandon(self, buffer: Buffer) -> None:
        if buffer.block is not None:
            uses = buffer.history.last_uses
            notes = self._in_garbage if collector.is_unasked else self._abandoned
            notes.append((buffer.block, buffer.placement, buffer.pooled, uses))

    def bound_garbage(self) -> None:
        """At a wait for the device: collects garbage if live memory has grown by a quarter."""
        self.reclaim()
        if self._garbage_limit is not None:
            if self.live_bytes <= self._garbage_limit:
                return
            gc.collect()
            self.reclaim()
        self._garbage_limit = _GARBAGE_GROWTH * self.live_bytes + _GARBAGE_BYTES

    def reclaim(self) -> None:
        if self._collections != collector.asked:
            self._collections, garbage, self._in_garbage = collector.asked, self._in_garbage, []
            notes = [*garbage, *[self._abandoned.popleft() for _ in range(len(self._abandoned))]]
            self._abandoned += sorted(notes, key=lambda note: note[0].address)
        while self._abandoned:
            block, placement, pooled, uses = self._abandoned.popleft()
            # A block grows when it joins a free neighbour.
            pool, size = self._pools[placement], block.size
            if pooled:
                pool.give_back(block, {} if self._host.is_after(uses) else uses)
            else:
                pool.to_driver(block)
            self._count(placement, -size)

    def release_idle(self) -> None:
        """Gives the driver the segments of which no block is in use."""
        self.reclaim()
        self.collect(fully=True)
        self._ddr.release_idle_segments()
        self._count("ddr", 0)

    def collect(self, fully: bool) -> None:
        """After the host has waited, more of the freed memory is safe for any stream.

        Where much of it stays in use, only some waits look through it, to keep their cost even.
        """
        self._waits += 1
        if fully or self._waits * _BLOCKS_A_WAIT >= self._ddr.blocks_in_flight:
            self._waits = 0
            for pool in self._pools.values():
                pool.collect(self._host.is_after)

    def imitate(
        self, other: Allocator, stream: Timeline, buffers: Sequence[Buffer]
    ) -> dict[Block, Block]:
        """Takes on another device's state, for a dry run. Returns its blocks for the buffers."""
        other.reclaim()
        self.live_bytes = self.peak_bytes = other.live_bytes

        def translate(uses: Ticks) -> Ticks:
            """Only whether `stream` comes after them matters."""
            unseen = {n: tick for n, tick in uses.items() if not other._host.is_after({n: tick})}
            return {0: 0} if stream.is_after(unseen) else {HOST: 1}

        blocks: dict[Block, Block] = {}
        for placement, pool in self._pools.items():
            held = [b.block for b in buffers if b.block is not None and b.placement == placement]
            blocks |= pool.imitate(other._pools[placement], held, translate)
        return blocks

    def out_of_memory(self, buffer: Buffer) -> OpbaseError:
        pool = self._pools[buffer.placement]
        return OpbaseError(
            f"out of memory in {buffer.placement.upper()}: {format_size(buffer.size)} wanted at "
            f"{buffer.source}, with {format_size(pool.reserved)} of {format_size(pool.capacity)} "
            f"taken{_in_pieces(pool)}; free tensors, make them smaller, or choose a chip with more "
            "memory",
            Status.OUT_OF_MEMORY,
        )

    def _wait_for_memory(self, buffer: Buffer) -> None:
        """Memory that was freed under running work is usable once that work is over."""
        log.info("waiting for the device, to find memory for %s", buffer)
        try:
            self._drain()
        except OpbaseError as error:
            # The work may be a collective that other ranks have yet to call.
            raise self.out_of_memory(buffer) if error.status is Status.DEADLOCK else error from None

    def _take(self, buffer: Buffer, owner: Timeline) -> Block | None:
        pool = self._pools[buffer.placement]
        if not buffer.pooled:
            if segment := pool.from_driver(buffer.size):
                self._call_driver()
            return segment
        self._host.spend("alloc", self._alloc_us)
        return pool.take(buffer.size, owner.is_after)

    def _grow(self) -> None:
        if not self._warm:
            self._call_driver()

    def _call_driver(self) -> None:
        log.debug("the driver allocates a segment")
        self._host.spend("driver alloc", self._machine.chip.host.driver_alloc)

    def _count(self, placement: Placement, change: int) -> None:
        if placement == "pinned":
            return
        machine = self._machine
        if placement == "sram":
            machine.l2.size -= change
        live = self.live_bytes = self.live_bytes + change
        if live > self.peak_bytes:
            self.peak_bytes = live
        fields = (machine.host.now_us, live, self._ddr.reserved + self._sram.reserved)
        machine.trace.memory.append(record(MemorySample, fields))


def _in_pieces(pool: Pool) -> str:
    if not pool.largest_free:
        return ""
    return f", of which the largest free piece is {format_size(pool.largest_free)}"
