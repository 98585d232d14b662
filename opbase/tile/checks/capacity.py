"""Checks that a stage's buffers fit the core."""

from hwmodel.spec.units import format_size
from opbase.core.layout import FRACTAL_ROWS, Shape
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.live_ranges import LiveRange, overflowing
from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import TracedKernel
from opbase.tile.ir.plan import StagePlan


class BufferOverflow(KernelError):
    """`excess` is the room needed over the room there is."""

    space = ""
    excess = 1.0
    fitting = ""  # the largest tiling that does fit, where one has been found
    estimate = ""  # otherwise, the largest tile if all buffers shrink in proportion

    def __str__(self) -> str:
        largest = f"tiling that fits is {self.fitting}"
        if not self.fitting:
            largest = f"tile that fits is about {self.estimate}"
        return f"{self.args[0]}\nUse fewer buffers or smaller tiles: the largest {largest}"


def check_stages(kernel: TracedKernel, first: int = 0) -> None:
    """Checks that a kernel fits from that stage on, without lowering it."""
    for stage in kernel.stages[first:]:
        check_capacity(StagePlan(stage, kernel.chip))


def check_capacity(plan: StagePlan) -> None:
    if ranges := overflowing(plan):
        space = ranges[0].space
        raise _overflow(space, getattr(plan.chip.buffers, space.lower()), ranges, plan.chip.name)


def _described(live: LiveRange) -> str:
    holds = live.holds
    name = f"scratch of {holds.name}"
    if isinstance(holds, Storage):
        name = f"{holds.label} {_spelled(holds.capacity)} {holds.dtype}"
    slots = f"{live.slots} slot{'s' * (live.slots > 1)}"
    return f"{name}: {slots} of {format_size(live.slot_bytes)} ({holds.source})"


def _overflow(space: str, room: int, peak_ranges: list[LiveRange], chip: str) -> BufferOverflow:
    needed = sum(live.size for live in peak_ranges)
    heading = (
        f"{space} overflows on {chip}: the kernel needs {format_size(needed)} of "
        f"{format_size(room)}"
    )
    buffers = [live.holds for live in peak_ranges if isinstance(live.holds, Storage)]
    largest = max(buffers, key=lambda storage: storage.slot_bytes)
    error = BufferOverflow(
        "\n  ".join([heading, *map(_described, peak_ranges)]), source=largest.source
    )
    error.space, error.excess = space, needed / room
    error.estimate = _spelled(_shrunk(largest.capacity, room, needed))
    return error


def _shrunk(shape: Shape, room: int, needed: int) -> Shape:
    """Its longest axis cut in proportion, in whole fractals."""
    axis = shape.index(max(shape))
    size = max(shape[axis] * room // needed // FRACTAL_ROWS * FRACTAL_ROWS, 1)
    return (*shape[:axis], size, *shape[axis + 1 :])


def _spelled(shape: Shape) -> str:
    return "x".join(map(str, shape))
