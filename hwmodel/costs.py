"""What one instruction costs on a chip when nothing else competes for memory."""

from math import ceil, gcd
from typing import NamedTuple

from hwmodel.chip import Chip
from hwmodel.program import MatrixProduct, ScalarWork, Transfer, VectorWork, Work

FRACTAL = 16
# These go element by element, so narrower elements make a repeat longer.
_ELEMENT_RATE = frozenset({"exp", "div", "gather", "sort"})


class Cost(NamedTuple):
    issue: int  # cycles of the scalar unit
    occupancy: int  # cycles until the pipe takes its next instruction
    latency: int = 0  # further cycles until the result can be used
    link_bytes: float = 0.0  # asked of the chip-wide SRAM, in whole requests
    instructions: int = 1


def cost_of(work: Work, chip: Chip, miss_share: float = 0.0) -> Cost:
    """`miss_share` is the part of a read from global memory that comes from DDR."""
    issue = round(chip.scalar.issue)
    if isinstance(work, Transfer):
        return _transfer_cost(work, chip, miss_share)
    if isinstance(work, MatrixProduct):
        blocks = ceil(work.m / FRACTAL) * ceil(work.n / FRACTAL)
        return Cost(
            issue, blocks * ceil(work.k / chip.cube.depth[work.dtype]) + round(chip.cube.startup)
        )
    if isinstance(work, VectorWork):
        count = len(work.passes)
        return Cost(issue * count, ceil(_vector_cycles(work, chip)), instructions=count)
    if isinstance(work, ScalarWork):
        blocked = round(work.loads * chip.scalar.load)
        return Cost(issue + blocked, ceil(work.elements * chip.scalar.element))
    return Cost(1, 0, instructions=0)


def requested_bytes(burst_bytes: int, alignment: int, chip: Chip) -> float:
    """Bytes in the whole requests that a burst touches, averaged over where it may start."""
    request = chip.sram.sector
    while request < min(burst_bytes, chip.sram.line):
        request *= 2
    step = gcd(alignment, request)
    return ceil(burst_bytes / step) * step - step + request


def _transfer_cost(work: Transfer, chip: Chip, miss_share: float) -> Cost:
    route = chip.routes[work.route]
    width, latency = route.width, route.latency
    moved, link_bytes = float(work.burst_bytes), 0.0
    if "gm" in work.route:
        moved = requested_bytes(work.burst_bytes, work.alignment, chip)
        link_bytes = moved * work.bursts * work.lanes
        if work.reformat:
            width = min(width, chip.sram.reformat_width)
        width = 1 / ((1 - miss_share) / width + miss_share / min(width, chip.ddr.core_width))
        latency += miss_share * chip.ddr.latency
    if work.handover:
        latency += chip.launch.handover
    occupancy = route.setup + work.bursts * max(moved / width, route.burst)
    return Cost(round(chip.scalar.issue), ceil(occupancy), round(latency), link_bytes)


def _vector_cycles(work: VectorWork, chip: Chip) -> float:
    vector = chip.vector
    cycles = vector.startup * len(work.passes)
    for kind, repeats in work.passes:
        per_repeat: float = getattr(vector.repeat, kind)
        if kind in _ELEMENT_RATE:
            per_repeat *= 4 / work.itemsize
        cycles += repeats * per_repeat
    if work.bank_conflict:
        cycles += work.passes[0][1] * vector.bank_conflict
    return cycles
