"""The cycles and stalls of each line of a kernel's source, for `--explain`."""

import linecache
from pathlib import Path
from typing import Any

from hwmodel.program.timing import HotLine
from opbase.reporting.display.overview import Rows
from opbase.reporting.display.palette import shortened
from opbase.studies.explanation.bounds import CAUSE_NAMES, PIPE_NAMES
from opbase.studies.explanation.explain import KernelGroup, shares_text

# Finding them costs about as much as drawing a timeline, so only the longest kernels get them.
KERNELS_WITH_LINES = 3
_MAX_LINES = 12
_MAX_CODE = 44


def hot_line_rows(group: KernelGroup) -> Rows:
    """The lines that work and wait longest, in the order of the source."""
    lines = group.timing.lines
    longest = sorted(lines, key=lambda line: -line.cycles - line.stall_cycles)[:_MAX_LINES]
    rows = [
        [
            f"{Path(line.file).name}:{line.line}",
            shortened(_code(line), _MAX_CODE),
            "+".join(PIPE_NAMES[pipe] for pipe in line.busy),
            f"{line.cycles:,.0f}",
            f"{line.stall_cycles:,.0f}",
            shares_text(_stalls(line), max(line.stall_cycles, 1), 2).replace("waiting for ", ""),
        ]
        for line in lines
        if line in longest
    ]
    return Rows(["line", "code", "pipe", ">cycles", ">stalls", "stalled by"], rows)


def hot_lines_json(group: KernelGroup) -> list[dict[str, Any]]:
    return [
        {
            "file": line.file,
            "line": line.line,
            "code": _code(line),
            "instructions": line.runs,
            "cycles": {PIPE_NAMES[pipe]: cycles for pipe, cycles in line.busy.items()},
            "stall_cycles": _stalls(line),
        }
        for line in group.timing.lines
    ]


def _code(line: HotLine) -> str:
    # Code that was typed at a prompt has no text to show.
    return linecache.getline(line.file, line.line).strip() or ", ".join(line.names)


def _stalls(line: HotLine) -> dict[str, float]:
    longest_first = sorted(line.stalls.items(), key=lambda stall: -stall[1])
    return {CAUSE_NAMES[cause]: cycles for cause, cycles in longest_first}
