"""The list of chips."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from hwmodel.chip import Chip
from hwmodel.units import format_size


def chip_summary(chip: Chip) -> dict[str, Any]:
    return {
        "name": chip.name,
        "description": chip.description,
        "validation": chip.validation,
        "cube_cores": chip.cores,
        "vector_cores": chip.vector_cores,
        "clock_mhz": chip.clock,
        "float16_tflops": chip.peak_flops() / 1e12,
        "ddr_bytes": chip.ddr.size,
        "ddr_gb_per_s": chip.ddr.bandwidth / 1e3,
        "sram_bytes": chip.sram.size,
    }


def print_chips(chips: Sequence[Chip]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("chip", no_wrap=True)
    for heading in ("cube+vector", "MHz", "fp16 TFLOPS", "DDR", "GB/s", "SRAM"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("checked against")
    for chip in chips:
        table.add_row(
            chip.name,
            f"{chip.cores}+{chip.vector_cores}",
            f"{chip.clock:.0f}",
            f"{chip.peak_flops() / 1e12:.0f}",
            format_size(chip.ddr.size),
            f"{chip.ddr.bandwidth / 1e3:.0f}",
            format_size(chip.sram.size),
            chip.validation,
        )
    console = Console(markup=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)
