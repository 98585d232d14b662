"""Element types and tensor formats."""

from __future__ import annotations

from enum import IntEnum, StrEnum
from functools import cached_property
from typing import Any

import numpy as np

from opbase.core.errors import OpbaseError, unknown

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

    @cached_property
    def label(self) -> str:
        return self.name.lower()

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is not DType.BFLOAT16:
            return np.dtype(self.label)
        import ml_dtypes  # which takes longer to load than a whole small run

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16

    @cached_property
    def finfo(self) -> Any:
        """The limits of a float type, as `numpy.finfo` gives them."""
        if self is not DType.BFLOAT16:
            return np.finfo(self.numpy)
        import ml_dtypes

        return ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]

    @cached_property
    def itemsize(self) -> int:
        return 2 if self is DType.BFLOAT16 else self.numpy.itemsize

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


def as_format(value: Format | str) -> Format:
    name = str(value).upper().removeprefix("FRACTAL_")
    if name not in Format.__members__:
        raise OpbaseError(unknown("format", value, Format.__members__))
    return Format(name)
