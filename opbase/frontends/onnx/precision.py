"""Which dtype each of a file's tensors has on the chip."""

from typing import Any

import numpy as np

from opbase.core.dtypes import Array, DType, as_dtype
from opbase.core.errors import OpbaseError
from opbase.ops.tensor.convert import check_range
from opbase.runtime.device import current_device

# For the dtypes that a chip may lack, or computes nothing in.
_STAND_INS = {
    "float64": DType.FLOAT32,
    "bfloat16": DType.FLOAT32,
    "uint64": DType.INT64,
    "int16": DType.INT32,
    "uint16": DType.INT32,
}
# Exporters write a mask's "minus infinity" as this or less.
MASKED = -1e9
# In half precision it keeps this much room below it, for scores and for other masks.
_MASK_HEADROOM = 4


def device_dtype(dtype: np.dtype[Any], floats: DType | None) -> DType:
    """`floats`, if given, replaces every floating-point type."""
    vector = current_device().chip.vector
    is_known = dtype.name in (*vector.dtypes, *vector.cast_dtypes) and dtype.name != "uint16"
    if not is_known and dtype.name not in _STAND_INS:
        raise OpbaseError(f"the chip has no {dtype.name} tensors")
    chosen = as_dtype(dtype) if is_known else _STAND_INS[dtype.name]
    return floats if floats is not None and chosen.is_float else chosen


def narrowed(values: Array, dtype: DType, headroom: int = _MASK_HEADROOM) -> Array:
    """The values in `dtype`, or an error if it cannot hold them.

    A mask's values stay finite, and a lone epsilon stays above zero.
    """
    if dtype is DType.BOOL or np.can_cast(values.dtype, dtype.numpy):
        return values.astype(dtype.numpy, copy=False)
    if dtype.is_float:
        lowest, least = float(dtype.finfo.min), float(dtype.finfo.smallest_subnormal)
        if values.min(initial=0) < lowest:
            is_masked = (values < lowest) & (values <= MASKED) & np.isfinite(values)
            values = np.where(is_masked, lowest / headroom, values)
        if values.size == 1 and 0 < abs(values.item()) < least:
            values = np.sign(values) * least
    check_range(np.asarray(values), dtype)
    return np.asarray(values).astype(dtype.numpy)
