"""A mixture-of-experts layer: dispatch, two grouped matmuls around SwiGLU, and combine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, ceil_div
from opbase.ops.blas.epilogue import lies_by_columns
from opbase.ops.experts.routing import check_choices, random_experts
from opbase.ops.nn.quantize import unrounded
from opbase.ops.templates.compose import inline
from opbase.ops.templates.groups import even_ends, experts_reached
from opbase.runtime.arguments import check_counts, whole_number
from opbase.runtime.operators.examples import Example, random_array
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import register_kernel

_ON_INT8_ROWS = ("quant_grouped_matmul", "w4a8_grouped_matmul")
_NO_SCALES = ("weight_scale", "row_scale", "quant_scale")


@register_kernel("moe")
class Moe(Operator):
    """Each token's weighted sum of its experts' `swiglu(x @ w_gate_up[e]) @ w_down[e]`.

    `weights` and `experts` are as from `moe_route`. Weights of 8 or 4 bits are followed by their
    scales, [E, 2I] and [E, H], or with groups of K as in `weight_quant_grouped_matmul`. With
    `quantize_activations`, integer weights meet int8 rows. A rank that holds only the experts from
    `first_expert` on, of `num_experts`, gives their part of the sum. Time follows
    `tokens_per_expert`, by default an even load on as many experts as uniform routing reaches.
    """

    # An intermediate may round the other way.
    ulps = 8

    def init(
        self,
        *,
        tokens_per_expert: Sequence[int] | None = None,
        num_experts: int | None = None,
        first_expert: int = 0,
        quantize_activations: bool = True,
    ) -> None:
        self.tokens_per_expert, self.quantize_activations = tokens_per_expert, quantize_activations
        self.num_experts = num_experts and whole_number(num_experts, "moe: num_experts")
        self.first_expert = whole_number(first_expert, "moe: first_expert")

    def infer(
        self,
        x: Layout,
        weights: Layout,
        experts: Layout,
        w_gate_up: Layout,
        w_down: Layout,
        *scales: Layout,
    ) -> Layout:
        fits = x.ndim == 2 and w_down.ndim == 3 and weights.shape == experts.shape
        count, inner, width = w_down.shape if fits else (0, 0, 0)
        if not count or x.shape[1] != width or w_gate_up.shape != (count, width, 2 * inner):
            shapes = ", ".join(
                str(list(each.shape)) for each in (x, weights, experts, w_gate_up, w_down)
            )
            raise invalid_tensor(
                f"moe needs [T, H], [T, K], [T, K], [E, H, 2I] and [E, I, H], not {shapes}"
            )
        if not x.dtype.is_float:
            raise invalid_tensor(f"moe needs float tokens, not {x.dtype}; add a cast")
        check_choices(self.name, experts, x.shape[0])
        self.check_same_dtype(*([] if scales else [x]), w_gate_up, w_down)
        wanted = [(count, 2 * inner), (count, width)]
        given = [(*scale.shape[:1], *scale.shape[-1:]) for scale in scales]
        if scales and (w_down.dtype.bits > 8 or given != wanted):
            raise invalid_tensor(
                f"moe takes scales only with int8 weights or narrower, and in the shapes {wanted}"
            )
        return Layout.dense(x.shape, x.dtype)

    def compute(self, *operands: tk.View) -> None:
        x, weights, experts, w_gate_up, w_down, *scales, out = operands
        local = w_down.dims[0]
        total = self.num_experts or local
        assumed = self._assumed_ends(experts.dims[0], experts.dims[1], local, total)
        name = self._matmul(w_down.dtype, [scale.ndim for scale in scales])
        takes_int8 = name in _ON_INT8_ROWS
        tokens, *row_scale = inline("dynamic_quant", [x]) if takes_int8 else [x]
        rows, ends, places, *row_scale = inline(
            "moe_dispatch", [tokens, experts, *row_scale], num_experts=total,
            first_expert=self.first_expert, local_experts=local, assumed_rows=assumed[-1],
        )  # fmt: skip
        attrs: dict[str, Any] = {"assumed_ends": assumed, "padded": local < total}
        attrs |= {"out_dtype": x.dtype} if takes_int8 else {}

        def project(rows: tk.View, weight: tk.View, *factors: tk.View) -> tk.View:
            is_transposed = lies_by_columns(weight)
            inputs = [rows, weight.T if is_transposed else weight, ends, *factors]
            return inline(name, inputs, transpose_b=is_transposed, **attrs)[0]

        both = project(rows, w_gate_up, *scales[:1], *row_scale)
        if takes_int8:
            hidden, *row_scale = inline(
                "dequant_swiglu_quant", [both, ends], assumed_ends=assumed, omit=_NO_SCALES
            )
        else:
            (hidden,) = inline("swiglu", [both])
        results = project(hidden, w_down, *scales[1:], *row_scale)
        inline("moe_combine", [results, weights, places], [out], assumed_rows=assumed[-1])

    def _matmul(self, weight: DType, scale_ranks: Sequence[int]) -> str:
        if not scale_ranks:
            return "grouped_matmul"
        if self.quantize_activations and weight is tk.i4:
            return "w4a8_grouped_matmul"
        if self.quantize_activations and weight is tk.i8:
            if max(scale_ranks) > 2:
                raise invalid_tensor(
                    "moe: int8 weights with a scale for each group of K need "
                    "quantize_activations=False"
                )
            return "quant_grouped_matmul"
        return "weight_quant_grouped_matmul"

    def _assumed_ends(self, tokens: int, top_k: int, local: int, total: int) -> list[int]:
        counts, copies = self.tokens_per_expert, tokens * top_k
        if counts is None:
            reached = ceil_div(experts_reached(copies, total, max(top_k, 1)) * local, total)
            return even_ends(ceil_div(copies * local, total), reached, local)
        check_counts("tokens_per_expert", counts, local, most=copies)
        if sum(counts) > copies or (sum(counts) < copies and local == total):
            raise OpbaseError(f"tokens_per_expert must add up to {copies}, not {sum(counts)}")
        return list(accumulate(counts))

    def reference_for(self, inputs: Sequence[Layout]) -> Callable[..., Array]:
        """Intermediates round as they do in memory, or int8 would quantise other numbers."""
        name = self._matmul(inputs[4].dtype, [scale.ndim for scale in inputs[5:]])
        return partial(self.reference, stored=inputs[0].dtype, takes_int8=name in _ON_INT8_ROWS)

    def reference(
        self,
        x: Array,
        weights: Array,
        experts: Array,
        w_gate_up: Array,
        w_down: Array,
        *scales: Array,
        stored: DType = tk.f32,
        takes_int8: bool = False,
    ) -> Array:
        def rounded(values: Array) -> Array:
            return values.astype(stored.numpy).astype(x.dtype)

        def projected(rows: Array, weight: Array, scale: Sequence[Array]) -> Array:
            wide = weight.astype(x.dtype)
            if scale:
                by_group = scale[0].reshape(-1, weight.shape[1])
                wide = wide * by_group.repeat(len(weight) // len(by_group), 0)
            if takes_int8:
                levels, row_scale = unrounded(rows)
                rows = np.rint(levels) * row_scale[:, None]
            return rounded(rows @ wide)

        out = np.zeros_like(x)
        for expert in range(len(w_down)):
            tokens, choices = np.nonzero(experts == self.first_expert + expert)
            if not tokens.size:
                continue
            own = [scale[expert] for scale in scales]
            gate, up = np.split(projected(x[tokens], w_gate_up[expert], own[:1]), 2, axis=1)
            hidden = gate / (1 + np.exp(-gate)) * up
            rows = projected(hidden if takes_int8 else rounded(hidden), w_down[expert], own[1:])
            np.add.at(out, tokens, rows * weights[tokens, choices, None])
        return out

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for sizes in ((1, 1, 1, 1, 1), (0, 8, 8, 2, 4), (211, 67, 29, 2, 5), (2, 300, 130, 3, 13)):
            yield _example(rng, dtype, *sizes)
        x, weights, _, *matrices = _example(rng, dtype, 37, 24, 16, 3, 4).inputs
        inputs = [x, weights, random_experts(rng, 37, 3, 12), *matrices]
        yield Example(inputs, {"num_experts": 12, "first_expert": 4})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        sizes = {
            "small": (16, 256, 128, 2, 8),
            "large": (2048, 1024, 768, 4, 32),
            "ragged": (701, 523, 211, 3, 13),
        }
        return {name: _example(rng, cls.dtypes[0], *size) for name, size in sizes.items()}


def _example(
    rng: np.random.Generator,
    dtype: DType,
    tokens: int,
    width: int,
    inner: int,
    top_k: int,
    experts: int,
) -> Example:
    shapes = (experts, width, 2 * inner), (experts, inner, width)
    matrices = [
        (random_array(rng, shape, tk.f32) / shape[1] ** 0.5).astype(dtype.numpy) for shape in shapes
    ]
    routing = rng.random((tokens, top_k), np.float32), random_experts(rng, tokens, top_k, experts)
    return Example([(tokens, width), *routing, *matrices])
