"""A mixture-of-experts layer: dispatch, two grouped products around SwiGLU, and combine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.experts.routing import check_choices, random_experts
from opbase.ops.templates.compose import inline
from opbase.runtime.arguments import check_counts
from opbase.runtime.operators.examples import Example, random_array
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import make_operator, register_kernel


@register_kernel("moe")
class Moe(Operator):
    """Each token's weighted sum of its experts' `swiglu(x @ w_gate_up[e]) @ w_down[e]`.

    `weights` and `experts` are as from `moe_route`. Weights in int8 are followed by their scales,
    [E, 2I] and [E, H], and activations are then quantised row by row. Time follows
    `tokens_per_expert`, by default an even load on as many experts as uniform routing reaches.
    """

    # An intermediate may round the other way.
    ulps = 8

    def init(self, *, tokens_per_expert: Sequence[int] | None = None) -> None:
        self.tokens_per_expert = tokens_per_expert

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
        if scales and (w_down.dtype is not tk.i8 or [scale.shape for scale in scales] != wanted):
            raise invalid_tensor(
                f"moe takes scales only with int8 weights, and in the shapes {wanted}"
            )
        return Layout.dense(x.shape, x.dtype)

    def compute(self, *operands: tk.View) -> None:
        x, weights, experts, w_gate_up, w_down, *scales, out = operands
        assumed = self._assumed_ends(experts.dims[0], experts.dims[1], w_down.dims[0])
        rows, ends, places = inline("moe_dispatch", [x, experts], num_experts=w_down.dims[0])

        def project(rows: tk.View, weight: tk.View, scale: Sequence[tk.View]) -> tk.View:
            if not scale:
                return inline("grouped_matmul", [rows, weight, ends], assumed_ends=assumed)[0]
            narrow, row_scale = inline("dynamic_quant", [rows])
            inputs = [narrow, weight, ends, *scale, row_scale]
            (result,) = inline(
                "quant_grouped_matmul", inputs, out_dtype=x.dtype, assumed_ends=assumed
            )
            return result

        (hidden,) = inline("swiglu", [project(rows, w_gate_up, scales[:1])])
        inline("moe_combine", [project(hidden, w_down, scales[1:]), weights, places], [out])

    def _assumed_ends(self, tokens: int, top_k: int, experts: int) -> list[int]:
        counts, rows = self.tokens_per_expert, tokens * top_k
        if counts is None:
            reached = max(round(experts * (1 - max(1 - top_k / experts, 0) ** tokens)), 1)
            # They are neighbours: at an even stride, they could all fall to the same few cores.
            return [min(e + 1, reached) * rows // reached for e in range(experts)]
        check_counts("tokens_per_expert", counts, experts, most=rows)
        if sum(counts) != rows:
            raise OpbaseError(f"tokens_per_expert must add up to {rows}, not {sum(counts)}")
        return list(accumulate(counts))

    def reference_for(self, inputs: Sequence[Layout]) -> Callable[..., Array]:
        """Intermediates round as they do in memory, or int8 would quantise other numbers."""
        return partial(self.reference, stored=inputs[0].dtype)

    def reference(
        self,
        x: Array,
        weights: Array,
        experts: Array,
        w_gate_up: Array,
        w_down: Array,
        *scales: Array,
        stored: DType = tk.f32,
    ) -> Array:
        def rounded(values: Array) -> Array:
            return values.astype(stored.numpy).astype(x.dtype)

        out = np.zeros_like(x)
        for expert in np.unique(experts):
            tokens, choices = np.nonzero(experts == expert)
            own = [scale[expert] for scale in scales]
            both = _projected(x[tokens], w_gate_up[expert], own[:1])
            gate, up = np.split(rounded(both), 2, axis=1)
            hidden = rounded(gate / (1 + np.exp(-gate)) * up)
            rows = rounded(_projected(hidden, w_down[expert], own[1:]))
            np.add.at(out, tokens, rows * weights[tokens, choices, None])
        return out

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for sizes in ((1, 1, 1, 1, 1), (0, 8, 8, 2, 4), (211, 67, 29, 2, 5), (2, 300, 130, 3, 13)):
            yield _example(rng, dtype, *sizes)

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        sizes = {
            "small": (16, 256, 128, 2, 8),
            "large": (2048, 1024, 768, 4, 32),
            "ragged": (701, 523, 211, 3, 13),
        }
        return {name: _example(rng, cls.dtypes[0], *size) for name, size in sizes.items()}


def _projected(rows: Array, weight: Array, scale: Sequence[Array]) -> Array:
    if not scale:
        return np.asarray(rows @ weight)
    narrow, row_scale = make_operator("dynamic_quant", {}).reference(rows)
    return np.asarray(
        np.rint(narrow).astype(rows.dtype) @ weight * scale[0] * row_scale.reshape(-1, 1)
    )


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
