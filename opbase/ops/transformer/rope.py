"""Rotary position embedding."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Operator, Tiling
from opbase.runtime.operators.registry import register_kernel


def rotate(x: tk.View, cos: tk.View, sin: tk.View) -> tk.View:
    """Rotates in place a float32 tile whose last two axes are the two halves of a head."""
    first, second = (..., slice(1), slice(None)), (..., slice(1, 2), slice(None))
    from_second, from_first = x[second] * sin[first], x[first] * sin[second]
    tk.mul(x, cos, out=x)
    tk.sub(x[first], from_second, out=x[first])
    tk.add(x[second], from_first, out=x[second])
    return x


def rotated(x: Array, cos: Array, sin: Array) -> Array:
    first, second = np.split(x, 2, axis=-1)
    result: Array = x * cos[..., None, :] + np.concatenate([-second, first], -1) * sin[..., None, :]
    return result


def check_tables(name: str, tables: Sequence[Layout], batch: int, length: int, depth: int) -> None:
    if depth % 2:
        raise invalid_tensor(f"{name} rotates pairs, so it needs an even head size, not {depth}")
    for table in tables:
        if table.shape not in ((length, depth), (1, length, depth), (batch, length, depth)):
            raise invalid_tensor(
                f"{name} needs cos and sin of {[length, depth]} or {[batch, length, depth]}, not "
                f"{list(table.shape)}"
            )


@register_kernel("rope")
class Rope(Operator):
    """`x·cos + rotate_half(x)·sin` on B,S,N,D, with tables of S,D or B,S,D."""

    in_place = True

    def infer(self, x: Layout, cos: Layout, sin: Layout) -> Layout:
        if x.ndim != 4 or not all(each.dtype.is_float for each in (x, cos, sin)):
            raise invalid_tensor(f"rope needs floats as B,S,N,D, not {list(x.shape)} {x.dtype}")
        check_tables(self.name, (cos, sin), x.shape[0], x.shape[1], x.shape[3])
        return Layout.dense(x.shape, x.dtype)

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        return {"tile": min(max(inputs[0].size // chip.vector_cores, 1024), 8192), **given}

    def tiling_space(self, chip: Chip, inputs: Sequence[Layout]) -> Mapping[str, Sequence[Any]]:
        return {"tile": [1024, 2048, 4096, 8192], "buffers": [1, 2]}

    def compute(
        self,
        x: tk.View,
        cos: tk.View,
        sin: tk.View,
        out: tk.View,
        *,
        tile: int = 8192,
        buffers: int = 2,
        cores: int | None = None,
    ) -> None:
        batch, length, heads, depth = x.dims
        # A box is tokens × heads × the two halves × pairs. The tables have a single head.
        pairs = min(depth // 2, max(tile // 2, 1))
        rows = max(tile // (2 * round_up(pairs, 16)), 1)
        box = (max(rows // heads, 1), min(rows, heads), 2, pairs)
        x, out = (view.reshape(batch, length, heads, 2, -1) for view in (x, out))
        cos, sin = (
            table.broadcast_to(batch, length, depth).reshape(batch, length, 1, 2, -1)
            for table in (cos, sin)
        )
        counts = ceil_div(length, box[0]), ceil_div(heads, box[1]), ceil_div(depth // 2, pairs)
        for b, s, n, d in tk.grid(batch, *counts, cores=cores):
            parts = [
                view[b].tiles(*box)[s, head, 0, d] for view, head in ((x, n), (cos, 0), (sin, 0))
            ]
            # Allocated tiles pad their rows, so each half starts a block whatever its size.
            tiles = [tk.copy(p, tk.alloc(tk.UB(buffers), p.shape, p.dtype)) for p in parts]
            result = self.turn(*[tk.cast(each, tk.f32) for each in tiles])
            target = out[b].tiles(*box)[s, n, 0, d]
            tk.copy(tk.buffered(tk.cast(result, out.dtype), buffers), target)

    def turn(self, x: tk.View, cos: tk.View, sin: tk.View) -> tk.View:
        return rotate(x, cos, sin)

    def reference(self, x: Array, cos: Array, sin: Array) -> Array:
        return rotated(x, cos, sin)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for shape in (
            (1, 1, 1, 2),
            (2, 0, 3, 8),
            (3, 131, 7, 26),
            (1, 5, 97, 128),
            (1, 2, 1, 20002),
        ):
            yield _example(shape)
        yield Example([(2, 9, 3, 64), (2, 9, 64), (2, 9, 64)])

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        shapes = {"small": (1, 16, 8, 64), "large": (1, 4096, 32, 128), "ragged": (3, 701, 7, 82)}
        return {size: _example(shape) for size, shape in shapes.items()}


def _example(shape: tuple[int, int, int, int]) -> Example:
    return Example([shape, (shape[1], shape[3]), (shape[1], shape[3])])
