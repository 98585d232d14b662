"""Matrix products."""

from opbase import ops
from opbase.frontends.torch.aten.table import entry
from opbase.runtime.memory.tensor import Tensor


def _as_stored(matrix: Tensor) -> tuple[Tensor, bool]:
    """A transposed view goes to the kernel as it lies in memory, with a flag."""
    if matrix.layout.is_contiguous or matrix.strides[-2] != 1:
        return matrix, False
    *batch, rows, columns = range(matrix.ndim)
    return matrix.permute(*batch, columns, rows), True


@entry("mm", "bmm")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    (a, transpose_a), (b, transpose_b) = _as_stored(a), _as_stored(b)
    result: Tensor = ops.matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    return result
