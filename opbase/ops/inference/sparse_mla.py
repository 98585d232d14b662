"""Latent attention in which each query has its own choice of keys."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.inference.int8_cache import as_widened
from opbase.ops.inference.mla import MlaAttention, mla_example
from opbase.ops.transformer.flash_kernel import Fetch, Operands, attend, fetcher
from opbase.ops.transformer.paged_attention import PagedCache
from opbase.runtime.operators.examples import Example, random_array
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel

_KEYS_IN_UB = 16


class _GatheredCache(PagedCache):
    """The vector cores gather a query's keys into a workspace, which the cube reads in tiles.

    Its pages hold one token each.
    """

    def __init__(self, parts: Sequence[tk.View], scale: tk.View | None, *paging: Any) -> None:
        super().__init__(parts, parts[:1], *paging)
        self._parts, self._scale, self._slots = [x[:, 0, 0] for x in parts], scale, paging[0]

    def length(self, batch: tk.Int) -> tk.Int:
        """A grid point asks for it once, before any key, so the keys are gathered here."""
        (latent, rope), most, length = self._parts, self._slots.dims[1], super().length(batch)
        rank = latent.dims[1]
        self._gathered = tk.alloc(tk.Workspace(), (most, rank + rope.dims[1]), rope.dtype)
        scale = None if self._scale is None else tk.cast(tk.copy(self._scale, tk.UB()), tk.f32)
        for n in tk.loop(tk.ceil_div(length, _KEYS_IN_UB)):
            rows = n * _KEYS_IN_UB, tk.minimum(length - n * _KEYS_IN_UB, _KEYS_IN_UB), 1
            slots = tk.copy(self._slots[batch].window(rows), tk.UB(2))
            vectors, rotated = (tk.gather(part, slots, out=tk.UB(2)) for part in self._parts)
            if scale is not None:
                vectors = tk.cast(tk.cast(vectors, tk.f32) * scale, rope.dtype, out=tk.UB(2))
            tk.copy(vectors, self._gathered.window(rows, (0, rank, 1)))
            tk.copy(rotated, self._gathered.window(rows, (rank, rope.dims[1], 1)))
        return length

    def fetchers(self, batch: tk.Int, head: tk.Int) -> tuple[Fetch, Fetch]:
        return fetcher(self._gathered), fetcher(self._gathered[:, : self._parts[0].dims[1]])


@register_kernel("sparse_mla_attention")
class SparseMlaAttention(MlaAttention):
    """`mla_attention` of T queries (T,1,N,·), each against the first `lengths[t]` of `slots[t]`.

    The caches have a row for each slot, as slots,1,1,·. An int8 `latent` stands for
    `latent * scale`, with a `scale` of 1,R.
    """

    def init(  # type: ignore[override]
        self, *, scale: float | None = None, assumed_lengths: Sequence[int] | int | None = None
    ) -> None:
        super().init(scale=scale, assumed_lengths=assumed_lengths)

    def infer(  # type: ignore[override]
        self,
        q: Layout,
        q_rope: Layout,
        latent: Layout,
        rope: Layout,
        slots: Layout,
        lengths: Layout,
        latent_scale: Layout | None = None,
    ) -> Layout:
        if latent_scale is not None:
            latent = as_widened(self.name, q, latent, latent_scale)
        out = super().infer(q, q_rope, latent, rope, slots, lengths)
        if q.shape[1] != 1 or latent.shape[1:3] != (1, 1):
            raise invalid_tensor(
                f"{self.name} needs queries of T,1,N,R and a cache of slots,1,1,R, not "
                f"{list(q.shape)} and {list(latent.shape)}"
            )
        return out

    def longest(self, inputs: Sequence[Layout]) -> int:
        return super().longest(inputs[:5])

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        """Each share of the keys would gather them all."""
        return super().choose_tiling(chip, inputs, {"split": 1, **given})

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        q, q_rope, latent, rope, slots, lengths, *scale, out = operands
        parts, assumed = [latent, rope], self.assumed(slots.dims, 1)
        cache = _GatheredCache(parts, scale[0] if scale else None, slots, lengths, assumed)
        attend(Operands(self, [q, q_rope], cache, out), tiling)

    def reference(self, q: Array, q_rope: Array, latent: Array, rope: Array, *others: Array) -> Any:
        slots, lengths, *scale = others
        latent = latent * scale[0] if scale else latent
        return super().reference(q, q_rope, latent, rope, slots, lengths)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield _example(rng, 4, 16, 8, [53, 1, 211])
        yield _example(rng, 32, 512, 64, [300])
        example = _example(rng, 3, 32, 6, [17, 40])
        q, q_rope, latent, *others = example.inputs
        scale = rng.uniform(0.01, 0.02, (1, 32)).astype(dtype.numpy)
        narrow = random_array(rng, tuple(latent), tk.i8)
        yield example._replace(inputs=[q, q_rope, narrow, *others, scale])

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": _example(rng, 8, 64, 16, [256]),
            "large": _example(rng, 128, 512, 64, [2048] * 24),
            "ragged": _example(rng, 20, 256, 32, [37, 1999, 1013]),
        }


def _example(
    rng: np.random.Generator, heads: int, rank: int, depth: int, lengths: list[int]
) -> Example:
    return mla_example(rng, (1, heads, 1, rank), depth, 1, lengths)
