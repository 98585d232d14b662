"""Mixture of experts: choosing each token's experts, and moving tokens to them and back."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.ops.templates.compose import inline
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import register_kernel

_TILE = 4096


def random_experts(rng: np.random.Generator, tokens: int, top_k: int, experts: int) -> Array:
    return np.argsort(rng.random((tokens, experts)))[:, :top_k].astype(np.int32)


def check_choices(name: str, choices: Layout, tokens: int) -> None:
    if choices.ndim != 2 or choices.shape[0] != tokens or choices.dtype not in (tk.i32, tk.i64):
        raise invalid_tensor(
            f"{name} needs a row of int32 or int64 for each of {tokens} tokens, not "
            f"{list(choices.shape)} "
            f"{choices.dtype}"
        )


@register_kernel("moe_route")
class MoeRoute(Operator):
    """Each token's `top_k` softmax weights (float32) and experts, from logits of tokens × experts.

    With `normalize`, a token's weights add up to 1.
    """

    def init(self, *, top_k: int, normalize: bool = True) -> None:
        self.top_k, self.normalize = top_k, normalize

    def infer(self, logits: Layout) -> Sequence[Layout]:
        if logits.ndim != 2 or not logits.dtype.is_float:
            raise invalid_tensor(
                f"moe_route needs float logits of tokens × experts, not {list(logits.shape)} "
                f"{logits.dtype}"
            )
        if not isinstance(self.top_k, int) or not 0 < self.top_k <= logits.shape[1]:
            raise OpbaseError(
                f"top_k is from 1 to the {logits.shape[1]} experts, not {self.top_k!r}"
            )
        return [Layout.dense((logits.shape[0], self.top_k), dtype) for dtype in (tk.f32, tk.i32)]

    def compute(
        self, logits: tk.View, weights: tk.View, experts: tk.View, *, tile: int = _TILE
    ) -> None:
        tokens, count = logits.dims
        rows = max(min(tile // round_up(count, 16), ceil_div(tokens, tk.chip().vector_cores)), 1)
        for i in tk.grid(ceil_div(tokens, rows)):
            x = tk.cast(tk.copy(logits.tiles(rows, count)[i, 0], tk.UB(2)), tk.f32)
            chosen = tk.argsort(x, out=tk.UB(2))[:, : self.top_k]
            every = tk.exp(x - tk.reduce_max(x))
            picked = tk.take(every, chosen)
            total = tk.reduce_sum(picked if self.normalize else every)
            shares = tk.div(picked, total, out=tk.UB(2))
            tk.copy(shares, weights.tiles(rows, self.top_k)[i, 0])
            tk.copy(chosen, experts.tiles(rows, self.top_k)[i, 0])

    def reference(self, logits: Array) -> Sequence[Array]:
        # NaN counts as the largest, as in PyTorch.
        experts = np.lexsort((-logits, ~np.isnan(logits)))[:, : self.top_k]
        every = np.exp(logits - logits.max(-1, keepdims=True))
        picked = np.take_along_axis(every, experts, -1)
        return picked / (picked if self.normalize else every).sum(-1, keepdims=True), experts

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([(1, 1)], {"top_k": 1})
        yield Example([(0, 8)], {"top_k": 2})
        yield Example([(1013, 7)], {"top_k": 2})
        yield Example([(53, 257)], {"top_k": 9, "normalize": False})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        shapes = {"small": (16, 8), "large": (32768, 128), "ragged": (10007, 61)}
        return {size: Example([shape], {"top_k": 4}) for size, shape in shapes.items()}


@register_kernel("moe_dispatch")
class MoeDispatch(Operator):
    """Sorts a copy of each token for each of its experts by expert.

    Gives the sorted rows, where each expert's rows end, and where each token's copies went.
    """

    def init(self, *, num_experts: int) -> None:
        if not isinstance(num_experts, int) or num_experts < 1:
            raise OpbaseError(f"num_experts is a positive whole number, not {num_experts!r}")
        self.num_experts = num_experts

    def infer(self, x: Layout, experts: Layout) -> Sequence[Layout]:
        if x.ndim != 2:
            raise invalid_tensor(f"{self.name} needs tokens × features, not {list(x.shape)}")
        check_choices(self.name, experts, x.shape[0])
        rows = Layout.dense((experts.size, x.shape[1]), x.dtype)
        return rows, Layout.dense((self.num_experts,), tk.i32), Layout.dense(experts.shape, tk.i32)

    def compute(
        self,
        x: tk.View,
        experts: tk.View,
        rows: tk.View,
        ends: tk.View,
        places: tk.View,
        *,
        tile: int = 16384,
    ) -> None:
        inline("fill", [], [places], shape=places.dims, dtype=tk.i32, value=-1)
        _counting_sort(experts.reshape(-1), ends, places.reshape(-1))
        pieces = x.tiles(1, tile)
        for token, piece in tk.grid(*pieces.counts):
            row = tk.copy(pieces[token, piece][0], tk.UB(2))
            for choice in tk.loop(places.dims[1]):
                # An expert that does not exist leaves -1 here, which the index check refuses.
                tk.copy(row, rows[tk.load(places[token, choice])].tiles(tile)[piece])

    def reference(self, x: Array, experts: Array) -> Sequence[Array]:
        order = np.argsort(experts, axis=None, kind="stable")
        ends = np.searchsorted(np.sort(experts, axis=None), np.arange(self.num_experts), "right")
        return x[order // max(experts.shape[1], 1)], ends, np.argsort(order).reshape(experts.shape)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [
            _dispatch_example(rng, *case)
            for case in ((1, 1, 1, 1), (0, 8, 2, 4), (2111, 5, 2, 7), (3, 20011, 2, 61))
        ]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {size: _dispatch_example(rng, *case) for size, case in SIZES.items()}


SIZES = {"small": (16, 256, 2, 8), "large": (4096, 2048, 4, 64), "ragged": (1013, 1001, 3, 13)}


def _dispatch_example(
    rng: np.random.Generator, tokens: int, width: int, top_k: int, experts: int
) -> Example:
    return Example(
        [(tokens, width), random_experts(rng, tokens, top_k, experts)], {"num_experts": experts}
    )


def _counting_sort(experts: tk.View, ends: tk.View, places: tk.View) -> None:
    """Each grid point is one expert: it counts the copies before its own, then numbers its own."""
    chunks = experts.tiles(_TILE)

    def load(chunk: tk.Int) -> tk.View:
        return tk.cast(tk.copy(chunks[chunk], tk.UB(2)), tk.i32)

    for expert in tk.grid(ends.size):
        end = tk.full(tk.UB(), (1,), 0, tk.i32)
        for c in tk.loop(chunks.count):
            before = tk.cast(load(c) < expert, tk.i32)
            tk.add(end, tk.reduce_sum(before), out=end)
        for c in tk.loop(chunks.count):
            own = tk.cast(tk.equal(load(c), expert), tk.i32)
            # Counted from 1 and added to the -1 that `places` starts with; 0 for others' copies.
            numbers = tk.mul(tk.cumsum(own) + end, own, out=tk.UB(2))
            tk.copy(numbers, places.tiles(_TILE)[c], atomic=True)
            tk.add(end, tk.reduce_sum(own), out=end)
        tk.copy(end, ends.tiles(1)[expert])
    tk.barrier()


@register_kernel("moe_combine")
class MoeCombine(Operator):
    """Each token's weighted sum of its rows, from `moe_dispatch`'s places."""

    def infer(self, rows: Layout, weights: Layout, places: Layout) -> Layout:
        if (
            rows.ndim != 2
            or weights.ndim != 2
            or weights.shape != places.shape
            or not rows.dtype.is_float
        ):
            raise invalid_tensor(
                f"{self.name} needs a matrix of floats, and a weight for each place, not "
                f"{list(rows.shape)}, {list(weights.shape)} and {list(places.shape)}"
            )
        check_choices(self.name, places, weights.shape[0])
        return Layout.dense((places.shape[0], rows.shape[1]), rows.dtype)

    def compute(
        self, rows: tk.View, weights: tk.View, places: tk.View, out: tk.View, *, tile: int = 8192
    ) -> None:
        pieces = out.tiles(1, tile)
        for token, piece in tk.grid(*pieces.counts):
            target = pieces[token, piece][0]
            total = tk.full(tk.UB(), target.shape, 0.0, tk.f32)
            for choice in tk.loop(places.dims[1]):
                row = tk.copy(rows[tk.load(places[token, choice])].tiles(tile)[piece], tk.UB(2))
                weight = tk.copy(weights[token].tiles(1)[choice], tk.UB(2))
                tk.add(total, tk.cast(row, tk.f32) * tk.cast(weight, tk.f32), out=total)
            tk.copy(tk.buffered(tk.cast(total, out.dtype), 2), target)

    def reference(self, rows: Array, weights: Array, places: Array) -> Array:
        combined: Array = np.einsum("tk,tkh->th", weights, rows[places])
        return combined

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return [
            _combine_example(rng, *case)
            for case in ((1, 1, 1), (0, 8, 2), (211, 5, 3), (3, 20011, 2))
        ]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {size: _combine_example(rng, *case[:3]) for size, case in SIZES.items()}


def _combine_example(rng: np.random.Generator, tokens: int, width: int, top_k: int) -> Example:
    places = rng.permutation(tokens * top_k).astype(np.int32).reshape(tokens, top_k)
    return Example([(tokens * top_k, width), rng.random((tokens, top_k), np.float32), places])
