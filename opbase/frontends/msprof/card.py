"""What a profile tells of the card that it was taken on."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

from hwmodel.spec.chip import Chip
from opbase.core.errors import OpbaseError
from opbase.frontends.msprof.table import Table

# Counts that give a clock outside these multiples of the chip's mean something else.
PLAUSIBLE_CLOCKS = 0.4, 1.3
_SAME_CLOCK = 0.02
_FEWEST_CORES, _FEWEST_ROWS = 8, 20


def counted_clock(tables: Sequence[Table], chip: Chip) -> int | None:
    """In MHz, where cycle counts give it: they are summed over blocks, and the time is not."""
    rates = []
    for table in tables:
        counter = "aic_total_cycles" if table.has("aic_total_cycles") else "total_cycles"
        columns = map(table.numbers, (counter, "aicore_time(us)", "Block Num"))
        rates += [
            cycles / (time * blocks)
            for cycles, time, blocks in zip(*columns, strict=True)
            if cycles and time and blocks and blocks <= chip.cores
        ]
    low, high = PLAUSIBLE_CLOCKS
    return round(median(rates)) if rates and low <= median(rates) / chip.clock <= high else None


def mismatches(table: Table, chip: Chip) -> list[str]:
    """Signs that the profile is of another card. Most large kernels have a block for each core."""
    found = []
    cells = [cell.removesuffix(".0") for cell in table.column("Block Num")]
    counts = Counter(int(cell[:9]) for cell in cells if cell.isdecimal())
    blocks, rows = next((each for each in counts.most_common() if each[0] >= _FEWEST_CORES), (0, 0))
    if rows >= _FEWEST_ROWS and rows > 2 * (counts[chip.cores] + counts[chip.vector_cores]):
        own = f" and {chip.vector_cores} vector cores" * chip.is_split
        found.append(
            f"The profile's usual kernel has {blocks} blocks, and {chip.name} has {chip.cores} "
            f"cores{own}. If the card differs, give its --chip, or --set chip.cores and chip.clock."
        )
    try:
        clock = counted_clock([table], chip)
    except OpbaseError:  # replay needs none of these columns
        clock = None
    if clock and abs(clock / chip.clock - 1) > _SAME_CLOCK:
        found.append(
            f"The profile's cycle counts give {clock} MHz, and {chip.name} has {chip.clock:.0f}. "
            f"For that card, --set chip.clock={clock}MHz."
        )
    return found
