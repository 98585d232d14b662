"""The template of reductions: a new one names its `fold`, and may add a `prologue`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Any, ClassVar

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.elementwise import Broadcasting
from opbase.ops.rows import SUM, Fold, RowOperator, RowPlan, Rows, Value, with_ones
from opbase.ops.templates.vector import summing_dtype
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, ROW_CASES, Example, extreme_array

Axes = int | Sequence[int] | None


class Reduction(RowOperator, Broadcasting):
    """`axis` is one axis, several, or None for all."""

    fold: ClassVar[Fold] = SUM

    def init(self, *, axis: Axes = None, keepdims: bool = False) -> None:
        self.axis, self.keepdims = axis, keepdims

    def prologue(self, *tiles: tk.View) -> tk.View:
        """The tile to reduce, from a tile of each input in its own dtype."""
        return tiles[0]

    def finish(self, total: tk.View, length: int) -> tk.View:
        return total

    def output_dtype(self, *inputs: Layout) -> DType:
        dtype = self.input_dtype(*inputs)
        return summing_dtype(dtype) if not (self.fold.is_extreme or dtype.is_float) else dtype

    def infer(self, *inputs: Layout) -> Layout:
        shape = self.input_shape(inputs)
        axes = self.axes_of(self.axis, len(shape))
        if self.fold.is_extreme and not all(shape[axis] for axis in axes):
            raise invalid_tensor(f"{self.name} has no value for an empty axis of {list(shape)}")
        kept = [size for axis, size in enumerate(shape) if axis not in axes]
        dims = with_ones(shape, axes) if self.keepdims else tuple(kept)
        return Layout.dense(dims, self.output_dtype(*inputs))

    def plan(self, operands: Sequence[tk.View], tiling: Mapping[str, Any]) -> RowPlan:
        inputs, outputs = operands[: self.arity], operands[self.arity :]
        shape = np.broadcast_shapes(*[view.dims for view in inputs])
        axes = self.axes_of(self.axis, len(shape))
        # Gaps in a result would keep the input's axes from joining; flat, it goes through a copy.
        kept = [out.reshape(out.size).reshape(*with_ones(shape, axes)) for out in outputs]
        return RowPlan([*inputs, *kept], shape, axes, tiling, keeps_rows=False)

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        plan, dtype = self.plan(operands, tiling), summing_dtype(operands[-1].dtype)

        def terms(rows: Rows, values: Sequence[Value]) -> list[Value]:
            return [rows.map(self.prologue, *values)]

        for rows, (total,), (out,) in plan.totals(self.arity, self.fold, terms, dtype):
            rows.store_per_row(self.finish(total, plan.length), out)

    def reduced(self, function: Callable[..., Any], x: Array) -> Any:
        """For references: one of NumPy's reductions, with this operator's attributes."""
        return function(x, axis=self.axes_of(self.axis, x.ndim), keepdims=self.keepdims)

    def reduction_length(self, *inputs: Array) -> int:
        shape = np.broadcast_shapes(*[x.shape for x in inputs])
        return prod(shape[axis] for axis in self.axes_of(self.axis, len(shape)))

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([extreme_array(rng, (67, 5), dtype)] * cls.arity, {"axis": 1})
        cases: list[tuple[Shape, Axes]] = [
            *ROW_CASES, ((), None), ((211, 1009), None), ((5, 67, 3, 131), (0, 2)),
            ((37, 3, 1013), (0, -1)), ((7, 3), ()), *([] if cls.fold.is_extreme else [((3, 0), 1)]),
        ]  # fmt: skip
        for number, (shape, axis) in enumerate(cases):
            inputs = [shape, *[shape[-1:]] * (cls.arity - 1)]
            yield Example(inputs, {"axis": axis, "keepdims": number % 2 == 1})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            label: Example([shape] * cls.arity, {"axis": 1})
            for label, shape in BENCHMARK_SHAPES.items()
        }
