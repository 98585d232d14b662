"""A few float rows times an int8 weight, with no widening of the weight.

Each row becomes two rows of int8, `x ≈ unit · (high + low / 254)`, so the weight goes straight to
the cube. That keeps 15 bits relative to the row's largest value. Huawei's kernel does this too.
"""

import opbase.tile as tk
from opbase.core.layout import ceil_div
from opbase.ops.inference.widening import NarrowWeight
from opbase.ops.nn.quantize import LEVELS, quantization_levels
from opbase.ops.templates.compose import inline
from opbase.ops.templates.transfers import load_float32

MOST_ROWS = 64
_LOW_STEPS = 2 * LEVELS
_TILE = 4096
# How far an element may be off, as a share of its row's largest.
EXPANSION_ERROR = 0.5 / (LEVELS * _LOW_STEPS)


def expanded_matmul(
    x: tk.View, weight: NarrowWeight, bias: tk.View | None, out: tk.View, transpose_b: bool
) -> None:
    """The weight has one scale for each column."""
    (m, k), n = x.dims, out.dims[1]
    terms, statistics = tk.scratch((2, m, k), tk.i8), tk.scratch((2, m), tk.f32)
    _expand(x, terms, statistics)
    values = weight.values.T if transpose_b else weight.values
    (products,) = inline("matmul", [terms.reshape(2 * m, k), values], transpose_b=transpose_b)
    width = min(max(ceil_div(n * m, tk.chip().vector_cores * 256) * 256, 256), _TILE)
    for row, j in tk.grid(m, ceil_div(n, width)):
        high, low = (_piece(products[row + term * m], j, width) for term in range(2))
        unit, row_sum = (_piece(statistics[which], row, 1) for which in range(2))
        total = (high + low * (1 / _LOW_STEPS)) * unit
        if weight.offset is not None:
            total += _piece(weight.offset[0], j, width) * row_sum
        if weight.scale is not None:
            total *= _piece(weight.scale[0], j, width)
        if bias is not None:
            total += _piece(bias, j, width)
        tk.copy(tk.cast(total, out.dtype, out=tk.UB(2)), out[row].tiles(width)[j])


def _expand(x: tk.View, terms: tk.View, statistics: tk.View) -> None:
    """`statistics` gets each row's unit, and its sum for the weight's offset."""
    pieces = ceil_div(x.dims[1], _TILE)
    for row in tk.grid(x.dims[0]):
        largest, total = (tk.full(tk.UB(), (1,), 0.0, tk.f32) for _ in range(2))
        for j in tk.loop(pieces):
            values = _piece(x[row], j, _TILE)
            tk.maximum(largest, tk.reduce_max(tk.absolute(values)), out=largest)
            total += tk.reduce_sum(values)
        unit = largest * (1 / LEVELS)
        for which, value in enumerate((unit, total)):
            tk.copy(value, statistics[which].tiles(1)[row])
        for j in tk.loop(pieces):
            values = _piece(x[row], j, _TILE)
            high = quantization_levels(values, unit)
            low = quantization_levels((values - high * unit) * _LOW_STEPS, unit)
            for term, levels in enumerate((high, low)):
                tk.copy(tk.cast(levels, tk.i8, out=tk.UB(2)), terms[term, row].tiles(_TILE)[j])


def _piece(row: tk.View, number: tk.Int, width: int) -> tk.View:
    return load_float32(row.tiles(width)[number])
