"""Which launches must wait for which, from the bytes that each touches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from opbase.core.dtypes import DType
from opbase.core.layout import Layout
from opbase.core.region import Region
from opbase.runtime.hazards.accesses import AccessTable, conflict
from opbase.runtime.launch.launch import Launch, touches_of
from opbase.runtime.memory.buffer import Buffer

Dependencies = list[set[int]]
# An access near more regions than this counts as a write to them all, which keeps the cost linear.
_MOST_NEIGHBOURS = 64


def is_barrier(queued: object) -> bool:
    """Anything but a plain launch, such as a collective, keeps its place among the others."""
    return type(queued) is not Launch


def dependencies(launches: Sequence[Launch]) -> Dependencies:
    """For each launch, earlier ones that it must follow. Those imply all the rest."""
    uses = Counter([tensor.buffer for launch in launches for tensor in launch.outputs])
    uses.update([t.buffer for launch in launches for t in launch.inputs if t.buffer in uses])
    # A buffer orders nothing if no launch writes it, or if only one touches it.
    tables: dict[Buffer, AccessTable[int]] = {b: AccessTable() for b, n in uses.items() if n > 1}
    found: Dependencies = []
    barrier = None
    for number, launch in enumerate(launches):
        earlier: set[int] = set()
        for buffer, region, writes in touches_of(launch.inputs, launch.outputs) if tables else ():
            if table := tables.get(buffer):
                region, writes = _widened(table, region, writes)
                earlier.update([other for other, _ in table.conflicts(region, writes)])
                table.note(region, writes, number, number)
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


def depends(first: Launch, second: Launch) -> bool:
    """Whether the bytes that the two touch fix their order."""
    return any(
        buffer is other and conflict(region, writes, other_region, other_writes)
        for buffer, region, writes in touches_of(first.inputs, first.outputs)
        for other, other_region, other_writes in touches_of(second.inputs, second.outputs)
    )


def _widened(table: AccessTable[int], region: Region, writes: bool) -> tuple[Region, bool]:
    near = [region, *table.near(region)]
    if len(near) <= _MOST_NEIGHBOURS:
        return region, writes
    start, end = min(each.offset for each in near), max(each.end for each in near)
    return Region(start, Layout.dense((end - start,), DType.UINT8)), True
