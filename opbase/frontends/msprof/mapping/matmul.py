"""Matrix products. A profile has no attributes, so the shapes have to show the transposes."""

from itertools import product
from math import gcd, prod

from opbase.core.dtypes import DType, Format, as_dtype
from opbase.core.errors import OpbaseError
from opbase.core.layout import FRACTAL_ROWS, Layout, round_up
from opbase.frontends.msprof.mapping.rules import Call, call, floats, indices, rule
from opbase.frontends.msprof.rows import Row, Slot
from opbase.ops.templates.boxes import even_part

_MOST_BLOCKS, _TILE_SIDE = 32, 256


def matrix(slot: Slot) -> Layout:
    """An NZ tensor's storage shape (..., N1, M1, 16, C0) is a matrix of M1·16 by N1·C0.

    ATB writes it as (batch, N1, M, C0).
    """
    if slot.format != "FRACTAL_NZ" or len(slot.shape) < 2:
        return slot.layout
    if len(slot.shape) < 4:  # some exports give the logical shape
        return Layout.dense(slot.shape, slot.dtype, Format.NZ)
    if len(slot.shape) == 4 and slot.shape[2] != FRACTAL_ROWS:
        count, n1, m, c0 = slot.shape
        return Layout.dense((count, m, n1 * c0)[count == 1 :], slot.dtype, Format.NZ)
    *batch, n1, m1, m0, c0 = slot.shape
    return Layout.dense((*batch, m1 * m0, n1 * c0), slot.dtype, Format.NZ)


def oriented(row: Row, a: Layout, b: Layout, out: Layout) -> tuple[Layout, Layout, bool, bool]:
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
            return resized(a, m, k, flip_a), resized(b, k, n, flip_b), flip_a, flip_b
    raise OpbaseError(f"no transposes make {list(a.shape)} by {list(b.shape)} fit the output")


def resized(layout: Layout, rows: int, cols: int, flip: bool) -> Layout:
    shape = (*layout.shape[:-2], *((cols, rows) if flip else (rows, cols)))
    return Layout.dense(shape, layout.dtype, layout.format)


def operands(row: Row) -> tuple[Layout, Layout, bool, bool]:
    first, second = row.input(0), row.input(1)
    a = first.shaped(1, first.size) if len(first.shape) == 1 else matrix(first)
    b = second.shaped(second.size, 1) if len(second.shape) == 1 else matrix(second)
    return oriented(row, a, b, matrix(row.output()))


def columns(b: Layout, flipped: bool) -> int:
    return b.shape[-2 if flipped else -1]


@rule("MatMul BatchMatMul Gemm PpMatMul* MoeGateCorr* FullyConnection")
@rule(like="MatmulAllReduce* FusedMatMul")
def matmul(row: Row) -> Call:
    a, b, flip_a, flip_b = operands(row)
    has_bias = row.input(2).shape and 0 <= columns(b, flip_b) - row.input(2).size < FRACTAL_ROWS
    bias = [Layout.dense((columns(b, flip_b),), a.dtype)] if has_bias else []
    widened = row.output().shape and a.dtype.is_float and row.output().dtype != a.dtype
    found = call(
        "matmul", a, b, *bias, transpose_a=flip_a, transpose_b=flip_b,
        out_dtype=row.output().dtype.label if widened else None,
        hf32=a.dtype is DType.FLOAT32 and (row.hf32 or bool(row.attr("hf32", "enable_hf32"))),
    )  # fmt: skip
    if row.output().format != "FRACTAL_NZ" or a.ndim > 2 or b.ndim > 2:
        return found
    m, n = matrix(row.output()).shape[-2:]
    return _cut_by_factors(found, m, n, a.shape[-1 - flip_a], flip_a)


