"""Matmuls of quantised matrices."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, DTypeLike
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.blas.epilogue import Epilogue, Output, Place
from opbase.ops.blas.grouped_matmul import GroupedMatmul
from opbase.ops.blas.matmul import Matmul
from opbase.ops.blas.policy import Policy, Problem
from opbase.ops.templates.groups import group_of_rows
from opbase.runtime.operators.examples import Example, random_array
from opbase.runtime.operators.registry import register_kernel

Operand = TypeVar("Operand", Layout, tk.View, Array)


@register_kernel("quant_matmul")
class QuantMatmul(Matmul):
    """`(a @ b) * scale * row_scale` of int8 matrices, as a float.

    `scale` is float32, for each column or one for all; `row_scale` has a value for each row of `a`.
    An int32 `bias` is added before the scales, and may be given without `row_scale`. A float
    `bias` is added after them.
    """

    dtypes = (tk.i8,)

    def init(  # type: ignore[override]
        self, *, transpose_b: bool = False, out_dtype: DTypeLike = "float16"
    ) -> None:
        super().init(transpose_b=transpose_b, out_dtype=out_dtype)

    def infer(  # type: ignore[override]
        self,
        a: Layout,
        b: Layout,
        scale: Layout,
        row_scale: Layout | None = None,
        bias: Layout | None = None,
    ) -> Layout:
        if min(a.ndim, b.ndim) < 2:
            raise invalid_tensor(
                f"quant_matmul needs matrices, not {list(a.shape)} and {list(b.shape)}"
            )
        out = super().infer(a, b)
        _check_dtypes(self.name, a, out)
        *_, m, n = out.shape
        row_scale, bias = _sorted_out([x for x in (row_scale, bias) if x is not None])
        _check_scale(self.name, "scale", scale, [(n,), (1,), ()])
        if row_scale is not None:
            _check_scale(
                self.name, "row_scale", row_scale, [a.shape[:-1], (*a.shape[:-1], 1), (m,)]
            )
        if bias is not None:
            self.check_bias(bias, (n,), out.dtype if bias.dtype.is_float else tk.i8)
        return out

    def problem(self, a: Layout, b: Layout, *rows: Layout) -> Problem:
        """The vendor's kernel takes its operands as they lie."""
        _, bias = _sorted_out(rows[1:])
        only_scales = bias is None or bias.dtype.is_float  # a float bias follows the scales
        problem = super().problem(a, b, *rows)
        return problem._replace(misaligned=(False, False), only_scales=only_scales)

    def multiply(
        self, inputs: Sequence[tk.View], out: tk.View, policy: Policy, then: Epilogue | None = None
    ) -> None:
        a, b, scale, *optional = inputs
        row_scale, bias = _sorted_out(optional)
        if bias is not None and bias.dtype.is_float:
            then, bias = Epilogue(_add, [bias.reshape(out.dims[-1])]).then(then), None
        if row_scale is not None:
            column = row_scale.reshape(*_as_column(row_scale.dims, a.dims))
            then = Epilogue(_scale, [column]).then(then)
        self.run(a, b, Output(out, Epilogue(_scale, [scale]).then(then)), policy, bias)

    def reference(self, a: Array, b: Array, scale: Array, *optional: Array) -> Array:  # type: ignore[override]
        row_scale, bias = _sorted_out(optional)
        is_early = bias is not None and bias.dtype.kind == "i"
        result: Array = super().reference(a, b, bias if is_early else None) * scale
        if row_scale is not None:
            result = result * row_scale.reshape(_as_column(row_scale.shape, a.shape))
        return result if bias is None or is_early else result + bias.ravel()

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        bias = rng.integers(-999, 999, 67, np.int32)
        yield Example([(1, 1), (1, 1), _scales(rng, 1)])
        yield Example([(0, 3), (3, 5), _scales(rng, 5)])
        yield Example([(131, 1031), (1031, 67), _scales(rng, 1), bias])
        yield Example([(3, 43, 523), (523, 67), _scales(rng, 67), _scales(rng, 3, 43), bias])
        inputs = [_scales(rng, 67), _scales(rng, 131), random_array(rng, (67,), tk.f32)]
        yield Example([(131, 37), (67, 37), *inputs], {"transpose_b": True, "out_dtype": "float32"})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        sizes = {"small": (32, 256, 512), "large": (2048, 2048, 2048), "ragged": (1009, 2003, 1511)}
        return {
            label: Example([(m, k), (k, n), _scales(rng, n), _scales(rng, m)])
            for label, (m, k, n) in sizes.items()
        }


