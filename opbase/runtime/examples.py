"""Inputs that an operator offers for checking and for benchmarks."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.core.layout import Shape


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
    low, high = (0, 2) if dtype is DType.BOOL else (0 if dtype.numpy.kind == "u" else -100, 100)
    return np.asarray(rng.integers(low, high, shape)).astype(dtype.numpy)
