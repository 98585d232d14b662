"""Multi-head latent attention, in the form whose up-projections are absorbed into the queries."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import FRACTAL_ROWS, Layout, Shape
from opbase.ops.transformer.flash_kernel import Cache, Fetch, Operands, attend
from opbase.ops.transformer.paged_attention import (
    PagedCache,
    PagedOperator,
    join,
    joined_tile,
    paged_example,
)
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import make_operator, register_kernel


class _DenseCache:
    def __init__(self, latent: tk.View, rope: tk.View, values: tk.View) -> None:
        self._parts, self.heads = (latent, rope, values), latent.dims[2]

    def length(self, batch: tk.Int) -> tk.Int:
        return self._parts[0].dims[1]

    def fetchers(self, batch: tk.Int, head: tk.Int) -> tuple[Fetch, Fetch]:
        parts = [part[batch, :, head] for part in self._parts]
        return partial(_fetch, parts[:2]), partial(_fetch, parts[2:])


def _fetch(parts: Sequence[tk.View], first: tk.Int, count: tk.Int, columns: slice) -> tk.View:
    parts = [part[:, columns] for part in parts]
    tile = joined_tile(parts, count)
    join(parts, first, count, tile, 0)
    return tile


@register_kernel("mla_attention")
class MlaAttention(PagedOperator):
    """`softmax(scale · (q latentᵀ + q_rope ropeᵀ)) latent`, with queries of B,S,N,R and B,S,N,D.

    With `block_table` and `lengths`, the caches are pages,size,1,R and pages,size,1,D, as in
    `paged_attention`. Without them they are B,S,1,·, and `causal` may be false. R is a multiple
    of 16. The default `scale` is `(R + D) ** -0.5`; a model's own comes from its unabsorbed heads.
    """

    def init(  # type: ignore[override]
        self,
        *,
        scale: float | None = None,
        causal: bool = True,
        assumed_lengths: Sequence[int] | int | None = None,
    ) -> None:
        super().init(causal=causal, scale=scale)
        self.assumed_lengths = assumed_lengths

    def infer(
        self,
        q: Layout,
        q_rope: Layout,
        latent: Layout,
        rope: Layout,
        block_table: Layout | None = None,
        lengths: Layout | None = None,
    ) -> Layout:
        out = self.attended(q, latent, latent, paged=block_table is not None)
        self.attended(q_rope, rope, latent, paged=block_table is not None)
        if q.shape[:3] != q_rope.shape[:3] or q.shape[3] % FRACTAL_ROWS:
            raise invalid_tensor(
                f"{self.name} needs queries that differ only in their last axis, the first of "
                f"them a multiple of {FRACTAL_ROWS}, not {list(q.shape)} and {list(q_rope.shape)}"
            )
        if block_table is not None:
            if lengths is None or not self.causal:
                raise OpbaseError(f"{self.name} with a block_table needs lengths, and is causal")
            self.check_table(q.shape[0], latent.shape[1], block_table, lengths)
        return out

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        return super().choose_tiling(chip, [inputs[0], *inputs[2:]], given)

    def longest(self, inputs: Sequence[Layout]) -> int:
        return super().longest(inputs) if len(inputs) > 3 else inputs[1].shape[1]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        q, q_rope, latent, rope, *paging, out = operands
        cache: Cache = _DenseCache(latent, rope, latent)
        if paging:
            table, lengths = paging
            assumed = self.assumed(table.dims, latent.dims[1])
            cache = PagedCache([latent, rope], [latent], table, lengths, assumed)
        attend(Operands(self, [q, q_rope], cache, out), tiling)

    def reference(self, q: Array, q_rope: Array, latent: Array, rope: Array, *paging: Array) -> Any:
        joined = np.concatenate([q, q_rope], -1), np.concatenate([latent, rope], -1), latent
        if paging:
            return make_operator("paged_attention", {"scale": self.scale}).reference(
                *joined, *paging
            )
        attrs = {"scale": self.scale, "causal": self.causal}
        return make_operator("flash_attention", attrs).reference(*joined)

    def unspecified(self, expected: Array, *inputs: Array) -> Array:
        return np.asarray(~np.isfinite(expected) & ~np.isfinite(inputs[2]).all())

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield mla_example(rng, (1, 4, 1, 16), 8, 24, [53, 1, 211])
        yield mla_example(rng, (2, 32, 1, 512), 64, 128, [300])
        yield Example(_shapes((2, 37, 3, 32), (2, 150, 1, 32), 6))
        yield Example(_shapes((1, 1, 5, 16), (1, 2100, 1, 16), 16), {"causal": False})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": mla_example(rng, (1, 8, 1, 64), 16, 128, [256]),
            "large": mla_example(rng, (1, 128, 1, 512), 64, 128, [2048] * 8),
            "ragged": mla_example(rng, (2, 20, 1, 256), 32, 16, [37, 1999, 1013]),
        }


class MlaWithValues(MlaAttention):
    """Without pages, and with the values as a fifth input, as Huawei's operator takes them."""

    def infer(self, *inputs: Layout) -> Layout:  # type: ignore[override]
        return super().infer(*inputs[:4])

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        return super().choose_tiling(chip, inputs[:4], given)

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        q, q_rope, latent, rope, values, out = operands
        attend(Operands(self, [q, q_rope], _DenseCache(latent, rope, values), out), tiling)


def _shapes(q: Shape, latent: Shape, depth: int) -> list[Shape]:
    return [q, (*q[:3], depth), latent, (*latent[:3], depth)]


def mla_example(
    rng: np.random.Generator, query: Shape, depth: int, page: int, lengths: list[int]
) -> Example:
    example = paged_example(rng, query, page, lengths)
    q, latent, _, *paging = example.inputs
    return example._replace(inputs=[*_shapes(tuple(q), tuple(latent), depth), *paging])
