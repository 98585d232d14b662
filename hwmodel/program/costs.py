"""What one instruction costs on a chip when nothing else competes for memory."""

from math import ceil, gcd
from typing import NamedTuple

from hwmodel.program.instructions import (
    CrossCoreFlag,
    MatrixProduct,
    ScalarWork,
    Transfer,
    VectorWork,
    Work,
)
from hwmodel.spec.blocks import BLOCK_BYTES, FRACTAL_ROWS
from hwmodel.spec.chip import Amount, Chip

# No measurement has a pitch that would crowd the banks more.
_MOST_IN_ONE_BANK = 4
# The most rows of which a copy's latency was measured.
_ROWS_IN_CONVERSION = 256
# These go element by element, so narrower elements make a repeat longer.
_ELEMENT_RATE = frozenset({"exp", "div", "gather", "sort"})


class Cost(NamedTuple):
    issue: int  # cycles of the scalar unit
    occupancy: int  # cycles until the pipe takes its next instruction
    latency: int = 0  # further cycles until the result can be used
    link_bytes: float = 0.0  # asked of the chip-wide SRAM, in whole requests
    instructions: int = 1
    miss_cycles: float = 0.0  # how much longer it holds the pipe if all its bytes come from DDR
    early: int = 0  # cycles before its end at which others may go on
    bank_cycles: float = 0.0  # how much longer again than `miss_cycles`, if DDR is fully busy


def cost_of(work: Work, chip: Chip) -> Cost:
    """A read from global memory is priced as a hit in L2."""
    issue = round(chip.scalar.issue)
    if isinstance(work, Transfer):
        priced = _scattered_cost if work.scattered else _transfer_cost
        return priced(work, chip)
    if isinstance(work, MatrixProduct):
        blocks = ceil(work.m / FRACTAL_ROWS) * ceil(work.n / FRACTAL_ROWS)
        cycles = blocks * ceil(work.k / chip.cube.depth[work.dtype]) + round(chip.cube.startup)
        return Cost(issue, cycles, round(chip.cube.latency))
    if isinstance(work, VectorWork):
        count = len(work.passes)
        return Cost(issue * count, ceil(_vector_cycles(work, chip)), instructions=count)
    if isinstance(work, ScalarWork):
        scalar = chip.scalar
        blocked = work.loads * scalar.load + work.ub_accesses * scalar.ub_access
        blocked += work.operations * scalar.arithmetic
        # Only an instruction for another unit, or an address in global memory, needs preparing.
        prepared = issue if work.loads or work.elements else 0
        return Cost(prepared + round(blocked), ceil(work.elements * scalar.element))
    if isinstance(work, CrossCoreFlag):
        return Cost(1, 0, round(chip.launch.handover), instructions=0)
    return Cost(1, 0, instructions=0)


def requested_bytes(burst_bytes: int, alignment: int, chip: Chip) -> float:
    """Bytes in the whole requests that a burst touches, averaged over where it may start."""
    request = chip.sram.sector
    while request < min(burst_bytes, chip.sram.line):
        request *= 2
    step = gcd(alignment, request)
    return ceil(burst_bytes / step) * step - step + request


def queued_time(busy_us: Amount, pace: Amount, chip: Chip) -> Amount:
    """How long DDR or L2 takes for what would keep it busy for `busy_us` behind a long queue.

    Only a queue lets a controller keep all its banks at work. `pace` is 1 for a copy that does not
    have to wait, and falls towards 0 as the wait grows: pace = own time / (wait + service).

    time = busy * (1 + queueing * pace²)
    """
    return busy_us * (1 + chip.ddr.queueing * pace * pace)


def _transfer_cost(work: Transfer, chip: Chip) -> Cost:
    route, sram, issue = chip.routes[work.route], chip.sram, round(chip.scalar.issue)
    latency = route.latency + work.handover * chip.launch.handover
    if "gm" not in work.route:
        burst = max(work.burst_bytes / route.width, route.burst)
        return Cost(issue, ceil(route.setup + work.bursts * burst), round(latency))
    moved = requested_bytes(work.burst_bytes, work.alignment, chip)
    width = min(route.width, sram.reformat_width) if work.reformat else route.width
    burst = max(moved / width, route.burst) + (work.alignment < BLOCK_BYTES) * sram.realign
    if "ub" in work.route and work.burst_bytes % BLOCK_BYTES:
        burst += chip.vector.padding
    if work.reformat and work.alignment < BLOCK_BYTES:
        burst = max(burst, work.burst_bytes / sram.shifted_width)
    occupancy = ceil(route.setup + work.bursts * burst + _bank_waits(work, moved, chip))
    latency += work.reformat * min(work.bursts, _ROWS_IN_CONVERSION) * sram.reformat_latency
    runs = 1 if work.adjoining else work.bursts
    from_ddr = moved / chip.ddr.core_width + chip.ddr.burst * runs / max(work.bursts, 1)
    drains = work.route == "l0c_to_gm" and not work.handover
    return Cost(
        issue,
        occupancy,
        round(latency),
        link_bytes=moved * work.bursts * work.lanes,
        miss_cycles=work.bursts * max(from_ddr - burst, 0.0),
        early=round(latency + min(chip.cube.drain_overlap, occupancy)) if drains else 0,
        bank_cycles=runs * chip.ddr.bank_wait,
    )


def _scattered_cost(work: Transfer, chip: Chip) -> Cost:
    """For each burst the scalar unit reads an address and issues a copy; the slower sets the pace.

    The pipe starts on the first copy while the rest are issued, so only that one counts as issue.
    """
    one = _transfer_cost(work._replace(bursts=1), chip)
    issue = one.issue + round(chip.scalar.ub_access)
    pace = max(issue, one.occupancy)
    return one._replace(
        issue=issue,
        occupancy=work.bursts * pace,
        link_bytes=work.bursts * one.link_bytes,
        instructions=work.bursts,
        bank_cycles=0.0,  # its pace leaves time for those waits
        miss_cycles=work.bursts * max(one.occupancy + one.miss_cycles - pace, 0.0),
    )


def _bank_waits(work: Transfer, moved: float, chip: Chip) -> float:
    """A fractal's rows are fetched together, and queue if their pitch puts them in one bank."""
    if not work.reformat:
        return 0.0
    in_one_bank = min(max(work.pitch / chip.sram.interleave, 1), _MOST_IN_ONE_BANK)
    lines = min(work.bursts, FRACTAL_ROWS) * moved / chip.sram.line
    return lines * (in_one_bank - 1) * chip.sram.bank_wait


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
