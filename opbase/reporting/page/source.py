"""A kernel's source, with what each line costs."""

import linecache
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from hwmodel.program.timing import HotLine
from opbase.reporting.activity.pipes import PIPE_CATEGORIES
from opbase.reporting.display.palette import color_of, percent_text
from opbase.reporting.runs.summary import operator_title
from opbase.studies.explanation.bounds import CAUSE_NAMES, PIPE_NAMES
from opbase.studies.explanation.explain import KernelGroup

_CONTEXT = 2
_LONGEST_GAP = 8  # between lines that cost something, for those between to be shown too
_LEAST_SHARE = 0.005


class Line(NamedTuple):
    number: str
    text: str
    cost: str = ""
    meter: tuple[tuple[str, float], ...] = ()  # colours, with their shares of the running time


class Listing(NamedTuple):
    title: str
    files: dict[str, list[Line]]


def listing_of(group: KernelGroup) -> Listing:
    timing = group.timing
    cycles = max((timing.duration_us - timing.launch_us) * timing.source.chip.clock, 1e-9)
    by_file = defaultdict[str, dict[int, HotLine]](dict)
    for line in sorted(timing.lines, key=lambda line: -line.cycles):
        if line.file:
            by_file[line.file][line.line] = line
    files = {
        "/".join(Path(file).parts[-2:]): _lines(file, hot, cycles) for file, hot in by_file.items()
    }
    return Listing(operator_title(group), files)


def _lines(file: str, hot: dict[int, HotLine], cycles: float) -> list[Line]:
    source = linecache.getlines(file)
    lines: list[Line] = []
    last = 0
    for number in sorted(hot):
        is_near = bool(lines) and number - last <= _LONGEST_GAP
        if lines and not is_near:
            lines.append(Line("⋮", ""))
        first = last + 1 if is_near else max(number - _CONTEXT, 1)
        lines += [
            Line(str(n), text.rstrip())
            for n, text in enumerate(source[first - 1 : number - 1], first)
        ]
        # Code that was typed at a prompt has no text to show.
        text = (
            source[number - 1].rstrip()
            if 0 < number <= len(source)
            else ", ".join(hot[number].names)
        )
        lines.append(Line(str(number), text, *_cost(hot[number], cycles)))
        last = number
    return lines


def _cost(line: HotLine, cycles: float) -> tuple[str, tuple[tuple[str, float], ...]]:
    """The line's busiest pipe, and what it waits for most."""
    pipe = max(line.busy, key=line.busy.__getitem__, default=None)
    if pipe is None:
        return "", ()
    busy = line.busy[pipe] / cycles
    text = f"{PIPE_NAMES[pipe]} {percent_text(busy)}"
    meter = [(color_of(PIPE_CATEGORIES[pipe]), min(busy, 1.0))]
    if line.stall_cycles >= _LEAST_SHARE * cycles:
        cause = max(line.stalls, key=line.stalls.__getitem__)
        text += f"; {CAUSE_NAMES[cause]} {percent_text(line.stalls[cause] / cycles)}"
        meter.append((color_of("wait"), min(line.stalls[cause] / cycles, 1 - meter[0][1])))
    return text, tuple(meter)
