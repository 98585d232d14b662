"""Matmuls with weights of 8 or 4 bits and wider activations: W8A16, W4A16 and W4A8."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, ClassVar

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType, DTypeLike, as_dtype
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape, block_elements, ceil_div
from opbase.ops.blas.epilogue import Epilogue, Output, Place
from opbase.ops.blas.gemm import steps
from opbase.ops.blas.order import output_tiles
from opbase.ops.blas.policy import Policy, Problem
from opbase.ops.blas.template import FLOATS, CubeOperator
from opbase.ops.inference.int8_expansion import EXPANSION_ERROR, MOST_ROWS, expanded_matmul
from opbase.ops.inference.widening import NarrowWeight, accumulate_widened
from opbase.ops.templates.groups import Groups, check_ends, check_rising, typical_group
from opbase.ops.templates.optional import OptionalInputs
from opbase.runtime.operators.examples import Example, random_array
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

_NARROW = (tk.i8, tk.i4, tk.f8e4m3, tk.f8e5m2, tk.f4e2m1)
# Each slab of a weight is handed over to the cube by itself, so they start large.
_TILE = 16384
_SIZES = {"small": (16, 256, 512), "large": (1024, 2048, 2048), "ragged": (301, 1920, 1510)}


class _NarrowMatmul(OptionalInputs, CubeOperator):
    """The inputs are `x`, `weight`, the ends of any groups of rows, `scale`, and others."""

    fixed_keys = ("depth_a", "depth_b", "split_k", "realign")
    is_grouped: ClassVar[bool] = False
    assumed_ends: Sequence[int] | None = None
    padded = transpose_b = False

    def checked(
        self, x: Layout, weight: Layout, ends: Layout | None, *factors: Layout | None
    ) -> Shape:
        """Checks the operands, and gives the result's shape."""
        name, lead = self.name, "G, " * self.is_grouped
        k, n = weight.shape[-2:][:: -1 if self.transpose_b else 1] if weight.ndim > 1 else (0, 0)
        has_rows = x.ndim == 2 if self.is_grouped else x.ndim > 1
        if not (has_rows and weight.ndim == 2 + self.is_grouped and x.shape[-1] == k > 0):
            raise invalid_tensor(
                f"{name} needs shapes [M, K] and [{lead}{'N, K' if self.transpose_b else 'K, N'}], "
                f"not {list(x.shape)} and {list(weight.shape)}"
            )
        if x.dtype not in self.dtypes or weight.dtype not in _NARROW or weight.dtype is x.dtype:
            raise invalid_tensor(
                f"{name} multiplies {' or '.join(map(str, self.dtypes))} by a narrower weight, "
                f"not {x.dtype} by {weight.dtype}"
            )
        if ends is not None:
            if ends.shape != weight.shape[:1] or ends.dtype.is_float or not ends.size:
                raise invalid_tensor(f"{name} needs an integer end for each group of rows")
            check_ends(name, self.assumed_ends, ends.size, x.shape[0], self.padded)
        for factor in filter(None, factors):
            self._check_factor(factor, weight.shape[:-2], k, n)
            if factors[0] is not None and factor.shape != factors[0].shape:
                raise invalid_tensor(f"{name} needs an offset in the shape of the scale")
        return (*x.shape[:-1], n)

    def _check_factor(self, factor: Layout, lead: Shape, k: int, n: int) -> None:
        groups = factor.shape[-2] if factor.ndim == len(lead) + 2 else 1
        fits = factor.shape in ((*lead, n), (*lead, groups, n)) and factor.dtype in FLOATS
        unit = block_elements(tk.f16)
        if not (fits and groups) or (groups > 1 and k % (groups * unit)):
            raise invalid_tensor(
                f"{self.name} needs float scales of {[*lead, n]}, or a row of them for each group "
                f"of K in multiples of {unit}, not {list(factor.shape)} {factor.dtype} for K = {k}"
            )

    def problem(self, x: Layout, weight: Layout, *others: Layout) -> Problem:
        k, n = weight.shape[-2:][:: -1 if self.transpose_b else 1]
        groups, rows = 1, prod(x.shape[:-1])
        if self.is_grouped:
            groups, rows = typical_group(self.assumed_ends, weight.shape[0], rows)
        return Problem(rows, n, k, x.dtype, groups, (False, self.transpose_b), True)

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        return super().choose_tiling(chip, inputs, {"tile": _TILE, **given})

    def tiles(
        self, x: tk.View, weight: NarrowWeight, ends: tk.View | None, policy: Policy
    ) -> Iterator[tuple[Place, NarrowWeight]]:
        """The grid over the tiles of the output, each with the weight that its rows use."""
        (height, width, _), m, n = policy.l1, x.dims[0], weight.values.dims[-1]
        groups = None if ends is None else Groups(ends, self.assumed_ends, m, self.padded)
        rows = m if groups is None else groups.typical_rows
        for group, i, j in output_tiles(weight.values.dims[0], rows, n, policy):
            bands: Iterable[tuple[tk.Int, tk.Int]] = [
                (i * height, tk.minimum(m - i * height, height))
            ]
            if groups is not None:
                bands = groups.bands(group, i, ceil_div(rows, height), height)
            for row, count in bands:
                place = Place((), row, j * width, count, tk.minimum(n - j * width, width))
                own = [None if factor is None else factor[group] for factor in weight[1:]]
                yield place, NarrowWeight(weight.values[group], *own)

    def stacked(self, weight: tk.View, *factors: tk.View | None) -> NarrowWeight:
        """As G×K×N, with factors of G × groups of K × N."""
        weight = weight if self.is_grouped else weight[None]
        weight = weight.T if self.transpose_b else weight
        count, _, n = weight.dims
        return NarrowWeight(weight, *[x if x is None else x.reshape(count, -1, n) for x in factors])

    def dequantised_matmul(
        self, x: Array, weight: Array, ends: Array | None, scale: Array, offset: Array | None
    ) -> Array:
        """For the reference."""
        weights = weight if self.is_grouped else weight[None]
        weights = weights.mT if self.transpose_b else weights
        (count, k, n), rows = weights.shape, x.reshape(-1, x.shape[-1])
        rows = rows if rows.dtype.kind == "f" else rows.astype(np.float64)
        scale, result = scale.reshape(count, -1, 1, n), np.zeros((len(rows), n), rows.dtype)
        edges = [0, len(rows)] if ends is None else [0, *ends]
        for g in range(count):
            wide = weights[g].astype(rows.dtype).reshape(scale.shape[1], -1, n)
            wide = wide if offset is None else wide + offset.reshape(scale.shape)[g]
            own = slice(edges[g], edges[g + 1])
            result[own] = rows[own] @ (wide * scale[g]).reshape(k, n)
        return result.reshape(*x.shape[:-1], n)

    def rows_in_use(self, output: int, *inputs: Array) -> int | None:
        return int(inputs[2][-1]) if self.is_grouped else None

    @classmethod
    def example(
        cls, rng: np.random.Generator, dtype: DType, sizes: Shape, bits: DType, groups: int = 1
    ) -> Example:
        """An odd M comes with the weight stored N×K, and a group of K for each scale."""
        (m, k, n), lead = sizes, (4,) * cls.is_grouped
        weight = random_array(rng, (*lead, *((n, k) if m % 2 else (k, n))), bits)
        factors = (*lead, *(groups,) * (groups > 1), n)
        scale = rng.uniform(0.005, 0.02, factors)
        ends = [np.array([m // 9, m // 9, m // 2, m], np.int32)] * cls.is_grouped
        last = rng.uniform(0.005, 0.02, m) if dtype is tk.i8 else rng.integers(-4, 4, factors)
        others = [x.astype(dtype.numpy if dtype.is_float else np.float32) for x in (scale, last)]
        return Example([(m, k), weight, *ends, *others], {"transpose_b": bool(m % 2)})

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        if dtype.is_float:
            for sizes in ((1, 1, 1), (0, 3, 5), (4, 4203, 67), (131, 523, 67)):
                yield cls.example(rng, dtype, sizes, tk.i8)
            yield cls.example(rng, dtype, (3, 96, 37), tk.i8, 3)
        yield cls.example(rng, dtype, (5, 522, 67), tk.i4)
        yield cls.example(rng, dtype, (7, 1152, 131), tk.i4, 9)
        yield cls.example(rng, dtype, (150, 1120, 300), tk.i4, 35)
        yield cls.example(rng, dtype, (2, 4096, 66), tk.i4, 2)

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            label: cls.example(rng, cls.dtypes[0], sizes, tk.i4, sizes[1] // 128)
            for label, sizes in _SIZES.items()
        }


@register_kernel("weight_quant_matmul")
class WeightQuantMatmul(_NarrowMatmul):
    """`x @ ((weight + offset) * scale) + bias`, for float `x` and a weight of 8 or 4 bits.

    `scale` and `offset` have a value for each column (N), or a row of those for each equal group
    of K (K/size × N), also with `transpose_b`. Up to 64 rows meet an int8 weight without groups as
    two rows of int8 each, which keeps 15 bits of a row's largest value.
    """

    dtypes: ClassVar[tuple[DType, ...]] = FLOATS

    def init(self, *, transpose_b: bool = False, omit: Sequence[str] = ()) -> None:
        self.transpose_b = transpose_b

    def infer(
        self,
        x: Layout,
        weight: Layout,
        scale: Layout,
        offset: Layout | None = None,
        bias: Layout | None = None,
    ) -> Layout:
        shape = self.checked(x, weight, None, scale, offset)
        self.check_bias(bias, shape[-1:], x.dtype)
        return Layout.dense(shape, x.dtype)

    def ulps_in(self, dtype: DType) -> float:
        """The widened weights round too."""
        return 2 * super().ulps_in(dtype)

    def absolute_error(self, *inputs: Array) -> Any:
        """Of the expansion into int8: a random walk over K."""
        if self.is_grouped or inputs[0].dtype == np.float64:
            return 0.0
        x, weight, scale = inputs[:3]
        reach = np.abs(weight.astype(np.float32)).max() * np.abs(scale).max() * x.shape[-1] ** 0.5
        return EXPANSION_ERROR * reach * np.abs(x).max(-1, keepdims=True)

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, weight, scale, offset, bias = self.spelled(operands[:-1])
        x, out = (view.reshape(-1, view.dims[-1]) for view in (x, operands[-1]))
        narrow, bias = self.stacked(weight, scale, offset), bias and bias.reshape(-1)
        has_few_rows = x.dims[0] <= MOST_ROWS and x.dtype is not tk.f32
        if has_few_rows and weight.dtype is tk.i8 and scale.size == out.dims[1]:
            only = NarrowWeight(narrow.values[0], *[view and view[0] for view in narrow[1:]])
            expanded_matmul(x, only, bias, out, self.transpose_b)
        else:
            self.multiply(x, narrow, None, bias, out, Policy(**tiling))

    def multiply(
        self,
        x: tk.View,
        weight: NarrowWeight,
        ends: tk.View | None,
        bias: tk.View | None,
        out: tk.View,
        policy: Policy,
    ) -> None:
        for place, own in self.tiles(x, weight, ends, policy):
            accumulator = accumulate_widened(x, own, place, policy, (0, x.dims[1]), bias)
            Output(out).drain(accumulator, place, policy)

    def reference(self, x: Array, weight: Array, *others: Array) -> Array:
        scale, offset, bias = others
        return self.dequantised_matmul(x, weight, None, scale, offset) + (
            0 if bias is None else bias.ravel()
        )


@register_kernel("weight_quant_grouped_matmul")
class WeightQuantGroupedMatmul(WeightQuantMatmul):
    """`weight_quant_matmul` for each group of rows, with `ends` as in `grouped_matmul`.

    `weight`, `scale` and `offset` have a leading axis of groups.
    """

    is_grouped = True

    def init(  # type: ignore[override]
        self,
        *,
        assumed_ends: Sequence[int] | None = None,
        padded: bool = False,
        transpose_b: bool = False,
    ) -> None:
        check_rising(self.name, "assumed_ends", assumed_ends)
        self.assumed_ends, self.padded, self.transpose_b = assumed_ends, padded, transpose_b

    def infer(  # type: ignore[override]
        self, x: Layout, weight: Layout, ends: Layout, scale: Layout, offset: Layout | None = None
    ) -> Layout:
        return Layout.dense(self.checked(x, weight, ends, scale, offset), x.dtype)

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, weight, ends, *factors = self.spelled(operands[:-1])
        self.multiply(x, self.stacked(weight, *factors), ends, None, operands[-1], Policy(**tiling))

    def reference(self, x: Array, weight: Array, *others: Array) -> Array:
        return self.dequantised_matmul(x, weight, *others)


@register_kernel("w4a8_matmul")
class W4A8Matmul(_NarrowMatmul):
    """`(x @ (weight * scale)) * row_scale` as a float, for int8 `x` and an int4 weight.

    `scale` is float32, for each column (N) or for each equal group of K too (K/size × N). Each
    group is summed exactly, in int32.
    """

    dtypes = (tk.i8,)

    def init(self, *, transpose_b: bool = False, out_dtype: DTypeLike = "float16") -> None:
        self.transpose_b, self.out_dtype = transpose_b, as_dtype(out_dtype)

    def infer(self, x: Layout, weight: Layout, scale: Layout, row_scale: Layout) -> Layout:
        return self.result(x, weight, None, scale, row_scale)

    def result(
        self, x: Layout, weight: Layout, ends: Layout | None, scale: Layout, row_scale: Layout
    ) -> Layout:
        shape = self.checked(x, weight, ends, scale)
        dtypes = weight.dtype, scale.dtype, row_scale.dtype
        fits = row_scale.shape in (shape[:-1], (*shape[:-1], 1)) and self.out_dtype in FLOATS
        if not fits or dtypes != (tk.i4, tk.f32, tk.f32):
            raise invalid_tensor(
                f"{self.name} gives a float from an int4 weight, float32 scales and a float32 "
                f"row_scale of {list(shape[:-1])}"
            )
        return Layout.dense(shape, self.out_dtype)

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, weight, *optional, scale, row_scale, out = operands
        x, out = (view.reshape(-1, view.dims[-1]) for view in (x, out))
        policy, by_row = Policy(**tiling), row_scale.reshape(-1, 1).broadcast_to(*out.dims)
        output = Output(out, Epilogue(lambda _, tile, factor: tile * factor, [by_row]))
        tiles = partial(self.tiles, x, self.stacked(weight, scale), (*optional, None)[0], policy)
        # The copy out of L0C scales each group's accumulator, and adds it to this.
        total = tk.scratch(out.dims, tk.f32)
        for place, own in tiles():
            assert own.scale is not None
            plain, size = NarrowWeight(own.values), own.group_size
            for group in steps(x.dims[1], size):
                accumulator = accumulate_widened(x, plain, place, policy, (group * size, size))
                factors = tk.copy(own.scale[group].window((place.col, place.cols, 1)), tk.L1(2))
                for is_later in (False, True):
                    with tk.when((group > 0) == is_later):
                        tk.copy(accumulator, place.of(total), scale=factors, atomic=is_later)
        tk.barrier()
        for place, _ in tiles():
            for _, slab in place.slabs(max(policy.tile // policy.l1[1], 1)):
                output.store(slab.load(total), slab)

    def reference(self, x: Array, weight: Array, *others: Array) -> Array:
        *ends, scale, row_scale = others
        result = self.dequantised_matmul(x, weight, next(iter(ends), None), scale, None)
        return np.asarray(result * row_scale.reshape(*x.shape[:-1], 1))


@register_kernel("w4a8_grouped_matmul")
class W4A8GroupedMatmul(W4A8Matmul):
    """`w4a8_matmul` for each group of rows, with `ends` as in `grouped_matmul`.

    `weight` and `scale` have a leading axis of groups.
    """

    is_grouped = True

    def init(
        self,
        *,
        assumed_ends: Sequence[int] | None = None,
        padded: bool = False,
        transpose_b: bool = False,
        out_dtype: DTypeLike = "float16",
    ) -> None:
        super().init(transpose_b=transpose_b, out_dtype=out_dtype)
        check_rising(self.name, "assumed_ends", assumed_ends)
        self.assumed_ends, self.padded = assumed_ends, padded

    def infer(  # type: ignore[override]
        self, x: Layout, weight: Layout, ends: Layout, scale: Layout, row_scale: Layout
    ) -> Layout:
        return self.result(x, weight, ends, scale, row_scale)
