"""Packs blocks with known live ranges into as few bytes as it can."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

# Packing by size compares every pair of blocks.
_MOST_BLOCKS_BY_SIZE = 3000


class LiveRange(NamedTuple):
    size: int
    start: int
    end: int  # the first step at which another block may have its bytes


def most_alive(blocks: Sequence[LiveRange]) -> int:
    """No packing can be smaller."""
    changes = (blocks[n].size if begins else -blocks[n].size for _, begins, n in _events(blocks))
    return max(accumulate(changes), default=0)


def extent(blocks: Sequence[LiveRange], offsets: Sequence[int]) -> int:
    return max((o + block.size for o, block in zip(offsets, blocks, strict=True)), default=0)


def pack(blocks: Sequence[LiveRange]) -> list[int]:
    """An offset for each block."""
    offsets = _in_time_order(blocks)
    if len(blocks) <= _MOST_BLOCKS_BY_SIZE and extent(blocks, offsets) > most_alive(blocks):
        return min(offsets, _largest_first(blocks), key=lambda each: extent(blocks, each))
    return offsets


def _events(blocks: Sequence[LiveRange]) -> Iterator[tuple[int, bool, int]]:
    starts = [(block.start, True, number) for number, block in enumerate(blocks)]
    ends = [(block.end, False, number) for number, block in enumerate(blocks)]
    return iter(sorted(starts + ends))


def _in_time_order(blocks: Sequence[LiveRange]) -> list[int]:
    """Best fit, as an allocator would do it. The last gap has no end."""
    gaps = [(0, sum(block.size for block in blocks) * 2)]
    offsets = [0] * len(blocks)
    for _, begins, number in _events(blocks):
        size = blocks[number].size
        if begins:
            _, at = min((end - low, n) for n, (low, end) in enumerate(gaps) if end - low >= size)
            offsets[number], end = gaps[at]
            gaps[at : at + 1] = [(offsets[number] + size, end)] * (offsets[number] + size < end)
            continue
        low, end = offsets[number], offsets[number] + size
        at = bisect_left(gaps, (low, end))
        if at < len(gaps) and gaps[at][0] == end:
            end = gaps.pop(at)[1]
        if at and gaps[at - 1][1] == low:
            at -= 1
            low = gaps.pop(at)[0]
        gaps.insert(at, (low, end))
    return offsets


def _largest_first(blocks: Sequence[LiveRange]) -> list[int]:
    """Each block goes at the lowest offset that the larger ones alive with it leave free."""
    sizes, starts, ends = np.array(blocks, np.int64).T
    offsets = np.full(len(blocks), -1, np.int64)
    for number in np.argsort(-sizes, kind="stable"):
        rivals = np.flatnonzero((offsets >= 0) & (starts < ends[number]) & (ends > starts[number]))
        offset = 0
        for low, size in sorted(zip(offsets[rivals].tolist(), sizes[rivals].tolist(), strict=True)):
            if low - offset >= blocks[number].size:
                break
            offset = max(offset, low + size)
        offsets[number] = offset
    return [int(offset) for offset in offsets]
