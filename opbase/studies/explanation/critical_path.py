"""The chain of work that decides when a run ends."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from hwmodel.system.trace import Span, Trace

_SAME_TIME_US = 1e-6


class Link(NamedTuple):
    span: Span
    idle_us: float  # between the link before and this one


def critical_path(trace: Trace, end_us: float) -> list[Link]:
    """Walks back from the end: whatever starts late was held by work that ended just then."""
    work = sorted(
        (s for s in trace.spans if s.engine and s.end_us > s.start_us), key=lambda s: s.end_us
    )
    ends = [span.end_us for span in work]
    chain: list[Span] = []
    limit = bisect_right(ends, end_us + _SAME_TIME_US)
    while limit:
        first = bisect_left(ends, ends[limit - 1] - _SAME_TIME_US, hi=limit)
        held = chain[-1] if chain else None
        chosen = max(range(first, limit), key=lambda n: _likelihood(work[n], held))
        span = work[chosen]
        chain.append(span)
        ready = span.start_us - (trace.chip.launch.gap if span.kind == "kernel" else 0.0)
        limit = bisect_right(ends, ready + _SAME_TIME_US, hi=chosen)
    chain.reverse()
    before = [0.0, *(span.end_us for span in chain)]
    return [Link(s, max(s.start_us - end, 0.0)) for s, end in zip(chain, before, strict=False)]


def _likelihood(candidate: Span, held: Span | None) -> tuple[bool, ...]:
    """Ranks work that ended at one instant as the cause of `held` starting then."""
    on_device = candidate.engine != "host"
    if held is None:
        return (on_device,)
    return candidate.stream == held.stream, candidate.engine == held.engine, on_device
