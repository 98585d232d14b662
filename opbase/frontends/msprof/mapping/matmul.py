"""Matrix products. A profile has no attributes, so the shapes have to show the transposes."""

from itertools import product
from math import prod

from opbase.core.dtypes import DType, Format, as_dtype
from opbase.core.layout import FRACTAL_ROWS, Layout, round_up
from opbase.frontends.msprof.mapping.rules import Call, call, rule
from opbase.frontends.msprof.rows import Row, Slot


def matrix(slot: Slot) -> Layout:
    """An NZ tensor's storage shape (..., N1, M1, 16, C0) is a matrix of M1·16 by N1·C0."""
    if not slot.format.startswith(("FRACTAL_NZ", "NZ")) or len(slot.shape) < 4:
        return slot.layout
    *batch, n1, m1, m0, c0 = slot.shape
    return Layout.dense((*batch, m1 * m0, n1 * c0), slot.dtype, Format.NZ)


def _oriented(row: Row, a: Layout, b: Layout, out: Layout) -> tuple[Layout, Layout, bool, bool]:
    """The operands without their padding, and whether each is transposed."""
    given_a = row.attr("transpose_a", "transpose_x1", "adj_x1", "transpose_x")
    given_b = row.attr("transpose_b", "transpose_x2", "adj_x2", "transpose_weight")
    # Where square shapes fit both ways: a profile's product is most likely a linear layer's.
    usual_b = (True, False) if out.shape and b.ndim == 2 else (False, True)
    padded = Format.NZ in (a.format, b.format, out.format)
    for unit, flip_a, flip_b in product(
        (1, FRACTAL_ROWS, 2 * FRACTAL_ROWS) if padded else (1,),
        (False, True) if given_a is None else (bool(given_a),),
        usual_b if given_b is None else (bool(given_b),),
    ):
        m, k = a.shape[-2:][:: -1 if flip_a else 1]
        other_k, n = b.shape[-2:][:: -1 if flip_b else 1]
        rows, cols = out.shape[-2:] if out.ndim > 1 else (m, n)
        pairs = ((k, other_k), (m, rows), (n, cols))
        if all(round_up(mine, unit) == round_up(theirs, unit) for mine, theirs in pairs):
            k, m, n = map(min, pairs)
            return _resized(a, m, k, flip_a), _resized(b, k, n, flip_b), flip_a, flip_b
    raise ValueError(f"no transposes make {list(a.shape)} by {list(b.shape)} fit the output")


def _resized(layout: Layout, rows: int, cols: int, flip: bool) -> Layout:
    shape = (*layout.shape[:-2], *((cols, rows) if flip else (rows, cols)))
    return Layout.dense(shape, layout.dtype, layout.format)


def _operands(row: Row) -> tuple[Layout, Layout, bool, bool]:
    first, second = row.input(0), row.input(1)
    a = first.shaped(1, first.size) if len(first.shape) == 1 else matrix(first)
    b = second.shaped(second.size, 1) if len(second.shape) == 1 else matrix(second)
    return _oriented(row, a, b, matrix(row.output()))


def _columns(b: Layout, flipped: bool) -> int:
    return b.shape[-2 if flipped else -1]


@rule("MatMul BatchMatMul Gemm MatmulAllReduce")
def _matmul(row: Row) -> Call:
    a, b, flip_a, flip_b = _operands(row)
    bias = [Layout.dense((_columns(b, flip_b),), a.dtype)] if row.input(2).shape else []
    widened = row.output().shape and a.dtype.is_float and row.output().dtype != a.dtype
    return call(
        "matmul", a, b, *bias, transpose_a=flip_a, transpose_b=flip_b,
        out_dtype=row.output().dtype.label if widened else None,
        hf32=a.dtype is DType.FLOAT32 and (row.hf32 or bool(row.attr("hf32", "enable_hf32"))),
    )  # fmt: skip


@rule("AllGatherMatmul MatmulReduceScatter")
def _matmul_of_all_ranks(row: Row) -> Call:
    """The product has the rows of every rank. The exchange beside it is left out."""
    a, out = row.input(0), row.output()
    rows = max(a.shape[0], out.shape[0])
    a, out = (slot._replace(shape=(rows, *slot.shape[1:])) for slot in (a, out))
    return _matmul(row._replace(inputs=(a, row.input(1)), outputs=(out,)))


@rule("QuantBatchMatmul QuantMatmul")
def _quantised(row: Row) -> Call:
    """The inputs are x1, x2, scale, offset, bias and the scale of each row, in CANN's order."""
    a, b, flip_a, flip_b = _operands(row)
    if flip_a:
        a = _resized(a, a.shape[-2], a.shape[-1], flip=True)
    columns = (_columns(b, flip_b),)
    extras = [Layout.dense(columns, DType.FLOAT32)]
    if any(slot.shape == a.shape[-2:-1] and slot.dtype.is_float for slot in row.inputs[4:]):
        extras.append(Layout.dense(a.shape[-2:-1], DType.FLOAT32))
    if any(slot.shape and slot.dtype is DType.INT32 for slot in row.inputs[4:]):
        extras.append(Layout.dense(columns, DType.INT32))
    wanted = row.output().dtype if row.output().shape else DType.FLOAT16
    out_dtype = as_dtype(row.attr("output_dtype", "dtype", default=wanted))
    out_dtype = out_dtype if out_dtype.is_float else DType.FLOAT16
    return call("quant_matmul", a, b, *extras, transpose_b=flip_b, out_dtype=out_dtype.label)


@rule("GroupedMatmul")
def _grouped(row: Row) -> Call:
    x, weights = matrix(row.input(0)), matrix(row.input(1))
    if weights.ndim == 2:
        # The groups split K, as in a weight gradient: the work of one product over all tokens.
        out = row.output().shaped(*row.output().shape[-2:])
        x, weights, flip_x, flip = _oriented(row, x, weights, out)
        return call("matmul", x, weights, transpose_a=flip_x, transpose_b=flip)
    x, weights, _, flip = _oriented(row, x, weights, matrix(row.output()))
    groups, rows = prod(weights.shape[:-2]), x.shape[0]
    # A profile does not show the routing, so it is taken to be even.
    ends = row.attr("group_list", default=[rows * (g + 1) // groups for g in range(groups)])
    if row.attr("group_list_type") == 1:
        ends = [sum(ends[: g + 1]) for g in range(groups)]
    x = _resized(x, min(rows, ends[-1]), x.shape[1], flip=False)
    has_bias = row.input(2).size == groups * _columns(weights, flip) and x.dtype.is_float
    bias = [Layout.dense((groups, _columns(weights, flip)), x.dtype)] if has_bias else []
    return call("grouped_matmul", x, weights, *bias, group_list=ends, transpose_b=flip)
