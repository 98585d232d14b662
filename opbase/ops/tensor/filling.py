"""Tensors of one value, and borders of one value."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, DTypeLike, as_dtype
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.templates.assembly import assemble, is_worth_assembling
from opbase.ops.templates.boxes import along, boxes, fill, index_dtype, move, offsets, plain_boxes
from opbase.ops.templates.ordering import compare
from opbase.ops.templates.vector import NUMBERS
from opbase.ops.tensor.movement import Movement
from opbase.runtime.arguments import as_shape, whole_number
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


@register_kernel("arange")
class Arange(Movement):
    """The `count` numbers `start, start + step, ...`."""

    dtypes, ulps, temporaries = NUMBERS, 2, 2
    sized = tuple(
        Example([], {"count": prod(shape), "dtype": "int32"}) for shape in BENCHMARK_SHAPES.values()
    )

    def init(
        self, *, count: int, dtype: DTypeLike = "int64", start: float = 0, step: float = 1
    ) -> None:
        self.result = Layout.dense([whole_number(count, "arange: count")], as_dtype(dtype))
        self.start, self.step = self.number("start", start), self.number("step", step)
        self.ends = (start, start + step * (count - 1)) if count else ()
        for value in (*self.ends, *[start + step] * (count > 1)):
            self.check_holds(self.result.dtype, "value", value)

    def infer(self) -> Layout:
        return self.result

    def compute(self, out: tk.View, **tiling: Any) -> None:
        is_whole = not (self.start % 1 or self.step % 1) and max(map(abs, self.ends)) < 2**62
        reach = max(out.size, 2 * max(map(abs, self.ends)), abs(self.step))
        for box, (view,) in boxes([out], **tiling):
            values = offsets(box, view, [1], index_dtype(int(reach) if is_whole else out.size))
            if is_whole:
                values = values if self.step == 1 else values * int(self.step)
                box.store(values + int(self.start) if self.start else values, view)
            else:
                box.store(tk.cast(values, tk.f32) * self.step + self.start, view)

    def reference(self) -> Array:
        return np.arange(self.result.size) * self.step + self.start

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        cases = [(0, 0, 1), (1, 5, 1), (41, 120, -3)]
        cases += [(40009, 7, 1)] * (dtype.bits > 16) + [(1009, -1.5, 0.1)] * dtype.is_float  # type: ignore[list-item]
        cases += [(7, 2**60 + 1, 2**40)] * (dtype is tk.i64)
        for count, start, step in cases:
            yield Example([], {"count": count, "start": start, "step": step, "dtype": dtype.label})


@register_kernel("triangle")
class Triangle(Movement):
    """`tril`, or `triu` if `upper`: the last two axes, with zeros beyond the `diagonal`."""

    temporaries = 2
    cases = (
        Example([(3, 37, 131)], {"diagonal": 5}),
        Example([(1, 1)], {"upper": True, "diagonal": 1}),
        Example([(2, 20011)], {"upper": True}),
        Example([(1009, 3)], {"upper": True, "diagonal": -900}),
    )
    sized = tuple(Example([shape]) for shape in BENCHMARK_SHAPES.values())

    def init(self, *, diagonal: int = 0, upper: bool = False) -> None:
        self.diagonal, self.upper = int(self.number("diagonal", diagonal)), upper

    def infer(self, x: Layout) -> Layout:
        if x.ndim < 2:
            raise invalid_tensor(f"triangle needs two axes or more, not {list(x.shape)}")
        return Layout.dense(x.shape, x.dtype)

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        *leading, rows, cols = x.dims
        diagonal, batch = min(max(self.diagonal, -rows), cols), [0] * len(leading)
        for box in plain_boxes(out, **tiling):
            row, col = (offsets(box, out, [*batch, *strides]) for strides in ((1, 0), (0, 1)))
            kept = compare(tk.greater_equal if self.upper else tk.less_equal, col, row + diagonal)
            box.store(tk.where(kept, box.load(x), 0), out)

    def reference(self, x: Array) -> Array:
        return (np.triu if self.upper else np.tril)(x, self.diagonal)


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
        widths = self.widths(x.ndim)
        for axis, (before, after) in enumerate(widths):
            if x.size and (before or after) and is_worth_assembling([x], out, axis):
                start = tuple(first for first, _ in widths[axis:])
                assemble([(x, start)], out, axis, self.value, **tiling)
                return
            fill(along(out, axis, 0, before), self.value, **tiling)
            fill(along(out, axis, before + x.dims[axis], after), self.value, **tiling)
            out = along(out, axis, before, x.dims[axis])
        move(x, out, **tiling)

    def reference(self, x: Array) -> Array:
        value = np.array(self.value).astype(x.dtype)
        return np.pad(x, self.pad_width, constant_values=value) if x.ndim else x
