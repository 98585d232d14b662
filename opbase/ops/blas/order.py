"""Which output tile each point of the grid computes. Points are dealt to the cores in turn."""

from collections.abc import Iterator

import opbase.tile as tk
from opbase.core.layout import ceil_div
from opbase.ops.blas.policy import Policy


def output_tiles(
    batch: int, m: int, n: int, policy: Policy
) -> Iterator[tuple[tk.Int, tk.Int, tk.Int]]:
    """The grid over several M×N outputs: for each point, which output, and the row and column."""
    rows, cols = ceil_div(m, policy.l1[0]), ceil_div(n, policy.l1[1])
    swizzle = policy.swizzle
    band, by_columns = (
        (swizzle, int(swizzle > 0 and m <= n)) if isinstance(swizzle, int) else swizzle
    )
    if policy.l2 is not None:
        height, width = ceil_div(policy.l2[0], policy.l1[0]), ceil_div(policy.l2[1], policy.l1[1])
        for matrix, point in tk.grid(batch, rows * cols, cores=policy.cores):
            yield matrix, *_diagonal(point, rows, cols, min(height, rows), min(width, cols))
        return
    if policy.split is None:
        for matrix, point in tk.grid(batch, rows * cols, cores=policy.cores):
            yield matrix, *_swizzled(point, rows, cols, band, by_columns)
        return
    down, across = policy.split
    own_rows, own_cols = ceil_div(rows, down), ceil_div(cols, across)
    turns = tk.grid(batch, own_rows * own_cols, down, across, cores=down * across)
    for matrix, turn, core_row, core_col in turns:
        i, j = _swizzled(turn, own_rows, own_cols, band, by_columns)
        i, j = core_row * own_rows + i, core_col * own_cols + j
        with tk.when((i < rows) & (j < cols)):
            yield matrix, tk.minimum(i, rows - 1), tk.minimum(j, cols - 1)


def _swizzled(
    point: tk.Int, rows: int, cols: int, band: int, by_columns: int
) -> tuple[tk.Int, tk.Int]:
    """Crosses a band of rows column by column, so that cores at work together share operands."""
    if by_columns:
        col, row = _swizzled(point, cols, rows, band, 0)
        return row, col
    if not band or rows == 1 or cols == 1:
        return point // cols, point % cols
    number, inside = point // (band * cols), point % (band * cols)
    height = tk.minimum(band, rows - number * band)
    col = inside // height
    col = tk.select(number % 2, cols - 1 - col, col)
    return tk.bounded(number * band + inside % height, 0, rows - 1), tk.bounded(col, 0, cols - 1)


def _diagonal(
    point: tk.Int, rows: int, cols: int, height: int, width: int
) -> tuple[tk.Int, tk.Int]:
    """Takes block after block along its diagonals, so that few cores want one operand at a time."""
    down, in_band = point // (height * cols), point % (height * cols)
    own_rows = tk.minimum(height, rows - down * height)
    across, inside = in_band // (own_rows * width), in_band % (own_rows * width)
    own_cols = tk.minimum(width, cols - across * width)
    if height > width:
        i, j = inside % own_rows, (inside // own_rows + inside % own_rows) % own_cols
    else:
        i, j = (inside // own_cols + inside % own_cols) % own_rows, inside % own_cols
    return tk.bounded(down * height + i, 0, rows - 1), tk.bounded(across * width + j, 0, cols - 1)
