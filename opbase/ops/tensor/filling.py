"""Tensors of one value, and borders of one value."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, DTypeLike, as_dtype
from opbase.core.errors import OpbaseError
from opbase.core.layout import Layout
from opbase.ops.templates.boxes import along, fill, move
from opbase.ops.tensor.movement import Movement
from opbase.runtime.arguments import as_shape
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, RAGGED_SHAPES, Example
from opbase.runtime.operators.registry import register_kernel


@register_kernel("fill")
class Fill(Movement):
    """A tensor of `shape` and `dtype` with `value` throughout."""

    sized = tuple(
        Example([], {"shape": shape, "dtype": "float16", "value": 1})
        for shape in BENCHMARK_SHAPES.values()
    )

    def init(self, *, shape: Sequence[int], dtype: DTypeLike, value: float = 0) -> None:
        self.result = Layout.dense(as_shape(shape), as_dtype(dtype))
        self.value = self.number("value", value)
        self.check_holds(self.result.dtype, "value", value)

    def infer(self) -> Layout:
        return self.result

    def compute(self, out: tk.View, **tiling: Any) -> None:
        fill(out, self.value, **tiling)

    def reference(self) -> Array:
        return np.full(self.result.shape, self.value, self.result.dtype.numpy)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        attrs: Mapping[str, Any] = {"dtype": dtype.label, "value": -0.3 if dtype.is_float else 1}
        return [Example([], {"shape": shape, **attrs}) for shape in RAGGED_SHAPES]


@register_kernel("pad")
class Pad(Movement):
    """`x` with a border of `value`. `pad_width` is as in NumPy: [before, after] for each axis."""

    cases = (
        Example([(37, 131)], {"pad_width": ((1, 2), (3, 0)), "value": 1}),
        Example([(2, 3, 5)], {"pad_width": 1}),
        Example([(0, 3)], {"pad_width": (1, 2)}),
        Example([(2, 40009)], {"pad_width": ((0, 0), (0, 7))}),
        Example([(5003, 1)], {"pad_width": ((0, 0), (1, 1))}),
    )
    sized = tuple(Example([shape], {"pad_width": 1}) for shape in BENCHMARK_SHAPES.values())

    def init(self, *, pad_width: int | Sequence[Any], value: float = 0) -> None:
        self.pad_width, self.value = pad_width, self.number("value", value)

    def widths(self, rank: int) -> list[list[int]]:
        try:
            widths: list[list[int]] = np.broadcast_to(self.pad_width, (rank, 2)).tolist()
            if all(type(width) is int and width >= 0 for pair in widths for width in pair):
                return widths
        except ValueError:
            pass
        raise OpbaseError(
            f"pad: pad_width is a whole number of 0 or more, a pair of them, or a pair for each of "
            f"{rank} axes, not {self.pad_width!r}"
        )

    def infer(self, x: Layout) -> Layout:
        self.check_holds(x.dtype, "value", self.value)
        pairs = zip(x.shape, self.widths(x.ndim), strict=True)
        return Layout.dense(tuple(size + sum(widths) for size, widths in pairs), x.dtype)

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        for axis, (before, after) in enumerate(self.widths(x.ndim)):
            fill(along(out, axis, 0, before), self.value, **tiling)
            fill(along(out, axis, before + x.dims[axis], after), self.value, **tiling)
            out = along(out, axis, before, x.dims[axis])
        move(x, out, **tiling)

    def reference(self, x: Array) -> Array:
        value = np.array(self.value).astype(x.dtype)
        return np.pad(x, self.pad_width, constant_values=value) if x.ndim else x
