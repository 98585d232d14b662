"""Flips, borders, interpolation and window means, as tables for `resample`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.errors import invalid_tensor
from opbase.ops.decompositions.calls import launch
from opbase.runtime.memory.tensor import Tensor


class Taps(NamedTuple):
    """Several elements for each output, with their weights. Both are by tap, and then by output."""

    indices: Array
    weights: Array


Positions = Mapping[int, Sequence[float] | Array | Taps]  # by axis


def _attrs(positions: Positions) -> dict[str, Any]:
    tables = [each if isinstance(each, Taps) else (each, None) for each in positions.values()]
    weights = [weights for _, weights in tables]
    return {"axes": [*positions], "positions": [at for at, _ in tables], "weights": weights}


def resampled(x: Tensor, positions: Positions) -> Tensor:
    return launch("resample", x, **_attrs(positions))


def resampled_grad(grad: Tensor, shape: Sequence[int], positions: Positions) -> Tensor:
    """`shape` is that of the input."""
    return launch("resample_grad", grad, shape=shape, **_attrs(positions))


def flipped(x: Tensor, axes: Sequence[int]) -> Tensor:
    return resampled(x, {n: range(x.shape[n] - 1, -1, -1) for n in axes if x.shape[n] > 1})


def border(shape: Sequence[int], widths: Sequence[Sequence[int]], mode: Any) -> Positions:
    """Where a tensor with an `edge`, `reflect` or `wrap` border has its elements from."""
    positions = {}
    for axis, (size, (before, after)) in enumerate(zip(shape, widths, strict=True)):
        if before or after:
            if not size:
                raise invalid_tensor(f"axis {axis} of {list(shape)} is empty, so it has no border")
            whole = np.pad(np.arange(size), (max(before, 0), max(after, 0)), mode)
            positions[axis] = whole[max(-before, 0) : min(after, 0) or None]
    return positions


def _keys(distance: Array, a: float) -> Array:
    """The kernel of Keys' cubic convolution."""
    d = np.minimum(np.abs(distance), 2)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)


def cubic(at: Array, size: int, a: float = -0.75) -> Taps:
    """With the edges repeated."""
    neighbours = np.floor(at) + np.arange(-1, 3)[:, None]
    return Taps(neighbours.clip(0, size - 1).astype(int), _keys(at - neighbours, a))


def antialiased(count: int, size: int, step: float, is_cubic: bool) -> Taps:
    """As in Pillow: a filter that widens with the `step` between outputs, and ends at the edges."""
    centres, width = (np.arange(count) + 0.5) * step, max(step, 1)
    reach = width * (1 + is_cubic)
    starts, ends = ((centres + side + 0.5).astype(int).clip(0, size) for side in (-reach, reach))
    indices, is_inside = window_sums(starts, ends, 1)
    distance = (indices + 0.5 - centres) / width
    weights = is_inside * (_keys(distance, -0.5) if is_cubic else np.maximum(1 - abs(distance), 0))
    return Taps(indices.clip(0), weights / np.where(total := weights.sum(0), total, 1))


def window_sums(starts: Array, ends: Array, divisors: Array | float) -> Taps:
    """The sum of each window's elements, over its divisor."""
    indices = starts + np.arange((ends - starts).max())[:, None]
    return Taps(np.minimum(indices, ends - 1), (indices < ends) / divisors)


def adaptive_windows(size: int, count: int) -> tuple[Array, Array]:
    """The starts and the ends of that many windows that cover an axis."""
    numbers = np.arange(count)
    return numbers * size // count, -(-(numbers + 1) * size // count)
