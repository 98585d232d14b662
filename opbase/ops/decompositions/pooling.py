"""Pooling along any last axes, from tables of each window's elements. Two have kernels."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.errors import invalid_tensor
from opbase.ops.decompositions.calls import expanded, launch, launch_all, moved, reshaped
from opbase.ops.decompositions.norms import as_rows
from opbase.ops.decompositions.resampling import Positions, Taps, resampled
from opbase.ops.decompositions.windows import Window
from opbase.runtime.memory.tensor import Tensor


def _windows(
    shape: Sequence[int], kernel: Sequence[int], window: Window, ceil_mode: bool
) -> Iterator[tuple[Array, Array, Array]]:
    """For each axis, by output and then by tap: an element, and whether the tap lies on the tensor,
    and on it or its padding. A tap outside the tensor repeats its window's first element.
    """
    for size, taps, step, gap, before, after in zip(
        shape[-len(kernel) :], kernel, *window, strict=True
    ):
        if min(taps, step, gap) < 1 or min(before, after) < 0:
            raise invalid_tensor("a window's sizes must be positive, and its padding not negative")
        end = size + after - (taps - 1) * gap + (step - 1) * ceil_mode
        at = np.arange(-before, min(end, size), step)[:, None] + np.arange(taps) * gap
        is_inside = (at >= 0) & (at < size)
        if not (at.size and is_inside.any(1).all()):
            raise invalid_tensor(f"a window of {list(kernel)} lies outside {list(shape)}")
        first = np.where(is_inside, at, size).min(1, keepdims=True)
        yield np.where(is_inside, at, first), is_inside, at < size + after


def means(
    shape: Sequence[int],
    kernel: Sequence[int],
    window: Window,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Positions:
    """Average pooling, as tables for `resampled` and its gradient."""
    tables: dict[int, Taps] = {}
    axes = enumerate(_windows(shape, kernel, window, ceil_mode), len(shape) - len(kernel))
    for axis, (places, is_inside, is_padded) in axes:
        counts = (is_padded if counts_padding else is_inside).sum(1)
        divisors = counts if divisor is None else 1 if tables else divisor
        tables[axis] = Taps(places.T, is_inside.T / divisors)
    return tables


def window_places(
    shape: Sequence[int], kernel: Sequence[int], window: Window, ceil_mode: bool
) -> list[Array]:
    return [places for places, _, _ in _windows(shape, kernel, window, ceil_mode)]


def _gathered(x: Tensor, places: Sequence[Array]) -> tuple[Tensor, list[int]]:
    """Each pooled axis becomes one of outputs and one of taps. It also gives those of the taps."""
    first = x.ndim - len(places)
    y = resampled(x, {axis: each.ravel() for axis, each in enumerate(places, first)})
    y = reshaped(y, (*x.shape[:first], *[size for each in places for size in each.shape]))
    return y, [*range(first + 1, y.ndim, 2)]


def maxima(x: Tensor, places: Sequence[Array]) -> Tensor:
    """Each of the last axes has the places of its windows' elements, by output and then by tap."""
    for axis, each in enumerate(places, x.ndim - len(places)):
        shape = (*x.shape[:axis], *each.T.shape, *x.shape[axis + 1 :])
        x = launch("max", reshaped(resampled(x, {axis: each.T.ravel()}), shape), axis=axis)
    return x


def maxima_with_indices(x: Tensor, places: Sequence[Array]) -> tuple[Tensor, Tensor]:
    """The indices count the elements of the pooled axes."""
    rank = len(places)
    elements, taps = _gathered(x, places)
    values, winners = launch_all("argmax", elements, axis=taps, with_values=True)
    numbers = reshaped(launch("arange", count=prod(x.shape[-rank:])), x.shape[-rank:])
    candidates = as_rows(moved(*_gathered(numbers, places), rank), rank)
    candidates = expanded(candidates, (*values.shape, candidates.shape[-1]))
    picked = launch("gather_elements", candidates, reshaped(winners, (*values.shape, 1)), axis=-1)
    return values, picked[..., 0]
