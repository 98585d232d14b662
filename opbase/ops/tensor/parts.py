"""Taking tensors apart and putting them together."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.templates.assembly import assemble, is_worth_assembling
from opbase.ops.templates.boxes import along, move, replaced
from opbase.ops.tensor.movement import Movement
from opbase.runtime.arguments import whole_number
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, Example
from opbase.runtime.operators.registry import register_kernel

_MOST_PARTS = 4096
# Each part is a grid of its own, and timing a stage compares all of its grids.
_PARTS_IN_A_STAGE = 64


def _whole_numbers(key: str, given: Sequence[int] | int) -> Shape:
    values = given if isinstance(given, tuple | list) else [given]
    return tuple(whole_number(value, f"slice: each {key}") for value in values)


def _parts(whole: tk.View, axis: int, likes: Sequence[tk.View]) -> list[tk.View]:
    sizes = [view.dims[axis] for view in likes]
    starts = accumulate(sizes[:-1], initial=0)
    return [along(whole, axis % whole.ndim, *part) for part in zip(starts, sizes, strict=True)]


def _move_all(sources: Sequence[tk.View], targets: Sequence[tk.View], **tiling: Any) -> None:
    for number, (source, target) in enumerate(zip(sources, targets, strict=True)):
        if number and not number % _PARTS_IN_A_STAGE:
            tk.barrier()
        move(source, target, **tiling)


@register_kernel("slice")
class Slice(Movement):
    """A copy of the elements from `start` up to, and not including, `end`, every `step`.

    Each lists the first axes, and the other axes are taken whole. `ob.slice` gives a view instead.
    """

    cases = (
        Example([(37, 131)], {"start": (3, 7), "end": (36, 100)}),
        Example([(5, 7, 211)], {"start": (1, 0, 2), "end": (5, 7, 211), "step": (2, 1, 3)}),
        Example([(3, 40009)], {"start": (1,), "end": (2,)}),
        Example([(5, 3)], {"start": (5, 0), "end": (5, 3)}),
    )
    sized = tuple(
        Example([shape], {"start": (1, 16), "end": shape[:2]})
        for shape in BENCHMARK_SHAPES.values()
    )

    def init(
        self, *, start: Sequence[int], end: Sequence[int], step: Sequence[int] | None = None
    ) -> None:
        self.start, self.end = _whole_numbers("start", start), _whole_numbers("end", end)
        steps = (1,) * len(self.start) if step is None else _whole_numbers("step", step)
        if not len(self.start) == len(self.end) == len(steps) or 0 in steps:
            raise OpbaseError(
                "slice needs a start, an end and a step above 0 for each axis, not "
                f"{list(self.start)}, {list(self.end)} and {list(steps)}"
            )
        self.key = tuple(map(slice, self.start, self.end, steps))

    def infer(self, x: Layout) -> Layout:
        bounds = zip(self.start, self.end, x.shape, strict=False)
        if len(self.key) > x.ndim or not all(first <= last <= size for first, last, size in bounds):
            raise invalid_tensor(
                f"the slice from {list(self.start)} to {list(self.end)} does not fit "
                f"{list(x.shape)}"
            )
        sizes = [len(range(size)[part]) for size, part in zip(x.shape, self.key, strict=False)]
        return Layout.dense((*sizes, *x.shape[len(sizes) :]), x.dtype)

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        move(x[self.key], out, **tiling)

    def reference(self, x: Array) -> Array:
        return x[self.key]


@register_kernel("concat")
class Concat(Movement):
    """The inputs, end to end along `axis`."""

    cases = (
        Example([(37, 5), (37, 0), (37, 131)], {"axis": -1}),
        Example([(1,)]),
        Example([(2, 20011), (1, 20011)]),
        Example([(1009, 1, 3), (1009, 2, 3)], {"axis": 1}),
        Example([(0, 2), (0, 3)], {"axis": 1}),
    )
    sized = tuple(Example([shape] * 2, {"axis": -1}) for shape in BENCHMARK_SHAPES.values())

    def init(self, *, axis: int = 0) -> None:
        self.axis = axis

    def infer(self, *inputs: Layout) -> Layout:
        if not inputs:
            raise invalid_tensor("concat needs at least one input")
        first, axis = inputs[0], self.axis_of(self.axis, inputs[0].ndim)
        for other in inputs:
            if other.ndim != first.ndim or replaced(other.shape, axis, 0) != replaced(
                first.shape, axis, 0
            ):
                raise invalid_tensor(
                    f"concat: {list(first.shape)} and {list(other.shape)} may differ only along "
                    f"axis {axis}"
                )
        total = sum(layout.shape[axis] for layout in inputs)
        return Layout.dense(replaced(first.shape, axis, total), self.input_dtype(*inputs))

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        *inputs, out = operands
        axis, pieces = self.axis % out.ndim, [view for view in inputs if view.size]
        if not is_worth_assembling(pieces, out, axis):
            _move_all(inputs, _parts(out, axis, inputs), **tiling)
            return
        ends = accumulate([piece.dims[axis] for piece in pieces[:-1]], initial=0)
        starts = [(end, *[0] * (out.ndim - axis - 1)) for end in ends]
        assemble([*zip(pieces, starts, strict=True)], out, axis, None, **tiling)

    def reference(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)


@register_kernel("split")
class Split(Movement):
    """Copies of the parts along `axis`. `sections` is a count of equal parts, or their sizes."""

    cases = (
        Example([(37, 136)], {"sections": (5, 0, 131), "axis": -1}),
        Example([(1,)], {"sections": 1}),
        Example([(3, 20011)], {"sections": 3}),
        Example([(1009, 4, 3)], {"sections": 2, "axis": 1}),
    )
    sized = tuple(
        Example([shape], {"sections": (16, shape[-1] - 16), "axis": -1})
        for shape in BENCHMARK_SHAPES.values()
    )

    def init(self, *, sections: int | Sequence[int], axis: int = 0) -> None:
        self.axis = axis
        self.sections = (
            tuple(whole_number(n, "split: a size") for n in sections)
            if isinstance(sections, tuple | list)
            else whole_number(sections, "split: sections", least=1)
        )

    def sizes(self, total: int) -> Shape:
        parts = self.sections
        if isinstance(parts, int) and parts > _MOST_PARTS:
            raise OpbaseError(f"split makes at most {_MOST_PARTS:,} parts, not {parts:,}")
        sizes = (total // parts,) * parts if isinstance(parts, int) else parts
        if sum(sizes) != total or not sizes:
            raise invalid_tensor(
                f"split: sections of {self.sections} do not make up a size of {total}"
            )
        return sizes

    def infer(self, x: Layout) -> Sequence[Layout]:
        axis = self.axis_of(self.axis, x.ndim)
        return [
            Layout.dense(replaced(x.shape, axis, n), x.dtype) for n in self.sizes(x.shape[axis])
        ]

    def compute(self, x: tk.View, *outputs: tk.View, **tiling: Any) -> None:
        _move_all(_parts(x, self.axis, outputs), outputs, **tiling)

    def reference(self, x: Array) -> Sequence[Array]:
        parts = self.sections
        return np.split(x, parts if isinstance(parts, int) else np.cumsum(parts)[:-1], self.axis)
