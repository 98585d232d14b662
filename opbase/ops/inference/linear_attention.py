"""The two recurrences of a Gated DeltaNet layer, which keep a state in place of a KV cache."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.ops.nn.activations import sigmoid, silu, softplus
from opbase.ops.templates.transfers import load_padded
from opbase.runtime.operators.examples import Example, random_array
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import register_kernel

_L2_EPS = 1e-6


def _column_width(columns: int, jobs: int, most: int) -> int:
    """Narrow enough that every vector core gets a block of columns."""
    parts = max(tk.chip().vector_cores // max(jobs, 1), 1)
    return min(round_up(ceil_div(columns, parts), 32), max(most, 32), max(columns, 1))


@register_kernel("causal_conv1d")
class CausalConv1d(Operator):
    """`silu(Σ_j weight[j] · x[t - (K - 1) + j])` for each channel of B,S,C, with `weight` K,C.

    `state` (B,K-1,C) holds the tokens before the first, and is updated in place to the last ones.
    """

    in_place = True

    def infer(self, x: Layout, weight: Layout, state: Layout) -> Sequence[Layout]:
        self.check_same_dtype(x, weight, state)
        fits = x.ndim == 3 and weight.ndim == 2 and weight.shape[0] > 1 and x.dtype.is_float
        if not fits or (weight.shape[1], state.shape) != (
            x.shape[2],
            (x.shape[0], weight.shape[0] - 1, x.shape[2]),
        ):
            raise invalid_tensor(
                f"{self.name} needs floats of [B, S, C], [K, C] and [B, K - 1, C] with K over 1, "
                f"not {list(x.shape)}, {list(weight.shape)} and {list(state.shape)} {x.dtype}"
            )
        return [Layout.dense(each.shape, x.dtype) for each in (x, state)]

    def updates(self, inputs: int) -> Mapping[int, int]:
        return {1: 2}

    def compute(self, *operands: tk.View, tile: int = 6144) -> None:
        x, weight, state, out, new_state = operands
        (batch, length, channels), taps = x.dims, weight.dims[0]
        kept, width = taps - 1, _column_width(channels, batch, tile // (2 * taps))
        rows = max(min(tile // round_up(width, 16) - kept, length), 1)
        for b, c in tk.grid(batch, ceil_div(channels, width)):
            weights = load_padded(weight.tiles(taps, width)[0, c], 1)
            history = tk.alloc(tk.UB(), (kept, weights.shape[1]), tk.f32)
            tk.copy(load_padded(state[b].tiles(kept, width)[0, c], 1), history)
            for block in tk.loop(ceil_div(length, rows)):
                new = load_padded(x[b].tiles(rows, width)[block, c])
                count, columns = new.shape
                window = tk.alloc(tk.UB(), (kept + rows, columns), tk.f32)
                tk.copy(history, window[:kept])
                tk.copy(new, window.window((kept, count, 1), (0, columns, 1)))
                total = window.window((0, count, 1), (0, columns, 1)) * weights[0]
                for tap in range(1, taps):
                    total += window.window((tap, count, 1), (0, columns, 1)) * weights[tap]
                tk.copy(window.window((count, kept, 1), (0, columns, 1)), history)
                result = tk.buffered(tk.cast(silu(total), out.dtype), 2)
                tk.copy(result, out[b].tiles(rows, width)[block, c])
            tk.copy(tk.cast(history, state.dtype), new_state[b].tiles(kept, width)[0, c])

    def reference(self, x: Array, weight: Array, state: Array) -> Sequence[Array]:
        joined, length = np.concatenate([state, x], 1), x.shape[1]
        total = sum(joined[:, tap : tap + length] * row for tap, row in enumerate(weight))
        return total / (1 + np.exp(-total)), joined[:, length:]

    def reduction_length(self, *inputs: Array) -> int:
        return len(inputs[1])

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        sizes = (1, 1, 1, 2), (3, 1, 2003, 4), (2, 211, 67, 4), (60, 2, 40, 5)
        return [_convolution(*size) for size in sizes]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        sizes = {"small": (4, 1, 512), "large": (1, 2048, 4096), "ragged": (3, 211, 1001)}
        return {label: _convolution(*size, 4) for label, size in sizes.items()}


def _convolution(batch: int, length: int, channels: int, taps: int) -> Example:
    return Example([(batch, length, channels), (taps, channels), (batch, taps - 1, channels)])


@register_kernel("gated_delta_rule")
class GatedDeltaRule(Operator):
    """Linear attention: for each token in turn, `S = α·S; S += k ⊗ β·(v - kᵀS); out = qᵀS / √Dk`.

    `q` and `k` (B,S,Nk,Dk) are scaled to length 1 first, and their heads divide those of `v`
    (B,S,N,Dv). From `a` and `b` (B,S,N) come `α = exp(-exp(a_log) · softplus(a + a_bias))` and
    `β = sigmoid(b)`. The float32 `state` (B,N,Dk,Dv) is updated in place.
    """

    in_place = True

    def infer(
        self,
        q: Layout,
        k: Layout,
        v: Layout,
        a: Layout,
        b: Layout,
        a_log: Layout,
        a_bias: Layout,
        state: Layout,
    ) -> Sequence[Layout]:
        self.check_same_dtype(q, k, v, a, b)
        fits = q.ndim == v.ndim == 4 and q.shape == k.shape and q.shape[:2] == v.shape[:2]
        if fits:
            batch, _, heads, depth = v.shape
            fits = q.shape[2] > 0 == heads % q.shape[2] and a.shape == b.shape == v.shape[:3]
            fits &= a_log.shape == a_bias.shape == (heads,)
            fits &= state.shape == (batch, heads, q.shape[3], depth) and state.dtype is tk.f32
        if not (fits and q.dtype.is_float):
            shapes = ", ".join(str(list(x.shape)) for x in (q, k, v, a, b, a_log, a_bias, state))
            raise invalid_tensor(
                f"{self.name} needs floats of [B, S, Nk, Dk] twice, [B, S, N, Dv], [B, S, N] "
                f"twice, [N] twice and a float32 state of [B, N, Dk, Dv], not {shapes}"
            )
        return Layout.dense(v.shape, v.dtype), Layout.dense(state.shape, tk.f32)

    def updates(self, inputs: int) -> Mapping[int, int]:
        return {1: 7}

    def compute(self, *operands: tk.View, tile: int = 16384, tokens: int = 16) -> None:
        q, k, v, a, b, a_log, a_bias, state, out, new_state = operands
        (batch, length, heads, depth), key_depth = v.dims, q.dims[3]
        width = _column_width(depth, batch * heads, tile // key_depth // 32 * 32)
        rows = min(tokens, max(length, 1))
        for n, head, c in tk.grid(batch, heads, ceil_div(depth, width)):
            key_head = head // (heads // q.dims[2])
            # A column of the state depends on the same column of v alone.
            held = tk.copy(state[n, head].tiles(key_depth, width)[0, c], tk.UB())
            rate = -tk.exp(load_padded(a_log.tiles(1)[head], 1))
            bias = load_padded(a_bias.tiles(1)[head], 1)
            for block in tk.loop(ceil_div(length, rows)):
                queries, keys = (
                    _unit(load_padded(x[n, :, key_head].tiles(rows, key_depth)[block, 0]))
                    for x in (q, k)
                )
                values = load_padded(v[n, :, head].tiles(rows, width)[block, c])
                alpha, beta = (load_padded(x[n].tiles(rows, 1)[block, head]) for x in (a, b))
                alpha, beta = tk.exp(softplus(alpha + bias) * rate), sigmoid(beta)
                results = tk.alloc(tk.UB(), values.shape, tk.f32)
                for t in tk.loop(values.shape[0]):
                    key = keys[t][:, None]
                    held *= alpha[t]
                    held += key * ((values[t] - tk.reduce_sum(held * key, 0)) * beta[t])
                    read = tk.reduce_sum(held * queries[t][:, None], 0)
                    tk.mul(read[0], key_depth**-0.5, out=results[t])
                target = out[n, :, head].tiles(rows, width)[block, c]
                tk.copy(tk.buffered(tk.cast(results, out.dtype), 2), target)
            tk.copy(held, new_state[n, head].tiles(key_depth, width)[0, c])

    def reference(self, *inputs: Array) -> Sequence[Array]:
        q, k, v, a, b, a_log, a_bias, state = inputs
        q, k = (
            np.repeat(
                x / np.sqrt((x * x).sum(-1, keepdims=True) + _L2_EPS), v.shape[2] // x.shape[2], 2
            )
            for x in (q, k)
        )
        alpha, beta = np.exp(-np.exp(a_log) * np.logaddexp(a + a_bias, 0)), 1 / (1 + np.exp(-b))
        out = np.empty_like(v)
        for t in range(v.shape[1]):
            state = state * alpha[:, t, :, None, None]
            change = (v[:, t] - np.einsum("bnk,bnkv->bnv", k[:, t], state)) * beta[:, t, :, None]
            state = state + k[:, t, :, :, None] * change[:, :, None]
            out[:, t] = np.einsum("bnk,bnkv->bnv", q[:, t], state) / np.sqrt(q.shape[3])
        return out, state

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        sizes = (1, 1, 1, 1, 1, 1), (2, 19, 2, 4, 24, 70), (3, 1, 1, 3, 128, 128)
        return [_recurrence(rng, *size) for size in sizes]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": _recurrence(rng, 4, 1, 2, 4, 64, 64),
            "large": _recurrence(rng, 1, 256, 16, 32, 128, 128),
            "ragged": _recurrence(rng, 3, 53, 3, 9, 72, 100),
        }


def _unit(rows: tk.View) -> tk.View:
    return rows * tk.rsqrt(tk.reduce_sum(rows * rows) + _L2_EPS)


def _recurrence(rng: np.random.Generator, *sizes: int) -> Example:
    batch, length, key_heads, heads, key_depth, depth = sizes
    keys, gates = (batch, length, key_heads, key_depth), (batch, length, heads)
    state = random_array(rng, (batch, heads, key_depth, depth), tk.f32)
    return Example([keys, keys, (*gates, depth), gates, gates, (heads,), (heads,), state])
