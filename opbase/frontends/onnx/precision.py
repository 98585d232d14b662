"""Which dtype each of a file's tensors has on the chip."""

from typing import Any

import numpy as np

from opbase.core.dtypes import Array, DType, as_dtype
from opbase.core.errors import OpbaseError

# The vector unit computes in none of these.
_STAND_INS = {
    "float64": DType.FLOAT32,
    **dict.fromkeys(("int64", "uint64", "uint32", "int16", "uint16"), DType.INT32),
}
# A mask's "minus infinity" keeps this much room below it, for scores and for other masks.
_MASK_HEADROOM = 4


def device_dtype(dtype: np.dtype[Any], floats: DType | None) -> DType:
    """`floats`, if given, replaces every floating-point type."""
    chosen = _STAND_INS[dtype.name] if dtype.name in _STAND_INS else _supported(dtype)
    return floats if floats is not None and chosen.is_float else chosen


def _supported(dtype: np.dtype[Any]) -> DType:
    try:
        return as_dtype(dtype)
    except OpbaseError:
        raise OpbaseError(f"the chip has no {dtype.name} tensors") from None


def narrowed(values: Array, dtype: DType, headroom: int = _MASK_HEADROOM) -> Array:
    """The values in `dtype`. Finite ones stay finite, and a lone epsilon stays above zero."""
    if values.dtype.itemsize <= dtype.itemsize or dtype is DType.BOOL:
        return values.astype(dtype.numpy, copy=False)
    if not dtype.is_float:
        limits = np.iinfo(dtype.numpy)
        return np.clip(values, limits.min, limits.max).astype(dtype.numpy)
    info = dtype.finfo
    largest, least = float(info.max), float(info.smallest_subnormal)
    if not -largest <= values.min(initial=0) <= values.max(initial=0) <= largest:
        bounded = np.where(values < -largest, -largest / headroom, values.clip(max=largest))
        values = np.where(np.isfinite(values), bounded, values)
    if values.size == 1 and 0 < abs(values.item()) < least:
        values = np.sign(values) * least
    return np.asarray(values).astype(dtype.numpy)
