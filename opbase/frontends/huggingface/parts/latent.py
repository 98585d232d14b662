"""Multi-head latent attention (MLA), and the indexer that makes it sparse."""

from dataclasses import dataclass

import numpy as np

from opbase.core.dtypes import DType
from opbase.frontends.huggingface.parts.cache import Caches, Paged, Paging, as_cached
from opbase.frontends.huggingface.parts.forward import Group, Pass
from opbase.frontends.huggingface.parts.rotary import Rope
from opbase.frontends.huggingface.parts.weights import (
    Section,
    Tensors,
    Weight,
    Weights,
    by_inputs,
    by_outputs,
    gains,
)
from opbase.runtime.device import current_device
from opbase.runtime.memory.tensor import Tensor

_EPS = 1e-6  # of the norms inside the layer, whatever the config says


@dataclass(frozen=True)
class Indexer:
    """Scores every earlier token for each query. Every rank holds all of it."""

    heads: int
    head_dim: int

    def weights(self, hidden: int, q_rank: int) -> Weights:
        shape = (self.heads * self.head_dim, q_rank)
        return {
            "index_q": Weight(shape, modules=("self_attn.indexer.wq_b",)),
            "index_k": Weight((self.head_dim, hidden)),
            "index_weights": Weight((self.heads, hidden)),
            **gains(self.head_dim, "index_norm", "index_norm_bias"),
        }

    def project(
        self, run: Pass, x: Tensor, low_q: Tensor, weights: Tensors, rope: Rope
    ) -> list[Tensor]:
        """Its queries, its keys and the heads' weights. Their scales would not change the order."""
        q = run.project(low_q, weights, "index_q")
        norm = weights["index_norm"], weights["index_norm_bias"]
        k = run.op("layer_norm", run.project(x, weights, "index_k"), *norm, eps=_EPS)
        q, k = (run.reshaped(each, run.tokens, -1, self.head_dim) for each in (q, k))
        rope.apply(run, q)
        rope.apply(run, k)
        return [q, k[:, 0], run.project(x, weights, "index_weights")]


