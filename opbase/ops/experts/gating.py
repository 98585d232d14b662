"""Choosing each token's experts, and their weights."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor, unknown
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.ops.nn.activations import sigmoid
from opbase.ops.templates.transfers import load_float32
from opbase.runtime.arguments import whole_number
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Operator, Tiling
from opbase.runtime.operators.registry import register_kernel

_CHOICES = {"scoring": ("softmax", "sigmoid"), "group_score": ("max", "top2")}
# Keeps the weights finite where every chosen sigmoid underflows.
_TINY = 1e-20
_FEW_EXPERTS = 8


@register_kernel("moe_route")
class MoeRoute(Operator):
    """Each token's `top_k` weights (float32) and experts, from logits of tokens × experts.

    Scores are the `softmax` or the `sigmoid` of the logits. `bias` is added to them for the choice
    alone. With `groups`, experts come from the `top_groups` groups that have the highest score
    (`max`) or sum of two scores (`top2`). With `normalize`, a token's weights add up to 1 before
    they are multiplied by `scale`. `return_rows` adds `choice * tokens + token` for each, which
    Huawei's routing takes.
    """

    fetches_tiling = True

    def init(
        self,
        *,
        top_k: int,
        normalize: bool = True,
        scoring: str = "softmax",
        groups: int = 1,
        top_groups: int | None = None,
        group_score: str = "max",
        scale: float = 1.0,
        return_rows: bool = False,
    ) -> None:
        for key, value in (("scoring", scoring), ("group_score", group_score)):
            if value not in _CHOICES[key]:
                raise OpbaseError(f"{self.name}: {unknown(key, value, _CHOICES[key])}")
        if not isinstance(scale, int | float):
            raise OpbaseError(f"{self.name}: scale must be a number, not {scale!r}")
        self.top_k, self.normalize, self.scoring, self.scale = top_k, normalize, scoring, scale
        self.groups = whole_number(groups, f"{self.name}: groups", 1)
        kept = groups if top_groups is None else top_groups
        self.top_groups = whole_number(kept, f"{self.name}: top_groups", 1)
        self.return_rows = return_rows
        self.group_terms = 1 + (group_score == "top2")

    def infer(self, logits: Layout, bias: Layout | None = None) -> Sequence[Layout]:
        if logits.ndim != 2 or not logits.dtype.is_float:
            raise invalid_tensor(
                f"moe_route needs float logits of tokens × experts, not {list(logits.shape)} "
                f"{logits.dtype}"
            )
        tokens, experts = logits.shape
        if bias is not None and (bias.shape != (experts,) or not bias.dtype.is_float):
            raise invalid_tensor(
                f"moe_route needs a float bias of [{experts}], not {list(bias.shape)} {bias.dtype}"
            )
        if experts % self.groups or self.top_groups > self.groups:
            raise OpbaseError(
                f"moe_route cannot keep {self.top_groups} of {self.groups} equal groups of "
                f"{experts} experts"
            )
        eligible = experts // self.groups * self.top_groups
        if not isinstance(self.top_k, int) or not 0 < self.top_k <= eligible:
            raise OpbaseError(f"top_k is from 1 to the {eligible} experts, not {self.top_k!r}")
        dtypes = [tk.f32, *[tk.i32] * (1 + self.return_rows)]
        return [Layout.dense((tokens, self.top_k), dtype) for dtype in dtypes]

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        """Huawei's kernels sort many tokens at once only for a few experts of plain scores."""
        is_plain = self.top_k <= _FEW_EXPERTS and len(inputs) == self.groups == 1
        share = max(ceil_div(inputs[0].shape[0], chip.vector_cores), 1)
        return {"rows": share if is_plain else 1, **given}

    def compute(self, *operands: tk.View, tile: int = 4096, rows: int = 1) -> None:
        logits, *bias, weights, experts = operands[: -1 if self.return_rows else None]
        tokens, count = logits.dims
        rows = max(min(tile // round_up(count, 32), rows), 1)
        for i in tk.grid(ceil_div(tokens, rows)):
            x = load_float32(logits.tiles(rows, count)[i, 0])
            scores = sigmoid(x) if self.scoring == "sigmoid" else _softmax(x)
            # Logits order the experts as their scores do, and do not round to ties.
            keys = scores if bias or self.top_groups < self.groups else x
            if bias:
                keys = keys + load_float32(bias[0])
            if self.top_groups < self.groups:
                keys = self._in_best_groups(keys)
            chosen = tk.argsort(keys, out=tk.UB(2))[:, : self.top_k]
            picked = tk.take(scores, chosen)
            if self.normalize:
                picked = picked / (tk.reduce_sum(picked) + _TINY)
            picked = tk.mul(picked, self.scale, out=tk.UB(2))
            tk.copy(picked, weights.tiles(rows, self.top_k)[i, 0])
            tk.copy(chosen, experts.tiles(rows, self.top_k)[i, 0])
            if self.return_rows:
                own = tk.arange(x.shape[0], tk.i32, i * rows)[:, None]
                numbers = tk.add(own, tk.arange(self.top_k, tk.i32) * tokens, out=tk.UB(2))
                tk.copy(numbers, operands[-1].tiles(rows, self.top_k)[i, 0])

    def _in_best_groups(self, keys: tk.View) -> tk.View:
        """The keys, with -inf for the experts of the other groups."""
        rows, count = keys.shape
        grouped = keys.reshape(rows, self.groups, keys.dims[1] // self.groups)
        best = tk.take(grouped, tk.argsort(grouped)[..., : self.group_terms])
        order = tk.argsort(tk.reduce_sum(best).reshape(rows, self.groups))
        rank = tk.argsort(-tk.cast(order, tk.f32))  # the inverse of that permutation
        is_kept = tk.cast(rank, tk.f32).reshape(rows, self.groups, 1) < self.top_groups
        return tk.where(is_kept, grouped, -np.inf).reshape(rows, count)

    def reference(self, logits: Array, bias: Array | None = None) -> Sequence[Array]:
        every = np.exp(logits - logits.max(-1, keepdims=True))
        scores = every / every.sum(-1, keepdims=True)
        if self.scoring == "sigmoid":
            scores = 1 / (1 + np.exp(-logits))
        keys = logits if bias is None and self.top_groups == self.groups else scores
        keys = keys if bias is None else keys + bias
        grouped = keys.reshape(len(keys), self.groups, keys.shape[1] // self.groups).copy()
        merits = np.sort(grouped)[..., -self.group_terms :].sum(-1)
        np.put_along_axis(grouped, _falling(merits)[:, self.top_groups :, None], -np.inf, 1)
        experts = _falling(grouped.reshape(keys.shape))[:, : self.top_k]
        picked = np.take_along_axis(scores, experts, -1)
        total = picked.sum(-1, keepdims=True) + _TINY if self.normalize else 1
        numbers = np.arange(experts.size).reshape(self.top_k, -1).T
        return picked / total * self.scale, experts, *[numbers] * self.return_rows

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([(1, 1)], {"top_k": 1})
        yield Example([(0, 8)], {"top_k": 2})
        yield Example([(1013, 7)], {"top_k": 2, "return_rows": True})
        yield Example([(53, 257)], {"top_k": 9, "normalize": False})
        yield Example([(53, 12)], {"top_k": 3, "groups": 4, "top_groups": 2})
        grouped = {"groups": 8, "top_groups": 4, "group_score": "top2", "scale": 2.5}
        bias = rng.uniform(-0.1, 0.1, 256).astype(np.float32)
        yield Example([(67, 256), bias], {"top_k": 8, "scoring": "sigmoid", **grouped})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        shapes = {"small": (16, 8), "large": (32768, 128), "ragged": (10007, 61)}
        return {size: Example([shape], {"top_k": 4}) for size, shape in shapes.items()}


def _softmax(x: tk.View) -> tk.View:
    every = tk.exp(x - tk.reduce_max(x))
    return every / tk.reduce_sum(every)


def _falling(keys: Array) -> Array:
    """NaN counts as the largest, as in PyTorch."""
    return np.lexsort((-keys, ~np.isnan(keys)))
