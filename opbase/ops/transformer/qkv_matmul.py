"""The three projections of an attention layer as one matmul, with RoPE in its epilogue."""

from collections.abc import Iterable, Mapping, Sequence
from math import gcd
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, reshaped_strides, round_up
from opbase.ops.blas.epilogue import Epilogue, Output, Place
from opbase.ops.blas.gemm import gemm
from opbase.ops.blas.policy import Policy, Problem, accumulator_room
from opbase.ops.blas.template import MatmulOperator
from opbase.ops.templates.compose import inline
from opbase.ops.transformer.rope import check_tables, rotate, rotated
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

# With this many elements to a head, each half of one starts a block of UB.
HEAD_MULTIPLE = 16
_WIDEST_TILE = 512


@register_kernel("qkv_matmul")
class QkvMatmul(MatmulOperator):
    """q, k and v as B,S,N,D, from `x` (B,S,H) and their weights stacked as rows of `weight`.

    Further inputs are `cos` and `sin`, which rotate q and k as `rope` does, and then a bias.
    """

    def init(self, *, heads: int, kv_heads: int | None = None) -> None:
        kv_heads = heads if kv_heads is None else kv_heads
        if not all(isinstance(count, int) and count > 0 for count in (heads, kv_heads)):
            raise OpbaseError(f"heads and kv_heads are positive, not {heads!r} and {kv_heads!r}")
        self.counts = (heads, kv_heads, kv_heads)

    def infer(self, x: Layout, weight: Layout, *optional: Layout) -> Sequence[Layout]:
        heads = sum(self.counts)
        fits = x.ndim == 3 and weight.ndim == 2 and x.shape[2] == weight.shape[1]
        if len(optional) > 3:
            raise invalid_tensor(f"{self.name} takes at most x, weight, cos, sin and a bias")
        if not (fits and weight.shape[0] and x.dtype.is_float) or weight.shape[0] % heads:
            raise invalid_tensor(
                f"{self.name} needs floats of [B, S, H] and [{heads}·D, H], not {list(x.shape)} "
                f"and {list(weight.shape)}"
            )
        (batch, length, _), depth = x.shape, weight.shape[0] // heads
        tables, bias = _split(optional)
        if tables:
            check_tables(self.name, tables, batch, length, depth)
        self.check_bias(bias, weight.shape[:1], x.dtype)
        dtype = self.result_dtype(x, weight)
        return [Layout.dense((batch, length, count, depth), dtype) for count in self.counts]

    def problem(self, x: Layout, weight: Layout, *optional: Layout) -> Problem:
        rows = x.shape[0] * x.shape[1]
        n, k = weight.shape
        return Problem(rows, n, k, x.dtype, 1, (False, True), len(optional) % 2 == 1)

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        """A tile holds whole heads, of only one of q, k and v."""
        free, depth = super().choose_tiling(chip, inputs, given), self._depth(inputs[1].shape)
        if "l1" in given or not self._is_fused(depth):
            return free
        rows, width, k = free["l1"]
        common = gcd(*self.counts)
        width = depth * max(n for n in range(1, max(width // depth, 1) + 1) if common % n == 0)
        rows = min(rows, accumulator_room(chip) // (4 * width) // 16 * 16)
        k = min(k, round_up(k * free["l1"][1] // width, 16))
        return super().choose_tiling(chip, inputs, {**given, "l1": (rows, width, k)})

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        x, weight, *optional = operands[:-3]
        outputs, policy, depth = operands[-3:], Policy(**tiling), self._depth(weight.dims)
        tables, bias = _split(optional)
        bias = None if bias is None else bias.reshape(-1)
        if not self._is_fused(depth):
            self._in_stages(x, weight, tables, bias, outputs)
            return
        if policy.l1[1] % depth or gcd(*self.counts) * depth % policy.l1[1]:
            raise OpbaseError(
                f"{self.name}: an l1 tile of width {policy.l1[1]} must hold whole heads of "
                f"{depth}, and divide q, k and v"
            )
        rows = x.dims[0] * x.dims[1]
        targets = [out.reshape(rows, -1) for out in outputs]
        angles = [_row_for_each_token(table, (*x.dims[:2], depth)) for table in tables]
        epilogue = Epilogue(lambda place, tile: _deliver(place, tile, targets, angles))
        gemm(x.reshape(rows, x.dims[2]), weight.T, Output(None, epilogue), policy, bias=bias)

    def _depth(self, weight: Sequence[int]) -> int:
        return weight[0] // sum(self.counts)

    def _is_fused(self, depth: int) -> bool:
        return depth % HEAD_MULTIPLE == 0 and depth <= _WIDEST_TILE

    def _in_stages(
        self,
        x: tk.View,
        weight: tk.View,
        tables: Sequence[tk.View],
        bias: tk.View | None,
        outputs: Sequence[tk.View],
    ) -> None:
        (merged,) = inline("linear", [x, weight, *([] if bias is None else [bias])])
        heads, first = merged.reshape(*x.dims[:2], sum(self.counts), -1), 0
        for number, (count, out) in enumerate(zip(self.counts, outputs, strict=True)):
            part, first = heads[:, :, first : first + count], first + count
            if tables and number < 2:
                inline("rope", [part, *tables], [out])
            else:
                inline("copy", [part], [out])

    def reference(self, x: Array, weight: Array, *optional: Array) -> Sequence[Array]:
        tables, bias = _split(optional)
        merged = x @ weight.T + (0 if bias is None else bias.ravel())
        heads = merged.reshape(*x.shape[:2], sum(self.counts), self._depth(weight.shape))
        q, k, v = np.split(heads, np.cumsum(self.counts[:2]), axis=2)
        return [rotated(q, *tables), rotated(k, *tables), v] if tables else [q, k, v]

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([(1, 1, 1), (3, 1)], {"heads": 1})
        yield Example([(2, 0, 8), (48, 8)], {"heads": 1})
        yield _example(2, 71, 131, 4, 2, 32)
        yield _example(5, 1, 2000, 3, 1, 128)
        yield _example(2, 9, 37, 2, 1, 10)
        yield Example([(1, 150, 64), (192, 64), (150, 16), (150, 16), (192,)], {"heads": 4})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": _example(1, 16, 256, 4, 2, 64),
            "large": _example(1, 2048, 4096, 32, 8, 128),
            "ragged": _example(3, 211, 1013, 7, 1, 80),
        }


def _split(optional: Sequence[Any]) -> tuple[Sequence[Any], Any]:
    """The tables, which come as a pair, and the bias or None."""
    return optional[: len(optional) // 2 * 2], optional[-1] if len(optional) % 2 else None


def _row_for_each_token(table: tk.View, shape: Sequence[int]) -> tk.View:
    """A tile's rows may span sequences, so a shared table is first written out for each."""
    table, joined = table.broadcast_to(*shape), (shape[0] * shape[1], shape[2])
    if reshaped_strides(table.dims, table.strides, joined) is None:
        (table,) = inline("copy", [table])
    return table.reshape(*joined)


def _deliver(
    place: Place, tile: tk.View, outputs: Sequence[tk.View], tables: Sequence[tk.View]
) -> None:
    """Rotates a tile if it belongs to q or k, and stores it in the output that it belongs to."""
    if tables:
        depth = tables[0].dims[-1]
        with tk.when(place.col < outputs[0].dims[-1] + outputs[1].dims[-1]):
            rows = place._replace(col=0, cols=depth)
            loaded = (tk.cast(tk.copy(rows.of(table), tk.UB()), tk.f32) for table in tables)
            cos, sin = (each.reshape(place.rows, 1, 2, depth // 2) for each in loaded)
            heads = tile.reshape(place.rows, tile.dims[1] // depth, 2, depth // 2)
            rotate(heads, cos, sin)
    result, first = tk.buffered(tk.cast(tile, outputs[0].dtype), 2), 0
    for out in outputs:
        with tk.when((place.col >= first) & (place.col < first + out.dims[-1])):
            tk.copy(result, place._replace(col=place.col - first).of(out))
        first += out.dims[-1]


def _example(batch: int, length: int, width: int, heads: int, kv_heads: int, depth: int) -> Example:
    inputs = [
        (batch, length, width),
        ((heads + 2 * kv_heads) * depth, width),
        *[(length, depth)] * 2,
    ]
    return Example(inputs, {"heads": heads, "kv_heads": kv_heads})