def _cut_by_factors(found: Call, m: int, n: int, k: int, is_weight_grad: bool) -> Call:
    """As the first generation's compiler does, which keeps results in NZ.

    Its block counts show one axis cut into equal parts of whole fractals.
    """
    if not is_weight_grad:
        blocks = gcd(m // FRACTAL_ROWS, _MOST_BLOCKS) if n <= k else 0
        return found._replace(blocks=blocks, coupled_tiling=(("buffers", 1),))
    parts, size = max((_most_parts(size), size) for size in (m, n))
    side = even_part(size // parts, _TILE_SIDE, FRACTAL_ROWS)
    tile = (side, min(n, _TILE_SIDE)) if size == m else (min(m, _TILE_SIDE), side)
    return found._replace(blocks=parts, coupled_tiling=(("l1", (*tile, _TILE_SIDE)),))


def _most_parts(size: int) -> int:
    return max(n for n in range(1, _MOST_BLOCKS - 1) if size // FRACTAL_ROWS % n == 0)


@rule(like="AllGatherMatmul MatmulReduceScatter")
def _matmul_of_all_ranks(row: Row) -> Call:
    """The product has the rows of every rank. The exchange beside it is left out."""
    a, out = row.input(0), row.output()
    rows = max(a.shape[0], out.shape[0])
    a, out = (slot._replace(shape=(rows, *slot.shape[1:])) for slot in (a, out))
    return matmul(row._replace(inputs=(a, row.input(1)), outputs=(out,)))


@rule("TransposeBatchMatMul PpMatmulEinSum", like="BatchMatmulTranspose* batch_matmul_transpose*")
def _permuted_matmul(row: Row) -> Call:
    """Its first operand may lie as M,B,K. The result's order only changes where its rows go."""
    a, b = row.input(0), matrix(row.input(1))
    x = a.layout
    if a.shape[0] != b.shape[0]:
        m, batch, k = a.shape
        x = Layout((batch, m, k), a.dtype, (k, batch * k, 1))
    return call("matmul", x, b, transpose_b=x.shape[-1] != b.shape[-2])


def as_stored(weight: Slot) -> Slot:
    """Eight int4 values may be packed in an int32."""
    if weight.dtype is not DType.INT32:
        return weight
    return weight._replace(shape=(*weight.shape[:-1], 8 * weight.shape[-1]), dtype=DType.INT4)


def result_label(row: Row, default: DType = DType.FLOAT16) -> str:
    """A quantised result is timed as a float of the same width, or of the least."""
    wanted = row.output().dtype if row.output().shape else default
    dtype = as_dtype(row.attr("output_dtype", "dtype", default=wanted))
    return dtype.label if dtype.is_float and dtype.bits > 8 else "float16"


@rule("QuantBatchMatmul QuantMatmul PpMatMulI8*")
def _quantised(row: Row) -> Call:
    """The scales and the bias follow in an order that differs by version, so dtypes tell them."""
    row = row._replace(inputs=(row.input(0), as_stored(row.input(1)), *row.inputs[2:]))
    a, b, flip_a, flip_b = operands(row)
    if flip_a:
        a = resized(a, a.shape[-2], a.shape[-1], flip=True)
    n, rows = columns(b, flip_b), a.shape[-2:-1]
    bias = [indices(n)] if any(x.shape and x.dtype is DType.INT32 for x in row.inputs[2:]) else []
    if row.output().dtype is DType.INT32 or a.dtype is not DType.INT8:
        out_dtype = result_label(row) if a.dtype.is_float else None
        plain = call("matmul", a, b, transpose_b=flip_b, out_dtype=out_dtype)
        return plain.standing_in(row.output().dtype is not DType.INT32)
    attrs = {"transpose_b": flip_b, "out_dtype": result_label(row)}
    if b.dtype is DType.INT4:
        scale = max(row.inputs[2:], key=lambda slot: slot.size)
        return call("w4a8_matmul", a, b, floats(scale.size // n, n), floats(*a.shape[:-1]), **attrs)
    has_rows = any(x.shape == rows and x.dtype.is_float for x in row.inputs[3:])
    return call("quant_matmul", a, b, floats(n), *[floats(*rows)] * has_rows, *bias, **attrs)


@rule("WeightQuantBatchMatmul")
def _weight_quantised(row: Row) -> Call:
    """The inputs are x, the weight, its scale and offset, two for the result, and the bias."""
    x, scale = row.input(0), row.input(2)
    x = x._replace(shape=(prod(x.shape[:-1]), x.shape[-1]))
    out = [x._replace(shape=(x.shape[0], out.shape[-1])) for out in row.outputs[:1] if out.shape]
    a, b, _, flip = operands(row._replace(inputs=(x, as_stored(row.input(1))), outputs=(*out,)))
    n = columns(b, flip)
    factor = x.shaped(scale.size // n, n) if scale.size > n else x.shaped(n)
    has_offset, has_bias = bool(row.input(3).shape), any(slot.shape for slot in row.inputs[4:])
    return call(
        "weight_quant_matmul", a, b, factor, *[factor] * has_offset, *[x.shaped(n)] * has_bias,
        transpose_b=flip, omit=None if has_offset else ("offset",),
    )  # fmt: skip
