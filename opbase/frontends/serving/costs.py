"""What a step costs, from a few simulated passes.

A step's time is the sum of three parts, each with its own sizes: the work on every token, the
attention of each group of sequences, and the logits. A part is simulated at the knots on either
side of its sizes, and interpolated between them. Knots never depend on what was asked before.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from opbase.core.dtypes import Array
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.huggingface.parts.forward import Group
from opbase.frontends.serving.memory import weight_bytes
from opbase.frontends.serving.passes import DEVICE_US, Kernels, Timer, Timing

# Decode steps between two events are timed by their middle one, at most so many at once.
STRETCH = 32
_POWERS = [1 << n for n in range(31)]
# Time rises in stairs of 128 rows, each with its own tiling, so a stair has a knot at either end.
# Beyond 4,096 tokens they are too low to matter.
_STAIRS = (top + end for top in range(128, 4096, 128) for end in (0, 1))
_TOKENS = [1, 4, 16, 64, *_STAIRS, *_POWERS[12:]]
_SEQUENCES = [1, 4, 8, 16, 32, *_POWERS[6::2]]
_SAMPLED = [1, *_POWERS[6::2]]
_CONTEXTS = [1, *_POWERS[7:]]
_CHUNKS = [1, 32, 128, 512, 1024, 1536, 2048, 3072, *_POWERS[12:]]
# Up to here a chunk's attention is mostly start-up, and beyond it mostly arithmetic.
_SHORT_CHUNK = 512
# Unequal lengths load the cores unevenly. Their spread is their deviation over their mean, and its
# knots are equal lengths, up to this spread, and exponentially distributed ones, whose spread is 1.
_EVEN = 0.15

Terms = list[tuple[Timing, float]]


class Chunk(NamedTuple):
    """`count` prompts that each gain `tokens` after `start`."""

    tokens: int
    start: int = 0
    count: int = 1  # type: ignore[assignment]


class Step(NamedTuple):
    chunks: Sequence[Chunk] = ()
    contexts: Array | None = None  # the tokens in the cache of each sequence that decodes

    @property
    def decoding(self) -> int:
        return 0 if self.contexts is None else len(self.contexts)


class Usual(NamedTuple):
    """Sizes that a load meets again and again, which are therefore simulated as they are."""

    tokens: Collection[int] = ()
    sequences: Collection[int] = ()
    contexts: Collection[int] = ()  # which also serve as knots


class Duration(NamedTuple):
    stages_us: list[float]  # how long it holds each pipeline stage
    host_us: float  # and the framework, before the next step can start

    @property
    def latency_us(self) -> float:
        return sum(self.stages_us) + self.host_us

    def turn_us(self, lanes: int) -> float:
        """With so many such steps in the pipeline, which all pass its slowest stage."""
        return max(self.latency_us, lanes * max(self.stages_us))


class Cost(NamedTuple):
    time_us: float
    kernels_us: Kernels

    @classmethod
    def total(cls, time_us: float, parts: Iterable[tuple[Kernels, float]]) -> "Cost":
        """Each of the `parts` counts so many times."""
        summed: Kernels = defaultdict(float)
        for kernels_us, times in parts:
            for key, kernel_us in kernels_us.items():
                summed[key] += kernel_us * times
        return cls(time_us, dict(summed))

    @property
    def operators_us(self) -> dict[str, float]:
        """How long each operator ran on a chip."""
        return self._by(0)

    @property
    def idle_us(self) -> float:
        """While the host works, and in the gaps between kernels."""
        return max(self.time_us - sum(self.kernels_us.values()), 0)

    @property
    def bounds_us(self) -> dict[str, float]:
        """The time that each resource was the busiest, the longest first."""
        times = self._by(1) | {"host and gaps": self.idle_us}
        return dict(sorted(times.items(), key=lambda pair: -pair[1]))

    def _by(self, position: int) -> dict[str, float]:
        times: dict[str, float] = defaultdict(float)
        for key, kernel_us in self.kernels_us.items():
            times[key[position]] += kernel_us
        return dict(times)


class StepCosts:
    """With `every_step`, each step is simulated whole, and nothing is interpolated."""

    def __init__(
        self, plan: Deployment, usual: Usual, every_step: bool = False, exact: bool = False
    ) -> None:
        self.plan, self.every_step = plan, every_step or exact
        self._main = _Table(plan, usual, self.every_step, exact)
        self._draft = _Table(plan.draft(), usual, self.every_step, exact) if plan.drafted else None

    @property
    def decode_lengths(self) -> int:
        """At how many lengths decoding has been simulated."""
        return len(self._main.decode_lengths)

    def duration(self, step: Step) -> Duration:
        figures = self._main.figures(*self._verified(step))
        if self._draft is not None:
            figures = figures.copy()
            for drafting, times in self._drafts(step):
                figures[..., -1:] += self._draft.figures(*drafting) * times
        return under_framework(self.plan, step, figures)

    def cost(self, step: Step) -> Cost:
        terms = self._main.terms(*self._verified(step))
        for drafting, times in self._drafts(step):
            assert self._draft is not None
            terms += [(timing, share * times) for timing, share in self._draft.terms(*drafting)]
        parts = ((timing.kernels_us, share) for timing, share in terms)
        return Cost.total(self.duration(step).latency_us, parts)

    def peak_bytes(self, step: Step) -> int:
        """Of the activations. The parts of a step come one after another."""
        parts = self._main.parts(*self._verified(step))
        return round(max(sum(t.peak_bytes * share for t, share in terms) for terms in parts))

    def _verified(self, step: Step) -> tuple[Step, int, int]:
        """The step, each decoding sequence's new tokens, and the rows that get logits."""
        width = 1 + self.plan.drafted
        return step, width, step.decoding * width + sum(chunk.count for chunk in step.chunks)

    def _drafts(self, step: Step) -> Iterator[tuple[tuple[Step, int, int], int]]:
        """The draft layer sees every token of the step, and then its own for each further one."""
        if drafted := self.plan.drafted:
            yield (step, 1 + drafted, step.decoding + sum(c.count for c in step.chunks)), 1
            if drafted > 1 and step.decoding:
                yield (Step((), step.contexts), 1, step.decoding), drafted - 1


