"""A KV cache in int8, with a fixed scale for each channel of each head."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.elementwise import Elementwise
from opbase.ops.templates.compose import inline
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
        def widened(fetch: Fetch) -> Fetch:
            return lambda *part: tk.copy(tk.cast(fetch(*part), self.dtype, out=tk.UB(2)), tk.L1(2))

        keys, values = super().fetchers(batch, head)
        return widened(keys), widened(values)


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
        for pages, scale in ((k_pages, k_scale), (v_pages, v_scale)):
            if pages.dtype is not tk.i8 or (scale.shape, scale.dtype) != (pages.shape[2:], q.dtype):
                raise invalid_tensor(
                    f"{self.name} needs int8 pages with {q.dtype} scales of {list(pages.shape[2:])}"
                    f", not {pages.dtype} with {scale.dtype} of {list(scale.shape)}"
                )
        wide = [pages._replace(dtype=q.dtype) for pages in (k_pages, v_pages)]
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


def _example(rng: np.random.Generator, dtype: DType, *sizes: Any, **attrs: Any) -> Example:
    example = paged_example(rng, *sizes, **attrs)
    q, shape, _, *paging = example.inputs
    pages = [random_array(rng, tuple(shape), tk.i8) for _ in range(2)]
    scales = rng.uniform(0.01, 0.02, (2, *shape[2:])).astype(dtype.numpy)
    return example._replace(inputs=[q, *pages, *scales, *paging])
