"""What each stage of a kernel moves to and from DDR, given what L2 holds at the launch."""

from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from hwmodel.fast.l2 import L2
from hwmodel.fast.reuse import UNCACHED, Reuse, Use, analyse
from hwmodel.program.addresses import Floats, Range
from hwmodel.program.instructions import Program, Stage
from hwmodel.program.timing import PINNED, CacheState

# Of the cores that share a tile, one that waits for DDR's banks falls behind and another leads.
# So a core meets those waits about this many times as often as the average core fetches.
_LEADS = 2


class DdrTraffic(NamedTuple):
    """Tables of shares have a row for each access and a column for each wave."""

    body_bytes: Floats  # as in Reuse
    fetched: Floats  # the share of a read's bytes that come from DDR
    further: Floats  # of that, what is above the least of any wave
    led: Floats  # the share for which the slowest core waits at DDR's banks
    miss_shares: list[list[float]]  # for each access, as a Pricer takes them
    first_wave: list[tuple[float, float]]  # what each fetches then, and what it waits for
    passes: list[float]  # how often an access covers what it fetches; 0 if it has no use for DDR
    bypassed: Floats  # 1 for each access that writes straight to DDR
    write_back: Floats  # bytes, by wave

    @property
    def key(self) -> tuple[bytes, ...]:
        """Equal for equal traffic of one stage."""
        return tuple([np.asarray(table).tobytes() for table in self])


class Footprint:
    """A program's use of L2. It does not depend on any speed."""

    def __init__(self, program: Program, capacity: int, sector: int) -> None:
        self._program, self._sector = program, sector
        self._reuse: dict[tuple[int, tuple[int, ...]], list[Reuse]] = {}
        stages = self._analysed(CacheState((0.0,) * len(program.operands), 0.0, capacity))
        self.uses = [
            reduce(lambda a, b: a.joined(b, add), [s.uses[n] for s in stages if n in s.uses], Use())
            for n in range(len(program.operands))
        ]
        if len(stages) > 1:
            self.uses = [use._replace(lap=1.0) for use in self.uses]

    def traffic(self, state: CacheState) -> list[DdrTraffic]:
        analysed, operands = self._analysed(state), self._program.operands
        homes = [state.home(n) for n in range(len(operands))]
        # What earlier kernels left dirty leaves as this one brings in new bytes.
        fills = [found.first.sum(axis=0) for found in analysed]
        touched = sum(use.size for n, use in enumerate(self.uses) if homes[n] == n)
        inherited = state.write_back * touched / max(sum(fill.sum() for fill in fills), 1)
        between, seen, traffic = L2(state.size), set[int](), []
        ranges = [Range(n << 44, (n + 1) << 44) for n in range(len(operands))]
        for stage, found, fill in zip(self._program.stages, analysed, fills, strict=True):
            resident, write_back = state.resident, found.written_back + fill * inherited
            if len(analysed) > 1:
                uses = [found.uses.get(n, Use()) for n in range(len(operands))]
                own = between.launch(ranges, uses)
                resident = tuple(
                    own.resident[home]
                    if home in seen and touched > state.size
                    else max(own.resident[home], state.resident[home])
                    for home in homes
                )
                seen.update(found.uses)
                evicted = own.write_back * sum(use.size for use in uses)
                write_back += fill * (evicted / max(fill.sum(), 1))
            traffic.append(self._shares(stage, found, resident, write_back))
        return traffic

    def _analysed(self, state: CacheState) -> list[Reuse]:
        homes = tuple(
            UNCACHED if bypass or share == PINNED else state.home(n)
            for n, ((_, bypass), share) in enumerate(
                zip(self._program.operands, state.resident, strict=True)
            )
        )
        if (state.size, homes) not in self._reuse:
            self._reuse[state.size, homes] = [
                analyse(stage, homes, state.size, self._sector) for stage in self._program.stages
            ]
        return self._reuse[state.size, homes]

    def _shares(
        self, stage: Stage, found: Reuse, resident: tuple[float, ...], write_back: Floats
    ) -> DdrTraffic:
        """fetched = (first uses * (1 - resident share) + evicted before their use) / all bytes"""
        operands, count = self._program.operands, len(stage.accesses)
        absent, bypassed, uncached = np.zeros((count, 1)), np.zeros(count), []
        for number, access in enumerate(stage.accesses):
            share = resident[access.operand]
            if operands[access.operand].bypass and share != PINNED:
                uncached.append(number)
                bypassed[number] = access.is_write
            elif not access.is_write:
                absent[number] = max(1 - share, 0.0)
        total = found.total
        fetched = (found.first * absent + found.missed) / np.maximum(total, 1)
        for number in uncached:
            fetched[number] = 1 - bypassed[number]
        awaited = np.minimum(fetched * found.sharers, 1.0)
        least = fetched.min(axis=1, where=total > 0, initial=1.0)
        each = total / np.maximum((stage.schedule > 0).sum(axis=1), 1)  # for one task of the wave
        sums = np.array([each, fetched * each, awaited * each]).sum(axis=2).tolist()
        evicts, miss_shares, passes = bool(write_back.any()), [], []
        for number, (low, moved, own, late) in enumerate(zip(least.tolist(), *sums, strict=True)):
            is_write = stage.accesses[number].is_write
            if number in uncached or is_write or not moved:
                share = float(number in uncached and not is_write)
                miss_shares.append([share, 0.0, share])
                passes.append(float(number in uncached or evicts))
            else:
                miss_shares.append([low, (late - own) / moved, late / moved])
                passes.append(found.passes[number] * (own > 0.01 * moved))
        first_wave = [*zip(fetched[:, 0].tolist(), awaited[:, 0].tolist(), strict=True)]
        further = np.maximum(fetched - least[:, None], 0.0)
        return DdrTraffic(
            found.body_bytes,
            fetched,
            further,
            np.minimum(awaited, fetched * _LEADS),
            miss_shares,
            first_wave,
            passes,
            bypassed,
            write_back,
        )
