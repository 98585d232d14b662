"""The templates of operators that run on the cube unit."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import Array, DType, DTypeLike, as_dtype
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout
from opbase.ops.blas.defaults import complete, search_space
from opbase.ops.blas.epilogue import Activation, Epilogue
from opbase.ops.blas.policy import Policy, Problem
from opbase.ops.templates.vector import GELU_ERROR
from opbase.runtime.operators.operator import Operator, Tiling
from opbase.tile.checks.capacity import BufferOverflow

FLOATS = (tk.f16, tk.bf16, tk.f32)
_HF32_STEPS = 2**11


def ulps_of_long_sums(dtype: DType) -> float:
    """They round many times in float32, but only once to 16 bits."""
    return 2 if dtype.bits <= 16 else 16


def as_multiplied(values: Array, hf32: bool = False) -> Array:
    """An operand of a reference: integers as exact floats, and float32 rounded if to HF32."""
    if values.dtype.kind != "f":
        return values.astype(np.float64)
    if not hf32 or values.dtype != np.float64:
        return values
    fraction, exponent = np.frexp(values)
    steps = np.trunc(fraction * _HF32_STEPS + np.copysign(0.5, fraction))
    return np.asarray(np.ldexp(steps / _HF32_STEPS, exponent))


class CubeOperator(Operator):
    """A subclass gives `problem`, and gets the tiling keys of `Policy` with their defaults."""

    # Keys of `Policy` that its kernel does not have.
    fixed_keys: tuple[str, ...] = ()

    def ulps_in(self, dtype: DType) -> float:
        return ulps_of_long_sums(dtype)

    def absolute_error(self, *inputs: Array) -> float:
        return GELU_ERROR if self.attrs.get("activation") == "gelu" else 0.0

    def problem(self, *inputs: Any, **_: Any) -> Problem:
        """The sizes of the matmul, given a Layout for each input."""
        raise NotImplementedError

    @cached_property
    def tiling_defaults(self) -> dict[str, Any]:
        return {k: v for k, v in Policy._field_defaults.items() if k not in self.fixed_keys}

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        fixed = {key: Policy._field_defaults[key] for key in self.fixed_keys}
        policy = complete({**given, **fixed}, self.problem(*inputs), chip)
        return {**given, **{key: getattr(policy, key) for key in self.tiling_defaults}}

    def shrink_tiling(
        self, tiling: Tiling, given: Tiling, overflow: BufferOverflow
    ) -> Tiling | None:
        return super().shrink_tiling(tiling, given, overflow) if overflow.space == "UB" else None

    def tiling_space(self, chip: Chip, inputs: Sequence[Layout]) -> Mapping[str, Sequence[Any]]:
        space = search_space(self.problem(*inputs), chip)
        return {key: values for key, values in space.items() if key not in self.fixed_keys}

    def result_dtype(
        self,
        a: Layout,
        b: Layout,
        wanted: DTypeLike | None = None,
        activation: Activation | None = None,
    ) -> DType:
        self.check_same_dtype(a, b)
        if not a.dtype.is_float and a.dtype not in (tk.i8, tk.i4):
            raise invalid_tensor(
                f"{self.name} multiplies floats, int8 or int4, not {a.dtype}; add a cast to float32"
            )
        natural = a.dtype if a.dtype in FLOATS else tk.accumulator_dtype(a.dtype)
        dtype = natural if wanted is None else as_dtype(wanted)
        if dtype not in (*FLOATS, natural):
            raise invalid_tensor(f"{self.name} of {a.dtype} cannot give {dtype}; add a cast")
        if not dtype.is_float and activation and activation.name not in (None, "relu"):
            raise invalid_tensor(f"{self.name} cannot apply {activation.name} to {dtype} results")
        return dtype

    def check_bias(self, bias: Layout | None, shape: tuple[int, ...], dtype: DType) -> None:
        """A bias has the dtype of the inputs or of the accumulator, and any leading axes of 1."""
        if bias is None:
            return
        if bias.shape != (1,) * (bias.ndim - len(shape)) + shape:
            raise invalid_tensor(
                f"{self.name} needs a bias of shape {list(shape)}, not {list(bias.shape)}; "
                "use add for any other"
            )
        allowed = (dtype, tk.f32) if dtype in FLOATS else (tk.accumulator_dtype(dtype),)
        if bias.dtype not in allowed:
            raise invalid_tensor(
                f"{self.name} of {dtype} got a {bias.dtype} bias; add a cast of it to {allowed[0]}"
            )


class MatmulOperator(CubeOperator):
    """A matmul, to which a caller can add an epilogue."""

    def multiply(
        self, inputs: Sequence[tk.View], out: tk.View, policy: Policy, then: Epilogue | None = None
    ) -> None:
        """The kernel. `then` is further work on each tile; its operands broadcast to `out`."""
        raise NotImplementedError

    def compute(self, *operands: tk.View, **tiling: Any) -> None:
        self.multiply(operands[:-1], operands[-1], Policy(**tiling))
