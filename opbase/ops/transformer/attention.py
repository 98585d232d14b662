"""Standard attention: the whole matrix of scores goes through global memory."""

from collections.abc import Iterable, Mapping

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.ops.templates.compose import inline
from opbase.ops.transformer.flash_attention import attention_benchmarks, attention_examples
from opbase.ops.transformer.semantics import (
    AttentionOperator,
    apply_mask,
    hide_causally,
)
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel


@register_kernel("attention")
class Attention(AttentionOperator):
    """As `flash_attention`, by a matmul, a softmax and a matmul. Its memory is quadratic."""

    def infer(
        self,
        q: Layout,
        k: Layout,
        v: Layout,
        mask: Layout | None = None,
        sink_logits: Layout | None = None,
    ) -> Layout:
        out = self.attended(q, k, v)
        self.check_optional(q, k, mask, sink_logits)
        return out

    def compute(self, *operands: tk.View, tile: int = 8192) -> None:
        q, k, v, *optional, out = operands
        mask, sinks = self.mask_and_sinks(optional)
        (batch, length, heads, depth), keys = q.dims, k.dims[1]
        full = (batch, heads, length, keys)

        def grouped(view: tk.View) -> tk.View:
            """B,S,N,D as B, key heads, the heads that share one, S, D."""
            return view.reshape(*view.dims[:2], k.dims[2], -1, view.dims[3]).permute(0, 2, 3, 1, 4)

        # A sink is one more column of scores.
        logits = tk.scratch((batch, heads, length, keys + self.sinks), tk.f32)
        weights = tk.scratch(logits.dims, q.dtype)
        scores, used = (grouped(x[..., :keys].permute(0, 2, 1, 3)) for x in (logits, weights))
        inline("matmul", [grouped(q), grouped(k)], [scores], transpose_b=True, out_dtype=tk.f32)
        mask = None if mask is None else mask.broadcast_to(*full)
        self._scale_and_mask(logits[..., :keys], mask, depth, tile)
        if sinks is not None:
            inline(
                "cast", [sinks[:, None].broadcast_to(*full[:3])], [logits[..., keys]], dtype="f32"
            )
        inline("softmax", [logits], [weights], axis=-1)
        inline("matmul", [used, grouped(v)], [grouped(out)])

    def _scale_and_mask(self, scores: tk.View, mask: tk.View | None, depth: int, tile: int) -> None:
        batch, heads, length, keys = scores.dims
        cols = max(min(keys, tile), 1)
        rows = max(tile // round_up(cols, 32), 1)
        for b, h, i, j in tk.grid(batch, heads, ceil_div(length, rows), ceil_div(keys, cols)):
            part = scores[b, h].tiles(rows, cols)[i, j]
            s = tk.copy(part, tk.UB(3))
            self.scale_in_place(s, depth)
            if mask is not None:
                apply_mask(s, mask[b, h].tiles(rows, cols)[i, j])
            if self.causal:
                hide_causally(s, keys - length + i * rows - j * cols, window=self.window)
            tk.copy(s, part)
        tk.barrier()

    def reference(self, q: Array, k: Array, v: Array, *optional: Array) -> Array:
        mask, sinks = self.mask_and_sinks(optional)
        return self.weighted(self.scores(q, k, mask), v, sinks)[0]

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return attention_examples(rng, dtype)

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return attention_benchmarks()
