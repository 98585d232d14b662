"""Matmuls."""

from opbase.frontends.onnx.node import Site, converts
from opbase.ops.decompositions import matmuls
from opbase.ops.decompositions.calls import transposed
from opbase.runtime.memory.tensor import Tensor


@converts("MatMul")
def matmul(site: Site) -> Tensor:
    return matmuls.on_cube("matmul", site.for_cube(0), site.for_cube(1))


@converts("Gemm")
def gemm(site: Site) -> Tensor:
    a, b = site.for_cube(0), site.for_cube(1)
    a = transposed(a) if site.attrs.get("transA") else a
    b = transposed(b) if site.attrs.get("transB") else b
    alpha, beta = site.attrs.get("alpha", 1), site.attrs.get("beta", 1)
    return matmuls.gemm(a, b, site.optional(2), alpha, beta)


@converts("Einsum")
def einsum(site: Site) -> Tensor:
    operands = [site.tensor(position) for position in range(len(site.node.inputs))]
    return matmuls.einsum(site.attrs["equation"], operands)
