"""Compares a kernel's results with its operator's reference."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opbase.core.dtypes import Array, DType, as_dtype
from opbase.core.source import Source
from opbase.runtime.operator import Operator


class Mismatch(NamedTuple):
    operator: str
    source: Source
    problem: str

    def __str__(self) -> str:
        return f"{self.source}: {self.operator} differs from its reference: {self.problem}"


def expected_outputs(operator: Operator, inputs: Sequence[Array]) -> list[Array] | None:
    """None if the operator has no reference."""
    with np.errstate(all="ignore"):
        outputs = operator.reference(*[_widened(values) for values in inputs])
    if outputs is NotImplemented:
        return None
    return [
        np.asarray(output)
        for output in (outputs if isinstance(outputs, tuple | list) else [outputs])
    ]


def _widened(values: Array) -> Array:
    dtype = as_dtype(values.dtype)
    wide = np.float64 if dtype is DType.FLOAT32 else np.float32 if dtype.is_float else values.dtype
    return values.astype(wide)


def difference(got: Array, expected: Array, ulps: float) -> str | None:
    """What is wrong with `got`, or None if it is as close as its dtype allows."""
    if got.shape != expected.shape:
        return f"shape {list(got.shape)} instead of {list(expected.shape)}"
    with np.errstate(all="ignore"):
        rounded = expected.astype(got.dtype)
        wrong = got != rounded
        if as_dtype(got.dtype).is_float and wrong.any():
            info = as_dtype(got.dtype).finfo
            finite = expected[np.isfinite(expected)]
            typical = (
                float(np.sqrt(np.mean(np.square(finite, dtype=np.float64)))) if finite.size else 0.0
            )
            allowed = ulps * (
                float(info.eps) * (np.abs(expected) + typical) + float(info.smallest_subnormal)
            )
            wrong &= ~(np.abs(got.astype(expected.dtype) - expected) <= allowed) | np.isinf(
                expected
            )
            wrong &= ~(np.isnan(got) & np.isnan(rounded))
    if not wrong.any():
        return None
    first = tuple(int(index) for index in np.argwhere(wrong)[0])
    return (
        f"{wrong.sum():,} of {got.size:,} values, first at {list(first)}: "
        f"{got[first]} instead of {expected[first]:.6g}"
    )
