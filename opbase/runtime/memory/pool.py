"""A caching pool of device memory in front of a slow driver, sized like torch_npu's."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from opbase.core.layout import round_up
from opbase.runtime.hazards.timeline import Ticks

MIB = 1 << 20
GRANULE = 512
SEGMENT_ALIGNMENT = 2 * MIB
_TRIED = tuple(range(-1, -9, -1))  # the latest of the freed blocks that a stream may still be using


@dataclass(eq=False, slots=True)
class Block:
    address: int
    size: int
    before: Block | None = None  # neighbours in the same segment
    after: Block | None = None
    is_free: bool = False


class Pool:
    """Best fit over segments from the driver. `on_growth` charges for each that it adds."""

    def __init__(self, capacity: int, base: int, on_growth: Callable[[], None]) -> None:
        self.capacity, self.reserved = capacity, 0
        self._next_address, self._on_growth = base, on_growth
        self._free: list[tuple[int, int]] = []  # size and address, in order
        self._blocks: dict[int, Block] = {}
        # Freed blocks that a stream may still be using, by size.
        self._in_flight: dict[int, list[tuple[Block, Ticks]]] = {}

    @property
    def largest_free(self) -> int:
        in_flight = [size for size, waiting in self._in_flight.items() if waiting]
        return max([*in_flight, self._free[-1][0] if self._free else 0])

    @property
    def blocks_in_flight(self) -> int:
        return sum(map(len, self._in_flight.values()))

    def take(self, size: int, done: Callable[[Ticks], bool]) -> Block | None:
        """`done` says whether the new owner comes after a block's last uses."""
        size += -size % GRANULE
        waiting = self._in_flight.get(size)
        if waiting:
            for back in _TRIED[: len(waiting)]:
                if done(waiting[back][1]):
                    return waiting.pop(back)[0]
        position = bisect_left(self._free, (size, 0))
        if position < len(self._free):
            return self._split(self._unlist(self._blocks[self._free[position][1]]), size)
        segment = self.from_driver(_segment_size(size)) or self.from_driver(size)
        if segment is None:
            return None
        self._on_growth()
        return self._split(segment, size)

    def give_back(self, block: Block, last_uses: Ticks) -> None:
        if last_uses:
            self._in_flight.setdefault(block.size, []).append((block, last_uses))
        else:
            self._coalesce(block)

    def collect(self, done: Callable[[Ticks], bool]) -> None:
        """Makes the freed blocks whose last uses are over available to everyone."""
        in_flight, self._in_flight = self._in_flight, {}
        for waiting in in_flight.values():
            for block, last_uses in waiting:
                self.give_back(block, {} if done(last_uses) else last_uses)

    def from_driver(self, size: int) -> Block | None:
        if self.reserved + size > self.capacity:
            self.release_idle_segments()
        if self.reserved + size > self.capacity:
            return None
        self.reserved += size
        segment = Block(self._next_address, size)
        self._next_address += round_up(size, SEGMENT_ALIGNMENT)
        return segment

    def to_driver(self, segment: Block) -> None:
        self.reserved -= segment.size

    def imitate(
        self, other: Pool, held: Iterable[Block], translate: Callable[[Ticks], Ticks]
    ) -> dict[Block, Block]:
        """Makes this new pool behave as `other` would. Returns its copies of the `held` blocks."""
        self.reserved, self._next_address = other.reserved, other._next_address
        in_flight = [entry for waiting in other._in_flight.values() for entry in waiting]
        blocks = [*held, *other._blocks.values(), *[block for block, _ in in_flight]]
        copies = {block: Block(block.address, block.size) for block in blocks}
        taken = Block(0, 0)  # stands for every other neighbour, which stays in use
        for block, copy in copies.items():
            copy.before = block.before and copies.get(block.before, taken)
            copy.after = block.after and copies.get(block.after, taken)
            if block.is_free:
                self._list(copy)
        for block, last_uses in in_flight:
            self.give_back(copies[block], translate(last_uses))
        return copies

    def release_idle_segments(self) -> None:
        for block in list(self._blocks.values()):
            if block.before is None and block.after is None:
                self.to_driver(self._unlist(block))

    def _split(self, block: Block, size: int) -> Block:
        if block.size > size:
            rest = Block(block.address + size, block.size - size, block, block.after)
            if block.after is not None:
                block.after.before = rest
            block.size, block.after = size, rest
            self._list(rest)
        return block

    def _coalesce(self, block: Block) -> None:
        if block.before is not None and block.before.is_free:
            block = _joined(self._unlist(block.before), block)
        if block.after is not None and block.after.is_free:
            block = _joined(block, self._unlist(block.after))
        self._list(block)

    def _list(self, block: Block) -> None:
        block.is_free, self._blocks[block.address] = True, block
        insort(self._free, (block.size, block.address))

    def _unlist(self, block: Block) -> Block:
        block.is_free = False
        del (
            self._blocks[block.address],
            self._free[bisect_left(self._free, (block.size, block.address))],
        )
        return block


def _joined(first: Block, second: Block) -> Block:
    first.size, first.after = first.size + second.size, second.after
    if second.after is not None:
        second.after.before = first
    return first


def _segment_size(size: int) -> int:
    return 2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else round_up(size, 2 * MIB)
