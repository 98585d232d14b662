"""A calibration, as a chip file and in the terminal."""

import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opbase.core.documents import dump_yaml
from opbase.core.files import Kind, is_sealed, sealed, write_text
from opbase.core.shipped import shipped_folder
from opbase.reporting.display.terminal import console, table
from opbase.studies.calibration.calibrate import Calibration
from opbase.studies.calibration.parameters import written_value

_COMMENT_COLUMN = 33
_HEADING = r"extends: .*\ndescription: .*, calibrated\nvalidation: fitted to .*\n"
_FIGURES = r"( *\w+:( [^#\n]*# (measured|fitted|given))?\n)*"
CALIBRATED_CHIP = Kind(
    "a calibrated chip",
    lambda text: (
        re.match(_HEADING, text) if is_sealed(text) else re.fullmatch(_HEADING + _FIGURES, text)
    ),
)


def write_chip_file(result: Calibration, base: Path, path: Path) -> None:
    """It extends the base, and holds only what changed."""
    is_shipped = base.parent == shipped_folder("configs")
    after = result.after
    extends = base.stem if is_shipped else os.path.relpath(base.resolve(), path.resolve().parent)
    heading = {
        "extends": extends,
        "description": f"{result.base.name}, calibrated",
        "validation": f"fitted to {result.fitted_rows} rows; time-weighted error "
        f"{after.time_weighted:.1%} on {after.rows} others",
    }
    figures: dict[str, Any] = {}
    for dotted, change in result.changes.items():
        *parents, key = dotted.split(".")
        section = figures
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = change
    text = dump_yaml(heading, inline=False) + "".join(_commented(figures))
    write_text(path, sealed(text), CALIBRATED_CHIP)


def _commented(section: dict[str, Any], indent: str = "") -> Iterator[str]:
    """Lines of YAML, each figure with its origin."""
    for key, entry in section.items():
        if isinstance(entry, dict):
            yield f"{indent}{key}:\n"
            yield from _commented(entry, indent + "  ")
        else:
            value, origin = entry
            line = textwrap.indent(dump_yaml({key: value}, inline=False), indent).rstrip()
            yield f"{line:{_COMMENT_COLUMN - 1}} # {origin}\n"


def print_calibration(result: Calibration, written: Path | None) -> None:
    out = console()
    out.print(f"{result.base.name}, fitted to {result.fitted_rows:,} rows\n", style="bold")
    changes = [
        (dotted, written_value(result.base, dotted), str(value), origin)
        for dotted, (value, origin) in result.changes.items()
    ]
    out.print(table(("parameter", ">before", ">after", "origin"), changes))
    out.print(f"\nError on {result.after.rows:,} held-out rows\n", style="bold")
    errors = [
        (when, f"{each.total:+.1%}", f"{each.mean:.1%}", f"{each.time_weighted:.1%}")
        for when, each in (("before", result.before), ("after", result.after))
    ]
    out.print(table(("", ">total", ">mean", ">time-weighted"), errors))
    if result.after.time_weighted > result.before.time_weighted:
        out.print(
            "\nThe held-out rows did not improve. More distinct kernels give a firmer fit."
            if any(origin == "fitted" for _, origin in result.changes.values())
            else "\nNothing was fitted: the base's figures hid some error in the held-out rows."
        )
    if result.at_bounds:
        out.print(
            f"\nAt the limit of what is plausible: {', '.join(result.at_bounds)}. "
            f"Check that the measurements come from a chip like {result.base.name}."
        )
    out.print(f"\nWrote {written}" if written else "\nAdd --out CHIP.yaml to keep the result.")
