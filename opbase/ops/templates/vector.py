"""What all operators of the vector unit share: dtypes, checks of attributes, and a tiling rule."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import isfinite
from typing import Any, ClassVar

import numpy as np

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from hwmodel.spec.units import format_size
from opbase.core.dtypes import DType
from opbase.core.errors import OpbaseError, Status, invalid_tensor, unknown
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.runtime.arguments import describe, whole_number
from opbase.runtime.operators.operator import Operator, Tiling

FLOATS: tuple[DType, ...] = (tk.f16, tk.bf16, tk.f32)
NUMBERS: tuple[DType, ...] = (*FLOATS, tk.i32, tk.i8, tk.u8, tk.u32, tk.i64, tk.i16)
# What `opcheck` tries. An operator that names these takes the rarer dtypes too.
EVERY_DTYPE: tuple[DType, ...] = (*NUMBERS, tk.boolean)

# Smaller copies spend their time starting up.
_LEAST_TILE_BYTES = 4096
MOST_TILE = 16384
GELU_ERROR = 2e-7  # of the polynomial in `gelu`, with its roundings; epilogues inherit it
_HOPELESS_BYTES = 1 << 40


def working_dtype(dtype: DType) -> DType:
    """The narrowest dtype that holds these values and that the vector unit computes in."""
    is_narrow = dtype is tk.bf16 or (dtype.bits <= 8 and dtype is not tk.boolean)
    return summing_dtype(dtype) if is_narrow else dtype


def summing_dtype(dtype: DType) -> DType:
    return tk.f32 if dtype.is_float else dtype if dtype.bits > 16 else tk.i32


class VectorOperator(Operator):
    """Its tiling keys are `tile` (elements), `buffers` and `cores`."""

    copies_scattered_views = True
    # How many float32 tiles the kernel holds at once besides its operands. Only the first guess
    # at a tile size depends on it.
    temporaries: ClassVar[int] = 0

    @cached_property
    def tiling_defaults(self) -> dict[str, Any]:
        return {"tile": 8192, "buffers": 2, "cores": None}

    def choose_tiling(self, chip: Chip, inputs: Sequence[Layout], given: Tiling) -> Tiling:
        for key, value in given.items():
            if key in self.tiling_defaults and not (value is None is self.tiling_defaults[key]):
                whole_number(value, f"{self.name}: the tiling's {key}", least=1)
        # The allocator refuses what merely does not fit. This would take too long even to compile.
        needed = sum(layout.nbytes for layout in self.outputs_for(inputs))
        if needed > max(chip.ddr.size, _HOPELESS_BYTES):
            raise OpbaseError(
                f"{self.name}: a result of {format_size(needed)} does not fit the "
                f"{format_size(chip.ddr.size)} of {chip.name}",
                Status.OUT_OF_MEMORY,
            )
        tiling = {**self.tiling_defaults, **given}
        if "tile" not in given:
            tiling["tile"] = self.default_tile(chip, inputs, tiling)
        return tiling

    def default_tile(self, chip: Chip, inputs: Sequence[Layout], tiling: Tiling) -> int:
        """As large as UB allows, unless that leaves cores idle."""
        outputs = self.outputs_for(inputs)
        streamed = self.streamed(inputs, outputs)
        elements = max(layout.size for layout in outputs)
        per_core = round_up(ceil_div(elements, tiling["cores"] or chip.vector_cores), 256)
        least = min(layout.dtype.elements_in(_LEAST_TILE_BYTES) for layout in streamed)
        return min(max(per_core, least), self.fitting_tile(chip, streamed, tiling["buffers"]))

    def streamed(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Sequence[Layout]:
        """The operands that have a tile in UB at the same time."""
        return [*inputs, *outputs]

    def fitting_tile(self, chip: Chip, streamed: Sequence[Layout], buffers: int) -> int:
        is_widened = any(working_dtype(x.dtype) is not x.dtype for x in streamed)
        wide = max(self.temporaries, 2 * (is_widened and self.ulps > 0))
        each = buffers * sum(x.dtype.nbytes(1) for x in streamed) + 4 * wide
        return max(min(chip.buffers.ub // each // 256 * 256, MOST_TILE), 32)

    def tiling_space(self, chip: Chip, inputs: Sequence[Layout]) -> Mapping[str, Sequence[Any]]:
        return {"tile": [1024, 2048, 4096, 8192, 12288, 16256, 16384, 32768], "buffers": [1, 2, 3]}

    def input_dtype(self, *inputs: Layout) -> DType:
        """The one dtype of the inputs, which must be among `dtypes`."""
        self.check_same_dtype(*inputs)
        if inputs[0].dtype not in self.dtypes and self.dtypes is not EVERY_DTYPE:
            raise invalid_tensor(
                f"{self.name} takes {', '.join(map(str, self.dtypes))}, not {inputs[0].dtype}; "
                "add a cast"
            )
        return inputs[0].dtype

    def axes_of(self, axis: Any, rank: int) -> tuple[int, ...]:
        """An axis, several, or None for all, as rising positions from the start."""
        if axis is None:
            return tuple(range(rank))
        named = axis if isinstance(axis, Sequence) and not isinstance(axis, str) else [axis]
        axes = sorted(self.axis_of(each, rank) for each in named)
        if len(set(axes)) < len(axes):
            raise OpbaseError(f"{self.name}: {list(named)} names an axis twice")
        return tuple(axes)

    def axis_of(self, axis: Any, rank: int) -> int:
        if type(axis) is not int or not -rank <= axis < rank:
            choices = f"use {-rank} to {rank - 1}" if rank else "it has none"
            raise OpbaseError(
                f"{self.name}: {describe(axis)} is not an axis of a tensor of rank {rank}; "
                f"{choices}"
            )
        return axis % rank

    def number(
        self, key: str, value: Any, least: float | None = None, most: float | None = None
    ) -> float:
        if not isinstance(value, int | float) or (
            isinstance(value, int) and value.bit_length() > 128
        ):
            raise OpbaseError(f"{self.name}: {key} must be a number, not {describe(value)}")
        if (least is not None and not value >= least) or (most is not None and not value <= most):
            bounds = f"at least {least}" if most is None else f"from {least} to {most}"
            raise OpbaseError(f"{self.name}: {key} must be {bounds}, not {value}")
        return value

    def choice(self, key: str, value: Any, choices: Sequence[str]) -> str:
        if value not in choices:
            raise OpbaseError(f"{self.name}: {unknown(key, value, choices)}")
        return str(value)

    def check_holds(self, dtype: DType, key: str, value: float | None) -> None:
        """Refuses a number that the dtype would clip, wrap round or make infinite."""
        if isinstance(value, int | float) and not holds(dtype, value):
            raise invalid_tensor(
                f"{self.name}: {dtype} cannot hold the {key} {value}; cast to a dtype that can"
            )


def holds(dtype: DType, value: float) -> bool:
    """A float may be rounded, but has to stay finite."""
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return not isfinite(value) or isfinite(np.float64(value).astype(dtype.numpy))
    least, most = integer_range(dtype)
    return least <= value <= most and not value % 1


def integer_range(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype is tk.boolean else (int(dtype.iinfo.min), int(dtype.iinfo.max))


def is_fraction(value: float | None) -> bool:
    """Only floats can meet such a number, so it may reach a kernel as a float32."""
    return isinstance(value, float) and isfinite(value) and not value.is_integer()
