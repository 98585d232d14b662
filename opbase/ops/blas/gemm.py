"""The one kernel behind every matmul. Its variants are policies."""

from collections.abc import Callable, Iterable
from math import prod

import numpy as np

import opbase.tile as tk
from opbase.core.layout import BLOCK_BYTES, Layout, Shape, ceil_div, reshaped_strides, round_up
from opbase.ops.blas.epilogue import Output, Place, lies_by_columns
from opbase.ops.blas.order import output_tiles
from opbase.ops.blas.policy import ACCUMULATOR_BYTES, Policy, accumulator_room, is_misaligned
from opbase.ops.templates.compose import inline
from opbase.tile.ir.expr import high

_SHORT_ROW = 512

# A start and a count.
Span = tuple[tk.Int, tk.Int]
# Brings some rows and columns of a matrix in L1 to L0A or L0B.
Loader = Callable[[tk.Space, Span, Span], tk.View]


def gemm(
    a: tk.View,
    b: tk.View,
    output: Output,
    policy: Policy,
    *,
    bias: tk.View | None = None,
    hf32: bool = False,
) -> None:
    """`a[..., M, K] @ b[..., K, N] + bias[N]`. Leading axes broadcast."""
    a, b = with_depth(a, b)
    if policy.realign:
        a, b = _realigned(a), _realigned(b)
    batch = np.broadcast_shapes(a.dims[:-2], b.dims[:-2])
    (m, k), n = a.dims[-2:], b.dims[-1]
    output = output.mapped(lambda view: view.broadcast_to(*batch, m, n))
    a, b = a.broadcast_to(*batch, m, k), b.broadcast_to(*batch, k, n)
    if batch and _is_shared(b) and all(map(_rows_join, [a, *output.views()])):
        a, b, output = _joined_rows(a), b[(0,) * len(batch)], output.mapped(_joined_rows)
        batch, m = (), a.dims[0]
    depth = policy.part_depth(k)
    parts = ceil_div(k, depth)
    if parts == 1:
        for matrix, i, j in output_tiles(prod(batch), m, n, policy):
            place = place_of(matrix, i, j, (*batch, m, n), policy.l1[:2])
            acc = accumulate(a[place.batch], b[place.batch], place, policy, bias, hf32)
            output.drain(acc, place, policy)
        return
    partial = tk.scratch((parts, *batch, m, n), tk.accumulator_dtype(a.dtype))
    for matrix, i, j in output_tiles(prod(batch) * parts, m, n, policy):
        place, part = place_of(matrix // parts, i, j, (*batch, m, n), policy.l1[:2]), matrix % parts
        a_part = a[place.batch].tiles(m, depth)[0, part]
        b_part = b[place.batch].tiles(depth, n)[part, 0]
        tk.copy(accumulate(a_part, b_part, place, policy, None, hf32), place.of(partial[part]))
    tk.barrier()
    add_parts(partial, output, policy, bias)


def accumulate(
    a: tk.View, b: tk.View, place: Place, policy: Policy, bias: tk.View | None, hf32: bool = False
) -> tk.View:
    """One tile of `a @ b`, in L0C."""
    a = a.window((place.row, place.rows, 1), (0, a.shape[1], 1))
    b = b.window((0, b.shape[0], 1), (place.col, place.cols, 1))
    acc = new_accumulator(place.rows, place.cols, a, policy)
    if bias is not None:
        bias = tk.copy(bias.window((place.col, place.cols, 1)), tk.L1(policy.l0_slots))
    (depth_a, depth_b), l1 = policy.depths, tk.L1(policy.buffers)
    deep, shallow = max(depth_a, depth_b), min(depth_a, depth_b)
    for outer in steps(a.shape[1], deep):
        a_deep, b_deep = k_parts(a, b, outer, deep)
        a_deep = tk.copy(a_deep, l1) if depth_a == deep else a_deep
        b_deep = tk.copy(b_deep, l1) if depth_b == deep else b_deep
        for inner in steps(a_deep.shape[1], shallow):
            a1, b1 = (
                part if part.space == "L1" else tk.copy(part, l1)
                for part in k_parts(a_deep, b_deep, inner, shallow)
            )
            is_first = (outer == 0) & (inner == 0)
            multiply_tiles(acc, (copier(a1), copier(b1)), a1.shape[1], policy, is_first, bias, hf32)
    return acc


def new_accumulator(rows: tk.Int, cols: tk.Int, operand: tk.View, policy: Policy) -> tk.View:
    """With two slots if they fit, so that one drains while the cube fills the other."""
    fitting = accumulator_room(tk.chip()) // (policy.l1[0] * policy.l1[1] * ACCUMULATOR_BYTES)
    slots = max(min(policy.l0_slots, fitting), 1)
    return tk.alloc(tk.L0C(slots), (rows, cols), tk.accumulator_dtype(operand.dtype))


def with_depth(a: tk.View, b: tk.View) -> tuple[tk.View, tk.View]:
    """Only an `Mmad` clears L0C, so a sum over no terms becomes one over a zero."""
    if a.dims[-1]:
        return a, b
    zero = tk.scratch((1,), a.dtype)
    tk.copy(tk.full(tk.UB(), (1,), 0, a.dtype), zero)
    tk.barrier()
    return zero.broadcast_to(*a.dims[:-1], 1), zero.broadcast_to(*b.dims[:-2], 1, b.dims[-1])


def add_parts(partial: tk.View, output: Output, policy: Policy, bias: tk.View | None) -> None:
    """The vector cores add up the first axis, in a fixed order, and finish the output."""
    parts, *batch, m, n = partial.dims
    share = round_up(ceil_div(partial.size // parts, tk.chip().vector_cores), 256)
    cols = min(policy.l1[1], n)
    rows = max(min(policy.tile, share) // cols, 1)
    for matrix, i, j in tk.grid(prod(batch), ceil_div(m, rows), ceil_div(n, cols)):
        place = place_of(matrix, i, j, (*batch, m, n), (rows, cols))
        total = tk.copy(place.of(partial[0]), tk.UB(2))
        for part in tk.loop(parts - 1):
            tk.add(total, tk.copy(place.of(partial[part + 1]), tk.UB(2)), out=total)
        if bias is not None:
            row = tk.copy(bias.window((place.col, place.cols, 1)), tk.UB(2))
            tk.add(total, tk.cast(row, total.dtype), out=total)
        output.finish(total, place)


def multiply_tiles(
    acc: tk.View,
    loaders: tuple[Loader, Loader],
    depth: tk.Int,
    policy: Policy,
    is_first: tk.Int,
    bias: tk.View | None,
    hf32: bool,
    scales: Callable[[Span, Span, Span], tuple[tk.View, tk.View]] | None = None,
) -> None:
    """Adds the matmul of two tiles in L1, an L0 tile at a time.

    `scales` gives those of the MX formats for some rows, terms and columns.
    """
    (m0, n0, k0), (load_a, load_b) = policy.l0, loaders
    for step in steps(depth, k0):
        terms = span(depth, k0, step)
        for i in steps(acc.shape[0], m0):
            rows = span(acc.shape[0], m0, i)
            a0 = load_a(tk.L0A(policy.l0_slots), rows, terms)
            for j in steps(acc.shape[1], n0):
                cols = span(acc.shape[1], n0, j)
                b0 = load_b(tk.L0B(policy.l0_slots), terms, cols)
                tk.mmad(
                    acc.tiles(m0, n0)[i, j], a0, b0, init=is_first & (step == 0), hf32=hf32,
                    bias=None if bias is None else bias.tiles(n0)[j],
                    scales=None if scales is None else scales(rows, terms, cols),
                )  # fmt: skip


def copier(tile: tk.View) -> Loader:
    return lambda space, rows, cols: tk.copy(tile.window((*rows, 1), (*cols, 1)), space)


def span(size: tk.Int, part: int, number: tk.Int) -> Span:
    """One of the parts that a size is cut into."""
    return number * part, tk.maximum(tk.minimum(size - number * part, part), 0)


def steps(size: tk.Int, part: int) -> Iterable[tk.Int]:
    """A loop over the parts. A single part needs none, which keeps the program shallow."""
    return (0,) if high(size) <= part else tk.loop(tk.ceil_div(size, part))


def k_parts(a: tk.View, b: tk.View, number: tk.Int, depth: int) -> tuple[tk.View, tk.View]:
    return a.tiles(a.dims[0], depth)[0, number], b.tiles(depth, b.dims[1])[number, 0]


def place_of(matrix: tk.Int, i: tk.Int, j: tk.Int, shape: Shape, tile: Shape) -> Place:
    *batch, m, n = shape
    row, col = i * tile[0], j * tile[1]
    indices = tk.unravel(matrix, batch) if batch else ()
    return Place(indices, row, col, tk.minimum(m - row, tile[0]), tk.minimum(n - col, tile[1]))


def _realigned(matrix: tk.View) -> tk.View:
    """A copy, made by the vector cores, whose rows start on whole lines of L2."""
    if not is_misaligned(Layout(matrix.dims, matrix.dtype, matrix.strides, matrix.format)):
        return matrix
    is_turned = lies_by_columns(matrix)
    rows = matrix.T if is_turned else matrix
    *leading, width = rows.dims
    line = tk.chip().sram.line if width > _SHORT_ROW else BLOCK_BYTES
    padded = tk.scratch((*leading, round_up(width, matrix.dtype.elements_in(line))), matrix.dtype)
    (copy,) = inline("copy", [rows], [padded[..., :width]])
    return copy.T if is_turned else copy


def _is_shared(b: tk.View) -> bool:
    return all(size == 1 or not step for size, step in zip(b.dims[:-2], b.strides, strict=False))


def _rows_join(view: tk.View) -> bool:
    joined = (prod(view.dims[:-1]), view.dims[-1])
    is_plain = not view.format.is_blocked
    return is_plain and reshaped_strides(view.dims, view.strides, joined) is not None


def _joined_rows(view: tk.View) -> tk.View:
    return view.reshape(prod(view.dims[:-1]), view.dims[-1])
