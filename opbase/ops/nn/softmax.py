"""Softmax and its logarithm."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.core.layout import Layout
from opbase.ops.along_axis import AlongAxis
from opbase.ops.rows import MAX, SUM, RowNormaliser, Rows, Value, as_float32
from opbase.runtime.operators.registry import register_kernel


@register_kernel("softmax")
class Softmax(RowNormaliser, AlongAxis):
    """`e ** x`, scaled so that it adds up to 1 along `axis`."""

    temporaries = 1

    def row_length(self, inputs: Sequence[Layout]) -> int:
        return (inputs[0].shape or (1,))[self.axis]

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        with self.plan(x, out, tiling).spread(1) as plan:
            for rows, (values,), (target,) in plan.each(1, as_float32):
                shifted = rows.map(tk.sub, values, rows.fold(MAX, values))
                rows.store((self.normalised(rows, shifted), target))

    def normalised(self, rows: Rows, shifted: Value) -> Value:
        powers = rows.map(tk.exp, shifted)
        return rows.map(tk.div, powers, rows.fold(SUM, powers))

    def reference(self, x: Array) -> Any:
        powers = np.exp(x - x.max(self.axis, keepdims=True, initial=-np.inf))
        return powers / powers.sum(self.axis, keepdims=True)


@register_kernel("log_softmax")
class LogSoftmax(Softmax):
    """The logarithm of `softmax`, without its underflow."""

    temporaries = 2

    def normalised(self, rows: Rows, shifted: Value) -> Value:
        return rows.map(tk.sub, shifted, tk.log(rows.fold(SUM, rows.map(tk.exp, shifted))))

    def reference(self, x: Array) -> Any:
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        return shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))
