"""Memory planning: a graph's intermediates and scratch share one arena, by lifetime."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from opbase.core.layout import Layout, round_up
from opbase.graph.memory.packing import LiveRange, extent, most_alive, pack
from opbase.graph.scheduling.dependencies import is_barrier
from opbase.graph.scheduling.liveness import moved
from opbase.graph.scheduling.schedule import Schedule
from opbase.runtime.device import Device
from opbase.runtime.launch.launch import Launch
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.pool import GRANULE
from opbase.runtime.memory.tensor import Tensor

# What needs memory: a buffer, or the number of a launch and of one of its scratch tensors.
Allocation = Buffer | tuple[int, int]


class MemoryPlan(NamedTuple):
    launches: list[Launch]  # with their intermediates and scratch in the arena
    unplanned: Sequence[Launch]  # the same, on the buffers that known values are followed in
    arena: Buffer
    least_bytes: int  # that any arena for this order of launches needs


def plan_memory(
    device: Device,
    launches: Sequence[Launch],
    schedule: Schedule,
    temporaries: Collection[Buffer],
    reuse: bool,
) -> MemoryPlan:
    live_ranges = _live_ranges(launches, schedule, temporaries, _safe_after(schedule))
    blocks = list(live_ranges.values())
    offsets = pack(blocks) if reuse else [0, *accumulate(b.size for b in blocks)][:-1]
    arena = Buffer(device, extent(blocks, offsets), "ddr", launches[0].source)
    offset_of = dict(zip(live_ranges, offsets, strict=True))

    def into_arena(tensor: Tensor) -> Tensor:
        offset = offset_of.get(tensor.buffer)
        return tensor if offset is None else Tensor(arena, tensor.layout, offset + tensor.offset)

    placed = [moved(launch, into_arena) for launch in launches]
    for number, launch in enumerate(placed):
        if layouts := _scratch(launch):
            launch.scratch = [Tensor(arena, x, offset_of[number, n]) for n, x in enumerate(layouts)]
    if schedule.lanes > 1:
        blocks = list(_live_ranges(launches, schedule, temporaries).values())
    return MemoryPlan(placed, launches, arena, most_alive(blocks))


def eager_peak(launches: Sequence[Launch], results: set[Buffer], held: set[Buffer]) -> int:
    """With memory for each result from its launch to its last use, or for good if it is held."""
    live_ranges = _live_ranges(launches, Schedule.in_order(len(launches)), results)
    end = len(launches)
    return most_alive([b._replace(end=end) if t in held else b for t, b in live_ranges.items()])


def footprint(buffers: Iterable[Buffer]) -> int:
    return sum(round_up(buffer.size, GRANULE) for buffer in buffers)


def _live_ranges(
    launches: Sequence[Launch],
    schedule: Schedule,
    buffers: Collection[Buffer],
    safe_after: Sequence[int] = (),
) -> dict[Allocation, LiveRange]:
    found: dict[Allocation, LiveRange] = {}
    for position, step in enumerate(schedule.steps):
        launch, end = launches[step.launch], safe_after[position] if safe_after else position + 1
        for tensor in (*launch.inputs, *launch.outputs):
            if tensor.buffer in buffers:
                known = found.get(tensor.buffer) or _block(tensor.buffer.size, position, end)
                found[tensor.buffer] = LiveRange(known.size, known.start, max(known.end, end))
        for number, layout in enumerate(_scratch(launch)):
            found[step.launch, number] = _block(layout.nbytes, position, end)
    return found


def _scratch(launch: Launch) -> list[Layout]:
    return [] if is_barrier(launch) else launch.compiled.scratch


def _block(size: int, start: int, end: int) -> LiveRange:
    return LiveRange(round_up(max(size, 1), GRANULE), start, end)


def _safe_after(schedule: Schedule) -> list[int]:
    """For each step, the position from which every step, on any lane, is ordered after it."""
    steps = schedule.steps
    safe = list(range(1, len(steps) + 1))
    for lane in range(schedule.lanes if schedule.lanes > 1 else 0):
        positions = [position for position, step in enumerate(steps) if step.lane == lane]
        follows = [*zip(*[steps[position].follows for position in positions], strict=True)]
        for position, step in enumerate(steps if positions else ()):
            if unordered := bisect_left(follows[step.lane], position):
                safe[position] = max(safe[position], positions[unordered - 1] + 1)
    return safe
