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


class DdrTraffic(NamedTuple):
    """The shares have a row for each access and a column for each wave."""

    body_bytes: Floats  # as in Reuse
    fetched: Floats  # the share of its bytes that go to or come from DDR
    awaited: Floats  # the same, with reads that wait for another core's fetch
    weights: Floats  # the share of all its bytes that falls in the wave
    write_back: Floats  # bytes, by wave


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

    def traffic(self, state: CacheState) -> list[DdrTraffic]:
        analysed, operands = self._analysed(state), self._program.operands
        homes = state.homes or range(len(operands))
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
            UNCACHED if bypass or share == PINNED else state.homes[n] if state.homes else n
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
        absent = np.array([[1 - min(resident[access.operand], 1.0)] for access in stage.accesses])
        fetched = (found.first * absent.reshape(-1, 1) + found.missed) / np.maximum(found.total, 1)
        weights = found.total / np.maximum(found.total.sum(axis=1, keepdims=True), 1)
        for number, access in enumerate(stage.accesses):
            if self._program.operands[access.operand].bypass and resident[access.operand] != PINNED:
                fetched[number], weights[number] = 1.0, 1 / len(stage.schedule)
            elif access.is_write:
                fetched[number] = 0.0
        awaited = np.minimum(fetched * found.sharers, 1.0)
        return DdrTraffic(found.body_bytes, fetched, awaited, weights, write_back)
