"""Attention with an online softmax, which never stores the matrix of scores."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.layout import Layout
from opbase.ops.transformer.flash_kernel import Fetch, Operands, attend, fetcher
from opbase.ops.transformer.flash_operator import FlashOperator
from opbase.runtime.arguments import check_counts
from opbase.runtime.operators.examples import Example, random_array
from opbase.runtime.operators.registry import register_kernel


class _DenseCache:
    def __init__(self, k: tk.View, v: tk.View, lengths: Sequence[int] | None) -> None:
        self._k, self._v, self._lengths = k, v, lengths
        self.heads = k.dims[2]

    def length(self, batch: tk.Int) -> tk.Int:
        return self._k.dims[1] if self._lengths is None else tk.lookup(self._lengths, batch)

    def fetchers(self, batch: tk.Int, head: tk.Int) -> tuple[Fetch, Fetch]:
        return fetcher(self._k[batch, :, head]), fetcher(self._v[batch, :, head])


@register_kernel("flash_attention")
class FlashAttention(FlashOperator):
    """`softmax(scale · q kᵀ + mask) v` on B,S,N,D inputs, in memory linear in the length.

    Keys and values may have fewer heads and another length; `causal` lets the last query see the
    last key, and `window` limits each to that many. `kv_lengths` gives the keys in use for each of
    the batch. The mask broadcasts to B,N,Sq,Skv, and is bool (true attends) or added. `return_lse`
    adds each row's log-sum-exp as B,N,S, for the gradient; `return_max_and_sum` adds that and
    then its two parts, the largest score and the sum of `exp(score - largest)`.

    `softcap` bounds the scores as `softcap · tanh(scores / softcap)`, before the mask. With `sinks`
    the last input has a logit for each head, which takes a share of the softmax and adds no value.
    A row that sees no key gives NaN, or zeros with `zero_hidden_rows`. With `dropout`, a last uint8
    input of ceil(B·N / 8),Sq,Skv picks the weights to keep, which grow to make up for it. Head
    h = b·N + n has bit h % 8 of matrix h // 8.
    """

    def init(
        self,
        *,
        causal: bool = False,
        scale: float | None = None,
        window: int | None = None,
        kv_lengths: Sequence[int] | None = None,
        return_lse: bool = False,
        return_max_and_sum: bool = False,
        softcap: float | None = None,
        sinks: bool = False,
        zero_hidden_rows: bool = False,
        dropout: float = 0,
    ) -> None:
        super().init(causal=causal, scale=scale, window=window, softcap=softcap, sinks=sinks)
        self.set_dropout(dropout)
        self.statistics = 3 if return_max_and_sum else int(return_lse)
        self.kv_lengths, self.zero_hidden_rows = kv_lengths, zero_hidden_rows

    def infer(
        self,
        q: Layout,
        k: Layout,
        v: Layout,
        mask: Layout | None = None,
        sink_logits: Layout | None = None,
        keep: Layout | None = None,
    ) -> Sequence[Layout]:
        out, lengths = self.attended(q, k, v), self.kv_lengths
        self.check_optional(q, k, mask, sink_logits, keep)
        if lengths is not None:
            check_counts("kv_lengths", lengths, k.shape[0], most=k.shape[1])
        lse = Layout.dense((q.shape[0], q.shape[2], q.shape[1]), tk.f32)
        return [out, *[lse] * self.statistics]

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        outputs = 1 + self.statistics
        (q, k, v, *optional), (out, *statistics) = operands[:-outputs], operands[-outputs:]
        optional, keep = self.without_keep(optional)
        mask, sinks = self.mask_and_sinks(optional)
        shape = q.dims[0], q.dims[2], q.dims[1], k.dims[1]
        mask = None if mask is None else mask.broadcast_to(*shape)
        cache = _DenseCache(k, v, self.kv_lengths)
        attend(Operands(self, [q], cache, out, statistics, mask, sinks, keep), tiling)

    def reference(self, q: Array, k: Array, v: Array, *optional: Array) -> Sequence[Array]:
        others, keep = self.without_keep(optional)
        mask, sinks = self.mask_and_sinks(others)
        if self.kv_lengths is not None:
            in_use = np.arange(k.shape[1]) < np.array(self.kv_lengths)[:, None]
            v = np.where(in_use[:, :, None, None], v, 0)
        scores = self.scores(q, k, mask, self.kv_lengths)
        out, lse = self.weighted(scores, v, sinks, keep)
        row_max = scores.max(-1, initial=np.finfo(np.float32).min)
        row_max = row_max if sinks is None else np.maximum(row_max, sinks[:, None])
        return (out, lse, row_max, np.exp(lse - row_max))[: 1 + self.statistics]

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield from attention_examples(rng, dtype)
        keep = rng.integers(256, size=(2, 3, 150), dtype=np.uint8)
        yield Example([(3, 3, 4, 16), *[(3, 150, 2, 16)] * 2, keep], {"dropout": 0.3})
        decode = [(3, 1, 4, 40), (3, 701, 2, 40), (3, 701, 2, 40)]
        yield Example(decode, {"kv_lengths": [701, 1, 130]})
        yield Example([*decode, (4,)], {"sinks": True, "return_lse": True}, {"split": 3})
        yield Example([*decode, rng.random((3, 1, 1, 701)) > 0.3])
        many_heads = [(2, 1, 80, 16), *[(2, 300, 2, 16)] * 2]
        yield Example([*many_heads, random_array(rng, (80, 1, 300), dtype)], {}, {"split": 2})
        for split in (1, 2):
            hidden = {"kv_lengths": [0, 701, 0], "zero_hidden_rows": True, "return_lse": True}
            yield Example(decode, hidden, {"split": split})
        yield Example(decode, {"return_max_and_sum": True}, {"split": 2})
        yield Example(decode, {"kv_lengths": [300, 5, 700]}, {"split": 3})
        yield Example([(1, 140, 4, 24), (1, 600, 2, 24), (1, 600, 2, 24)], {}, {"heads": 4})
        yield Example([(1, 150, 2, 16)] * 3, {"causal": True, "return_lse": True})
        yield Example(
            [(1, 3, 6, 8), (1, 2100, 1, 8), (1, 2100, 1, 8)], {"causal": True, "return_lse": True}
        )

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return attention_benchmarks()


def attention_examples(rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
    yield Example([(1, 1, 1, 1)] * 3)
    yield Example([(2, 0, 2, 8), (2, 5, 2, 8), (2, 5, 2, 8)])
    yield Example([(2, 131, 4, 23), (2, 659, 2, 23), (2, 659, 2, 23)], {"causal": True})
    yield Example([(1, 37, 1, 300), (1, 137, 1, 300), (1, 137, 1, 200)], {"scale": 0.03})
    yield Example([(1, 301, 2, 16)] * 3, {"causal": True, "window": 70})
    yield Example([(2, 1, 4, 16), (2, 99, 2, 16), (2, 99, 2, 16)], {"causal": True, "window": 9})
    yield Example([(1, 150, 4, 16), *[(1, 150, 2, 16)] * 2, (4,)], {"causal": True, "sinks": True})
    yield Example([(2, 3, 6, 8), *[(2, 20, 2, 8)] * 2, (6,)], {"sinks": True, "softcap": 1.5})
    padding = np.arange(200) >= np.array([150, 0]).reshape(2, 1, 1, 1)
    yield Example([(2, 70, 2, 32), (2, 200, 2, 32), (2, 200, 2, 32), padding])
    yield Example([(1, 41, 3, 16)] * 3 + [random_array(rng, (3, 41, 41), dtype)], {"causal": True})


def attention_benchmarks() -> Mapping[str, Example]:
    return {
        "small": Example([(1, 128, 4, 64)] * 3),
        "large": Example([(1, 2048, 16, 128), *[(1, 2048, 4, 128)] * 2], {"causal": True}),
        "ragged": Example([(3, 701, 7, 80), *[(3, 1013, 7, 80)] * 2], {"causal": True}),
    }
