"""One rank's forward pass, split as in Megatron-LM: by heads, by columns and by vocabulary."""

from typing import NamedTuple

import numpy as np

from opbase import ops
from opbase.core.dtypes import Array
from opbase.core.layout import ceil_div
from opbase.frontends.huggingface.architecture import Architecture, Block
from opbase.frontends.huggingface.deployment import Deployment
from opbase.frontends.huggingface.shard import Shard, Tensors
from opbase.frontends.huggingface.weights import Checkpoint
from opbase.frontends.launching import launch, reshaped
from opbase.runtime.calls.copies import from_numpy
from opbase.runtime.memory.tensor import Tensor


class Tokens(NamedTuple):
    """The new tokens of each sequence, as one rank needs them."""

    rows: Tensor  # of this rank's part of the embedding table
    owned: Tensor | None  # 1 for a token that is in that part, and 0 for the others
    start: int  # how many tokens came before


class Decoder:
    def __init__(
        self,
        model: Architecture,
        plan: Deployment,
        rank: int = 0,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._model, self._plan, self._rank = model, plan, rank
        self._shard = Shard(model, plan, rank, checkpoint)
        self._heads, self._kv_heads = model.heads // plan.tp, ceil_div(model.kv_heads, plan.tp)

    def upload(self, ids: Array, start: int) -> Tokens:
        """`ids` is batch × length: the whole prompt, or one token after `start` others."""
        count = self._shard.outer["embedding"].shape[0]
        rows = from_numpy((ids % count).astype(np.int32))
        if self._plan.tp == 1:
            return Tokens(rows, None, start)
        owned = (ids // count == self._rank)[..., None]
        return Tokens(rows, from_numpy(owned.astype(self._plan.dtype.numpy)), start)

    def logits(self, tokens: Tokens) -> Tensor:
        """Those of each sequence's next token. The new tokens' keys and values join the cache."""
        outer = self._shard.outer
        span = slice(tokens.start, tokens.start + tokens.rows.shape[1])
        x, update = self._embedded(tokens), None
        if "positions" in outer:
            update = outer["positions"][span]
        rotations = [outer[name][span] for name in ("cos", "sin") if name in outer]
        for block, weights in zip(self._model.blocks, self._shard.layers, strict=True):
            normed, x = self._add_and_norm(x, update, weights, "attention_norm")
            update = self._summed(self._attention(normed, block, weights, rotations, tokens.start))
            normed, x = self._add_and_norm(x, update, weights, "mlp_norm")
            feed_forward = self._experts if block.experts else self._mlp
            update = self._summed(feed_forward(normed, weights))
        assert update is not None
        last, _ = self._add_and_norm(x[:, -1], update[:, -1], outer, "final_norm")
        logits = launch("linear", last, outer.get("lm_head", outer["embedding"]))
        if self._plan.tp > 1:
            logits = launch("all_gather", logits, axis=1)
        return logits[:, : self._model.vocabulary]

    def _embedded(self, tokens: Tokens) -> Tensor:
        x = launch("embedding", self._shard.outer["embedding"], tokens.rows)
        return x if tokens.owned is None else self._summed(launch("mul", x, tokens.owned))

    def _summed(self, part: Tensor) -> Tensor:
        return part if self._plan.tp == 1 else launch("all_reduce", part)

    def _add_and_norm(
        self, x: Tensor, update: Tensor | None, weights: Tensors, name: str
    ) -> tuple[Tensor, Tensor]:
        """The normalised sum, and the sum."""
        model = self._model
        if update is not None and self._plan.fused and not model.classic:
            normed, x = ops.add_rms_norm(update, x, weights[name], eps=model.eps)
            return normed, x
        if update is not None:
            x = launch("add", x, update)
        norm = "layer_norm" if model.classic else "rms_norm"
        return launch(norm, x, weights[name], weights.get(f"{name}_bias"), eps=model.eps), x

    def _project(self, x: Tensor, weights: Tensors, name: str, *parts: slice) -> list[Tensor]:
        """One product, or one for each part of the outputs."""
        weight, bias, scale = (weights.get(name + end) for end in ("", "_bias", "_scale"))
        assert weight is not None
        quantized = None if scale is None else ops.dynamic_quant(x)
        results = []
        for part in parts or [None]:
            w, b, s = (t[part] if t and part else t for t in (weight, bias, scale))
            if quantized is None:
                results.append(launch("linear", x, w, b))
            else:
                narrow, row_scale = quantized
                results.append(
                    launch(
                        "quant_matmul",
                        narrow,
                        w,
                        s,
                        row_scale,
                        b,
                        transpose_b=True,
                        out_dtype=x.dtype,
                    )
                )
        return results

    def _project_parts(self, x: Tensor, weights: Tensors, name: str, *parts: slice) -> list[Tensor]:
        """Fused, the parts are views of one product."""
        if not self._plan.fused:
            return self._project(x, weights, name, *parts)
        (whole,) = self._project(x, weights, name)
        return [whole[..., part] for part in parts]

    def _attention(
        self, x: Tensor, block: Block, weights: Tensors, rotations: list[Tensor], start: int
    ) -> Tensor:
        q, k, v = self._qkv(x, weights, rotations)
        cached = [_store(weights[name], new, start) for name, new in (("keys", k), ("values", v))]
        name = "flash_attention" if self._plan.fused else "attention"
        if start:
            mixed = launch(name, q, *cached)
        else:
            mixed = launch(name, q, k, v, causal=True, window=block.window)
        return self._project(reshaped(mixed, (*x.shape[:2], -1)), weights, "output")[0]

    def _qkv(self, x: Tensor, weights: Tensors, rotations: list[Tensor]) -> list[Tensor]:
        model, plan = self._model, self._plan
        if plan.fused and not (plan.quantized or model.qk_norm):
            inputs = [x, weights["qkv"], *rotations, *filter(None, [weights.get("qkv_bias")])]
            return list(ops.qkv_matmul(*inputs, heads=self._heads, kv_heads=self._kv_heads))
        q_end, width = self._heads * model.head_dim, self._kv_heads * model.head_dim
        parts = slice(q_end), slice(q_end, q_end + width), slice(q_end + width, None)
        *turned, v = (
            reshaped(part, (*x.shape[:2], -1, model.head_dim))
            for part in self._project_parts(x, weights, "qkv", *parts)
        )
        if model.qk_norm:
            gains = weights["q_norm"], weights["k_norm"]
            turned = [
                launch("rms_norm", *pair, eps=model.eps) for pair in zip(turned, gains, strict=True)
            ]
        return [*(launch("rope", each, *rotations) if rotations else each for each in turned), v]

    def _mlp(self, x: Tensor, weights: Tensors) -> Tensor:
        if self._model.classic:
            hidden = launch("gelu", *self._project(x, weights, "up"), approximate="tanh")
        elif self._plan.fused:
            hidden = launch("swiglu", *self._project(x, weights, "up"))
        else:
            width = weights["up"].shape[0] // 2
            gate, up = self._project(x, weights, "up", slice(width), slice(width, None))
            hidden = launch("mul", launch("silu", gate), up)
        return self._project(hidden, weights, "down")[0]

    def _experts(self, x: Tensor, weights: Tensors) -> Tensor:
        model, rows = self._model, reshaped(x, (-1, x.shape[-1]))
        scores = launch("linear", rows, weights["router"])
        routes = ops.moe_route(scores, top_k=model.top_k, normalize=model.normalize_top_k)
        experts = [weights.get(f"experts_{n}") for n in ("up", "down", "up_scale", "down_scale")]
        return reshaped(launch("moe", rows, *routes, *experts), x.shape)


def _store(cache: Tensor, new: Tensor, start: int) -> Tensor:
    """Writes into a ring, whose oldest entries give way. Returns the part that is in use."""
    size, end = cache.shape[1], start + new.shape[1]
    first = max(start, end - size)
    while first < end:
        slot = first % size
        count = min(end - first, size - slot)
        ops.copy(new[:, first - start :][:, :count], out=cache[:, slot : slot + count])
        first += count
    return cache[:, :end]
