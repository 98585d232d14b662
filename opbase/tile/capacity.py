"""Checks that a stage's buffers fit the core."""

from dataclasses import dataclass

from hwmodel.units import format_size
from opbase.core.errors import Status
from opbase.core.layout import ceil_div
from opbase.core.source import Source
from opbase.tile.builder import KernelError
from opbase.tile.ir import Compute, Instruction, Loop, Storage, instructions, walk
from opbase.tile.plan import StagePlan

_SPACES = ("L1", "L0A", "L0B", "L0C", "UB")


@dataclass
class Tenant:
    """Something that takes room from instruction `first` to instruction `last`."""

    space: str
    label: str
    slots: int
    slot_bytes: int
    first: float
    last: float
    source: Source

    @property
    def size(self) -> int:
        return self.slots * self.slot_bytes


class BufferOverflow(KernelError):
    """`excess` is the room needed over the room there is."""

    space = ""
    excess = 1.0


def check_capacity(plan: StagePlan) -> None:
    tenants = _tenants(plan)
    for space in _SPACES:
        room: int = getattr(plan.chip.buffers, space.lower())
        own = [tenant for tenant in tenants if tenant.space == space]
        if sum(tenant.size for tenant in own) <= room:
            continue
        crowds = ([t for t in own if t.first <= newcomer.first <= t.last] for newcomer in own)
        crowd = max(crowds, key=lambda tenants: sum(tenant.size for tenant in tenants))
        if sum(tenant.size for tenant in crowd) > room:
            raise _overflow(space, room, crowd, plan.chip.name)


def _tenants(plan: StagePlan) -> list[Tenant]:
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
    tenants = []
    for storage, uses in used.items():
        if storage.owner is None:
            continue
        first, last = min(uses), max(uses)
        # Other pipes, or later iterations, use it while any instruction of the grid runs.
        overlaps = plan.users[storage].is_shared or storage.slots > 1
        for loop, (start, end) in extents.items():
            spans = loop.level > storage.owner.level or (overlaps and loop.level == 1)
            if spans and any(start <= use <= end for use in uses):
                first, last = min(first, start), max(last, end)
        shape = "x".join(str(size) for size in storage.capacity)
        name = f"scratch of {storage.scratch_of}" if storage.scratch_of else storage.name
        label = f"{name} {shape} {storage.dtype}"
        tenants.append(
            Tenant(
                storage.space,
                label,
                storage.slots,
                plan.slot_bytes(storage),
                first,
                last,
                storage.source,
            )
        )
    for instruction, number in position.items():
        if isinstance(instruction, Compute) and instruction.scratch_bytes:
            size, label = (
                ceil_div(instruction.scratch_bytes, plan.lanes),
                f"scratch of {instruction.name}",
            )
            tenants.append(Tenant("UB", label, 1, size, number, number + 0.5, instruction.source))
    return tenants


def _extent(loop: Loop, position: dict[Instruction, int]) -> tuple[float, float]:
    inside = instructions(loop.body)
    return (position[inside[0]], position[inside[-1]] + 0.5) if inside else (-1, -1)


def _overflow(space: str, room: int, crowd: list[Tenant], chip: str) -> BufferOverflow:
    needed = sum(tenant.size for tenant in crowd)
    lines = [
        f"{space} overflows on {chip}: the kernel needs {format_size(needed)} of "
        f"{format_size(room)}"
    ]
    lines += [
        f"  {t.label}: {t.slots} slot{'s' * (t.slots > 1)} of {format_size(t.slot_bytes)} "
        f"({t.source})"
        for t in crowd
    ]
    lines.append(f"Use fewer buffers, or tiles of at most {room * 100 // needed}% of this size")
    error = BufferOverflow(
        "\n".join(lines), Status.INVALID_PARAM, max(crowd, key=lambda t: t.size).source
    )
    error.space, error.excess = space, needed / room
    return error
