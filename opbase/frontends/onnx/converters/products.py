"""Matrix products."""

from math import prod

from opbase.frontends.launching import launch, reshaped
from opbase.frontends.onnx.node import Site, converts
from opbase.frontends.onnx.values import Unsupported
from opbase.runtime.memory.tensor import Tensor


@converts("MatMul")
def matmul(site: Site) -> Tensor:
    return launch("matmul", site.tensor(0), site.tensor(1))


@converts("Gemm")
def gemm(site: Site) -> Tensor:
    a, b, c = site.tensor(0), site.tensor(1), site.optional(2)
    flags = {f"transpose_{x}": bool(site.attrs.get(f"trans{x.upper()}")) for x in "ab"}
    alpha, beta = site.attrs.get("alpha", 1), site.attrs.get("beta", 1)
    if alpha == beta == 1 and (c is None or c.shape == (b.shape[not flags["transpose_b"]],)):
        return launch("matmul", a, b, c, **flags)
    product = _scaled(launch("matmul", a, b, **flags), alpha)
    return product if c is None else launch("add", product, _scaled(c, beta))


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else launch("mul", x, scalar=factor)


@converts("Einsum")
def einsum(site: Site) -> Tensor:
    """Two operands, as one batched product."""
    equation = site.attrs["equation"].replace(" ", "")
    terms = equation.replace("->", ",").split(",")
    if "->" not in equation or len(terms) != 3 or any(len(set(t)) < len(t) for t in terms):
        raise Unsupported(f"{equation!r} is not a product of two operands with its result named")
    left, right, result = terms
    if not set(left) ^ set(right) <= set(result):
        raise Unsupported(f"{equation!r} sums over an axis of only one operand")
    sizes = dict(zip(left + right, site.shape(0) + site.shape(1), strict=True))
    batch = [label for label in left if label in right and label in result]
    inner = [label for label in left if label not in result]
    rows = [label for label in left if label not in right]
    cols = [label for label in right if label not in left]

    def matrices(position: int, *groups: list[str]) -> Tensor:
        order = [terms[position].index(label) for group in groups for label in group]
        shape = [prod(sizes[label] for label in group) for group in groups]
        return reshaped(site.tensor(position).permute(*order), shape)

    product = launch("matmul", matrices(0, batch, rows, inner), matrices(1, batch, inner, cols))
    labels = batch + rows + cols
    return reshaped(product, [sizes[label] for label in labels]).permute(*map(labels.index, result))
