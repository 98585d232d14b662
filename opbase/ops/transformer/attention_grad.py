"""The gradient of flash attention. It recomputes the weights, so memory stays linear."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.ops.templates.compose import inline
from opbase.ops.transformer.cube_unit import SIDE, CubeUnit, moved
from opbase.ops.transformer.flash_attention import FlashAttention
from opbase.ops.transformer.semantics import AttentionOperator, apply_mask, hide_causally
from opbase.runtime.operators.examples import Example, random_array
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel
from opbase.tile.checks.capacity import BufferOverflow


@register_kernel("flash_attention_grad")
class FlashAttentionGrad(AttentionOperator):
    """The gradients of q, k and v, from `flash_attention`'s result, log-sum-exp and masks."""

    # Weights and their gradients are rounded before they are multiplied again.
    ulps = 12

    def init(  # type: ignore[override]
        self,
        *,
        causal: bool = False,
        scale: float | None = None,
        window: int | None = None,
        dropout: float = 0,
    ) -> None:
        super().init(causal=causal, scale=scale, window=window)
        self.set_dropout(dropout)

    def infer(
        self,
        q: Layout,
        k: Layout,
        v: Layout,
        grad_out: Layout,
        out: Layout,
        lse: Layout,
        mask: Layout | None = None,
        keep: Layout | None = None,
    ) -> Sequence[Layout]:
        result = self.attended(q, k, v)
        self.check_same_dtype(q, grad_out, out)
        self.check_optional(q, k, mask, keep)
        rows = (q.shape[0], q.shape[2], q.shape[1])
        if not grad_out.shape == out.shape == result.shape or (lse.shape, lse.dtype) != (
            rows,
            tk.f32,
        ):
            raise invalid_tensor(
                f"{self.name} needs grad_out and out of {list(result.shape)}, and lse of "
                f"{list(rows)} in float32"
            )
        return [Layout.dense(each.shape, each.dtype) for each in (q, k, v)]

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        """Chunks are short and single-buffered, which gives the vendor's vector time."""
        return {"rows": SIDE, "chunk": 8 * max(chip.vector_cores_per_core, 1), **given}

    def shrink_tiling(
        self, tiling: Tiling, given: Tiling, overflow: BufferOverflow
    ) -> Tiling | None:
        key = "chunk" if overflow.space == "UB" and tiling["chunk"] > 16 else "rows"
        return None if key in given or tiling[key] <= 16 else {**tiling, key: tiling[key] // 2}

    def compute(
        self, *operands: tk.View, rows: int = SIDE, chunk: int = 64, cores: int | None = None
    ) -> None:
        (q, k, v, grad_out, out, lse, *masks), grads = operands[:-3], operands[-3:]
        batch, length, heads, depth = q.dims
        masks, keep = self.without_keep(masks)
        masks = [mask.broadcast_to(batch, heads, length, k.dims[1]) for mask in masks]
        group, lead = heads // k.dims[2], k.dims[1] - length
        sums = [inline("fill", [], shape=grad.dims, dtype=tk.f32, value=0)[0] for grad in grads]
        delta = _row_dots(grad_out, out)
        blocks = ceil_div(k.dims[1], rows)
        routes = tk.chip().routes
        to_vector = tk.UB if "l0c_to_ub" in routes else tk.Workspace
        to_cube = tk.L1 if "ub_to_l1" in routes else tk.Workspace
        for point in tk.grid(batch * heads * blocks, cores=cores):
            b, h, j = tk.unravel(point, (batch, heads, blocks))
            j = (j + point // blocks) % blocks  # evens out the cores under a causal mask
            queries, upstream, grad_q = (_blocks(x, b, h, rows) for x in (q, grad_out, sums[0]))
            keys, values, grad_k, grad_v = (
                _blocks(x, b, h // group, rows)[j, 0] for x in (k, v, *sums[1:])
            )
            keys, values = tk.copy(keys, tk.L1()), tk.copy(values, tk.L1())
            cube, width = CubeUnit(q.dtype, rows), keys.shape[0]
            first = tk.maximum(j * rows - lead, 0) // rows if self.causal else 0
            for step in tk.loop(queries.rows - first, stages=2):
                i = first + step
                q1, g1 = (tk.copy(x[i, 0], tk.L1()) for x in (queries, upstream))
                shape = (q1.shape[0], width)
                scores, grad_p = (tk.alloc(to_vector(), shape, tk.f32) for _ in range(2))
                weights, grad_s = (tk.alloc(to_cube(), shape, q.dtype) for _ in range(2))
                cube.matmul_into(scores, q1, keys.T)
                cube.matmul_into(grad_p, g1, values.T)
                statistics = [x[b, h].tiles(rows)[i][:, None] for x in (lse, delta)]
                hidden = [mask[b, h].tiles(rows, rows)[i, j] for mask in masks]
                for r in tk.loop(tk.ceil_div(q1.shape[0], chunk)):
                    part = slice(r * chunk, (r + 1) * chunk)
                    row_lse, row_delta, p, g = (
                        moved(x[part], tk.UB()) for x in (*statistics, scores, grad_p)
                    )
                    self.scale_in_place(p, depth)
                    for mask in hidden:
                        apply_mask(p, mask[part])
                    if self.causal:
                        hide_causally(p, lead + (i - j) * rows, r * chunk, window=self.window)
                    # p = exp(scores - lse), and grad_s = scale · p · (grad_p - delta).
                    tk.exp(tk.sub(p, row_lse, out=p), out=p)
                    used = p  # by the values
                    if keep is not None:
                        used, head = tk.copy(p, tk.UB()), b * heads + h
                        bits = keep[head // 8].tiles(rows, rows)[i, j][part]
                        self.drop_in_place(bits, head, used, g)
                    self.scale_in_place(tk.mul(tk.sub(g, row_delta, out=g), p, out=g), depth)
                    tk.copy(tk.cast(used, q.dtype), weights[part])
                    tk.copy(tk.cast(g, q.dtype), grad_s[part])
                p1, s1 = moved(weights, tk.L1()), moved(grad_s, tk.L1())
                cube.matmul_into(grad_v, p1.T, g1, atomic=True)
                cube.matmul_into(grad_k, s1.T, q1, atomic=True)
                cube.matmul_into(grad_q[i, 0], s1, keys, atomic=True)
        tk.barrier()
        for total, grad in zip(sums, grads, strict=True):
            inline("cast", [total], [grad], dtype=grad.dtype)

    def reference(
        self,
        q: Array,
        k: Array,
        v: Array,
        grad_out: Array,
        out: Array,
        lse: Array,
        *optional: Array,
    ) -> Sequence[Array]:
        masks, keep = self.without_keep(optional)
        group, scale = q.shape[2] // k.shape[2], self.scale_for(q.shape[3])
        weights = np.exp(self.scores(q, k, *masks) - lse[..., None])
        queries, upstream, result = (x.transpose(0, 2, 1, 3) for x in (q, grad_out, out))
        keys, values = (np.repeat(x, group, axis=2).transpose(0, 2, 1, 3) for x in (k, v))
        grad_p = self.dropped(upstream @ values.mT, keep)
        grad_s = weights * (grad_p - (upstream * result).sum(-1, keepdims=True)) * scale
        weights = self.dropped(weights, keep)
        per_head = [
            x.transpose(0, 2, 1, 3)
            for x in (grad_s @ keys, grad_s.mT @ queries, weights.mT @ upstream)
        ]
        return [
            per_head[0],
            *[x.reshape(*k.shape[:3], group, x.shape[3]).sum(3) for x in per_head[1:]],
        ]

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield cls._example(rng, dtype, (1, 2, 1, 1), (3, 1), causal=False)
        yield cls._example(rng, dtype, (2, 131, 4, 23), (307, 2), causal=True)
        yield cls._example(rng, dtype, (1, 150, 1, 160), (53, 1), causal=False)
        padding = np.arange(140) < np.array([0, 99]).reshape(2, 1, 1, 1)
        yield cls._example(rng, dtype, (2, 131, 2, 16), (140, 2), padding, causal=False)
        bias = random_array(rng, (2, 41, 41), tk.f32)
        yield cls._example(rng, dtype, (1, 41, 2, 16), (41, 1), bias, causal=True)
        keep = rng.integers(256, size=(1, 41, 41), dtype=np.uint8)
        yield cls._example(rng, dtype, (1, 41, 2, 16), (41, 1), bias, keep, dropout=0.25)

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        sizes = {"small": (1, 128, 4, 64), "large": (1, 2048, 8, 128), "ragged": (2, 701, 7, 80)}
        return {
            size: cls._example(rng, cls.dtypes[0], q, q[1:3], causal=True)
            for size, q in sizes.items()
        }

    @classmethod
    def _example(
        cls,
        rng: np.random.Generator,
        dtype: DType,
        shape: Sequence[int],
        keys: Sequence[int],
        *masks: Array,
        **attrs: Any,
    ) -> Example:
        q = random_array(rng, tuple(shape), dtype)
        k, v = (random_array(rng, (shape[0], *keys, shape[3]), dtype) for _ in range(2))
        forward = FlashAttention(**attrs, zero_hidden_rows=True, return_lse=True)
        out, lse = forward.reference(*[x.astype(np.float32) for x in (q, k, v)], *masks)
        saved = out.astype(dtype.numpy), lse.astype(np.float32)
        return Example([q, k, v, q.shape, *saved, *masks], attrs)


def _blocks(tensor: tk.View, batch: tk.Int, head: tk.Int, rows: int) -> tk.Tiles:
    return tensor[batch, :, head].tiles(rows, tensor.dims[3])


def _row_dots(a: tk.View, b: tk.View) -> tk.View:
    """The dot product of each pair of rows, as B,N,S."""
    batch, length, heads, depth = a.dims
    dots, rows = tk.scratch((batch, heads, length), tk.f32), max(4096 // round_up(depth, 16), 1)
    for n, h, i in tk.grid(batch, heads, ceil_div(length, rows)):
        first, second = (
            tk.cast(tk.copy(_blocks(x, n, h, rows)[i, 0], tk.UB(2)), tk.f32) for x in (a, b)
        )
        tk.copy(tk.reduce_sum(first * second, out=tk.UB(2)), dots[n, h].tiles(rows)[i][:, None])
    tk.barrier()
    return dots
