"""What a graph's optimiser did, and why."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from hwmodel.spec.units import format_size
from opbase.core.source import Source

_MOST_PARTS_SHOWN = 8


class Decision(NamedTuple):
    kind: str  # elementwise, reduce, epilogue, norm, qkv, attention or merge
    parts: tuple[str, ...]
    result: str | None  # the operator that runs in their place, or None if the parts run
    reason: str
    source: Source

    @property
    def applied(self) -> bool:
        return self.result is not None

    def __str__(self) -> str:
        parts = ", ".join(self.parts[:_MOST_PARTS_SHOWN])
        parts += ", ..." * (len(self.parts) > _MOST_PARTS_SHOWN)
        outcome = f"-> {self.result}" if self.applied else "not fused"
        return f"{self.kind}: {parts} {outcome}: {self.reason}"


class MemoryFigures(NamedTuple):
    """Peaks of the results and scratch of a graph. Tensors that existed before are not counted."""

    eager_bytes: int  # the captured calls, each result freed once nothing needs or refers to it
    planned_bytes: int
    lower_bound_bytes: int  # the outputs, and the most intermediates that are alive at once

    def __str__(self) -> str:
        eager, planned, bound = map(format_size, self)
        return f"memory: {planned} planned, {eager} eager, {bound} lower bound"


@dataclass
class Report:
    operators: int  # as captured
    kernels: int  # in each replay
    streams: int
    decisions: list[Decision]
    memory: MemoryFigures
    unnamed_outputs: int  # results that feed other operators, and are outputs for want of `keep`

    def lines(self) -> list[str]:
        """Equal decisions, such as those of a model's layers, share a line."""
        counts = {"operator": self.operators, "kernel": self.kernels, "stream": self.streams}
        operators, kernels, streams = (
            f"{n:,} {word}{'s' * (n != 1)}" for word, n in counts.items()
        )
        repeats = Counter(map(str, self.decisions))
        advice = (
            f"outputs: the program still refers to {self.unnamed_outputs:,} of the intermediate "
            "results, which cannot be fused away; name the outputs with keep"
        )
        return [
            f"graph: {operators} as {kernels} on {streams}",
            *[line + (f" ({n:,} times)" if n > 1 else "") for line, n in repeats.items()],
            *[advice] * bool(self.unnamed_outputs),
            str(self.memory),
        ]

    def __str__(self) -> str:
        return "\n".join(self.lines())
