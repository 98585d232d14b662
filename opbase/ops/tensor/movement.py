"""The template of operators that only move elements."""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from opbase.core.dtypes import DType
from opbase.core.layout import Layout
from opbase.ops.templates.vector import EVERY_DTYPE, VectorOperator
from opbase.runtime.operators.examples import BENCHMARK_SHAPES, Example


class Movement(VectorOperator):
    """`cases` are its examples, and `sized` are its three benchmarks, from the smallest."""

    dtypes, ulps = EVERY_DTYPE, 0
    cases: ClassVar[Sequence[Example]] = ()
    sized: ClassVar[Sequence[Example]] = ()

    def streamed(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Sequence[Layout]:
        return [outputs[0]] * 2

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        return cls.cases

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return dict(zip(BENCHMARK_SHAPES, cls.sized, strict=True))
