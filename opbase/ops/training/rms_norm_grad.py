"""The gradients of RMS normalisation."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.ops.templates.transfers import read, write
from opbase.ops.templates.vector import VectorOperator
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

_LEAST_TILE, _SHORT_ROW = 1024, 640


def _load(view: tk.View, buffers: int = 1) -> tk.View:
    return tk.cast(read(view, buffers, transposed=False), tk.f32)


def _row_sums(grad: tk.View, x: tk.View, weight: tk.View) -> tuple[tk.View, tk.View]:
    return tk.reduce_sum(x * x), tk.reduce_sum(grad * weight * x)


@register_kernel("rms_norm_grad")
class RmsNormGrad(VectorOperator):
    """The gradients of `rms_norm(x, weight)`: for `x`, and in float32 for `weight`.

    The `rstd` of the forward pass, if given, takes the place of `eps`.
    """

    fetches_tiling = True
    ulps = 16

    def init(self, *, eps: float = 1e-6) -> None:
        self.eps = self.number("eps", eps, 0)

    def infer(
        self, grad_out: Layout, x: Layout, weight: Layout, rstd: Layout | None = None
    ) -> tuple[Layout, Layout]:
        if rstd is not None and rstd.size != prod(x.shape[:-1]):
            raise invalid_tensor(f"{self.name} needs an rstd for each row of {list(x.shape)}")
        self.check_same_dtype(grad_out, x)
        if grad_out.shape != x.shape or weight.ndim != 1 or weight.shape != x.shape[-1:]:
            shapes = ", ".join(str(list(each.shape)) for each in (grad_out, x, weight))
            raise invalid_tensor(f"{self.name} needs [..., D], [..., D] and [D], not {shapes}")
        if not (x.dtype.is_float and weight.dtype.is_float):
            raise invalid_tensor(f"{self.name} needs floats, not {x.dtype} and {weight.dtype}")
        return Layout.dense(x.shape, x.dtype), Layout.dense(weight.shape, tk.f32)

    def default_tile(self, chip: Chip, inputs: Sequence[Layout], tiling: Tiling) -> int:
        """A row at a time, as the vendor's pipe times show."""
        return max(inputs[2].size, _LEAST_TILE)

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        """Huawei's kernel takes long rows singly, and its scalar unit waits for each to arrive."""
        is_serial = inputs[2].size > _SHORT_ROW and not chip.vector.has_registers
        return super().choose_tiling(chip, inputs, {"buffers": 1, **given} if is_serial else given)

    def tiling_space(self, chip: Chip, inputs: Sequence[Layout]) -> Mapping[str, Sequence[Any]]:
        return {"tile": [1024, 2048, 4096, 6144], "buffers": [1, 2]}

    def compute(self, *operands: tk.View, tile: int, buffers: int, cores: int | None) -> None:
        grad_out, x, weight, *rstd, grad_x, grad_weight = operands
        count, width = prod(x.dims[:-1]), x.dims[-1]
        cols = min(width, tile)
        rows = max(tile // round_up(cols, 16), 1)
        grads, xs, results = (
            v.reshape(count, width).tiles(rows, cols) for v in (grad_out, x, grad_x)
        )
        weights, blocks = weight[None].tiles(1, cols), ceil_div(count, rows)
        stored = _long_row_sums(grads, xs, weights, count, rows) if cols < width else None
        parts = max(min(blocks, cores or tk.chip().vector_cores), 1)
        partial = tk.scratch((parts, width), tk.f32)
        for part, j in tk.grid(parts, weights.cols, cores=cores):
            w = _load(weights[0, j])
            total = tk.full(tk.UB(), w.shape, 0.0, tk.f32)
            for turn in tk.loop(tk.ceil_div(blocks - part, parts)):
                i = tk.bounded(turn * parts + part, 0, blocks - 1)
                g, v = _load(grads[i, j], buffers), _load(xs[i, j], buffers)
                squares, along = (
                    _row_sums(g, v, w) if stored is None else (_load(s[i, 0]) for s in stored)
                )
                if rstd:
                    scale = _load(rstd[0].reshape(count, 1).tiles(rows, 1)[i, 0], buffers)
                else:
                    scale = tk.rsqrt(squares * (1 / width) + self.eps)
                normed = tk.mul(v, scale, out=v)
                by_row = g * normed
                tk.add(total, tk.reduce_sum(by_row, 0) if rows > 1 else by_row, out=total)
                result = (g * w - normed * (along * scale * (1 / width))) * scale
                write(tk.cast(result, grad_x.dtype), results[i, j], buffers)
                if buffers == 1:
                    tk.pipe_barrier()
            tk.copy(total, partial.tiles(1, cols)[part, j])
        tk.barrier()
        _add_rows(partial, grad_weight)

    def reference(
        self, grad_out: Array, x: Array, weight: Array, *rstd: Array
    ) -> tuple[Array, Array]:
        scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + self.eps)
        scale = rstd[0].reshape(scale.shape) if rstd else scale
        normed, scaled = x * scale, grad_out * weight
        grad_x = (scaled - normed * (scaled * normed).mean(-1, keepdims=True)) * scale
        return grad_x, (grad_out * normed).sum(tuple(range(x.ndim - 1)))

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([(37, 131), (37, 131), (131,), rng.random((37, 1), np.float32)])
        yield from map(_example, [(7,), (0, 8), (3, 131, 26), (101, 1030), (3, 20001)])

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        shapes = {"small": (16, 512), "large": (4096, 4096), "ragged": (1021, 1023)}
        return {size: _example(shape) for size, shape in shapes.items()}


def _example(shape: tuple[int, ...]) -> Example:
    return Example([shape, shape, shape[-1:]])


def _long_row_sums(
    grads: tk.Tiles, xs: tk.Tiles, weights: tk.Tiles, count: int, rows: int
) -> list[tk.Tiles]:
    """A first pass over rows that are longer than a tile."""
    stored = [tk.scratch((count, 1), tk.f32).tiles(rows, 1) for _ in range(2)]
    for i in tk.grid(xs.rows):
        totals = [tk.full(tk.UB(), each[i, 0].shape, 0.0, tk.f32) for each in stored]
        for j in tk.loop(xs.cols):
            sums = _row_sums(_load(grads[i, j]), _load(xs[i, j]), _load(weights[0, j]))
            for total, part in zip(totals, sums, strict=True):
                tk.add(total, part, out=total)
        for total, each in zip(totals, stored, strict=True):
            tk.copy(total, each[i, 0])
    tk.barrier()
    return stored


def _add_rows(partial: tk.View, out: tk.View) -> None:
    """In a fixed order, which atomic adds would not give."""
    columns, results = partial.tiles(partial.dims[0], 128), out[None].tiles(1, 128)
    for j in tk.grid(columns.cols):
        tk.copy(tk.reduce_sum(_load(columns[0, j]), 0), results[0, j])
