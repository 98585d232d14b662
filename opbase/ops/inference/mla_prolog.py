"""What comes before latent attention: the projections, their norms, RoPE and the cache write."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType, Format
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import FRACTAL_ROWS, Layout, ceil_div, round_up
from opbase.ops.inference.kv_cache import check_cache, entries, random_slots, written
from opbase.ops.templates.compose import alongside
from opbase.ops.templates.transfers import load_padded
from opbase.ops.transformer.rope import rotate, rotated
from opbase.runtime.operators.examples import Example, random_array
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import register_kernel

_ROPE_TILE = 4096
_TILE_ROWS = 128


@register_kernel("mla_cache_write")
class MlaCacheWrite(Operator):
    """Writes `rms_norm(kv[:, :R], gamma)` and `rope(kv[:, R:])` to the caches, in place.

    The caches are pages,size,1,R and pages,size,1,D, with slots as in `kv_cache_write`. `cos` and
    `sin` are T,D. With `interleaved`, the pairs that rotate are neighbours in the input, as in
    DeepSeek's weights; the result always has them in its two halves.
    """

    in_place = True

    def init(self, *, eps: float = 1e-6, interleaved: bool = False) -> None:
        if not isinstance(eps, int | float) or eps < 0:
            raise OpbaseError(f"{self.name}: eps must be a number of 0 or more, not {eps!r}")
        self.eps, self.interleaved = eps, interleaved

    def infer(
        self,
        kv: Layout,
        gamma: Layout,
        cos: Layout,
        sin: Layout,
        slots: Layout,
        latent: Layout,
        rope: Layout,
    ) -> Sequence[Layout]:
        tokens, rank, depth = slots.size, gamma.size, rope.shape[-1] if rope.ndim else 0
        check_cache(self.name, latent, slots, (1, rank), kv.dtype)
        check_cache(self.name, rope, slots, (1, depth), kv.dtype)
        if not rank or not depth or depth % 2 or latent.shape[:2] != rope.shape[:2]:
            raise invalid_tensor(
                f"{self.name} needs caches with the same pages, the second of an even width, not "
                f"{list(latent.shape)} and {list(rope.shape)}"
            )
        angles = (tokens, depth)
        self.check_shapes(
            kv=(kv, (tokens, rank + depth)), gamma=(gamma, (rank,)),
            cos=(cos, angles), sin=(sin, angles),
        )  # fmt: skip
        return [Layout.dense(cache.shape, cache.dtype) for cache in (latent, rope)]

    def check_shapes(self, **wanted: tuple[Layout, tuple[int, ...]]) -> None:
        for name, (layout, shape) in wanted.items():
            if layout.shape != shape or not layout.dtype.is_float:
                raise invalid_tensor(
                    f"{self.name} needs floats of {list(shape)} for {name}, not "
                    f"{list(layout.shape)} {layout.dtype}"
                )

    def updates(self, inputs: int) -> Mapping[int, int]:
        return {0: 5, 1: 6}

    def compute(self, *operands: tk.View) -> None:
        kv, gamma, cos, sin, slots, *_, latent, rope = operands
        rank, weight = gamma.size, load_padded(gamma)
        for token in tk.grid(slots.size):
            for latent_row, rope_row in entries([latent, rope], slots, token):
                self.norm(kv[token, :rank], weight, latent_row[0])
                self.rotate_heads(kv[token, None, rank:], cos[token], sin[token], rope_row)

    def norm(self, row: tk.View, weight: tk.View, out: tk.View) -> None:
        """RMS norm of one token, from global memory to global memory."""
        x = load_padded(row)
        normed = x * tk.rsqrt(tk.reduce_sum(x * x) * (1 / row.size) + self.eps) * weight
        tk.copy(tk.cast(normed, out.dtype, out=tk.UB(2)), out)

    def rotate_heads(self, x: tk.View, cos: tk.View, sin: tk.View, out: tk.View) -> None:
        """RoPE of some heads of one token, from global memory to global memory."""
        heads, half = x.shape[0], x.dims[1] // 2
        if self.interleaved:
            pairs = load_padded(x).reshape(heads, half, 2)
            halves = tk.transpose(pairs, out=tk.alloc(tk.UB(), (heads, 2, half), tk.f32))
        else:
            halves = load_padded(x.reshape(heads, 2, half))
        result = rotate(halves, *[load_padded(table.reshape(2, half)) for table in (cos, sin)])
        tk.copy(tk.buffered(tk.cast(result, out.dtype), 2), out.reshape(heads, 2, half))

    def reference(self, kv: Array, gamma: Array, *others: Array) -> Sequence[Array]:
        cos, sin, slots, latent, rope = others
        compressed, key = kv[:, None, : len(gamma)], kv[:, None, len(gamma) :]
        return [
            written(latent, slots, self.norm_reference(compressed, gamma)),
            written(rope, slots, self.rope_reference(key, cos, sin)),
        ]

    def norm_reference(self, x: Array, gamma: Array) -> Array:
        return np.asarray(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + self.eps) * gamma)

    def rope_reference(self, x: Array, cos: Array, sin: Array) -> Array:
        halves = np.concatenate([x[..., ::2], x[..., 1::2]], -1) if self.interleaved else x
        return rotated(halves, cos, sin)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for tokens, rank, depth in ((1, 1, 2), (0, 8, 4), (131, 37, 10), (7, 512, 64)):
            inputs = [(tokens, rank + depth), *_cache_inputs(rng, tokens, rank, depth)]
            yield Example(inputs, {"interleaved": depth > 4})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        sizes = {"small": (16, 64, 16), "large": (4096, 512, 64), "ragged": (1013, 300, 42)}
        return {
            label: Example([(tokens, rank + depth), *_cache_inputs(rng, tokens, rank, depth)])
            for label, (tokens, rank, depth) in sizes.items()
        }


@register_kernel("mla_prolog")
class MlaProlog(MlaCacheWrite):
    """From hidden states (T,H) to the queries of `mla_attention`, and the caches updated in place.

    `rms_norm(x @ w_dq, gamma_q) @ w_uq` gives N heads of C + D. The first C of each go through
    that head's `w_uk` (N,C,R) to `q` (T,N,R), and the others through RoPE to `q_rope` (T,N,D).
    `x @ w_dkv` and the last six inputs go to `mla_cache_write`.
    """

    ulps = 8  # intermediates may round the other way

    def infer(  # type: ignore[override]
        self,
        x: Layout,
        w_dq: Layout,
        gamma_q: Layout,
        w_uq: Layout,
        w_uk: Layout,
        w_dkv: Layout,
        gamma_kv: Layout,
        cos: Layout,
        sin: Layout,
        slots: Layout,
        latent: Layout,
        rope: Layout,
    ) -> Sequence[Layout]:
        if x.ndim != 2 or w_uk.ndim != 3 or w_dkv.ndim != 2:
            raise invalid_tensor(
                f"{self.name} needs x of T,H, w_uk of N,C,R and w_dkv of H,R+D, not "
                f"{list(x.shape)}, {list(w_uk.shape)} and {list(w_dkv.shape)}"
            )
        self.check_same_dtype(x, w_dq, w_uq, w_uk, w_dkv)
        (tokens, hidden), (heads, plain, _) = x.shape, w_uk.shape
        kv = Layout.dense((tokens, w_dkv.shape[1]), x.dtype)
        caches = super().infer(kv, gamma_kv, cos, sin, slots, latent, rope)
        rank, depth = latent.shape[3], rope.shape[3]
        self.check_shapes(
            w_dq=(w_dq, (hidden, gamma_q.size)),
            w_uq=(w_uq, (gamma_q.size, heads * (plain + depth))),
            w_uk=(w_uk, (heads, plain, rank)),
            w_dkv=(w_dkv, (hidden, rank + depth)),
        )
        return [*[Layout.dense((tokens, heads, size), x.dtype) for size in (rank, depth)], *caches]

    def updates(self, inputs: int) -> Mapping[int, int]:
        return {2: 10, 3: 11}

    def compute(self, *operands: tk.View) -> None:
        x, w_dq, gamma_q, w_uq, w_uk, w_dkv, *cache_inputs, q, q_rope, latent, rope = operands
        if not q.size:
            return
        (tokens, heads, depth), plain = q_rope.dims, w_uk.dims[1]
        (compressed,), (kv,) = (_projected(x, weight) for weight in (w_dq, w_dkv))
        tk.barrier()
        super().compute(kv, *cache_inputs, latent, rope)
        normed, weight = tk.scratch(compressed.dims, x.dtype), load_padded(gamma_q)
        for token in tk.grid(tokens):
            self.norm(compressed[token], weight, normed[token])
        tk.barrier()
        (both,) = _projected(normed, w_uq)
        both = both.reshape(tokens, heads, plain + depth)
        tk.barrier()
        share = ceil_div(tokens * heads, tk.chip().vector_cores)
        height = max(min(_ROPE_TILE // round_up(depth, 32), share, heads), 1)
        for token, n in tk.grid(tokens, ceil_div(heads, height)):
            source, target = (
                view[token].tiles(height, depth)[n, 0] for view in (both[..., plain:], q_rope)
            )
            self.rotate_heads(source, cache_inputs[1][token], cache_inputs[2][token], target)
        alongside("matmul", [both[..., :plain].permute(1, 0, 2), w_uk], [q.permute(1, 0, 2)])

    def reference(self, x: Array, w_dq: Array, *others: Array) -> Sequence[Array]:
        gamma_q, w_uq, w_uk, w_dkv, gamma_kv, cos, sin, *paging = others
        heads, plain, _ = w_uk.shape
        both = self.norm_reference(x @ w_dq, gamma_q) @ w_uq
        both = both.reshape(len(x), heads, w_uq.shape[1] // heads)
        q = np.einsum("tnc,ncr->tnr", both[..., :plain], w_uk, optimize=True)
        caches = super().reference(x @ w_dkv, gamma_kv, cos, sin, *paging)
        return [q, self.rope_reference(both[..., plain:], cos, sin), *caches]

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield _example(rng, dtype, 0, 8, 8, 1, 8, 8, 4)
        yield _example(rng, dtype, 1, 64, 32, 4, 16, 16, 8)
        yield _example(rng, dtype, 131, 67, 29, 3, 19, 37, 10)._replace(attrs={"interleaved": True})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        sizes = {
            "small": (4, 256, 64, 4, 32, 64, 16),
            "large": (512, 4096, 1536, 32, 128, 512, 64),
            "ragged": (131, 1013, 211, 7, 80, 300, 42),
        }
        return {label: _example(rng, cls.dtypes[0], *size) for label, size in sizes.items()}


def _projected(x: tk.View, weight: tk.View) -> Sequence[tk.View]:
    """A weight may be a transposed view, which the tiling has to know."""
    is_transposed, tiling = weight.strides[0] == 1 < weight.strides[1], {}
    width = round_up(ceil_div(weight.dims[1], tk.chip().cores), FRACTAL_ROWS)
    # Narrow tiles of an NZ weight load as well as wide ones, so every core can take one.
    if weight.format is Format.NZ and x.dims[0] <= _TILE_ROWS and width < _TILE_ROWS:
        rows = round_up(x.dims[0], FRACTAL_ROWS)
        tiling = {"l0": (rows, width, _TILE_ROWS * 2 // x.dtype.itemsize)}
    operands = [x, weight.T if is_transposed else weight]
    return alongside("matmul", operands, (), tiling, transpose_b=is_transposed)


def _cache_inputs(
    rng: np.random.Generator, tokens: int, rank: int, depth: int
) -> list[Array | tuple[int, ...]]:
    pages, angles = tokens // 16 + 2, (tokens, depth)
    caches = [(pages, 16, 1, size) for size in (rank, depth)]
    return [(rank,), angles, angles, random_slots(rng, tokens, 16 * pages), *caches]


def _example(rng: np.random.Generator, dtype: DType, *sizes: int) -> Example:
    tokens, hidden, q_rank, heads, plain, rank, depth = sizes
    shapes = (
        (hidden, q_rank), (q_rank, heads * (plain + depth)), (heads, plain, rank),
        (hidden, rank + depth),
    )  # fmt: skip
    w_dq, *others = [
        (random_array(rng, shape, tk.f32) / shape[-2] ** 0.5).astype(dtype.numpy)
        for shape in shapes
    ]
    return Example(
        [(tokens, hidden), w_dq, (q_rank,), *others, *_cache_inputs(rng, tokens, rank, depth)]
    )