def is_replayed(plan: Deployment, prefills: bool) -> bool:
    """Whether a step is launched as a graph."""
    graphs = plan.framework.graphs
    return plan.fused if graphs == "fused" else graphs == "decode" and not prefills


def under_framework(plan: Deployment, step: Step, figures: Array) -> Duration:
    """Launched one by one, the layers go at the pace of the host or the device, the slower."""
    framework, host = plan.framework, plan.chip.host
    if is_replayed(plan, bool(step.chunks)):
        stages_us = [sum(parts) + host.launch for parts in figures[DEVICE_US].T.tolist()]
    else:
        each_us = framework.call_us(plan.chip), framework.collective, framework.experts
        launches = figures[1:].T @ each_us
        stages_us = [
            max(body + head, launching_body + max(head, launching_head))
            for body, head, launching_body, launching_head in zip(
                *figures[DEVICE_US].tolist(), *launches.T.tolist(), strict=True
            )
        ]
    sequences = step.decoding + sum(chunk.count for chunk in step.chunks)
    host_us = host.synchronize + framework.step_us(sequences, plan.parallel.workers)
    return Duration(stages_us, host_us)


class _Table:
    def __init__(self, plan: Deployment, usual: Usual, every_step: bool, exact: bool) -> None:
        self._usual, self._every_step = usual, every_step
        self._contexts = sorted({*_CONTEXTS, *usual.contexts} - {0})
        # Weights that fit in L2 are still there for a decode step, and others never are.
        self._fits_l2 = max(weight_bytes(plan)) <= plan.chip.sram.size
        self.decode_lengths: set[int] = set()
        self.timing = cache(Timer(plan, exact).time)
        self._attending = cache(self._simulate_attention)
        self._summed = cache(lambda part, *sizes: _total(part(*sizes)))

    def figures(self, step: Step, width: int, sampled: int) -> Array:
        if self._every_step:
            return _total(self.terms(step, width, sampled))
        tokens, (first, *others) = _tokens(step, width), _groups(step, width)
        warm = self._fits_l2 and not step.chunks
        total: Array = self._summed(self._dense, tokens, warm) + self._summed(
            self._head, sampled, warm
        )
        total += self._summed(self._attention, *first)
        for sizes in others:  # which share the first one's launches
            total[DEVICE_US] += self._summed(self._attention, *sizes)[DEVICE_US]
        return total

    def terms(self, step: Step, width: int, sampled: int) -> Terms:
        return [term for terms in self.parts(step, width, sampled) for term in terms]

    def parts(self, step: Step, width: int, sampled: int) -> list[Terms]:
        warm = self._fits_l2 and not step.chunks
        if self._every_step:
            return [[(self.timing(whole_groups(step, width), sampled, None, warm), 1.0)]]
        attention = [self._attention(*sizes) for sizes in _groups(step, width)]
        return [self._dense(_tokens(step, width), warm), self._head(sampled, warm), *attention]

    def _dense(self, tokens: int, warm: bool) -> Terms:
        knots = _between(tokens, _TOKENS, self._usual.tokens)
        return [(self.timing((Group(n, (0,)),), 0, "tokens", warm), share) for n, share in knots]

    def _head(self, sampled: int, warm: bool) -> Terms:
        knots = _between(sampled, _SAMPLED, self._usual.sequences)
        return [(self.timing((Group(n, (0,)),), n, "head", warm), share) for n, share in knots]

    def _attention(
        self, tokens: int, start: int, count: int, decodes: bool, spread: float
    ) -> Terms:
        sizes = _between(tokens, _CHUNKS, (tokens,) if decodes else self._usual.tokens)
        if len(sizes) > 1 and tokens > _SHORT_CHUNK:
            # The work grows as tokens · (start + tokens / 2).
            low, own, high = (n * (2 * start + n) for n in (sizes[0][0], tokens, sizes[1][0]))
            share = (own - low) / (high - low)
            sizes = [(sizes[0][0], 1 - share), (sizes[1][0], share)]
        contexts = _between(start, self._contexts, (0,))
        self.decode_lengths.update(context for context, _ in contexts if decodes)
        return [
            (self._attending(size, context, n, is_spread and n > 1), a * b * c * d)
            for size, a in sizes
            for context, b in contexts
            for n, c in _between(count, _SEQUENCES, self._usual.sequences)
            for is_spread, d in ((False, 1 - spread), (True, spread))
            if d
        ]

    def _simulate_attention(self, tokens: int, start: int, count: int, is_spread: bool) -> Timing:
        starts = np.full(count, start)
        if is_spread:
            lengths = -np.log((np.random.default_rng(0).permutation(count) + 0.5) / count)
            starts = np.ceil(lengths / lengths.mean() * start).astype(int)
        return self.timing((Group(tokens, tuple(starts.tolist())),), 0, "attention", self._fits_l2)


