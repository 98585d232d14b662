"""A step's time on the device, from a few simulated passes.

A step's time is the sum of three parts, each with its own sizes: the work on every token, the
attention of each group of sequences, and the logits. A part is simulated at the knots on either
side of its sizes, and interpolated between them. Knots never depend on what was asked before.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import cache
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from opbase.core.dtypes import Array
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.huggingface.parts.forward import Group
from opbase.frontends.serving.memory import weight_bytes
from opbase.frontends.serving.passes import DEVICE_US, Timer, Timing
from opbase.frontends.serving.step import Step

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


class RecurringSizes(NamedTuple):
    """Sizes that a load meets again and again, which are therefore simulated as they are."""

    tokens: Collection[int] = ()
    sequences: Collection[int] = ()
    contexts: Collection[int] = ()  # which also serve as knots


class KernelTimes:
    """`width` is the new tokens of each decoding sequence, and `sampled` rows get logits."""

    def __init__(
        self, plan: Deployment, recurring: RecurringSizes, every_step: bool, exact: bool
    ) -> None:
        self._recurring, self._every_step = recurring, every_step
        self._contexts = sorted({*_CONTEXTS, *recurring.contexts} - {0})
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
            return [[(self.timing(_whole_groups(step, width), sampled, None, warm), 1.0)]]
        attention = [self._attention(*sizes) for sizes in _groups(step, width)]
        return [self._dense(_tokens(step, width), warm), self._head(sampled, warm), *attention]

    def _dense(self, tokens: int, warm: bool) -> Terms:
        knots = _between(tokens, _TOKENS, self._recurring.tokens)
        return [(self.timing((Group(n, (0,)),), 0, "tokens", warm), share) for n, share in knots]

    def _head(self, sampled: int, warm: bool) -> Terms:
        knots = _between(sampled, _SAMPLED, self._recurring.sequences)
        return [(self.timing((Group(n, (0,)),), n, "head", warm), share) for n, share in knots]

    def _attention(
        self, tokens: int, start: int, count: int, decodes: bool, spread: float
    ) -> Terms:
        sizes = _between(tokens, _CHUNKS, (tokens,) if decodes else self._recurring.tokens)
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
            for n, c in _between(count, _SEQUENCES, self._recurring.sequences)
            for is_spread, d in ((False, 1 - spread), (True, spread))
            if d
        ]

    def _simulate_attention(self, tokens: int, start: int, count: int, is_spread: bool) -> Timing:
        starts = np.full(count, start)
        if is_spread:
            lengths = -np.log((np.random.default_rng(0).permutation(count) + 0.5) / count)
            starts = np.ceil(lengths / lengths.mean() * start).astype(int)
        return self.timing((Group(tokens, tuple(starts.tolist())),), 0, "attention", self._fits_l2)


def _whole_groups(step: Step, width: int) -> tuple[Group, ...]:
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


def _between(
    size: int, knots: Sequence[int], recurring: Collection[int]
) -> list[tuple[int, float]]:
    """The sizes to simulate, each with its share."""
    at = bisect_left(knots, size)
    if size in recurring or at in (0, len(knots)) or knots[at] == size:
        return [(size, 1.0)]
    low, high = knots[at - 1 : at + 1]
    share = (size - low) / (high - low)
    return [(low, 1 - share), (high, share)]


def _total(terms: Terms) -> Array:
    return np.asarray(sum(timing.figures * share for timing, share in terms))
