"""The template of elementwise operators: a new one gives `apply` and `reference`."""

from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter
from string import ascii_lowercase
from typing import Any, ClassVar

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.templates.boxes import map_tiles
from opbase.ops.templates.vector import VectorOperator, working_dtype
from opbase.runtime.operators.examples import (
    BENCHMARK_SHAPES,
    RAGGED_SHAPES,
    Example,
    extreme_array,
)

_BROADCASTS: list[tuple[Shape, Shape]] = [
    ((67, 1), (1, 131)),
    ((3, 1009, 5), (1009, 1)),
    ((2, 40009), (40009,)),
    ((), (7, 3)),
]
# In bytes. Measured, a broadcast over ragged rows of 148 bytes takes the time of a copy for each.
_PACKED_UNDER = 128


def broadcast_shape(name: str, inputs: Sequence[Layout]) -> Shape:
    try:
        return np.broadcast_shapes(*[layout.shape for layout in inputs])
    except ValueError:
        shapes = " and ".join(str(list(layout.shape)) for layout in inputs)
        raise invalid_tensor(
            f"{name} cannot broadcast {shapes}; sizes must be equal or 1"
        ) from None


class Broadcasting(VectorOperator):
    """An operator with `arity` inputs, which broadcast as in NumPy."""

    arity: int = 1
    input_names: ClassVar[Sequence[str]] = ()

    @classmethod
    def input_parameters(cls) -> list[Parameter]:
        names = cls.input_names or ("x" if cls.arity == 1 else ascii_lowercase[: cls.arity])
        named = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]
        own = super().input_parameters()
        return named if own and own[0].kind is Parameter.VAR_POSITIONAL else own

    def input_shape(self, inputs: Sequence[Layout]) -> Shape:
        if len(inputs) != self.arity:
            raise invalid_tensor(
                f"{self.name} takes {self.arity} input{'s' * (self.arity != 1)}, not {len(inputs)}"
            )
        return broadcast_shape(self.name, inputs)


class Elementwise(Broadcasting):
    """For several outputs, `infer` and `apply` return several."""

    in_place = takes_blocked_images = True

    def apply(self, *tiles: Any, **_: Any) -> Any:
        """The result for one tile of each input, in any dtype."""
        raise NotImplementedError

    def output_dtype(self, *inputs: Layout) -> DType:
        return self.input_dtype(*inputs)

    def widen(self, tile: tk.View) -> tk.View:
        """A formula with `temporaries` runs in float32, so that it rounds only once."""
        is_formula = self.temporaries and tile.dtype.is_float
        return tk.cast(tile, tk.f32 if is_formula else working_dtype(tile.dtype))

    def infer(self, *inputs: Layout) -> Any:
        return Layout.dense(self.input_shape(inputs), self.output_dtype(*inputs))

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        inputs, outputs = operands[: self.arity], operands[self.arity :]
        map_tiles(
            lambda *tiles: self.apply(*map(self.widen, tiles)),
            inputs,
            outputs,
            packed_under=_PACKED_UNDER,
            is_heavy=self.temporaries > 0,
            **tiling,
        )

    def reduction_length(self, *inputs: Array) -> int:
        return 1

    @classmethod
    def example(cls, rng: np.random.Generator, *inputs: Array | Shape) -> Example:
        """A case with these inputs, and any attributes that the operator needs."""
        return Example(inputs)

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield cls.example(rng, *[extreme_array(rng, (23, 37), dtype) for _ in range(cls.arity)])
        for shape in RAGGED_SHAPES:
            yield cls.example(rng, *[shape] * cls.arity)
        for pair in _BROADCASTS if cls.arity > 1 else ():
            yield cls.example(rng, *[pair[n % 2] for n in range(cls.arity)])

    @classmethod
    def benchmarks(cls, rng: np.random.Generator) -> Mapping[str, Example]:
        shapes = BENCHMARK_SHAPES.items()
        return {label: cls.example(rng, *[shape] * cls.arity) for label, shape in shapes}
