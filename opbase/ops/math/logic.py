"""Comparisons, logic, and choices between values."""

from collections.abc import Iterable
from math import inf
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, as_dtype
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.elementwise import Elementwise
from opbase.ops.math.binary import Binary
from opbase.ops.templates.ordering import compare
from opbase.ops.templates.vector import EVERY_DTYPE, FLOATS, NUMBERS, holds, working_dtype
from opbase.runtime.operators.examples import Example, random_array
from opbase.runtime.operators.registry import register_kernel


class _Comparison(Binary):
    """As in NumPy, a scalar is rounded to the tensor's dtype first, if that can hold it."""

    ulps = 0

    def output_dtype(self, *inputs: Layout) -> DType:
        self.input_dtype(*inputs)
        return tk.boolean

    def widen(self, tile: tk.View) -> tk.View:
        return tile

    def apply(self, a: tk.View, b: tk.View | None = None) -> tk.View:
        dtype = working_dtype(a.dtype)
        if b is not None:
            return compare(type(self).instruction, tk.cast(a, dtype), tk.cast(b, dtype))
        scalar = self.rounded(a.dtype)
        wide = tk.cast(a, dtype if holds(a.dtype, scalar) else tk.f32)
        return compare(type(self).instruction, *self.operands(wide, None, scalar))

    def rounded(self, dtype: DType) -> Any:
        scalar = self.scalar or 0
        return np.array(scalar).astype(dtype.numpy).item() if holds(dtype, scalar) else scalar

    def reference(self, a: Array, b: Array | None = None) -> Any:
        dtype = as_dtype(a.dtype)
        wide = a.astype(float) if dtype.is_float and b is None else a
        return type(self).function(*self.operands(wide, b, self.rounded(dtype)))


@register_kernel("equal")
class Equal(_Comparison):
    """`a == b`, as bool."""

    dtypes = EVERY_DTYPE
    instruction, function = tk.equal, np.equal


@register_kernel("not_equal")
class NotEqual(_Comparison):
    """`a != b`, as bool."""

    dtypes = EVERY_DTYPE
    instruction, function = tk.not_equal, np.not_equal


@register_kernel("less")
class Less(_Comparison):
    """`a < b`, as bool."""

    instruction, function = tk.less, np.less


@register_kernel("less_equal")
class LessEqual(_Comparison):
    """`a <= b`, as bool."""

    instruction, function = tk.less_equal, np.less_equal


@register_kernel("greater")
class Greater(_Comparison):
    """`a > b`, as bool."""

    instruction, function = tk.greater, np.greater


@register_kernel("greater_equal")
class GreaterEqual(_Comparison):
    """`a >= b`, as bool."""

    instruction, function = tk.greater_equal, np.greater_equal


@register_kernel("logical_and")
class LogicalAnd(Elementwise):
    """`a and b`."""

    arity, dtypes = 2, (tk.boolean,)
    apply, reference = tk.bitwise_and, np.logical_and


@register_kernel("logical_or")
class LogicalOr(Elementwise):
    """`a or b`."""

    arity, dtypes = 2, (tk.boolean,)
    apply, reference = tk.bitwise_or, np.logical_or


@register_kernel("logical_not")
class LogicalNot(Elementwise):
    """`not x`."""

    dtypes = (tk.boolean,)
    apply, reference = tk.bitwise_not, np.logical_not


@register_kernel("where")
class Where(Elementwise):
    """`a` where `condition` is true, and `b` elsewhere."""

    arity, dtypes, ulps = 3, EVERY_DTYPE, 0
    input_names = ("condition", "a", "b")

    def output_dtype(self, *inputs: Layout) -> DType:
        if inputs[0].dtype is not tk.boolean:
            raise invalid_tensor(
                f"{self.name} needs a bool condition, not {inputs[0].dtype}; add a cast"
            )
        return self.input_dtype(*inputs[1:])

    def widen(self, tile: tk.View) -> tk.View:
        return tile

    def apply(self, condition: tk.View, a: tk.View, b: tk.View) -> tk.View:
        return tk.where(condition, a, b)

    def reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    @classmethod
    def example(cls, rng: np.random.Generator, *inputs: Array | Shape) -> Example:
        shape = inputs[0].shape if isinstance(inputs[0], np.ndarray) else inputs[0]
        return Example([random_array(rng, shape, tk.boolean), *inputs[1:]])


@register_kernel("masked_fill")
class MaskedFill(Where):
    """`value` where `condition` is true, and `x` elsewhere."""

    arity, input_names = 2, ("condition", "x")  # type: ignore[assignment]

    def init(self, *, value: float) -> None:
        self.value = self.number("value", value)

    def output_dtype(self, *inputs: Layout) -> DType:
        self.check_holds(inputs[1].dtype, "value", self.value)
        return super().output_dtype(*inputs)

    def apply(self, condition: tk.View, x: tk.View) -> tk.View:  # type: ignore[override]
        return tk.where(condition, self.value, x)

    def reference(self, condition: Array, x: Array) -> Array:  # type: ignore[override]
        return np.where(condition, np.array(self.value).astype(x.dtype), x)

    @classmethod
    def example(cls, rng: np.random.Generator, *inputs: Array | Shape) -> Example:
        return super().example(rng, *inputs)._replace(attrs={"value": 1})


@register_kernel("masked_scale")
class MaskedScale(MaskedFill):
    """`x * value` where `condition` is true, and `x * 0` elsewhere, as dropout applies its mask."""

    dtypes, ulps, temporaries = FLOATS, 2, 2

    def apply(self, condition: tk.View, x: tk.View) -> tk.View:  # type: ignore[override]
        return tk.cast(x, tk.f32) * (tk.cast(condition, tk.f32) * self.value)

    def reference(self, condition: Array, x: Array) -> Any:  # type: ignore[override]
        return x * (condition * self.value)


@register_kernel("clip")
class Clip(Elementwise):
    """`x`, raised to `min` and then lowered to `max`. Either may be left out."""

    dtypes = NUMBERS

    def init(self, *, min: float | None = None, max: float | None = None) -> None:
        if min is None and max is None:
            raise OpbaseError("clip needs the attribute min, max or both")
        self.min = None if min is None else self.number("min", min)
        self.max = None if max is None else self.number("max", max)

    def output_dtype(self, *inputs: Layout) -> DType:
        dtype = self.input_dtype(*inputs)
        for key, bound in zip(("min", "max"), self.bounds(dtype), strict=True):
            self.check_holds(dtype, key, bound)
        return dtype

    def bounds(self, dtype: DType) -> tuple[float | None, float | None]:
        """A float bound that lies beyond every finite value of the dtype changes none of them."""
        low, high = self.min, self.max
        if dtype.is_float and low is not None and low < 0 and not holds(dtype, low):
            low = -inf
        if dtype.is_float and high is not None and high > 0 and not holds(dtype, high):
            high = inf
        return low, high

    def apply(self, x: tk.View) -> tk.View:
        low, high = self.bounds(x.dtype)
        x = x if low is None else tk.maximum(x, low)
        return x if high is None else tk.minimum(x, high)

    def reference(self, x: Array) -> Any:
        return np.clip(x, self.min, self.max)

    @classmethod
    def example(cls, rng: np.random.Generator, *inputs: Array | Shape) -> Example:
        return Example(inputs, {"min": 0, "max": 1})

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield from super().examples(rng, dtype)
        yield from (
            Example([(101,)], attrs) for attrs in ({"min": 1}, {"max": 1}, {"min": 2, "max": 1})
        )
