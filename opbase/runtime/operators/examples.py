"""Inputs that an operator offers for checking and for benchmarks."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.core.layout import Shape

# Primes, rank 0, size 1, empty, a row longer than UB, and very many short rows.
RAGGED_SHAPES: list[Shape] = [(7, 13, 101), (), (1,), (0, 5), (2, 100003), (5003, 3)]
# The same kinds of shape, each with an inner, an outer or a middle axis.
ROW_CASES: list[tuple[Shape, int]] = [
    ((7, 13, 101), -1), ((1, 1), -1), ((0, 5), -1), ((2, 100003), -1), ((5003, 3), -1),
    ((1009, 67), 0), ((5, 37, 131), 1), ((20011, 3), 0), ((131, 1), -1),
]  # fmt: skip
BENCHMARK_SHAPES: dict[str, Shape] = {
    "small": (16, 256),
    "large": (2048, 4096),
    "ragged": (1009, 2053),
}


class Example(NamedTuple):
    """Each input is an array, or a shape to fill with random values of the dtype under test."""

    inputs: Sequence[Array | Shape]
    attrs: Mapping[str, Any] = MappingProxyType({})
    tiling: Mapping[str, Any] = MappingProxyType({})

    def arrays(self, rng: np.random.Generator, dtype: DType) -> list[Array]:
        return [
            x if isinstance(x, np.ndarray) else random_array(rng, x, dtype) for x in self.inputs
        ]


def random_array(rng: np.random.Generator, shape: Shape, dtype: DType) -> Array:
    if dtype.is_float:
        return np.asarray(rng.standard_normal(shape, np.float32)).astype(dtype.numpy)
    limits = (0, 1) if dtype is DType.BOOL else (dtype.iinfo.min, dtype.iinfo.max)
    low, high = max(limits[0], -100), min(limits[1] + 1, 100)
    return np.asarray(rng.integers(low, high, shape)).astype(dtype.numpy)


def extreme_array(
    rng: np.random.Generator, shape: Shape, dtype: DType, largest: float = 6e4
) -> Array:
    """Random values with some of the dtype's awkward ones among them, such as NaN and infinity."""
    values = random_array(rng, shape, dtype)
    if dtype is DType.BOOL:
        return values
    awkward: list[float] = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-6, 30, -30, largest, -largest]
    if not dtype.is_float:
        awkward = [0, dtype.iinfo.min, dtype.iinfo.max]
    chosen = rng.random(shape) < 0.15
    values[chosen] = rng.choice(np.array(awkward, dtype.numpy), chosen.sum())
    return values
