"""Matmuls."""

from opbase.core.dtypes import DType
from opbase.frontends.torch.aten.arguments import require
from opbase.frontends.torch.aten.table import entry
from opbase.frontends.torch.context import context_of
from opbase.ops.decompositions import matmuls
from opbase.ops.decompositions.calls import cast, transposed
from opbase.runtime.device import device_of
from opbase.runtime.memory.tensor import Tensor

_RANKS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1), "vdot": (1, 1)}


def _check(ranks: tuple[int, int], a: Tensor, b: Tensor, *others: Tensor) -> None:
    require((a.ndim, b.ndim) == ranks and a.shape[:-2] == b.shape[:-2], "the shapes do not match")
    require(a.dtype.is_float, f"the cube does not multiply {a.dtype} to {a.dtype}")
    require(all(each.dtype is a.dtype for each in (b, *others)), "the dtypes differ")


def _in_hf32(x: Tensor) -> bool:
    return context_of(device_of(x)).allow_hf32.get("matmul", False)


def _register(name: str, adding: str | None) -> None:
    @entry(name)
    def multiply(a: Tensor, b: Tensor) -> Tensor:
        _check(_RANKS[name], a, b)
        return matmuls.matmul(a, b, hf32=_in_hf32(a))

    @entry(*[adding] if adding else [])
    def multiply_and_add(c: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
        _check(_RANKS[name], a, b, c)
        return matmuls.gemm(a, b, c, alpha, beta, _in_hf32(a))


for _name in _RANKS:
    _register(_name, {"mm": "addmm", "bmm": "baddbmm", "mv": "addmv"}.get(_name))


@entry("_int_mm")
def integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    require(a.ndim == b.ndim == 2 and a.dtype is DType.INT8, "it takes int8 matrices")
    return matmuls.matmul(a, b)


@entry("_grouped_mm")
def grouped_matmul(
    a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, out_dtype: DType | None
) -> Tensor:
    """`ends` cuts the rows of a 2-D `a`, the columns of a 2-D `b`, or K if both are 2-D."""
    require(bias is None and out_dtype in (None, a.dtype), "it has a bias or another dtype")
    require(a.dtype is b.dtype and {a.ndim, b.ndim} <= {2, 3}, "the operands do not match")
    require((ends is None) == (a.ndim == b.ndim == 3), "offsets go with a 2-D operand")
    if ends is None:
        return matmuls.matmul(a, b)
    if a.ndim == b.ndim:
        return matmuls.on_cube("grouped_matmul_grad", transposed(a), b, ends)
    if a.ndim == 3:
        return transposed(grouped_matmul(transposed(b), transposed(a), ends, None, None))
    weights, transpose_b = matmuls.as_stored(b)
    y = matmuls.on_cube("grouped_matmul", a, weights, ends, transpose_b=transpose_b, padded=True)
    return cast(y, a.dtype)
