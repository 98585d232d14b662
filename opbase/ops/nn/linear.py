"""The fully connected layer."""

from collections.abc import Iterable, Mapping

import numpy as np

from opbase.core.dtypes import DType, DTypeLike
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.blas.matmul import Matmul
from opbase.ops.blas.template import FLOATS
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel


@register_kernel("linear")
class Linear(Matmul):
    """`activation(x @ weight.T + bias)`, with `weight` stored N×K as in PyTorch."""

    dtypes = FLOATS

    def init(  # type: ignore[override]
        self,
        *,
        activation: str | None = None,
        out_dtype: DTypeLike | None = None,
        hf32: bool = False,
    ) -> None:
        super().init(transpose_b=True, activation=activation, out_dtype=out_dtype, hf32=hf32)

    def infer(self, x: Layout, weight: Layout, bias: Layout | None = None) -> Layout:
        if weight.ndim != 2:
            raise invalid_tensor(f"linear needs a weight of shape [N, K], not {list(weight.shape)}")
        return super().infer(x, weight, bias)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield Example([(1, 1), (1, 1)])
        yield Example([(0, 7), (5, 7), (5,)])
        yield Example([(523,), (67, 523), (67,)])
        yield Example([(3, 43, 131), (263, 131), (263,)], {"activation": "silu"})

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": Example([(8, 256), (256, 256), (256,)]),
            "large": Example([(4, 512, 2048), (2048, 2048), (2048,)]),
            "ragged": Example([(1009, 2003), (1511, 2003), (1511,)]),
        }
