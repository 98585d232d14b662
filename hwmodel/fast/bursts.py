"""Where cores in step do not draw their bytes evenly: at first, and in loops that only hit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from hwmodel.fast.pricing import MISS_CYCLES, PIPE_BYTES, Pricer
from hwmodel.fast.reuse import sector_bytes
from hwmodel.program.instructions import Body, Instruction, Pipe, Repeat, Transfer

# Cores that wait their turns at DDR are about this many copies apart, counting those in flight.
_COPIES_APART = 2


def start_delays_us(
    body: Body, pricer: Pricer, shares: Sequence[Sequence[float]], cores: int, ranks: Sequence[int]
) -> list[float]:
    """How much later the cores at these places in the queue get their first tiles than a lone core.

    All ask for their first load at once, then all for their second, and so on up to the n-th:
    delay = cores * Σ service[:n - 1] + rank * service[n - 1] - Σ own time

    `shares` has what each access fetches in the first wave, and what it waits for.
    """
    chip, alone, services = pricer.chip, 0.0, [0.0]
    for each in takewhile(lambda i: i.pipe not in (Pipe.CUBE, Pipe.VECTOR), _first_round(body)):
        if isinstance(work := each.work, Transfer) and work.route.startswith("gm"):
            cost = pricer.cost_of(work)
            fetched, awaited = (0.0, 0.0) if work.access is None else shares[work.access]
            alone += (cost.occupancy + awaited * cost.miss_cycles) / chip.clock
            from_ddr = chip.ddr.busy_bytes(fetched * sector_bytes(work, chip.sram.sector), 0)
            services.append(
                max(from_ddr / chip.ddr.bandwidth, cost.link_bytes / chip.sram.bandwidth)
            )
    earlier = cores * sum(services[:-1]) - alone
    return [max(earlier + rank * services[-1], 0.0) for rank in ranks]


def _first_round(body: Body) -> Iterator[Instruction]:
    """Each instruction that does work, with loops entered once."""
    for item in body.items:
        if isinstance(item, Repeat):
            yield from _first_round(item.body)
        elif isinstance(item, Instruction) and item.work is not None:
            yield item


class Quiet(NamedTuple):
    """A task's loops that ask nothing of DDR."""

    cycles: float
    byte_share: float  # of all that the task asks of L2
    overlap: float  # the share of the task's time at DDR that they can overlap


def quiet_loops(body: Body, pricer: Pricer, passes: Sequence[float]) -> Quiet:
    """`passes` has how often each access covers what it fetches, or 0 if it fetches nothing."""
    cycles = moved = fetches = 0.0
    for item in body.items:
        copies = _copies(Body((item,)))
        fetching = [access for access in copies if passes[access]]
        fetches += max([copies[access] / passes[access] for access in fetching], default=0.0)
        if isinstance(item, Repeat):
            totals = pricer.price(item.body).totals
            hit_cycles = totals[:PIPE_BYTES]
            for access in fetching:
                missed = pricer.miss_shares[access][0] * totals[MISS_CYCLES + access]
                hit_cycles[pricer.access_pipes[access]] -= missed
            if all(passes[access] >= item.times for access in fetching):
                times = item.times - bool(fetching)
                cycles += max(hit_cycles) * times
                moved += sum(totals[PIPE_BYTES:MISS_CYCLES]) * times
    all_moved = sum(pricer.price(body).totals[PIPE_BYTES:MISS_CYCLES])
    return Quiet(cycles, moved / max(all_moved, 1), min(_COPIES_APART / max(fetches, 1), 1))


def _copies(body: Body) -> Counter[int]:
    """How often each access runs."""
    counts = Counter[int]()
    for item in body.items:
        if isinstance(item, Repeat):
            counts.update({access: n * item.times for access, n in _copies(item.body).items()})
        elif isinstance(work := getattr(item, "work", None), Transfer) and work.access is not None:
            counts[work.access] += 1
    return counts
