"""Element types and tensor formats."""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import IntEnum, StrEnum
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from opbase.core.errors import OpbaseError, invalid_tensor, unknown

Array = np.ndarray[Any, np.dtype[Any]]


class DType(IntEnum):
    FLOAT16 = 0
    FLOAT32 = 1
    BFLOAT16 = 2
    INT8 = 3
    INT32 = 4
    UINT8 = 5
    UINT32 = 6
    INT64 = 7
    BOOL = 8
    INT16 = 9
    UINT16 = 10
    INT4 = 11
    FLOAT8_E4M3FN = 12
    FLOAT8_E5M2 = 13
    FLOAT4_E2M1FN = 14
    FLOAT8_E8M0FNU = 15  # a power of two: the scale of a block in the MX formats

    @cached_property
    def label(self) -> str:
        return self.name.lower()

    @cached_property
    def bits(self) -> int:
        width = re.search(r"\d+", self.label)
        return int(width[0]) if width else 8

    @cached_property
    def is_packed(self) -> bool:
        """Whether the chip holds two elements in a byte. NumPy gives each its own."""
        return self.bits < 8

    @cached_property
    def itemsize(self) -> int:
        if self.is_packed:
            raise invalid_tensor(f"this needs whole bytes, and {self} is half of one; add a cast")
        return self.bits // 8

    def nbytes(self, elements: int) -> int:
        return -(-elements * self.bits // 8)

    def elements_in(self, nbytes: int) -> int:
        return nbytes * 8 // self.bits

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(getattr(self._library, self.label))
        return dtype

    @cached_property
    def finfo(self) -> Any:
        """The limits of a float type, as `numpy.finfo` gives them."""
        return self._library.finfo(self.numpy)

    @cached_property
    def iinfo(self) -> Any:
        """The limits of an integer type, as `numpy.iinfo` gives them."""
        return self._library.iinfo(self.numpy)

    @property
    def _library(self) -> ModuleType:
        """ml_dtypes loads only if it is needed, since timing alone does without it."""
        return np if hasattr(np, self.label) else import_module("ml_dtypes")

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.label

    def __str__(self) -> str:
        return self.label

    def __format__(self, format_spec: str) -> str:
        return format(self.label, format_spec)


DTypeLike = DType | str | int | np.dtype[Any] | type
_DTYPES = {dtype.label: dtype for dtype in DType} | {
    "fp16": DType.FLOAT16,
    "half": DType.FLOAT16,
    "fp32": DType.FLOAT32,
    "float": DType.FLOAT32,
    "bf16": DType.BFLOAT16,
    "f16": DType.FLOAT16,
    "f32": DType.FLOAT32,
    "fp8": DType.FLOAT8_E4M3FN,
    "fp8_e4m3": DType.FLOAT8_E4M3FN,
    "fp8_e5m2": DType.FLOAT8_E5M2,
    "fp4": DType.FLOAT4_E2M1FN,
    "float4_e2m1": DType.FLOAT4_E2M1FN,
    "e8m0": DType.FLOAT8_E8M0FNU,
    "float8_e8m0": DType.FLOAT8_E8M0FNU,
}


def as_dtype(value: DTypeLike) -> DType:
    if isinstance(value, DType):
        return value
    if isinstance(value, int) and 0 <= value < len(DType):
        return DType(value)
    name = np.dtype(value).name if isinstance(value, np.dtype | type) else str(value)
    spelled = name.lower().removeprefix("torch.").removeprefix("dt_")
    if spelled not in _DTYPES:
        raise OpbaseError(unknown("dtype", name, (dtype.label for dtype in DType)))
    return _DTYPES[spelled]


class Format(StrEnum):
    ND = "ND"
    NZ = "NZ"
    NCHW = "NCHW"
    NHWC = "NHWC"
    NC1HWC0 = "NC1HWC0"
    FRACTAL_Z = "FRACTAL_Z"

    @cached_property
    def is_blocked(self) -> bool:
        """Stored in the cube's padded 32-byte blocks, while the tensor keeps its logical shape."""
        return self in (Format.NZ, Format.NC1HWC0, Format.FRACTAL_Z)

    @cached_property
    def channel_axis(self) -> int | None:
        """Of the formats of images and filters, which have four axes."""
        return None if self in (Format.ND, Format.NZ) else 3 if self is Format.NHWC else 1

    def permuted(self, axes: Sequence[int]) -> Format:
        """The format once the axes are in this order. It follows the channels."""
        if self.channel_axis is None or axes[0] != 0:
            return Format.ND
        return {1: Format.NCHW, 3: Format.NHWC}.get(axes.index(self.channel_axis), Format.ND)

    def check_shape(self, shape: Sequence[int]) -> None:
        if self is Format.NZ and len(shape) < 2:
            raise invalid_tensor(f"NZ needs two or more axes, not shape {list(shape)}")
        if self.channel_axis is not None and len(shape) != 4:
            raise invalid_tensor(f"{self} needs four axes, not shape {list(shape)}")


def as_format(value: Format | str) -> Format:
    name = str(value).upper().replace("FRACTAL_NZ", "NZ")
    if name not in Format.__members__:
        raise OpbaseError(unknown("format", value, Format.__members__))
    return Format(name)
