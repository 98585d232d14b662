"""The matmul of the microscaling (MX) formats, in which each 32 elements share a power of two."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, DTypeLike
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, ceil_div
from opbase.ops.blas.epilogue import Epilogue, Output
from opbase.ops.blas.gemm import (
    Span,
    copier,
    k_parts,
    multiply_tiles,
    new_accumulator,
    place_of,
    steps,
)
from opbase.ops.blas.matmul import Matmul
from opbase.ops.blas.order import output_tiles
from opbase.ops.blas.policy import Policy, Problem
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel
from opbase.tile.checks.capacity import BufferOverflow

BLOCK = 32
# Scales are loaded for this many tiles of K at once, since one tile's make very short rows.
_TILES_IN_A_LOAD = 8


@register_kernel("mx_matmul")
class MxMatmul(Matmul):
    """`(a * a_scale) @ (b * b_scale)` of fp8 or fp4 matrices, on a chip with the MX formats.

    A scale is float8_e8m0fnu, and has its matrix's shape with K divided by 32.
    """

    dtypes = (tk.f8e4m3, tk.f8e5m2, tk.f4e2m1)
    fixed_keys = ("depth_a", "depth_b", "split_k", "realign")

    def init(  # type: ignore[override]
        self, *, transpose_b: bool = False, out_dtype: DTypeLike = "bfloat16"
    ) -> None:
        super().init(transpose_b=transpose_b, out_dtype=out_dtype)

    def infer(  # type: ignore[override]
        self, a: Layout, b: Layout, a_scale: Layout, b_scale: Layout
    ) -> Layout:
        if a.dtype not in self.dtypes or (a.ndim, b.ndim) != (2, 2) or not a.shape[1]:
            raise invalid_tensor(
                f"mx_matmul needs two matrices of fp8 or fp4, not {list(a.shape)} and "
                f"{list(b.shape)} {a.dtype}"
            )
        out = super().infer(a, b)
        (m, n), blocks = out.shape, ceil_div(a.shape[1], BLOCK)
        wanted = (m, blocks), (n, blocks) if self.transpose_b else (blocks, n)
        for scale, shape in zip((a_scale, b_scale), wanted, strict=True):
            if (scale.shape, scale.dtype) != (shape, tk.e8m0):
                raise invalid_tensor(
                    f"mx_matmul needs a scale of {list(shape)} {tk.e8m0}, not "
                    f"{list(scale.shape)} {scale.dtype}"
                )
        return out

    def problem(self, a: Layout, b: Layout, *rows: Layout) -> Problem:
        return super().problem(a, b)._replace(misaligned=(False, False))

    def shrink_tiling(
        self, tiling: Tiling, given: Tiling, overflow: BufferOverflow
    ) -> Tiling | None:
        """The scales take room in L1 that the rule for plain matrices does not leave."""
        rows, cols, depth = tiling["l1"]
        if overflow.space != "L1" or "l1" in given or depth < 2 * tiling["l0"][2]:
            return super().shrink_tiling(tiling, given, overflow)
        return {**tiling, "l1": (rows, cols, depth // 2)}

    def multiply(
        self, inputs: Sequence[tk.View], out: tk.View, policy: Policy, then: Epilogue | None = None
    ) -> None:
        a, b, a_scale, b_scale = inputs
        b, b_scale = (x.T if self.transpose_b else x for x in (b, b_scale))
        output = Output(out, then).mapped(lambda view: view.broadcast_to(*out.dims))
        (height, width, depth), l1 = policy.l1, tk.L1(policy.buffers)
        reach = depth * _TILES_IN_A_LOAD
        for _, i, j in output_tiles(1, out.dims[0], out.dims[1], policy):
            place = place_of(0, i, j, out.dims, (height, width))
            rows, row_scales = (x.tiles(height, x.dims[1])[i, 0] for x in (a, a_scale))
            cols, col_scales = (x.tiles(x.dims[0], width)[0, j] for x in (b, b_scale))
            acc = new_accumulator(place.rows, place.cols, a, policy)
            for outer in steps(a.dims[1], reach):
                parts = k_parts(row_scales, col_scales, outer, reach // BLOCK)
                scales = [tk.copy(part, l1) for part in parts]
                a_part, b_part = k_parts(rows, cols, outer, reach)
                for inner in steps(a_part.shape[1], depth):
                    a1, b1 = (tk.copy(x, l1) for x in k_parts(a_part, b_part, inner, depth))
                    multiply_tiles(
                        acc, (copier(a1), copier(b1)), a1.shape[1], policy,
                        (outer == 0) & (inner == 0), None, False,
                        partial(_scales_of, scales, inner * depth),
                    )  # fmt: skip
            output.drain(acc, place, policy)

    def reference(  # type: ignore[override]
        self, a: Array, b: Array, a_scale: Array, b_scale: Array
    ) -> Array:
        b, b_scale = (x if self.transpose_b else x.T for x in (b, b_scale))
        a, b = (x * s.repeat(BLOCK, 1)[:, : x.shape[1]] for x, s in ((a, a_scale), (b, b_scale)))
        return np.asarray(a @ b.T)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield _example(rng, 1, 2, 2)
        yield _example(rng, 131, 4166, 258)
        yield _example(rng, 37, 96, 67, transpose_b=True)

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        sizes = {"small": (32, 256, 512), "large": (2048, 2048, 2048), "ragged": (1009, 2016, 1510)}
        return {label: _example(rng, *size) for label, size in sizes.items()}


def _scales_of(
    scales: Sequence[tk.View], before: tk.Int, rows: Span, terms: Span, cols: Span
) -> tuple[tk.View, tk.View]:
    blocks = (before + terms[0]) // BLOCK, tk.ceil_div(terms[1], BLOCK), 1
    return scales[0].window((*rows, 1), blocks), scales[1].window(blocks, (*cols, 1))


def _example(
    rng: np.random.Generator, m: int, k: int, n: int, transpose_b: bool = False
) -> Example:
    of_a, of_b = (
        (2.0 ** rng.integers(-4, 3, (side, ceil_div(k, BLOCK)))).astype(tk.e8m0.numpy)
        for side in (m, n)
    )
    b, of_b = ((n, k), of_b) if transpose_b else ((k, n), of_b.T.copy())
    return Example([(m, k), b, of_a, of_b], {"transpose_b": transpose_b})
