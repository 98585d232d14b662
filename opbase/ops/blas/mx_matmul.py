"""The matmuls of the microscaling (MX) formats, in which each 32 elements share a power of two."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import ClassVar

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, DTypeLike
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, ceil_div
from opbase.ops.blas.epilogue import Epilogue, Output, Place
from opbase.ops.blas.gemm import (
    Span,
    copier,
    k_parts,
    multiply_tiles,
    new_accumulator,
    place_of,
    steps,
)
from opbase.ops.blas.grouped_matmul import GroupedMatmul
from opbase.ops.blas.matmul import Matmul
from opbase.ops.blas.order import output_tiles
from opbase.ops.blas.policy import Policy, Problem
from opbase.ops.blas.template import MatmulOperator
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel
from opbase.tile.checks.capacity import BufferOverflow

BLOCK = 32
ELEMENTS = (tk.f8e4m3, tk.f8e5m2, tk.f4e2m1)
_FIXED_KEYS = ("depth_a", "depth_b", "l2", "split_k", "realign")
# Scales are loaded for this many tiles of K at once, since one tile's make very short rows.
_TILES_IN_A_LOAD = 8


class _WithScales(MatmulOperator):
    dtypes: ClassVar[tuple[DType, ...]] = ELEMENTS

    def check_scales(self, *matrices: tuple[Layout, Layout, int]) -> None:
        """Each with its scale, and the axis of its K."""
        for matrix, scale, axis in matrices:
            shape = [*matrix.shape]
            shape[axis] = ceil_div(shape[axis], BLOCK)
            if matrix.dtype not in ELEMENTS or not shape[axis]:
                raise invalid_tensor(
                    f"{self.name} needs matrices of fp8 or fp4, not {list(matrix.shape)} "
                    f"{matrix.dtype}"
                )
            if ([*scale.shape], scale.dtype) != (shape, tk.e8m0):
                raise invalid_tensor(
                    f"{self.name} needs a scale of {shape} {tk.e8m0}, not {list(scale.shape)} "
                    f"{scale.dtype}"
                )

    def shrink_tiling(
        self, tiling: Tiling, given: Tiling, overflow: BufferOverflow
    ) -> Tiling | None:
        """The scales take room in L1 that the rule for plain matrices does not leave."""
        rows, cols, depth = tiling["l1"]
        if overflow.space != "L1" or "l1" in given or depth < 2 * tiling["l0"][2]:
            return super().shrink_tiling(tiling, given, overflow)
        return {**tiling, "l1": (rows, cols, depth // 2)}


@register_kernel("mx_matmul")
class MxMatmul(_WithScales, Matmul):
    """`(a * a_scale) @ (b * b_scale)` of fp8 or fp4 matrices, on a chip with the MX formats.

    A scale is float8_e8m0fnu, and has its matrix's shape with K divided by 32.
    """

    fixed_keys = _FIXED_KEYS

    def init(  # type: ignore[override]
        self, *, transpose_b: bool = False, out_dtype: DTypeLike = "bfloat16"
    ) -> None:
        super().init(transpose_b=transpose_b, out_dtype=out_dtype)

    def infer(  # type: ignore[override]
        self, a: Layout, b: Layout, a_scale: Layout, b_scale: Layout
    ) -> Layout:
        if (a.ndim, b.ndim) != (2, 2):
            raise invalid_tensor(
                f"mx_matmul needs two matrices, not {list(a.shape)} and {list(b.shape)}"
            )
        self.check_scales((a, a_scale, 1), (b, b_scale, int(self.transpose_b)))
        return super().infer(a, b)

    def problem(self, a: Layout, b: Layout, *rows: Layout) -> Problem:
        return super().problem(a, b)._replace(misaligned=(False, False))

    def multiply(
        self, inputs: Sequence[tk.View], out: tk.View, policy: Policy, then: Epilogue | None = None
    ) -> None:
        a, b, a_scale, b_scale = inputs
        b, b_scale = (x.T if self.transpose_b else x for x in (b, b_scale))
        output = Output(out, then).mapped(lambda view: view.broadcast_to(*out.dims))
        for _, i, j in output_tiles(1, out.dims[0], out.dims[1], policy):
            place = place_of(0, i, j, out.dims, policy.l1[:2])
            output.drain(_accumulate(a, b, a_scale, b_scale, place, policy), place, policy)

    def reference(  # type: ignore[override]
        self, a: Array, b: Array, a_scale: Array, b_scale: Array
    ) -> Array:
        return super().reference(_scaled(a, a_scale, 1), _scaled(b, b_scale, int(self.transpose_b)))

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield _example(rng, 1, 2, 2)
        yield _example(rng, 131, 4166, 258)
        yield _example(rng, 37, 96, 67, transpose_b=True)

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        sizes = {"small": (32, 256, 512), "large": (2048, 2048, 2048), "ragged": (1009, 2016, 1510)}
        return {label: _example(rng, *size) for label, size in sizes.items()}


@register_kernel("mx_grouped_matmul")
class MxGroupedMatmul(_WithScales, GroupedMatmul):
    """`grouped_matmul` of fp8 or fp4 matrices with a tensor of ends, scaled as in `mx_matmul`."""

    fixed_keys = _FIXED_KEYS  # type: ignore[assignment]

    def init(  # type: ignore[override]
        self,
        *,
        assumed_ends: Sequence[int] | None = None,
        padded: bool = False,
        transpose_b: bool = False,
        out_dtype: DTypeLike = "bfloat16",
    ) -> None:
        super().init(
            assumed_ends=assumed_ends, padded=padded, transpose_b=transpose_b, out_dtype=out_dtype
        )

    def infer(  # type: ignore[override]
        self, x: Layout, weight: Layout, ends: Layout, x_scale: Layout, weight_scale: Layout
    ) -> Layout:
        out = super().infer(x, weight, ends)
        self.check_scales((x, x_scale, 1), (weight, weight_scale, 1 + self.transpose_b))
        return out

    def problem(self, x: Layout, weight: Layout, *optional: Layout) -> Problem:
        return super().problem(x, weight)

    def multiply(
        self, inputs: Sequence[tk.View], out: tk.View, policy: Policy, then: Epilogue | None = None
    ) -> None:
        x, weight, ends, x_scale, scale = inputs
        weight, scale = (each.T if self.transpose_b else each for each in (weight, scale))
        output = Output(out, then).mapped(lambda view: view.broadcast_to(*out.dims))
        for group, place in self.places(ends, out.dims[0], out.dims[1], policy):
            acc = _accumulate(x, weight[group], x_scale, scale[group], place, policy)
            output.drain(acc, place, policy)

    def reference(self, x: Array, weight: Array, *others: Array) -> Array:
        ends, x_scale, scale = others
        return super().reference(
            _scaled(x, x_scale, 1), _scaled(weight, scale, 1 + self.transpose_b), ends
        )

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [_grouped(rng, (1,), 2, 2), _grouped(rng, (3, 3, 290, 307), 330, 66)]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": _grouped(rng, (16, 32, 48, 64), 64, 64),
            "large": _grouped(rng, range(512, 4097, 512), 1024, 2048),
            "ragged": _grouped(rng, (97, 97, 410, 777, 1009), 522, 1510),
        }


def _accumulate(
    a: tk.View, b: tk.View, a_scale: tk.View, b_scale: tk.View, place: Place, policy: Policy
) -> tk.View:
    """One tile of the result, in L0C."""
    rows, row_scales = (
        x.window((place.row, place.rows, 1), (0, x.dims[1], 1)) for x in (a, a_scale)
    )
    cols, col_scales = (
        x.window((0, x.dims[0], 1), (place.col, place.cols, 1)) for x in (b, b_scale)
    )
    depth, l1 = policy.l1[2], tk.L1(policy.buffers)
    acc, reach = new_accumulator(place.rows, place.cols, a, policy), depth * _TILES_IN_A_LOAD
    for outer in steps(a.dims[1], reach):
        scales = [tk.copy(x, l1) for x in k_parts(row_scales, col_scales, outer, reach // BLOCK)]
        a_part, b_part = k_parts(rows, cols, outer, reach)
        for inner in steps(a_part.shape[1], depth):
            a1, b1 = (tk.copy(x, l1) for x in k_parts(a_part, b_part, inner, depth))
            multiply_tiles(
                acc, (copier(a1), copier(b1)), a1.shape[1], policy, (outer == 0) & (inner == 0),
                None, False, partial(_scales_of, scales, inner * depth),
            )  # fmt: skip
    return acc


def _scaled(elements: Array, scale: Array, axis: int) -> Array:
    return np.asarray(elements * scale.take(np.arange(elements.shape[axis]) // BLOCK, axis))


def _scales_of(
    scales: Sequence[tk.View], before: tk.Int, rows: Span, terms: Span, cols: Span
) -> tuple[tk.View, tk.View]:
    blocks = (before + terms[0]) // BLOCK, tk.ceil_div(terms[1], BLOCK), 1
    return scales[0].window((*rows, 1), blocks), scales[1].window(blocks, (*cols, 1))


def _example(
    rng: np.random.Generator, m: int, k: int, n: int, transpose_b: bool = False
) -> Example:
    of_a, of_b = (_random_scales(rng, side, ceil_div(k, BLOCK)) for side in (m, n))
    b, of_b = ((n, k), of_b) if transpose_b else ((k, n), of_b.T.copy())
    return Example([(m, k), b, of_a, of_b], {"transpose_b": transpose_b})


def _grouped(rng: np.random.Generator, ends: Sequence[int], k: int, n: int) -> Example:
    m, groups, blocks = ends[-1], len(ends), ceil_div(k, BLOCK)
    scales = _random_scales(rng, m, blocks), _random_scales(rng, groups, blocks, n)
    return Example([(m, k), (groups, k, n), np.array(ends, np.int32), *scales])


def _random_scales(rng: np.random.Generator, *shape: int) -> Array:
    return (2.0 ** rng.integers(-4, 3, shape)).astype(tk.e8m0.numpy)
