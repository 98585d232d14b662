"""Finds the races that a missing `record_stream` leaves.

torch_npu gives a freed block back to the stream that allocated it, at once, though other streams
may still be using it. Our pool waits for them all, so this follows what torch_npu's would do.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary, finalize

from opbase.core.errors import OpbaseError, Status
from opbase.core.source import Source
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.pool import MIB
from opbase.runtime.stream import Stream


class _Use(NamedTuple):
    stream: int
    tick: int  # of the call's first task
    source: Source
    allocated_at: Source

    def precedes(self, stream: Stream) -> bool:
        other = [*stream.table][self.stream]
        ticks = {self.stream: min(self.tick, other.tick)}
        return stream.is_after(ticks) or stream.table.host.is_after(ticks)


@dataclass(eq=False)
class _Block:
    size: int
    home: int  # the stream that allocated it
    uses: dict[int, _Use] = field(default_factory=dict)  # the last on each other stream
    recorded: set[int] = field(default_factory=set)
    inherited: Sequence[_Use] = ()  # from the tensor that had it before, until its first use

    def unrecorded(self) -> list[_Use]:
        return [use for use in self.uses.values() if use.stream not in self.recorded]


class BlockReuse:
    """A buffer that it has not seen made is taken to be the default stream's."""

    def __init__(self, default_stream: int) -> None:
        self._default = default_stream
        self._blocks: WeakKeyDictionary[Buffer, _Block] = WeakKeyDictionary()
        self._freed: defaultdict[int, list[_Block]] = defaultdict(list)  # by their home

    def record_stream(self, buffer: Buffer, stream: int) -> None:
        self._block(buffer).recorded.add(stream)

    def note_allocations(self, buffers: Sequence[Buffer], stream: Stream) -> None:
        freed = self._freed[stream.number]
        for block in [*freed]:  # a finaliser may add to it meanwhile
            if all(use.precedes(stream) for use in block.unrecorded()):
                freed.remove(block)
        for buffer in buffers:
            block = self._blocks[buffer] = _Block(buffer.size, stream.number)
            # Small and large blocks have a pool each, and the best fit is taken.
            fitting = [
                each
                for each in freed
                if 0 < buffer.size <= each.size and (buffer.size > MIB) == (each.size > MIB)
            ]
            if fitting:
                freed.remove(taken := min(fitting, key=lambda each: each.size))
                block.inherited = taken.unrecorded()

    def note_uses(self, buffers: Sequence[Buffer], stream: Stream, source: Source) -> None:
        for buffer in buffers:
            block = self._block(buffer)
            inherited, block.inherited = block.inherited, ()
            for use in inherited:
                if not use.precedes(stream):
                    raise _race(use, stream, source)
            if block.home != stream.number:
                if not block.uses:
                    finalize(buffer, self._freed[block.home].append, block)
                use = _Use(stream.number, stream.tick + 1, source, buffer.source)
                block.uses[stream.number] = use

    def _block(self, buffer: Buffer) -> _Block:
        if buffer not in self._blocks:
            self._blocks[buffer] = _Block(buffer.size, self._default)
        return self._blocks[buffer]


def _race(use: _Use, stream: Stream, source: Source) -> OpbaseError:
    other = [*stream.table][use.stream]
    return OpbaseError(
        f"use-after-free race: {source} writes a new tensor on {stream}, which can get the memory "
        f"of the freed tensor from {use.allocated_at}, and is not ordered after that one's use on "
        f"{other} at {use.source}; call record_stream on it with {other} before it is freed",
        Status.RACE,
    )