def whole_groups(step: Step, width: int) -> tuple[Group, ...]:
    sizes = [(chunk.tokens, (chunk.start,) * chunk.count) for chunk in step.chunks]
    if step.contexts is not None and step.decoding:
        sizes.insert(0, (width, tuple(map(ceil, step.contexts.tolist()))))
    firsts = np.cumsum([0, *(len(starts) for _, starts in sizes)]).tolist()
    return tuple(Group(*size, first) for size, first in zip(sizes, firsts, strict=False))


def _tokens(step: Step, width: int) -> int:
    return step.decoding * width + sum(chunk.tokens * chunk.count for chunk in step.chunks)


def _groups(step: Step, width: int) -> list[tuple[int, int, int, bool, float]]:
    """Sequences that decode together are known by the mean and the spread of their lengths."""
    groups = [(*chunk, False, 0.0) for chunk in step.chunks]
    if step.contexts is not None and (count := step.decoding):
        mean = float(step.contexts.sum()) / count
        spread = sqrt(max(float(step.contexts @ step.contexts) / count / mean**2 - 1, 0))
        share = round(min(spread, 1), 2) if spread > _EVEN else 0
        groups.insert(0, (width, round(mean), count, True, share))
    return groups


def _between(size: int, knots: Sequence[int], usual: Collection[int]) -> list[tuple[int, float]]:
    """The sizes to simulate, each with its share."""
    at = bisect_left(knots, size)
    if size in usual or at in (0, len(knots)) or knots[at] == size:
        return [(size, 1.0)]
    low, high = knots[at - 1 : at + 1]
    share = (size - low) / (high - low)
    return [(low, 1 - share), (high, share)]


def _total(terms: Terms) -> Array:
    return np.asarray(sum(timing.figures * share for timing, share in terms))
