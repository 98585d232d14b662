"""The matmul."""

from collections.abc import Iterable, Mapping, Sequence
from math import inf, prod
from typing import ClassVar

import numpy as np

import opbase.tile as tk
from hwmodel.fast.lower_bound import least_time_us
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType, DTypeLike
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.blas.defaults import complete
from opbase.ops.blas.epilogue import Activation, Epilogue, Output
from opbase.ops.blas.gemm import gemm
from opbase.ops.blas.least_work import least_work
from opbase.ops.blas.policy import Policy, Problem, is_misaligned
from opbase.ops.blas.template import FLOATS, MatmulOperator, as_multiplied
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel


@register_kernel("matmul")
class Matmul(MatmulOperator):
    """`activation(a @ b + bias)`, accumulated in float32, or in int32 for integers.

    Leading axes broadcast and 1-D operands work as in NumPy. `bias` has one value for each column.
    Unless `out_dtype` says otherwise, int8 and int4 give int32, and fp8 and fp4 give float32.
    `hf32` rounds float32 operands to 11 bits, which doubles the cube's speed.
    """

    dtypes: ClassVar[tuple[DType, ...]] = (*FLOATS, tk.i8)
    bound_ignores: ClassVar[tuple[str, ...]] = ("swizzle",)

    def init(
        self,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        activation: str | None = None,
        out_dtype: DTypeLike | None = None,
        hf32: bool = False,
    ) -> None:
        self.transpose_a, self.transpose_b = transpose_a, transpose_b
        self.activation, self.out_dtype, self.hf32 = Activation(activation), out_dtype, hf32

    def infer(self, a: Layout, b: Layout, bias: Layout | None = None) -> Layout:
        dtype = self.result_dtype(a, b, self.out_dtype, self.activation)
        batch, m, n, _ = self.sizes(a.shape, b.shape)
        self.check_bias(bias, (n,), a.dtype)
        return Layout.dense((*batch, *[m][: a.ndim - 1], *[n][: b.ndim - 1]), dtype)

    def sizes(self, a: Shape, b: Shape) -> tuple[Shape, int, int, int]:
        """The leading axes, M, N and K."""
        operands = f"{self.name} of {list(a)} by {list(b)}"
        if not a or not b:
            raise invalid_tensor(f"{operands}: each needs an axis; use mul for a scalar")
        m, k = (1, *a) if len(a) == 1 else a[:-3:-1] if self.transpose_a else a[-2:]
        other_k, n = (*b, 1) if len(b) == 1 else b[:-3:-1] if self.transpose_b else b[-2:]
        if k != other_k:
            raise invalid_tensor(
                f"{operands}: the shapes do not match, since K is {k} in one and {other_k} in the "
                "other; make them equal, or check which is transposed"
            )
        try:
            return np.broadcast_shapes(a[:-2], b[:-2]), m, n, k
        except ValueError:
            raise invalid_tensor(f"{operands}: leading sizes must be equal or 1") from None

    def problem(self, a: Layout, b: Layout, *rows: Layout) -> Problem:
        batch, m, n, k = self.sizes(a.shape, b.shape)
        count = prod(batch)
        if prod(b.shape[:-2]) == 1 and (not self.transpose_a or count == 1):
            count, m = 1, count * m
        transposed = (self.transpose_a, self.transpose_b)
        misaligned = (is_misaligned(a), is_misaligned(b))
        problem = Problem(m, n, k, a.dtype, count, transposed, bool(rows), misaligned)
        return problem._replace(blocked_b=b.format.is_blocked)

    def least_time_us(self, chip: Chip, inputs: Sequence[Layout], tiling: Tiling) -> float:
        a, problem = inputs[0], self.problem(*inputs)
        mode = "hf32" if self.hf32 and a.dtype is tk.f32 else a.dtype.label
        try:
            policy = complete(tiling, problem, chip)
        except OpbaseError:
            return inf
        # Batches of such an operand do not join into one matrix, as the counts assume.
        if mode not in chip.cube.depth or (a.ndim > 2 and a != Layout.dense(a.shape, a.dtype)):
            return 0.0
        work = least_work(problem, policy._replace(swizzle=0), mode, chip.sram.line)
        return least_time_us(chip, work, policy.cores or chip.cores) if work else 0.0

    def multiply(
        self, inputs: Sequence[tk.View], out: tk.View, policy: Policy, then: Epilogue | None = None
    ) -> None:
        a, b, *bias = inputs
        relu, epilogue = self.activation.before(then)
        self.run(a, b, Output(out, epilogue, relu), policy, bias[0] if bias else None)

    def run(
        self, a: tk.View, b: tk.View, output: Output, policy: Policy, bias: tk.View | None
    ) -> None:
        """Brings the operands and the output to the form of matrices, and multiplies them."""
        shape = output.views()[0].dims
        kept = [slice(None) if operand.ndim > 1 else None for operand in (a, b)]
        output = output.mapped(lambda view: view.broadcast_to(*shape)[..., kept[0], kept[1]])
        a = a[None] if a.ndim == 1 else a.T if self.transpose_a else a
        b = b[:, None] if b.ndim == 1 else b.T if self.transpose_b else b
        row = None if bias is None else bias.reshape(b.dims[-1])
        gemm(a, b, output, policy, bias=row, hf32=self.hf32)

    def reference(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        a, b = as_multiplied(a, self.hf32), as_multiplied(b, self.hf32)
        a = a.mT if self.transpose_a and a.ndim > 1 else a
        product = a @ (b.mT if self.transpose_b and b.ndim > 1 else b)
        if bias is not None:
            product = product + (bias.ravel() if b.ndim > 1 else bias.item())
        return self.activation.reference(product)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        def bias(n: int) -> Array | Shape:
            return (n,) if dtype.is_float else rng.integers(-999, 999, n, np.int32)

        for m, k, n in ((1, 1, 1), (131, 523, 257), (1, 4099, 67), (0, 5, 3), (1031, 3, 2)):
            yield Example([(m, k), (k, n)])
        yield Example([(3, 0), (0, 5), bias(5)])
        yield Example([(67, 131), (37, 67)], {"transpose_a": True, "transpose_b": True})
        yield Example([(2, 1, 19, 43), (3, 43, 29), bias(29)], {"activation": "relu"})
        yield Example([(43,), (3, 43, 29)])
        yield Example([(5, 7, 43), (43,)])
        yield Example([(37, 1031), (1031, 53), bias(53)], tiling={"split_k": 3, "l0": (32, 32, 64)})
        if dtype.is_float:
            yield Example([(3, 67, 131), (131, 263), (263,)], {"activation": "gelu"})
        if dtype is tk.f32:
            yield Example([(67, 131), (131, 37)], {"hf32": True})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": Example([(64, 64), (64, 64)]),
            "large": Example([(2048, 2048), (2048, 2048)]),
            "ragged": Example([(1009, 2003), (2003, 1511)]),
        }
