"""Group norm in two passes, as in Huawei's kernel: the statistics, and then channel by channel."""

from collections.abc import Sequence

import opbase.tile as tk
from opbase.core.layout import block_elements
from opbase.ops.templates.transfers import load_float32


def normalise_groups(
    x: tk.View,
    parameters: Sequence[tk.View],
    out: tk.View,
    eps: float,
    *,
    tile: int,
    buffers: int,
    cores: int | None,
) -> None:
    """`x` is batch × groups × channels × plane, and a weight and a bias are groups × channels."""
    batch, groups, channels, plane = x.dims
    width = min(plane, tile)
    height = 1 if plane % block_elements(x.dtype) else max(min(tile // width, channels), 1)
    for n, g in tk.grid(batch, groups, cores=cores):
        mean, variance = _moments(x[n, g].reshape(-1), tile, buffers)
        rstd = tk.rsqrt(variance + eps)
        sources, targets = (view[n, g].tiles(height, width) for view in (x, out))
        for i in tk.loop(sources.rows):
            # (x - mean) · rstd · weight + bias = x · scale + shift
            own = [load_float32(each[g].tiles(height)[i], buffers)[:, None] for each in parameters]
            scale = own[0] * rstd if own else rstd
            shift = own[1] - mean * scale if own[1:] else -(mean * scale)
            for j in tk.loop(sources.cols):
                result = load_float32(sources[i, j], buffers) * scale + shift
                tk.copy(tk.buffered(tk.cast(result, out.dtype), buffers), targets[i, j])


def _moments(row: tk.View, tile: int, buffers: int) -> tuple[tk.View, tk.View]:
    """The mean and the biased variance. Each tile is centred on its own mean, so that a large one
    costs no precision, and merged as by Chan, Golub and LeVeque:

    δ = mean_tile - mean;  squares += squares_tile + δ² · n · n_tile / (n + n_tile)
    """
    pieces = row.tiles(tile)
    mean, squares = (tk.full(tk.UB(), (1,), 0.0, tk.f32) for _ in range(2))
    for i in tk.loop(pieces.count):
        values = load_float32(pieces[i], buffers)
        size, before = values.shape[0], i * tile
        own = tk.reduce_sum(values) / size
        centred, distance = values - own, own - mean
        step = distance * size / (before + size)
        squares += tk.reduce_sum(centred * centred) + distance * step * before
        mean += step
    return mean, squares / float(row.size)
