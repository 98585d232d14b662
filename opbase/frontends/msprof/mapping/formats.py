"""TransData, which turns a plain tensor into a blocked one or back."""

from math import isqrt, prod

import opbase.tile as tk
from opbase.core.layout import Layout, block_elements, ceil_div
from opbase.frontends.msprof.mapping.matmul import matrix
from opbase.frontends.msprof.mapping.rules import Call, call, rule
from opbase.frontends.msprof.rows import Row
from opbase.ops.templates.boxes import even_part
from opbase.runtime.operators.operator import Operator

_TILE_BYTES = 32 * 1024


class _PlaneByPlane(Operator):
    """Swaps the last two axes, a matrix at a time. Each of its rows is a copy's run of its own."""

    name, fetches_tiling = "format_cast", True

    def infer(self, x: Layout) -> Layout:
        planes, rows, cols = x.shape
        return Layout.dense((planes, cols, rows), x.dtype)

    def compute(self, x: tk.View, out: tk.View, *, buffers: int = 2) -> None:
        short, long = sorted(x.dims[1:])
        part = even_part(long, x.dtype.elements_in(_TILE_BYTES) // short, 16)
        sides = (part, short) if x.dims[1] == long else (short, part)
        sources, targets = x.tiles(1, *sides), out.tiles(1, *sides[::-1])
        for plane, i, j in tk.grid(*sources.counts):
            tile = tk.transpose(tk.copy(sources[plane, i, j][0], tk.UB(buffers)))
            tk.copy(tk.buffered(tile, buffers), targets[plane, j, i][0])
            if buffers == 1:
                tk.pipe_barrier()


class _BlockByBlock(Operator):
    """From filters × C0 × terms to terms × filters × C0, with an instruction for each block."""

    name, fetches_tiling = "format_cast", True

    def infer(self, x: Layout) -> Layout:
        filters, block, terms = x.shape
        return Layout.dense((terms, filters, block), x.dtype)

    def compute(self, x: tk.View, out: tk.View) -> None:
        _, block, terms = x.dims
        part = even_part(terms, x.dtype.elements_in(_TILE_BYTES) // block, 16)
        sources = x.tiles(1, block, part)
        for number, _, j in tk.grid(*sources.counts):
            tile = tk.transpose(tk.copy(sources[number, 0, j][0], tk.UB(2)))
            for term in tk.loop(tile.shape[0]):
                tk.copy(tile[term], out[j * part + term, number])


class _ColumnsOfBlocks(Operator):
    """Swaps the two middle axes. Blocks move in long runs both ways, and change places in UB."""

    name, fetches_tiling = "format_cast", True

    def infer(self, x: Layout) -> Layout:
        batch, rows, cols, block = x.shape
        return Layout.dense((batch, cols, rows, block), x.dtype)

    def compute(self, x: tk.View, out: tk.View) -> None:
        (_, rows, cols, block), most = x.dims, x.dtype.elements_in(_TILE_BYTES) // x.dims[3]
        width = even_part(cols, max(isqrt(most), most // rows))
        height = even_part(rows, most // width)
        sources, targets = x.tiles(1, height, width, block), out.tiles(1, width, height, block)
        for number, i, j in tk.grid(*sources.counts[:3]):
            tile = tk.copy(sources[number, i, j, 0][0], tk.UB(2))
            tk.copy(tk.copy(tile.permute(1, 0, 2), tk.UB(2)), targets[number, j, i, 0][0])


@rule("TransData")
def _change_format(row: Row) -> Call:
    """The pipe times of an image's conversion add up to its duration, so it has one buffer.

    The scalar time of a filter's goes by its blocks, whichever way it is converted.
    """
    source, target = row.input(0), row.output()
    blocked = source if source.format.startswith(("NC1", "NDC1", "FRACTAL", "C1HW")) else target
    block = blocked.shape[-1]
    if blocked.format == "FRACTAL_NZ":
        *batch, rows, cols = matrix(blocked).shape
        block = block if len(blocked.shape) > 3 else block_elements(blocked.dtype)
        sides = (ceil_div(cols, block), rows)[:: 1 if blocked is source else -1]
        return call(_ColumnsOfBlocks, source.shaped(prod(batch), *sides, block))
    if blocked.format.startswith(("FRACTAL", "C1HW")):
        filters = prod(blocked.shape[-3:-1])
        return call(_BlockByBlock, source.shaped(filters, block, blocked.size // (filters * block)))
    planes, area = prod(blocked.shape[:2]), prod(blocked.shape[2:-1])
    if area == 1 or "NHWC" in (source.format, target.format):  # the channels are innermost already
        return call("copy", blocked.layout).standing_in(area > 1)
    shape = (planes, area, block) if blocked is source else (planes, block, area)
    return call(_PlaneByPlane, source.shaped(*shape))._replace(split_tiling=(("buffers", 1),))
