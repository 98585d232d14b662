"""Simulated collectives beside measured ones."""

import csv
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from opbase import ops
from opbase.core.chips import ChipLike
from opbase.core.inputs import read_text
from opbase.runtime.calls.memory import create_tensor
from opbase.runtime.distributed.cluster import Cluster

# Each band of message sizes: its name, and its least and greatest size in bytes.
BANDS = (
    ("256 KiB and under", 0, 256 << 10),
    ("between", (256 << 10) + 1, (64 << 20) - 1),
    ("64 MiB and up", 64 << 20, float("inf")),
)


class Comparison(NamedTuple):
    op: str
    ranks: int
    size: int
    measured_us: float
    simulated_us: float

    @property
    def error(self) -> float:
        return abs(self.simulated_us / self.measured_us - 1)


def collective_us(chip: ChipLike, op: str, ranks: int, size: int) -> float:
    """On the device. `size` is in bytes; for all_gather and reduce_scatter, one rank's part."""
    elements = size // 2 * (ranks if op == "reduce_scatter" else 1)
    with Cluster(chip, ranks, values=False, identical=True) as cluster:
        for _ in cluster:
            getattr(ops, op)(create_tensor([elements], "float16"))
    spans = cluster.devices[0].machine.trace.spans
    return sum(span.duration_us for span in spans if span.kind == "collective")


def compare_collectives(table: Path, chip: ChipLike) -> list[Comparison]:
    """The table has the columns op, ranks, message_size and latency_us."""
    rows = [
        (row["op"], int(row["ranks"]), int(row["message_size"]), float(row["latency_us"]))
        for row in csv.DictReader(read_text(table).splitlines())
    ]
    return [Comparison(*row, collective_us(chip, *row[:3])) for row in rows]


def mean_errors(comparisons: list[Comparison], ranks: range = range(2, 9)) -> dict[str, float]:
    """For each of BANDS that has measurements on so many ranks."""
    errors = {
        name: [
            each.error for each in comparisons if each.ranks in ranks and low <= each.size <= high
        ]
        for name, low, high in BANDS
    }
    return {name: fmean(band) for name, band in errors.items() if band}
