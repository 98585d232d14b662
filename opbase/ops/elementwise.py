"""The template of elementwise operators: a new one gives `apply` and `reference`."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, ClassVar

import numpy as np

import opbase.tile as tk
from hwmodel.chip import Chip
from opbase.core.dtypes import DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape, ceil_div, round_up
from opbase.runtime.operator import Operator, Tiling

# Smaller copies spend their time starting up.
_LEAST_TILE_BYTES = 4096


def merged_axes(views: Sequence[tk.View]) -> list[tk.View]:
    """Views of one shape, with neighbouring axes joined wherever all of them allow it."""
    shape: list[int] = []
    previous = None
    for axis, size in enumerate(views[0].dims):
        if size == 1:
            continue
        if previous is not None and all(
            v.strides[previous] == v.strides[axis] * size for v in views
        ):
            shape[-1] *= size
        else:
            shape.append(size)
        previous = axis
    return [view.reshape(*(shape or [1])) for view in views]


def tile_shape(shape: Shape, elements: int, block: int = 16) -> Shape:
    """A box of about that many elements that takes whole inner axes first. Rows pad to `block`."""
    sizes: list[int] = []
    for size in reversed(shape):
        sizes.append(max(min(size, elements), 1))
        elements //= sizes[-1] if len(sizes) > 1 else round_up(sizes[-1], block)
    return tuple(reversed(sizes))


def working_dtype(dtype: DType) -> DType:
    """The narrowest dtype that holds these values and that the vector unit computes in."""
    return {tk.bf16: tk.f32, tk.i8: tk.i32, tk.u8: tk.i32}.get(dtype, dtype)


class Elementwise(Operator):
    """Inputs broadcast as in NumPy."""

    in_place = True
    arity: ClassVar[int] = 1

    def apply(self, *tiles: Any, **_: Any) -> tk.View:
        """The result for one tile of each input."""
        raise NotImplementedError

    def output_dtype(self, *inputs: Layout) -> DType:
        self.check_same_dtype(*inputs)
        return inputs[0].dtype

    def widen(self, tile: tk.View) -> tk.View:
        return tk.cast(tile, working_dtype(tile.dtype))

    def infer(self, *inputs: Layout) -> Layout:
        if len(inputs) != self.arity:
            raise invalid_tensor(f"{self.name} takes {self.arity} inputs, not {len(inputs)}")
        try:
            shape = np.broadcast_shapes(*[layout.shape for layout in inputs])
        except ValueError:
            shapes = " and ".join(str(list(layout.shape)) for layout in inputs)
            raise invalid_tensor(
                f"{self.name} cannot broadcast {shapes}; sizes must be equal or 1"
            ) from None
        return Layout.dense(shape, self.output_dtype(*inputs))

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        out = self.infer(*inputs)
        itemsize = max(layout.dtype.itemsize for layout in (*inputs, out))
        per_core = round_up(ceil_div(out.size, given.get("cores") or chip.vector_cores), 256)
        bytes_per_element = given.get("buffers", 2) * sum(x.dtype.itemsize for x in (*inputs, out))
        fitting = chip.buffers.ub // max(bytes_per_element, 1) // 256 * 256
        return {"tile": min(max(per_core, _LEAST_TILE_BYTES // itemsize), fitting, 16384), **given}

    def tiling_space(self, chip: Chip, inputs: Sequence[Layout]) -> Mapping[str, Sequence[Any]]:
        return {"tile": [1024, 2048, 4096, 8192, 12288, 16256, 16384, 32768], "buffers": [1, 2, 3]}

    def compute(
        self, *operands: tk.View, tile: int = 8192, buffers: int = 2, cores: int | None = None
    ) -> None:
        *inputs, out = merged_axes([view.broadcast_to(*operands[-1].dims) for view in operands])
        box = tile_shape(out.dims, tile, 32 // min(view.dtype.itemsize for view in operands))
        counts = out.tiles(*box).counts
        for point in tk.grid(prod(counts), cores=cores):
            at = tk.unravel(point, counts)
            tiles = [
                tk.copy(_without_repeats(view.tiles(*box)[at]), tk.UB(buffers)) for view in inputs
            ]
            result = tk.cast(self.apply(*[self.widen(each) for each in tiles]), out.dtype)
            target = out.tiles(*box)[at]
            if result.dims != target.dims:
                result = tk.copy(result.broadcast_to(*target.shape), tk.UB())
            tk.copy(tk.buffered(result, buffers), target)


def _without_repeats(view: tk.View) -> tk.View:
    return view[tuple(slice(None) if stride else slice(1) for stride in view.strides)]
