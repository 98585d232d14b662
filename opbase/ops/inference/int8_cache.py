"""A KV cache in int8, with a fixed scale for each channel of each head."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from math import gcd
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.elementwise import Elementwise
from opbase.ops.inference.mla import MlaAttention, mla_example
from opbase.ops.templates.compose import inline
from opbase.ops.transformer.cube_unit import SIDE
from opbase.ops.transformer.flash_kernel import Fetch, Operands, attend
from opbase.ops.transformer.paged_attention import PagedAttention, PagedCache, paged_example
from opbase.runtime.operators.examples import Example, random_array
from opbase.runtime.operators.registry import register_kernel

_LEAST, _MOST = -128, 127


@register_kernel("quantize")
class Quantize(Elementwise):
    """`round(x / scale)` as int8, saturated, and 0 for NaN. `scale` broadcasts."""

    arity, input_names, temporaries, in_place = 2, ("x", "scale"), 2, False

    def output_dtype(self, *inputs: Layout) -> DType:
        for each in inputs:
            self.input_dtype(each)
        return tk.i8

    def apply(self, x: tk.View, scale: tk.View) -> tk.View:
        steps = x / scale
        steps = tk.where(tk.equal(steps, steps), steps, 0.0)
        return tk.rint(tk.minimum(tk.maximum(steps, _LEAST), _MOST))

    def reference(self, x: Array, scale: Array) -> Array:
        return np.asarray(np.clip(np.nan_to_num(x / scale), _LEAST, _MOST))


class _WidenedCache(PagedCache):
    """The vector cores widen each tile on its way to L1, which is exact."""

    dtype: DType

    def new_tile(self, parts: Sequence[tk.View], rows: tk.Int) -> tk.View:
        return tk.alloc(tk.UB(2), (rows, parts[0].shape[-1]), tk.i8)

    def fetchers(self, batch: tk.Int, head: tk.Int) -> tuple[Fetch, Fetch]:
        keys, values = super().fetchers(batch, head)
        return partial(self._in_l1, keys), partial(self._in_l1, values)

    def widened(self, tile: tk.View) -> tk.View:
        return tk.cast(tile, self.dtype, out=tk.UB(2))

    def _in_l1(self, fetch: Fetch, first: tk.Int, count: tk.Int, columns: slice) -> tk.View:
        return tk.copy(self.widened(fetch(first, count, columns)), tk.L1(2))


class _RopeCache(PagedCache):
    target: tk.View  # the last columns of a tile of keys

    def new_tile(self, parts: Sequence[tk.View], rows: tk.Int) -> tk.View:
        return self.target


class _WidenedLatentCache(_WidenedCache):
    """A key is the widened latent vector and then the rotated part, which is not quantised."""

    def __init__(self, latent: tk.View, rope: tk.View, *paging: Any) -> None:
        super().__init__([latent], [latent], *paging)
        self._rope, self.dtype = _RopeCache([rope], [rope], *paging), rope.dtype
        self._rank, self._depth = latent.dims[3], latent.dims[3] + rope.dims[3]

    def fetchers(self, batch: tk.Int, head: tk.Int) -> tuple[Fetch, Fetch]:
        narrow, _ = PagedCache.fetchers(self, batch, head)

        def keys(first: tk.Int, count: tk.Int, _: slice) -> tk.View:
            tile = tk.alloc(tk.L1(2), (count, self._depth), self.dtype)
            # UB has no room for whole rows, and on a coupled core it also holds the scores.
            width = gcd(self._rank, SIDE if tk.chip().is_split else SIDE // 2)
            for n in tk.loop(self._rank // width):
                part = slice(n * width, n * width + width)
                tk.copy(self.widened(narrow(first, count, part)), tile[:, part])
            self._rope.target = tile[:, self._rank :]
            self._rope.fetchers(batch, head)[0](first, count, slice(None))
            return tile

        return keys, super().fetchers(batch, head)[1]


def as_widened(name: str, q: Layout, pages: Layout, scale: Layout) -> Layout:
    if pages.dtype is not tk.i8 or (scale.shape, scale.dtype) != (pages.shape[2:], q.dtype):
        raise invalid_tensor(
            f"{name} needs int8 pages with {q.dtype} scales of {list(pages.shape[2:])}, not "
            f"{pages.dtype} with {scale.dtype} of {list(scale.shape)}"
        )
    return pages._replace(dtype=q.dtype)


@register_kernel("quant_paged_attention")
class QuantPagedAttention(PagedAttention):
    """`paged_attention` against int8 pages, which stand for `pages * scale`, with scales of N,D.

    The scales go to the queries and to the result, so the cache only has to be widened.
    """

    ulps = 8  # the scaled queries and the unscaled result round too

    def infer(  # type: ignore[override]
        self,
        q: Layout,
        k_pages: Layout,
        v_pages: Layout,
        k_scale: Layout,
        v_scale: Layout,
        block_table: Layout,
        lengths: Layout,
        sink_logits: Layout | None = None,
    ) -> Layout:
        pairs = (k_pages, k_scale), (v_pages, v_scale)
        wide = [as_widened(self.name, q, *pair) for pair in pairs]
        return super().infer(q, *wide, block_table, lengths, sink_logits)  # type: ignore[call-arg]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        q, k, v, k_scale, v_scale, table, lengths, *sinks, out = operands
        by_group = (*q.dims[:2], k.dims[2], -1)
        (scaled,) = inline("mul", [q.reshape(*by_group, q.dims[3]), k_scale[:, None]])
        assumed, has_window = self.assumed(table.dims, k.dims[1]), self.window is not None
        cache = _WidenedCache([k], [v], table, lengths, assumed, has_window)
        cache.dtype, unscaled = q.dtype, tk.scratch(out.dims, out.dtype)
        queries = [scaled.reshape(*q.dims)]
        attend(Operands(self, queries, cache, unscaled, sinks=sinks[0] if sinks else None), tiling)
        source, target = (view.reshape(*by_group, out.dims[3]) for view in (unscaled, out))
        inline("mul", [source, v_scale[:, None]], [target])

    def reference(self, q: Array, k_pages: Array, v_pages: Array, *others: Array) -> Array:
        k_scale, v_scale, *paging = others
        return super().reference(q, k_pages * k_scale, v_pages * v_scale, *paging)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield _example(rng, dtype, (1, 4, 2, 32), 128, [700, 1, 129])
        yield _example(rng, dtype, (3, 3, 1, 19), 24, [53, 211], window=40)

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": _example(rng, tk.f16, (1, 8, 2, 64), 128, [256]),
            "large": _example(rng, tk.f16, (1, 32, 8, 128), 128, [2048] * 16),
            "ragged": _example(rng, tk.f16, (1, 28, 4, 128), 16, [37, 1999, 1013, 512, 701]),
        }


@register_kernel("quant_mla_attention")
class QuantMlaAttention(MlaAttention):
    """Paged `mla_attention` against an int8 `latent`, which stands for `latent * scale` (1,R)."""

    ulps = QuantPagedAttention.ulps

    def infer(  # type: ignore[override]
        self,
        q: Layout,
        q_rope: Layout,
        latent: Layout,
        rope: Layout,
        scale: Layout,
        block_table: Layout,
        lengths: Layout,
    ) -> Layout:
        wide = as_widened(self.name, q, latent, scale)
        return super().infer(q, q_rope, wide, rope, block_table, lengths)

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        q, q_rope, latent, rope, scale, table, lengths, out = operands
        (scaled,) = inline("mul", [q, scale])
        assumed, unscaled = self.assumed(table.dims, latent.dims[1]), tk.scratch(out.dims, q.dtype)
        cache = _WidenedLatentCache(latent, rope, table, lengths, assumed)
        attend(Operands(self, [scaled, q_rope], cache, unscaled), tiling)
        inline("mul", [unscaled, scale], [out])

    def reference(self, q: Array, q_rope: Array, latent: Array, rope: Array, *others: Array) -> Any:
        scale, *paging = others
        return super().reference(q, q_rope, latent * scale, rope, *paging)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield _latent_example(rng, dtype, (1, 4, 1, 16), 8, 24, [53, 1, 211])
        yield _latent_example(rng, dtype, (2, 32, 1, 512), 64, 128, [300])

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": _latent_example(rng, tk.f16, (1, 8, 1, 64), 16, 128, [256]),
            "large": _latent_example(rng, tk.f16, (1, 128, 1, 512), 64, 128, [2048] * 8),
            "ragged": _latent_example(rng, tk.f16, (2, 20, 1, 256), 32, 16, [37, 1999, 1013]),
        }


def _latent_example(rng: np.random.Generator, dtype: DType, *sizes: Any) -> Example:
    example = mla_example(rng, *sizes)
    q, q_rope, latent, rope, *paging = example.inputs
    pages = random_array(rng, tuple(latent), tk.i8)
    scale = rng.uniform(0.01, 0.02, latent[2:]).astype(dtype.numpy)
    return example._replace(inputs=[q, q_rope, pages, rope, scale, *paging])


def _example(rng: np.random.Generator, dtype: DType, *sizes: Any, **attrs: Any) -> Example:
    example = paged_example(rng, *sizes, **attrs)
    q, shape, _, *paging = example.inputs
    pages = [random_array(rng, tuple(shape), tk.i8) for _ in range(2)]
    scales = rng.uniform(0.01, 0.02, (2, *shape[2:])).astype(dtype.numpy)
    return example._replace(inputs=[q, *pages, *scales, *paging])
