"""The list of chips."""

from collections.abc import Sequence
from typing import Any

from hwmodel.spec.chip import Chip
from hwmodel.spec.units import format_size
from opbase.reporting.display.terminal import console, table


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
    columns = ["chip", ">cube+vector", ">MHz", ">TFLOPS", ">DDR", ">GB/s", ">SRAM", "validation"]
    rows = [
        [
            chip.name,
            f"{chip.cores}+{chip.vector_cores}",
            f"{chip.clock:.0f}",
            f"{chip.peak_flops() / 1e12:.0f}",
            format_size(chip.ddr.size),
            f"{chip.ddr.bandwidth / 1e3:.0f}",
            format_size(chip.sram.size),
            chip.validation,
        ]
        for chip in chips
    ]
    console().print(table(columns, rows))
