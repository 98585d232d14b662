"""Figures on a device's memory, and the report of what was never freed."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from hwmodel.spec.units import format_size
from opbase.core.source import Source
from opbase.runtime.memory.buffer import Buffer


class MemoryStats(NamedTuple):
    """Of DDR and the SRAM together, in bytes."""

    live: int
    peak: int
    reserved: int  # taken from the driver: live, or cached in the pool
    largest_free: int  # the largest block that the pool can give without the driver

    @property
    def fragmentation(self) -> float:
        """The share of the pool's cached memory that lies outside its largest block."""
        cached = self.reserved - self.live
        return 1 - self.largest_free / cached if cached else 0.0


def leak_report(buffers: Iterable[Buffer]) -> str:
    """One line for each place that allocated, largest first. It is empty if nothing leaked."""
    sizes: Counter[tuple[Source, str]] = Counter()
    counts: Counter[tuple[Source, str]] = Counter()
    for buffer in buffers:
        sizes[buffer.source, buffer.placement] += buffer.size
        counts[buffer.source, buffer.placement] += 1
    return "\n".join(
        f"{source}: {format_size(size)} of {placement} memory in {counts[source, placement]} "
        f"buffer{'s' * (counts[source, placement] > 1)}, never freed"
        for (source, placement), size in sizes.most_common()
    )
