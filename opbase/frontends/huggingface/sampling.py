"""Summing a slowly changing cost over many steps, from a few of them."""

from collections import Counter
from collections.abc import Callable
from functools import cache

# The ends of a stretch may differ this much, or its middle be this far from the line between them.
_FLAT, _STRAIGHT = 0.01, 0.002
# A steeper stretch is halved regardless: the middle of a staircase may lie on the line by chance.
_STEEP = 0.04


def sample_weights(cost: Callable[[int], float], first: int, last: int) -> dict[int, float]:
    """For how many of the steps from `first` to `last` each sampled step stands.

    A stretch is halved until the cost along it is flat or straight. `cost` is called once for each
    sample.
    """
    cost = cache(cost)
    weights: Counter[int] = Counter()  # in halves of a step

    def cover(low: int, high: int, is_straight: bool = False) -> None:
        at_low, at_high, middle = cost(low), cost(high), (low + high) // 2
        rise = abs(at_high - at_low) / at_low
        if high - low <= 1 or rise <= (_STEEP if is_straight else _FLAT):
            weights.update({low: high - low})
            weights.update({high: high - low})
            return
        on_line = at_low + (at_high - at_low) * (middle - low) / (high - low)
        is_straight = abs(cost(middle) - on_line) <= _STRAIGHT * on_line
        cover(low, middle, is_straight)
        cover(middle, high, is_straight)

    if first <= last:
        cover(first, last)
        weights.update([first, last])
    return {step: halves / 2 for step, halves in weights.items()}
