"""When each buffer of a stage takes room, and whether they all fit."""

from dataclasses import dataclass
from itertools import accumulate, product

from opbase.core.layout import ceil_div
from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import Compute, Instruction, Loop, instructions, walk
from opbase.tile.ir.plan import StagePlan

_SPACES = ("L1", "L0A", "L0B", "L0C", "UB")


@dataclass
class LiveRange:
    """Something that takes room from instruction `first` to instruction `last`."""

    space: str
    holds: Storage | Compute  # a buffer, or an instruction with scratch of its own
    slots: int
    slot_bytes: int
    first: float
    last: float

    @property
    def size(self) -> int:
        return self.slots * self.slot_bytes


def overflowing(plan: StagePlan) -> list[LiveRange]:
    """What is live at the peak in the first space that overflows; empty if none does."""
    if _all_fits_at_once(plan):
        return []
    ranges = _live_ranges(plan)
    for space, core in product(_SPACES, {live.holds.vector_core for live in ranges}):
        room = _room(plan, space)
        own = [
            live
            for live in ranges
            if live.space == space and live.holds.vector_core in (None, core)
        ]
        if sum(live.size for live in own) <= room:
            continue
        peak_ranges = _live_at_peak(own)
        if sum(live.size for live in peak_ranges) > room:
            return peak_ranges
    return []


def _all_fits_at_once(plan: StagePlan) -> bool:
    """The quick answer for most kernels, which need not reuse any room."""
    taken = dict.fromkeys(_SPACES, 0)
    for storage in {*plan.users, *plan.stage.kept}:
        if storage.space in taken:
            taken[storage.space] += storage.slots * plan.slot_bytes(storage)
    taken["UB"] += sum([i.scratch_bytes for i in plan.instructions if isinstance(i, Compute)])
    return all(size <= _room(plan, space) for space, size in taken.items())


def _room(plan: StagePlan, space: str) -> int:
    room: int = getattr(plan.chip.buffers, space.lower())
    return room


def _live_at_peak(ranges: list[LiveRange]) -> list[LiveRange]:
    """Those that are live when the most bytes are."""
    arrivals = [(live.first, False, live.size) for live in ranges]
    events = sorted(arrivals + [(live.last, True, -live.size) for live in ranges])
    totals = list(accumulate(change for *_, change in events))
    peak = events[totals.index(max(totals))][0]
    return [live for live in ranges if live.first <= peak <= live.last]


def _live_ranges(plan: StagePlan) -> list[LiveRange]:
    position = {instruction: number for number, instruction in enumerate(plan.instructions)}
    used: dict[Storage, list[float]] = {storage: [] for storage in plan.users}
    for instruction, number in position.items():
        for view in instruction.reads:
            used[view.storage].append(number)
        for view in instruction.writes:
            # A result may overwrite an operand that nothing needs afterwards.
            used[view.storage].append(number + 0.5 * isinstance(instruction, Compute))
    loops = [plan.stage, *[s for s in walk(plan.stage.body) if isinstance(s, Loop)]]
    extents = {loop: _extent(loop, position) for loop in loops}
    around: list[list[Loop]] = [[] for _ in position]
    for loop in loops:
        for instruction in instructions(loop.body):
            around[position[instruction]].append(loop)
    ranges = []
    for storage, uses in used.items():
        if storage.owner is None:
            continue
        first, last = min(uses), max(uses)
        # Other pipes, or later iterations, use it while any instruction of the grid runs.
        overlaps = plan.users[storage].is_shared or storage.slots > 1
        for loop in {loop for use in uses for loop in around[int(use)]}:
            is_held = overlaps and loop.level == 1
            if plan.stage.is_planned:
                is_held = storage.slots > 1 and loop is storage.owner and "L0" not in storage.space
            if is_held or loop.level > storage.owner.level:
                first, last = min(first, extents[loop][0]), max(last, extents[loop][1])
        if storage in plan.stage.kept:
            continue
        size = plan.slot_bytes(storage)
        ranges.append(LiveRange(storage.space, storage, storage.slots, size, first, last))
    ranges += [
        LiveRange(kept.space, kept, kept.slots, plan.slot_bytes(kept), 0, len(position))
        for kept in plan.stage.kept
    ]
    for instruction, number in position.items():
        if isinstance(instruction, Compute) and instruction.scratch_bytes:
            size = ceil_div(instruction.scratch_bytes, plan.lanes_of(instruction))
            ranges.append(LiveRange("UB", instruction, 1, size, number, number + 0.5))
    return ranges


def _extent(loop: Loop, position: dict[Instruction, int]) -> tuple[float, float]:
    inside = instructions(loop.body)
    return (position[inside[0]], position[inside[-1]] + 0.5) if inside else (-1, -1)
