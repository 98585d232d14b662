"""Attention with grouped keys and values, over all earlier tokens or some of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opbase.core.dtypes import DType
from opbase.core.layout import ceil_div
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
from opbase.runtime.memory.tensor import Tensor

_CACHES = ("keys", "values")
# The kernel widens an int8 cache for each tile of queries. For a longer chunk of a prompt it is
# dequantised once, as in vllm-ascend.
_MOST_ON_INT8 = 128


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None  # a token sees so many of the latest
    chunk: int | None = None  # or those in its own block of so many
    scale: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    # An RMS norm of Q and K: over each head, with a gain or plain, or over all heads.
    qk_norm: Literal["head", "plain", "layer"] | None = None
    value_norm: bool = False
    keys_as_values: bool = False  # one projection gives both
    gated: bool = False  # the result is multiplied by the sigmoid of a fourth projection
    sinks: bool = False  # each head has a logit that takes a share of the softmax
    softcap: float | None = None
    temperature: tuple[int, float] | None = None  # q *= 1 + [1] · ln(1 + ⌊(position + 1) / [0]⌋)

    def splits_over(self, ranks: int) -> bool:
        """Each rank needs whole heads. With fewer KV heads than ranks, ranks hold copies."""
        return self.heads % ranks == 0 and not (self.kv_heads % ranks and ranks % self.kv_heads)

    def __str__(self) -> str:
        return f"{self.heads} heads and {self.kv_heads} KV heads"

    def weights(self, hidden: int) -> Weights:
        """`qkv` stacks Q, K, V and the gate."""
        sections = self._sections()
        modules = tuple(f"self_attn.{x}_proj" for x in ("qk" if self.keys_as_values else "qkv"))
        weights = {
            **by_outputs("qkv", tuple(sections.values()), hidden, modules, self.qkv_bias),
            **by_inputs("output", sections["q"], hidden, "self_attn.o_proj", self.output_bias),
        }
        if self.qk_norm == "head":
            weights |= gains(self.head_dim, "q_norm", "k_norm")
        for name in "qk" * (self.qk_norm == "layer"):
            size = sections[name].units * self.head_dim
            weights[f"{name}_norm"] = Weight((size,), 0, (sections[name],))
        if self.sinks:
            weights["sinks"] = Weight((self.heads,), 0, (Section(self.heads),))
        return weights

    def _sections(self) -> dict[str, Section]:
        q, k = Section(self.heads, self.head_dim), Section(self.kv_heads, self.head_dim, True)
        optional = {"v": None if self.keys_as_values else k, "gate": q if self.gated else None}
        return {"q": q, "k": k} | {name: each for name, each in optional.items() if each}

    def caches(self, tp: int) -> Caches:
        token = (ceil_div(self.kv_heads, tp), self.head_dim)
        return dict.fromkeys(_CACHES, Paged(token, self.window or self.chunk))

    def forward(self, run: Pass, x: Tensor, weights: Tensors) -> Tensor:
        sections = self._sections()
        sizes = [ceil_div(each.units, run.tp) * self.head_dim for each in sections.values()]
        parts = dict(zip(sections, run.project_parts(x, weights, "qkv", *sizes), strict=True))
        if self.qk_norm == "layer":
            parts |= _normed_over_ranks(run, parts, weights)
        q, k, v = (
            run.reshaped(parts.get(name, parts["k"]), run.tokens, -1, self.head_dim)
            for name in "qkv"
        )
        if self.value_norm:
            v = run.norm(v)
        if self.qk_norm in ("head", "plain"):
            both, heads = (
                run.empty((run.tokens, q.shape[1] + k.shape[1], self.head_dim)),
                q.shape[1],
            )
            q = run.op("rms_norm", q, weights.get("q_norm"), eps=run.eps, out=both[:, :heads])
            k = run.op("rms_norm", k, weights.get("k_norm"), eps=run.eps, out=both[:, heads:])
        if self.rope:
            # Where K's heads follow Q's in one buffer, one launch turns both.
            joined = (run.tokens, q.shape[1] + k.shape[1], self.head_dim)
            for each in [q.strided(joined, q.strides)] if q.buffer is k.buffer else [q, k]:
                self.rope.apply(run, each)
        if self.temperature:
            q = run.op("mul", q, _temperatures(run, *self.temperature))
        attended = run.empty(q.shape)
        for group, views in run.attending(q, k, v, attended):
            for piece, tokens in self._pieces(group):
                self._attend(run, piece, weights, *(view[:, tokens] for view in views))
        attended = run.reshaped(attended, run.tokens, -1)
        if self.gated:
            attended = run.op("mul", attended, run.op("sigmoid", parts["gate"]))
        return run.summed(run.project(attended, weights, "output"))

    def _pieces(self, group: Group) -> Iterator[tuple[Group, slice]]:
        """With chunks, each block of tokens is a sequence of its own, in the same pages."""
        if self.chunk is None:
            yield group, slice(None)
            return
        done = 0
        while done < group.tokens:
            starts = tuple((start + done) % self.chunk for start in group.starts)
            count = min(group.tokens - done, self.chunk - max(starts))
            yield group._replace(tokens=count, starts=starts), slice(done, done := done + count)

    def _attend(
        self,
        run: Pass,
        group: Group,
        weights: Tensors,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
    ) -> None:
        paging = Paging(run, group, weights["keys"], self.window)
        is_fresh = not any(group.starts)
        kept = min(group.tokens, self.window) if is_fresh and self.window else group.tokens
        new_k, new_v = (
            as_cached(run, run.reshaped(new[:, -kept:], -1, *new.shape[2:]), weights, name)
            for new, name in zip((k, v), _CACHES, strict=True)
        )
        k_pages, v_pages = (paging.pages(weights[name]) for name in _CACHES)
        run.many("kv_cache_write", k_pages, paging.slots(kept), new_k, v_pages, new_v)
        attrs: dict[str, Any] = {"scale": self.scale, "window": self.window, "out": out}
        attrs |= {key: value for key in ("sinks", "softcap") if (value := getattr(self, key))}
        sinks = [weights["sinks"]] if self.sinks else []
        scales = [weights[key] for name in _CACHES if (key := f"{name}_scale") in weights]
        if run.fused and not is_fresh and not (scales and group.tokens > _MOST_ON_INT8):
            inputs = k_pages, v_pages, *scales, paging.table, paging.lengths, *sinks
            name = "quant_paged_attention" if scales else "paged_attention"
            run.op(name, q, *inputs, assumed_lengths=paging.assumed, **attrs)
            return
        if not is_fresh:
            k, v = (paging.dense(weights, name) for name in _CACHES)
        name = "flash_attention" if run.fused else "attention"
        run.op(name, q, k, v, *sinks, causal=True, **attrs)


def _normed_over_ranks(run: Pass, parts: dict[str, Tensor], weights: Tensors) -> dict[str, Tensor]:
    """The ranks hold equal shares, so the mean square is the mean of theirs."""
    if run.tp == 1:
        return {name: run.norm(parts[name], weights[f"{name}_norm"]) for name in "qk"}
    wide = [run.op("cast", parts[name], dtype=DType.FLOAT32) for name in "qk"]
    squares = [run.op("mean", run.op("mul", x, x), axis=-1, keepdims=True) for x in wide]
    total = run.op("add", run.summed(run.op("concat", *squares, axis=1)), scalar=run.eps * run.tp)
    factors = run.op("mul", run.op("rsqrt", total), scalar=run.tp**0.5)
    factors = run.op("cast", factors, dtype=run.dtype)
    return {
        name: run.op(
            "mul", run.op("mul", parts[name], factors[:, n : n + 1]), weights[f"{name}_norm"]
        )
        for n, name in enumerate("qk")
    }


def _temperatures(run: Pass, period: int, slope: float) -> Tensor:
    def make() -> Any:
        return 1 + slope * np.log1p((run.positions() + 1) // period)

    return run.table("temperatures", (run.tokens, 1, 1), run.dtype, make)
