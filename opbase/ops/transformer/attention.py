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
    softmax_mix,
)
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel


@register_kernel("attention")
class Attention(AttentionOperator):
    """As `flash_attention`, by a product, a softmax and a product. Its memory is quadratic."""

    def infer(self, q: Layout, k: Layout, v: Layout, mask: Layout | None = None) -> Layout:
        out = self.attended(q, k, v)
        self.check_mask(mask, q, k)
        return out

    def compute(self, *operands: tk.View, tile: int = 8192) -> None:
        q, k, v, *masks, out = operands
        batch, length, heads, depth = q.dims
        full = (batch, heads, length, k.dims[1])

        def grouped(view: tk.View) -> tk.View:
            """B,S,N,D as B, key heads, the heads that share one, S, D."""
            return view.reshape(*view.dims[:2], k.dims[2], -1, view.dims[3]).permute(0, 2, 3, 1, 4)

        (scores,) = inline("matmul", [grouped(q), grouped(k)], transpose_b=True, out_dtype=tk.f32)
        mask = masks[0].broadcast_to(*full) if masks else None
        self._scale_and_mask(scores.reshape(*full), mask, self.scale_for(depth), tile)
        weights = tk.scratch(scores.dims, q.dtype)
        inline("softmax", [scores], [weights], axis=-1)
        inline("matmul", [weights, grouped(v)], [grouped(out)])

    def _scale_and_mask(
        self, scores: tk.View, mask: tk.View | None, scale: float, tile: int
    ) -> None:
        batch, heads, length, keys = scores.dims
        cols = max(min(keys, tile), 1)
        rows = max(tile // round_up(cols, 32), 1)
        for b, h, i, j in tk.grid(batch, heads, ceil_div(length, rows), ceil_div(keys, cols)):
            part = scores[b, h].tiles(rows, cols)[i, j]
            s = tk.mul(tk.copy(part, tk.UB(2)), scale, out=tk.UB(2))
            if mask is not None:
                apply_mask(s, mask[b, h].tiles(rows, cols)[i, j])
            if self.causal:
                hide_causally(s, keys - length + i * rows - j * cols, window=self.window)
            tk.copy(s, part)
        tk.barrier()

    def reference(self, q: Array, k: Array, v: Array, mask: Array | None = None) -> Array:
        return softmax_mix(self.scores(q, k, mask), v)[0]

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return attention_examples(rng, dtype)

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return attention_benchmarks()
