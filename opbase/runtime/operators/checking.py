"""Compares a kernel's results with its operator's reference.

A float may differ by the operator's `ulps` in its own dtype, counted on its size plus the typical
size of its neighbours. What fails that gets a second look in float64, which also allows for how far
the result moves when the inputs move by the rounding error of a float32 sum of the operator's
length. So neither cancellation nor a value at the edge of a quantisation step is an alarm.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from opbase.core.dtypes import Array, DType, as_dtype
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.core.source import Source
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.tolerance import ACCUMULATOR_EPS, outliers

# A factor of a smaller result may have underflowed in float32.
_UNDERFLOW = 1e-33
_QUANTISED = (DType.INT8, DType.UINT8)
# A nudge can happen to leave a value in place, so several in a row must fail to explain an error.
_PATIENCE, _MOST_NUDGES = 4, 24
# Not a seed that users pick, or the nudges would be their data over again.
_SEED = 0x9E3779B97F4A7C15
_FLOAT16_OVERFLOW = 65520  # the least that rounds to infinity
_narrowed_at = ContextVar[Source | None]("narrowed_at", default=None)


class Mismatch(NamedTuple):
    operator: str
    source: Source
    problem: str

    def __str__(self) -> str:
        return f"{self.source}: {self.operator} differs from its reference: {self.problem}"


class Checks:
    """What the comparisons on one device have found."""

    def __init__(self) -> None:
        self.mismatches: list[Mismatch] = []
        self.unchecked: dict[str, None] = {}  # each operator that could not be checked, and why
        self.narrowed: set[Source] = set()  # launches whose float16 stands in for a wider type

    @property
    def verified(self) -> bool | None:
        return False if self.mismatches else None if self.unchecked else True


@contextmanager
def refusing_overflow(source: Source) -> Iterator[None]:
    """A float16 result beyond its range is then an error, in the parts of a fused kernel too."""
    token = _narrowed_at.set(source)
    try:
        yield
    finally:
        _narrowed_at.reset(token)


class Expectation:
    """Made before the kernel runs, since that may overwrite the inputs."""

    def __init__(
        self, operator: Operator, inputs: Sequence[Array], layouts: Sequence[Layout] = ()
    ) -> None:
        layouts = layouts or [Layout.dense(x.shape, as_dtype(x.dtype)) for x in inputs]
        self._operator, self._reference = operator, operator.reference_for(layouts)
        self._floats = [layout.dtype.is_float for layout in layouts]
        self._inputs = [_widened(x) if operator.ulps else x.copy() for x in inputs]
        # None if the operator has no reference.
        self.outputs = self._evaluate(self._inputs)

    def problems(self, results: Sequence[Array]) -> Iterator[str]:
        """What is wrong with each result that is wrong."""
        if self.outputs is None:
            return
        if len(results) != len(self.outputs):
            yield f"{len(results)} outputs instead of {len(self.outputs)}"
            return
        for number, (got, expected) in enumerate(zip(results, self.outputs, strict=True)):
            if got.dtype == np.float16 and _narrowed_at.get():
                self._check_range(got, expected)
            with np.errstate(all="ignore"):
                problem = self._problem(number, got, expected)
            if problem:
                yield problem if len(results) == 1 else f"output {number}: {problem}"

    def _check_range(self, got: Array, expected: Array) -> None:
        """The reference of a cast has itself rounded, so its input must tell."""
        is_wide = expected.itemsize > got.itemsize
        for values in [expected] if is_wide else self._inputs if np.isinf(got).any() else []:
            largest = np.abs(values, dtype=float).max(initial=0, where=np.isfinite(values))
            if largest >= _FLOAT16_OVERFLOW:
                raise invalid_tensor(
                    f"{_narrowed_at.get()}: float16 cannot hold the value {largest:.6g} that "
                    f"{self._operator.name} gives; run the model in bf16 or fp32"
                )

    def _problem(self, number: int, got: Array, expected: Array) -> str | None:
        if got.shape != expected.shape:
            return f"shape {list(got.shape)} instead of {list(expected.shape)}"
        dtype = as_dtype(got.dtype)
        ulps = self._operator.ulps_in(dtype)
        wrong = outliers(got, expected, ulps)
        if wrong.size and (rows := self._operator.rows_in_use(number, *self._inputs)) is not None:
            wrong = wrong[wrong < got[:rows].size]
        if wrong.size and ulps and any(self._floats) and (dtype.is_float or dtype in _QUANTISED):
            wrong = self._unexplained(number, got, wrong)
        if wrong.size and number == 0:
            free = self._operator.unspecified(expected, *self._inputs)
            wrong = wrong[~np.broadcast_to(free, got.shape).flat[wrong]]
        if not wrong.size:
            return None
        first = tuple(map(int, np.unravel_index(wrong[0], got.shape)))
        return (
            f"{wrong.size:,} of {got.size:,} values, first at {list(first)}: "
            f"{got[first].item():.7g} instead of {expected[first].item():.7g}"
        )

    def _unexplained(self, number: int, got: Array, wrong: Array) -> Array:
        """Those of the wrong values that rounding errors cannot have moved so far."""
        rng, ulps = np.random.default_rng(_SEED), self._operator.ulps_in(as_dtype(got.dtype))
        error = ACCUMULATOR_EPS * (1 + sqrt(self._operator.reduction_length(*self._inputs)))
        precise = self._scaled_output(number, [1] * len(self._inputs))
        spread, fruitless = np.zeros(precise.shape), 0
        errors = self._operator.absolute_error(*self._inputs)
        # A sum of like terms rounds the same way each time, which random nudges do not show.
        stated = (errors[number] if isinstance(errors, list) else errors) + error * np.abs(precise)
        stated = np.nan_to_num(stated, posinf=0) + _UNDERFLOW
        wrong = np.intersect1d(wrong, outliers(got, precise, ulps, stated), True)
        for _ in range(_MOST_NUDGES):
            if not wrong.size or fruitless == _PATIENCE:
                break
            noise = [error * rng.standard_normal(x.shape, np.float32) for x in self._inputs]
            for sign in (1, -1):
                factors = [1 + sign * np.asarray(each, float) for each in noise]
                moved = np.abs(self._scaled_output(number, factors) - precise)
                spread = np.fmax(spread, np.where(np.isinf(moved), 0, moved))
            left = np.intersect1d(wrong, outliers(got, precise, ulps, 2 * spread + stated), True)
            fruitless, wrong = fruitless + 1 if 2 * left.size > wrong.size else 0, left
        return wrong

    def _scaled_output(self, number: int, factors: Sequence[Any]) -> Array:
        """One output in float64, with each float input multiplied by its factors."""
        triples = zip(self._inputs, factors, self._floats, strict=True)
        inputs = [np.asarray(x.astype(float) * f) if moves else x for x, f, moves in triples]
        return np.asarray((self._evaluate(inputs) or [])[number], float)

    def _evaluate(self, inputs: Sequence[Array]) -> list[Array] | None:
        try:
            with np.errstate(all="ignore"):
                outputs = self._reference(*inputs)
        except NotImplementedError:
            return None
        if outputs is NotImplemented:
            return None
        return [*map(np.asarray, outputs if isinstance(outputs, tuple | list) else [outputs])]


def _widened(values: Array) -> Array:
    dtype = as_dtype(values.dtype)
    wide = np.float64 if dtype is DType.FLOAT32 else np.float32 if dtype.is_float else values.dtype
    return values.astype(wide)
