"""Gated DeltaNet: linear attention, whose memory of a sequence has a fixed size."""

from dataclasses import dataclass

from opbase.core.dtypes import DType
from opbase.frontends.huggingface.parts.cache import Caches, State
from opbase.frontends.huggingface.parts.forward import Pass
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


@dataclass(frozen=True)
class GatedDelta:
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution over Q, K and V

    def splits_over(self, ranks: int) -> bool:
        return self.key_heads % ranks == 0

    def __str__(self) -> str:
        return f"{self.key_heads} key heads of linear attention"

    def weights(self, hidden: int) -> Weights:
        """`qkvz` stacks Q, K, V and the output's gate, and `ba` the logits of β and α."""
        keys, values = Section(self.key_heads, self.key_dim), Section(self.heads, self.value_dim)
        heads = Section(self.heads)
        modules = "linear_attn.in_proj_qkv", "linear_attn.in_proj_z"
        return {
            **by_outputs("qkvz", (keys, keys, values, values), hidden, modules, False),
            **by_outputs("ba", (heads, heads), hidden, (), False),
            "conv": Weight((self.taps, self._channels(1)), 1, (keys, keys, values)),
            **dict.fromkeys(("a_log", "a_bias"), Weight((self.heads,), 0, (heads,))),
            **gains(self.value_dim, "output_norm"),
            **by_inputs("output", values, hidden, "linear_attn.out_proj", False),
        }

    def _channels(self, tp: int) -> int:
        return (2 * self.key_heads * self.key_dim + self.heads * self.value_dim) // tp

    def caches(self, tp: int) -> Caches:
        return {
            "conv_state": State((self.taps - 1, self._channels(tp))),
            "state": State((self.heads // tp, self.key_dim, self.value_dim), DType.FLOAT32),
        }

    def forward(self, run: Pass, x: Tensor, weights: Tensors) -> Tensor:
        heads, keys = self.heads // run.tp, self.key_heads // run.tp * self.key_dim
        sizes = self._channels(run.tp), heads * self.value_dim
        qkv, gate = run.project_parts(x, weights, "qkvz", *sizes)
        b, a = run.project_parts(x, weights, "ba", heads, heads)
        attended = run.empty((run.tokens, heads, self.value_dim))
        for group, (own, out, *logits) in run.attending(qkv, attended, a, b):
            earlier, state = weights["conv_state"][group.slots], weights["state"][group.slots]
            own, _ = run.many("causal_conv1d", own, weights["conv"], earlier)
            shape = group.count, group.tokens, -1
            q, k = (run.reshaped(own[..., n : n + keys], *shape, self.key_dim) for n in (0, keys))
            v = run.reshaped(own[..., 2 * keys :], *shape, self.value_dim)
            rates = weights["a_log"], weights["a_bias"]
            run.many("gated_delta_rule", q, k, v, *logits, *rates, state, out=[out, state])
        normed = run.reshaped(run.norm(attended, weights["output_norm"]), run.tokens, -1)
        return run.summed(run.project(run.op("swiglu", gate, normed), weights, "output"))
