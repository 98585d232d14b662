"""When a fused transformer operator may run in place of the basic ones."""

from collections.abc import Sequence
from typing import NamedTuple

from opbase.core.dtypes import DType
from opbase.core.layout import BLOCK_BYTES
from opbase.runtime.memory.tensor import Tensor

HALF_PRECISION = (DType.FLOAT16, DType.BFLOAT16)


class Eligibility(NamedTuple):
    allowed: bool
    reason: str


def eligibility(
    operands: Sequence[Tensor], rows: str, dtypes: Sequence[DType] = HALF_PRECISION
) -> Eligibility:
    """The fused kernels want these dtypes, and last axes (`rows`) that are whole aligned blocks."""
    for tensor in operands:
        size, dtype = tensor.shape[-1], tensor.dtype
        multiple = BLOCK_BYTES // dtype.itemsize
        if dtype not in dtypes:
            return Eligibility(False, f"{dtype} is not {' or '.join(map(str, dtypes))}")
        if size % multiple:
            return Eligibility(False, f"{rows} {size} is not a multiple of {multiple}")
        if tensor.offset % BLOCK_BYTES:
            return Eligibility(False, f"a view starts at byte {tensor.offset}, off a 32-byte block")
    first = operands[0]
    return Eligibility(True, f"{first.dtype} and {rows} {first.shape[-1]} suit the fused kernel")
