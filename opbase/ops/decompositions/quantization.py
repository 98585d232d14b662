"""Linear quantisation to 8 bits. Scales and zero points are float32, and broadcast."""

from opbase.core.dtypes import DType
from opbase.ops.decompositions.calls import cast, launch
from opbase.runtime.memory.tensor import Tensor


def quantized(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """`steps` is the value over the scale."""
    steps = launch("round", steps)
    shifted = steps if zero is None else launch("add", steps, zero)
    return cast(launch("clip", shifted, min=dtype.iinfo.min, max=dtype.iinfo.max), dtype)