@dataclass(frozen=True)
class LatentAttention:
    """The cache holds one short vector for each token, from which all heads' K and V follow."""

    heads: int
    q_rank: int | None
    kv_rank: int
    plain_dim: int  # the part of a query and a key that is not rotated
    value_dim: int
    rope: Rope
    bias: bool = False
    top_keys: int | None = None  # each query attends to so many keys, the indexer's best
    indexer: Indexer | None = None  # a sparse layer without one takes the choice of the last

    def splits_over(self, ranks: int) -> bool:
        return self.heads % ranks == 0

    def __str__(self) -> str:
        return f"{self.heads} heads"

    def weights(self, hidden: int) -> Weights:
        """`kv_up` is never quantised, since decoding multiplies it into the queries."""
        q_rank, heads = self.q_rank or 0, self.heads
        down = q_rank + self.kv_rank + self.rope.size
        modules = ("self_attn.kv_a_proj_with_mqa", *["self_attn.q_a_proj"] * bool(q_rank))
        q_module = "self_attn.q_b_proj" if q_rank else "self_attn.q_proj"
        q = Section(heads, self.plain_dim + self.rope.size)
        kv = Section(heads, self.plain_dim + self.value_dim)
        return {
            "down": Weight((down, hidden), modules=modules),
            **(gains(down, "down_bias") if self.bias else {}),
            **(gains(q_rank, "q_norm") if q_rank else {}),
            **gains(self.kv_rank, "kv_norm"),
            **by_outputs("q_up", (q,), q_rank or hidden, (q_module,), False),
            **by_outputs("kv_up", (kv,), self.kv_rank, (), False),
            **by_inputs(
                "output", Section(heads, self.value_dim), hidden, "self_attn.o_proj", self.bias
            ),
            **(self.indexer.weights(hidden, q_rank) if self.indexer else {}),
        }

    def caches(self, tp: int) -> Caches:
        """Every rank holds all of them."""
        caches: Caches = {
            "latent": Paged((1, self.kv_rank)),
            "rope": Paged((1, self.rope.size), may_be_narrow=False),
        }
        if self.indexer:
            caches["index_keys"] = Paged((self.indexer.head_dim,), may_be_narrow=False)
        return caches

    def forward(self, run: Pass, x: Tensor, weights: Tensors) -> Tensor:
        q_rank, down = self.q_rank or 0, run.project(x, weights, "down")
        low_q = run.norm(down[:, :q_rank], weights["q_norm"], _EPS) if q_rank else x
        heads = self.heads // run.tp
        q = run.reshaped(run.project(low_q, weights, "q_up"), run.tokens, heads, -1)
        self.rope.apply(run, q[..., self.plain_dim :])
        index = self.indexer.project(run, x, low_q, weights, self.rope) if self.indexer else []
        attended = run.empty((run.tokens, heads, self.value_dim))
        new = down[:, q_rank:], *self.rope.tables(run)
        for group, (own_q, out, *others) in run.attending(q, attended, *new, *index):
            paging = Paging(run, group, weights["latent"])
            kv, cos, sin = (run.reshaped(each, -1, each.shape[2]) for each in others[:3])
            self._write(run, paging.slots(group.tokens), weights, kv, cos, sin)
            chosen = self._chosen(run, group, paging, weights, others[3:])
            if chosen is not None or (any(group.starts) and self._absorbing_is_cheaper(group)):
                self._absorbed(run, group, paging, weights, own_q, out, chosen)
            else:
                self._expanded(run, paging, weights, own_q, out)
        return run.summed(run.project(run.reshaped(attended, run.tokens, -1), weights, "output"))

    def _write(
        self, run: Pass, slots: Tensor, weights: Tensors, kv: Tensor, *angles: Tensor
    ) -> None:
        latent, rope = (Paging.pages(weights[name]) for name in ("latent", "rope"))
        if latent.dtype is not DType.INT8:
            run.many(
                "mla_cache_write", kv, weights["kv_norm"], *angles, slots, latent, rope, eps=_EPS
            )
            return
        kv = run.reshaped(kv, 1, kv.shape[0], 1, -1)
        normed = run.norm(kv[0, ..., : self.kv_rank], weights["kv_norm"], _EPS)
        rotated = run.op("rope", kv[..., self.kv_rank :], *angles)[0]
        levels = as_cached(run, normed, weights, "latent")
        run.many("kv_cache_write", latent, slots, levels, rope, rotated)

    @property
    def _scale(self) -> float:
        return float((self.plain_dim + self.rope.size) ** -0.5 * self.rope.score_gain)

    def _absorbing_is_cheaper(self, group: Group) -> bool:
        """For each key and head: longer dot products with every query, against one expansion."""
        expanded = self.plain_dim + self.value_dim
        return group.tokens * (2 * self.kv_rank - expanded) <= self.kv_rank * expanded

    def _expanded(
        self, run: Pass, paging: Paging, weights: Tensors, q: Tensor, out: Tensor
    ) -> None:
        latent, rope = paging.dense(weights, "latent"), paging.dense(weights, "rope")
        shape = (*latent.shape[:2], q.shape[2])
        kv = run.reshaped(run.project(latent[:, :, 0], weights, "kv_up"), *shape, -1)
        shared = rope.strided((*shape, self.rope.size), (*rope.strides[:2], 0, 1))
        k = run.op("concat", kv[..., : self.plain_dim], shared, axis=-1)
        name, v = "flash_attention" if run.fused else "attention", kv[..., self.plain_dim :]
        run.op(name, q, k, v, causal=True, scale=self._scale, out=out)

    def _absorbed(
        self,
        run: Pass,
        group: Group,
        paging: Paging,
        weights: Tensors,
        q: Tensor,
        out: Tensor,
        chosen: Tensor | None,
    ) -> None:
        """`(q Wk) · latent`, and then `(Σ p · latent) Wv`: all heads attend to the cache itself."""
        heads, rows = q.shape[2], group.count * group.tokens
        up = run.reshaped(weights["kv_up"], heads, -1, self.kv_rank)
        q, out = (run.reshaped(each, rows, heads, -1) for each in (q, out))
        low = run.empty((rows, heads, self.kv_rank))
        by_head = q[..., : self.plain_dim].permute(1, 0, 2)
        run.op("matmul", by_head, up[:, : self.plain_dim], out=low.permute(1, 0, 2))
        caches = [paging.pages(weights[name]) for name in ("latent", "rope")]
        scale = [weights["latent_scale"]] if "latent_scale" in weights else []
        if chosen is None:
            shape, assumed = (group.count, group.tokens), paging.assumed
            name = "quant_mla_attention" if scale else "mla_attention"
            inputs = [*caches, *scale, paging.table, paging.lengths]
        else:
            seen = np.minimum(group.positions() + 1, chosen.shape[1])
            shape, assumed, name = (rows, 1), round(seen.mean()), "sparse_mla_attention"
            lengths = run.table(("seen", group), (rows,), DType.INT32, lambda: seen)
            by_slot = [run.reshaped(each, -1, 1, *each.shape[2:]) for each in caches]
            inputs = [*by_slot, chosen, lengths, *scale]
        queries = [run.reshaped(x, *shape, heads, -1) for x in (low, q[..., self.plain_dim :])]
        attended = run.op(name, *queries, *inputs, scale=self._scale, assumed_lengths=assumed)
        by_head, values = (
            run.reshaped(attended, rows, heads, -1).permute(1, 0, 2),
            up[:, self.plain_dim :],
        )
        run.op("matmul", by_head, values, transpose_b=True, out=out.permute(1, 0, 2))

    def _chosen(
        self, run: Pass, group: Group, paging: Paging, weights: Tensors, index: list[Tensor]
    ) -> Tensor | None:
        """The cache slots of each query's keys, or None while it attends to all."""
        if index:
            q, k, head_weights = index
            cache, new = weights["index_keys"], run.reshaped(k, -1, k.shape[2])
            run.op("kv_cache_write", paging.pages(cache), paging.slots(group.tokens), new)
        if self.top_keys is None or group.end <= self.top_keys:
            return None
        rows = group.count * group.tokens
        if index:
            scores = run.op("index_scores", q, paging.dense(weights, "index_keys"), head_weights)
            _, best = run.many("top_k", scores, k=self.top_keys)
            firsts = np.arange(group.first, group.slots.stop) * cache.shape[1] * cache.shape[2]
            offsets = run.table(("firsts", group), (group.count, 1, 1), DType.INT32, lambda: firsts)
            slots = run.op("add", run.op("cast", best, dtype=DType.INT32), offsets)
            run.carried[group] = run.reshaped(slots, rows, -1)
        elif group not in run.carried and not current_device().values:
            # Timed by itself, a layer without an indexer has no earlier choice to take.
            return run.empty((rows, self.top_keys), DType.INT32)
        return run.carried[group]
