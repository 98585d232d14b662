"""The template of operators on two tensors, or on a tensor and a number."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.elementwise import Elementwise
from opbase.ops.templates.vector import NUMBERS, is_fraction
from opbase.runtime.operators.examples import Example


class Binary(Elementwise):
    """With the attribute `scalar`, that number takes the place of the second input.

    With `scalar_first` as well, it takes that of the first.
    """

    arity = 2
    dtypes = NUMBERS
    instruction: ClassVar[Callable[..., tk.View]]
    function: ClassVar[Callable[..., Any]]

    # Whether one kernel serves all scalars with a fraction, as learning rates change at every step.
    is_arithmetic: ClassVar[bool] = False

    def init(self, *, scalar: float | None = None, scalar_first: bool = False) -> None:
        if scalar_first and scalar is None:
            raise OpbaseError(f"{self.name}: scalar_first needs the attribute scalar")
        self.scalar_first = scalar_first
        self.scalar = None if scalar is None else self.number("scalar", scalar)
        self.arity = 2 if scalar is None else 1
        with np.errstate(over="ignore"):
            self.fits_half = scalar is None or float(np.float16(scalar)) == scalar
        if self.is_arithmetic and is_fraction(self.scalar):
            self.launch_scalars = ("scalar",)  # type: ignore[misc]

    def infer(self, *inputs: Layout) -> Any:
        if len(inputs) != self.arity:
            raise invalid_tensor(
                f"{self.name} takes two inputs, or one and the attribute scalar; it got "
                f"{len(inputs)} and {'no' if self.scalar is None else 'a'} scalar"
            )
        dtype = inputs[0].dtype
        self.check_holds(tk.f32 if dtype.is_float else dtype, "scalar", self.scalar)
        return super().infer(*inputs)

    def output_dtype(self, *inputs: Layout) -> DType:
        """In arithmetic, a float32 tensor of rank 0 goes with any float, as a scalar does."""
        is_wide_number = inputs[1:] and (inputs[1].shape, inputs[1].dtype) == ((), tk.f32)
        is_mixed = self.is_arithmetic and is_wide_number and inputs[0].dtype.is_float
        return self.input_dtype(*inputs[: 1 if is_mixed else 2])

    def widen(self, tile: tk.View) -> tk.View:
        """A scalar keeps its precision: one that float16 would round is applied in float32."""
        if tile.dtype is tk.f16 and not self.fits_half:
            return tk.cast(tile, tk.f32)
        return super().widen(tile)

    def operands(self, a: Any, b: Any, scalar: Any) -> tuple[Any, Any]:
        return (a, b) if b is not None else (scalar, a) if self.scalar_first else (a, scalar)

    def apply(self, a: tk.View, b: tk.View | None = None) -> tk.View:
        a = a if b is None else tk.cast(a, b.dtype)
        return type(self).instruction(*self.operands(a, b, self.scalar))

    def reference(self, a: Array, b: Array | None = None) -> Any:
        scalar = np.array(self.scalar or 0).astype(a.dtype)
        return type(self).function(*self.operands(a, b, scalar))

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield from super().examples(rng, dtype)
        for scalar in (2, 0.3) if dtype.is_float else (1,):
            yield Example([(13, 101)], {"scalar": scalar})
            yield Example([(13, 101)], {"scalar": scalar, "scalar_first": True})


def as_tiles(*operands: Any) -> list[tk.View]:
    """A number among them becomes a tile of one element."""
    dtype = next(each.dtype for each in operands if isinstance(each, tk.View))
    return [x if isinstance(x, tk.View) else tk.full(tk.UB(), (1,), x, dtype) for x in operands]
