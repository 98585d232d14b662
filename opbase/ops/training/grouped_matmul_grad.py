"""The gradient of a grouped matmul for its weights."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, ceil_div
from opbase.ops.blas.epilogue import Output, Place
from opbase.ops.blas.gemm import accumulate
from opbase.ops.blas.order import output_tiles
from opbase.ops.blas.policy import Policy, Problem
from opbase.ops.blas.template import CubeOperator, as_multiplied
from opbase.ops.templates.compose import inline
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel


@register_kernel("grouped_matmul_grad")
class GroupedMatmulGrad(CubeOperator):
    """`x[start:end].T @ grad_out[start:end]` for each group of rows, as G×K×N.

    `ends` has the end of each group. Timing that does not know them takes the groups to be equal.
    """

    fixed_keys = ("split_k", "realign")

    def infer(self, x: Layout, grad_out: Layout, ends: Layout) -> Layout:
        fits = x.ndim == grad_out.ndim == 2 and x.shape[0] == grad_out.shape[0]
        if not fits or ends.ndim != 1 or ends.dtype not in (tk.i32, tk.i64):
            shapes = ", ".join(str(list(each.shape)) for each in (x, grad_out, ends))
            raise invalid_tensor(f"{self.name} needs [M, K], [M, N] and G integers, not {shapes}")
        shape = (ends.size, x.shape[1], grad_out.shape[1])
        return Layout.dense(shape, self.result_dtype(x, grad_out))

    def problem(self, x: Layout, grad_out: Layout, ends: Layout) -> Problem:
        rows = ceil_div(x.shape[0], max(ends.size, 1))
        return Problem(x.shape[1], grad_out.shape[1], rows, x.dtype, ends.size, (True, False))

    def check_values(self, *inputs: Array) -> None:
        if (np.diff(inputs[2], prepend=0, append=len(inputs[0])) < 0).any():
            raise invalid_tensor(f"the ends of the groups must rise from 0 to {len(inputs[0])}")

    def compute(
        self, x: tk.View, grad_out: tk.View, ends: tk.View, out: tk.View, **tiling: Any
    ) -> None:
        policy, rows, (groups, k, n) = Policy(**tiling), x.dims[0], out.dims
        inline("fill", [], [out], shape=out.dims, dtype=out.dtype)  # for the empty groups
        if not rows:
            return

        def end_of(group: tk.Int) -> tk.Int:
            end = tk.load(ends[group], assume=(group + 1) * rows // groups, most=rows)
            result: tk.Int = tk.minimum(tk.maximum(end, 0), rows)
            return result

        height, width = policy.l1[:2]
        for group, i, j in output_tiles(groups, k, n, policy):
            start = tk.select(group > 0, end_of(tk.maximum(group - 1, 0)), 0)
            count = tk.maximum(end_of(group) - start, 0)
            row, col = i * height, j * width
            place = Place(
                (group,), row, col, tk.minimum(k - row, height), tk.minimum(n - col, width)
            )
            a, b = (each.window((start, count, 1), (0, each.dims[1], 1)) for each in (x, grad_out))
            with tk.when(count > 0):
                Output(out).drain(accumulate(a.T, b, place, policy, None), place, policy)

    def reference(self, x: Array, grad_out: Array, ends: Array) -> Array:
        parts = [slice(*bounds) for bounds in pairwise([0, *ends])]
        return np.array([as_multiplied(x[part]).T @ grad_out[part] for part in parts])

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([(1, 1), (1, 1), np.array([1], np.int32)])
        yield Example([(707, 131), (707, 263), np.array([3, 3, 690, 701], np.int32)])

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": Example([(64, 64), (64, 64), np.arange(1, 5) * 16]),
            "large": Example([(4096, 1024), (4096, 2048), np.arange(1, 9) * 512]),
            "ragged": Example([(1009, 523), (1009, 1511), np.array([1, 300, 300, 1009])]),
        }
