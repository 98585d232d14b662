"""Looking up rows of a table."""

import numpy as np

from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.tensor.indexing import Case, Gather
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel


@register_kernel("embedding")
class Embedding(Gather):
    """The row of `table` for each of `ids`."""

    def init(self, *, negative: bool = True) -> None:  # type: ignore[override]
        super().init(axis=0, negative=negative)

    def infer(self, table: Layout, ids: Layout) -> Layout:
        if table.ndim != 2:
            raise invalid_tensor(f"embedding needs a table of two axes, not {list(table.shape)}")
        return super().infer(table, ids)

    @classmethod
    def example(cls, rng: np.random.Generator, case: Case) -> Example:
        shape, picks, _ = case
        return Example([(*shape, 1)[:2], np.asarray(rng.integers(0, shape[0], picks), np.int32)])