@register_kernel("quant_grouped_matmul")
class QuantGroupedMatmul(GroupedMatmul):
    """`grouped_matmul` of int8 matrices, times `scale[g]` (G×N) and `row_scale` (M), as a float."""

    dtypes = (tk.i8,)

    def init(  # type: ignore[override]
        self,
        *,
        assumed_ends: Sequence[int] | None = None,
        padded: bool = False,
        transpose_b: bool = False,
        out_dtype: DTypeLike = "float16",
    ) -> None:
        super().init(
            assumed_ends=assumed_ends, padded=padded, transpose_b=transpose_b, out_dtype=out_dtype
        )

    def infer(  # type: ignore[override]
        self, x: Layout, weight: Layout, ends: Layout, scale: Layout, row_scale: Layout
    ) -> Layout:
        out = super().infer(x, weight, ends)
        _check_dtypes(self.name, x, out)
        m, n = out.shape
        _check_scale(self.name, "scale", scale, [(weight.shape[0], n)])
        _check_scale(self.name, "row_scale", row_scale, [(m,), (m, 1)])
        return out

    def multiply(
        self, inputs: Sequence[tk.View], out: tk.View, policy: Policy, then: Epilogue | None = None
    ) -> None:
        x, weight, ends, scale, row_scale = inputs
        epilogue = Epilogue(_scale, [row_scale.reshape(x.dims[0], 1)]).then(then)
        self.run(x, weight, ends, Output(out, epilogue, scale=scale), policy)

    def reference(self, x: Array, weight: Array, *others: Array) -> Array:
        ends, scale, row_scale = others
        by_row = scale[group_of_rows(ends, len(x))]
        return np.asarray(super().reference(x, weight, ends) * by_row * row_scale.reshape(-1, 1))

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [_grouped(rng, (1,), 1, 1), _grouped(rng, (3, 3, 290, 307), 131, 67)]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": _grouped(rng, (16, 32, 48, 64), 64, 64),
            "large": _grouped(rng, range(512, 4097, 512), 1024, 2048),
            "ragged": _grouped(rng, (97, 97, 410, 777, 1009), 523, 1511),
        }


def _grouped(rng: np.random.Generator, ends: Sequence[int], k: int, n: int) -> Example:
    m, groups = ends[-1], len(ends)
    scales = [_scales(rng, groups, n), _scales(rng, m)]
    return Example([(m, k), (groups, k, n), np.array(ends, np.int32), *scales])


def _check_dtypes(operator: str, a: Layout, out: Layout) -> None:
    if a.dtype is not tk.i8 or not out.dtype.is_float:
        raise invalid_tensor(
            f"{operator} turns int8 into a float, not {a.dtype} into {out.dtype}; "
            "quantise with dynamic_quant, or use the plain matmul"
        )


def _check_scale(operator: str, name: str, scale: Layout, shapes: Sequence[Shape]) -> None:
    if scale.shape not in shapes or scale.dtype is not tk.f32:
        raise invalid_tensor(
            f"{operator} needs a float32 {name} of shape {list(shapes[0])}, not "
            f"{list(scale.shape)} {scale.dtype}"
        )


def _sorted_out(optional: Sequence[Operand]) -> tuple[Operand | None, Operand | None]:
    """The row scale and the bias. One input of integers is a bias."""
    if len(optional) == 1 and "int" in str(optional[0].dtype):
        return None, optional[0]
    padded: list[Any] = [*optional, None, None]
    return padded[0], padded[1]


def _as_column(row_scale: Shape, a: Shape) -> Shape:
    return row_scale if len(row_scale) == len(a) else (*row_scale, 1)


def _scale(_: Place, tile: tk.View, factor: tk.View) -> tk.View:
    return tk.cast(tile, tk.f32) * factor


def _add(_: Place, tile: tk.View, bias: tk.View) -> tk.View:
    return tile + tk.cast(bias, tk.f32)


def _scales(rng: np.random.Generator, *shape: int) -> Array:
    return rng.uniform(0.005, 0.02, shape).astype(np.float32)
