"""Matmuls in their many spellings."""

from collections.abc import Sequence
from math import prod
from string import ascii_letters
from typing import Any

from opbase.core.dtypes import DType
from opbase.core.errors import invalid_tensor
from opbase.ops.decompositions.calls import (
    broadcast_shape,
    cast,
    checked_cast,
    expanded,
    launch,
    reshaped,
    scaled,
    transposed,
)
from opbase.runtime.device import current_device
from opbase.runtime.memory.tensor import Tensor

Term = tuple[Tensor, list[str]]  # an operand of einsum, and a label for each of its axes


def cube_dtype(dtype: DType) -> DType:
    """A cube without float32 multiplies in float16, as the vendor's software has it do."""
    is_missing = dtype is DType.FLOAT32 and dtype.label not in current_device().chip.cube.depth
    return DType.FLOAT16 if is_missing else dtype


def on_cube(name: str, *inputs: Tensor | None, **attrs: object) -> Tensor:
    """Launches an operator of the cube. If any input is float32, so is the result.

    Where the cube lacks float32, a value that float16 cannot hold is an error. `hf32` counts
    only where the cube has that mode.
    """
    given = [each for each in inputs if each is not None]
    is_asked = attrs.pop("hf32", False) and given[0].dtype is DType.FLOAT32
    if is_asked and "hf32" in current_device().chip.cube.depth:
        attrs["hf32"] = True
    narrow = cube_dtype(DType.FLOAT32)
    if narrow is DType.FLOAT32 or all(each.dtype is not DType.FLOAT32 for each in given):
        return launch(name, *given, **attrs)
    # A bias or a mask is added in float32 anyway.
    count = 3 if "attention" in name else 2
    given[:count] = [checked_cast(each, narrow) for each in given[:count]]
    if "matmul" in name and "grad" not in name:
        return launch(name, *given, **attrs, out_dtype=DType.FLOAT32)
    return checked_cast(launch(name, *given, **attrs), DType.FLOAT32)


def as_stored(matrix: Tensor) -> tuple[Tensor, bool]:
    """A transposed view goes to the kernel as it lies in memory, with a flag."""
    if matrix.ndim < 2 or matrix.layout.is_contiguous or matrix.strides[-2] != 1:
        return matrix, False
    return transposed(matrix), True


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, **attrs: Any) -> Tensor:
    (a, transpose_a), (b, transpose_b) = as_stored(a), as_stored(b)
    return on_cube("matmul", a, b, bias, transpose_a=transpose_a, transpose_b=transpose_b, **attrs)


def gemm(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float = 1, beta: float = 1, hf32: bool = False
) -> Tensor:
    """`alpha * a @ b + beta * c`. A `c` that is one row goes through the cube as its bias."""
    c = c if beta else None
    is_row = c is not None and b.ndim > 1 and c.shape in (b.shape[-1:], (1, b.shape[-1]))
    if alpha == 1 and (c is None or (is_row and beta == 1)):
        return matmul(a, b, c, hf32=hf32)
    # Attention's scores are scaled down by `alpha` because float16 cannot hold them before.
    if a.dtype is b.dtype is DType.FLOAT16 and abs(alpha) < 1:
        wide = matmul(a, b, out_dtype=DType.FLOAT32)
        return cast(_scaled_sum(wide, alpha, c, beta), a.dtype)
    return _scaled_sum(matmul(a, b, hf32=hf32), alpha, c, beta)


def _scaled_sum(x: Tensor, alpha: float, c: Tensor | None, beta: float) -> Tensor:
    if c is None:
        return scaled(x, alpha)
    c = expanded(cast(c, x.dtype), x.shape)
    if beta == 1:
        return launch("axpy", c, x, alpha=alpha)
    return launch("axpy", scaled(x, alpha), c, alpha=beta)


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """From left to right, each pair as one batched matmul. Axes of size 1 broadcast."""
    terms, wanted = _parsed(equation, operands)
    result = terms[0]
    for number, term in enumerate(terms[1:], 2):
        needed = {*wanted, *[label for _, labels in terms[number:] for label in labels]}
        left, right = _summed(result, {*needed, *term[1]}), _summed(term, {*needed, *result[1]})
        result = _contracted(left, right, needed)
    tensor, labels = _summed(result, set(wanted))
    return tensor.permute(*map(labels.index, wanted))


def _parsed(equation: str, operands: Sequence[Tensor]) -> tuple[list[Term], list[str]]:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(operands) or set(inputs + output) - {*ascii_letters, ",", "."}:
        raise invalid_tensor(f"{equation!r} is no equation for {len(operands)} operands")

    def spelled(text: str, rank: int) -> list[str]:
        before, dots, after = text.partition("...")
        hidden = range(len(before + after) - rank, 0) if dots else ()
        return [*before, *map(str, hidden), *after]

    terms = [(x, spelled(text, x.ndim)) for x, text in zip(operands, texts, strict=True)]
    every = [label for _, labels in terms for label in labels]
    if not arrow:
        output = "..." + "".join(sorted(x for x in every if x.isalpha() and every.count(x) == 1))
    rank = len(output.replace("...", "")) + len({x for x in every if not x.isalpha()})
    wanted = spelled(output, rank)
    fits = all(x.ndim == len(labels) for x, labels in terms) and set(wanted) <= set(every)
    if not fits or len(set(wanted)) < len(wanted):
        shapes = [list(x.shape) for x in operands]
        raise invalid_tensor(f"{equation!r} does not describe operands of {shapes}")
    return [_diagonal(*term) for term in terms], wanted


def _diagonal(x: Tensor, labels: list[str]) -> Term:
    """A label that repeats in one operand walks along a diagonal."""
    axes = {label: [n for n, other in enumerate(labels) if other == label] for label in labels}
    if any(x.shape[axis] != x.shape[same[0]] for same in axes.values() for axis in same):
        raise invalid_tensor(f"a diagonal of {list(x.shape)} needs axes of one size")
    shape = tuple(x.shape[same[0]] for same in axes.values())
    strides = tuple(sum(x.strides[axis] for axis in same) for same in axes.values())
    return x.strided(shape, strides), [*axes]


def _summed(term: Term, kept: set[str]) -> Term:
    x, labels = term
    axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    return (launch("sum", x, axis=axes), [a for a in labels if a in kept]) if axes else term


def _contracted(left: Term, right: Term, needed: set[str]) -> Term:
    sizes: dict[str, int] = {}
    for x, labels in (left, right):
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = broadcast_shape([sizes.get(label, 1)], [size])
    shared = [label for label in left[1] if label in right[1]]
    batch, inner = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    rows, cols = ([x for x in labels if x not in shared] for _, labels in (left, right))

    def matrices(term: Term, *groups: list[str]) -> Tensor:
        x, order = term[0], batch + groups[0] + groups[1]
        x = x.permute(*map(term[1].index, order))
        leading = x.shape[: len(batch)]
        x = expanded(x, [*leading, *[sizes[label] for label in order[len(batch) :]]])
        return reshaped(x, [*leading, *[prod(sizes[label] for label in each) for each in groups]])

    a, b = matrices(left, rows, inner), matrices(right, inner, cols)
    labels = batch + rows + cols
    product = matmul(a, b) if inner else launch("mul", a, b)
    return reshaped(product, [sizes[label] for label in labels]), labels
