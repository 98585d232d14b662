"""The template of operators that keep their input's shape and work along one of its axes."""

from collections.abc import Iterable, Mapping

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.core.layout import Layout
from opbase.ops.rows import RowOperator, RowPlan, works_row_by_row
from opbase.ops.templates.vector import summing_dtype
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, ROW_CASES, Example, extreme_array
from opbase.runtime.operators.operator import Tiling


class AlongAxis(RowOperator):
    """Narrow integers give int32. A tensor of rank 0 is a row of one, as in PyTorch."""

    in_place = True

    def init(self, *, axis: int = -1) -> None:
        self.axis = axis

    def infer(self, x: Layout) -> Layout:
        self.axis_of(self.axis, max(x.ndim, 1))
        dtype = self.input_dtype(x)
        return Layout.dense(x.shape, dtype if dtype.is_float else summing_dtype(dtype))

    def plan(self, x: tk.View, out: tk.View, tiling: Tiling) -> RowPlan:
        if not x.ndim:
            x, out = x[None], out[None]
        keeps_rows = works_row_by_row(tk.chip())
        return RowPlan([x, out], x.dims, [self.axis % x.ndim], tiling, keeps_rows)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([extreme_array(rng, (67, 5), dtype)])
        yield from (Example([shape], {"axis": axis}) for shape, axis in ROW_CASES)

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {label: Example([shape]) for label, shape in BENCHMARK_SHAPES.items()}
