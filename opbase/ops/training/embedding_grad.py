"""The gradient of an embedding table."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.templates.compose import inline
from opbase.ops.templates.vector import FLOATS
from opbase.ops.tensor.indexing import check_indices
from opbase.ops.tensor.movement import Movement
from opbase.ops.tensor.scattering import scatter_slices, scatter_tile
from opbase.runtime.arguments import whole_number
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.operator import Tiling
from opbase.runtime.operators.registry import register_kernel


@register_kernel("embedding_grad")
class EmbeddingGrad(Movement):
    """The gradient of `embedding` for a table of `rows`, added up in float32.

    The row `padding_id` gets none.
    """

    dtypes, ulps, temporaries = FLOATS, 8, 2

    def init(self, *, rows: int, padding_id: int | None = None) -> None:
        self.rows = whole_number(rows, f"{self.name}: rows")
        self.padding_id = padding_id and whole_number(padding_id, f"{self.name}: padding_id")

    def infer(self, grad_out: Layout, ids: Layout) -> Layout:
        if (
            ids.dtype not in (tk.i32, tk.i64)
            or grad_out.shape[:-1] != ids.shape
            or not grad_out.ndim
        ):
            raise invalid_tensor(
                f"{self.name} needs an int32 or int64 id for each row of {list(grad_out.shape)}, "
                f"not {list(ids.shape)} {ids.dtype}"
            )
        return Layout.dense((self.rows, grad_out.shape[-1]), self.input_dtype(grad_out))

    def default_tile(self, chip: Chip, inputs: Any, tiling: Tiling) -> int:
        return scatter_tile(self, chip, inputs[0], tiling)

    def check_values(self, *inputs: Array) -> None:
        check_indices(inputs[1], self.rows)

    def compute(self, grad_out: tk.View, ids: tk.View, out: tk.View, **tiling: Any) -> None:
        given = [out] * (out.dtype is tk.f32)
        (total,) = inline("fill", [], given, shape=out.dims, dtype=tk.f32)
        if ids.size:
            grads = grad_out.reshape(1, ids.size, out.dims[1])
            scatter_slices(total[None], ids.reshape(-1), grads, tiling, True, self.padding_id)
        if not given:
            inline("cast", [total], [out], dtype=out.dtype)

    def reference(self, grad_out: Array, ids: Array) -> Array:
        total = np.zeros((self.rows, grad_out.shape[-1]), grad_out.dtype)
        np.add.at(total, ids, grad_out)
        if self.padding_id is not None:
            total[self.padding_id : self.padding_id + 1] = 0
        return total

    @classmethod
    def _example(cls, rng: np.random.Generator, rows: int, ids: Shape, width: int) -> Example:
        attrs = {"rows": rows, "padding_id": 1}
        return Example([(*ids, width), np.asarray(rng.integers(0, rows, ids))], attrs)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        cases = [(37, (5, 41), 131), (1, (), 1), (5, (0,), 3), (3, (4,), 20011), (7, (1009,), 1)]
        return [cls._example(rng, *case) for case in cases]

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        return {
            "small": cls._example(rng, 1000, (16,), 64),
            "large": cls._example(rng, 8192, (4096,), 1024),
            "ragged": cls._example(rng, 5003, (7, 211), 769),
        }
