"""Resizing and cropping."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, round_up
from opbase.ops.cv.images import ImageOperator, to_pixels
from opbase.ops.nn.sliding import pair
from opbase.ops.templates.boxes import move
from opbase.ops.templates.transfers import table
from opbase.runtime.arguments import whole_number
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel


class _Taps(NamedTuple):
    """Along one axis: the source positions of each result, and the weight of the second."""

    sources: list[Array]
    weight: Array

    def interleaved(self, channels: int) -> "_Taps":
        """For a row in which each pixel is that many elements."""
        sources = [
            (each[:, None] * channels + np.arange(channels)).ravel() for each in self.sources
        ]
        return _Taps(sources, np.repeat(self.weight, channels))


@register_kernel("resize")
class Resize(ImageOperator):
    """To `size` (height, width), as PyTorch's `interpolate`; `mode` is nearest or bilinear.

    `scale_factor`, in place of `size`, multiplies the input's height and width.
    """

    temporaries = 8
    benchmark_attrs = {"size": (224, 300)}  # noqa: RUF012

    def init(
        self,
        *,
        size: Sequence[int] | int | None = None,
        scale_factor: float | None = None,
        mode: str = "bilinear",
        align_corners: bool = False,
        channels_last: bool = False,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise OpbaseError("resize needs either size or scale_factor")
        self.size = None if size is None else pair(self.name, "size", size, least=0)
        self.factor = (
            1 if scale_factor is None else self.number("scale_factor", scale_factor, 0, 1e6)
        )
        self.mode = self.choice("mode", mode, ("nearest", "bilinear"))
        self.align_corners, self.channels_last = align_corners, channels_last

    def resized(self, plane: Sequence[int]) -> Sequence[int]:
        if self.size is None and any(side * self.factor % 1 for side in plane):
            raise OpbaseError(
                f"resize: {list(plane)} times {self.factor} is not a whole size; give size instead"
            )
        return self.size or [int(side * self.factor) for side in plane]

    def infer(self, x: Layout) -> Layout:
        batch, channels, *plane = self.planar_shape(x)
        if not all(plane):
            raise invalid_tensor(f"resize needs pixels to start from, and {list(x.shape)} has none")
        return self.result(x, (batch, channels, *self.resized(plane)))

    def _taps(self, before: int, after: int) -> _Taps:
        index = np.arange(after)
        if self.mode == "nearest":
            return _Taps([index * before // after], np.zeros(after))
        # In whole numbers, so that a position on a pixel never rounds to the one before.
        steps, parts = (2 * index + 1) * before - after, 2 * after
        if self.align_corners:
            steps, parts = index * (before - 1), max(after - 1, 1)
        first, rest = np.divmod(np.maximum(steps, 0), parts)
        return _Taps([first, np.minimum(first + 1, before - 1)], rest / parts)

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        axis, channels = (1, x.dims[3]) if self.is_packed(x) else (2, 1)
        down, across = (self._taps(x.dims[n], out.dims[n]) for n in (axis, axis + 1))
        x, out = (v.reshape(-1, v.dims[axis], v.dims[axis + 1] * channels) for v in (x, out))
        _resample(x, out, down, across.interleaved(channels), **tiling)

    def planar_reference(self, x: Array) -> Array:
        for axis, after in zip((2, 3), self.resized(x.shape[2:]), strict=True):
            before = x.shape[axis]
            if self.mode == "nearest":
                x = x.take(np.floor(np.arange(after) * before / after).astype(int), axis)
                continue
            centres = (np.arange(after) + 0.5) * before / max(after, 1) - 0.5
            at = np.linspace(0, before - 1, after) if self.align_corners else centres
            at = at.clip(0, before - 1)
            first, second = (x.take(near(at).astype(int), axis) for near in (np.floor, np.ceil))
            share = at[:, None] % 1 if axis == 2 else at % 1
            x = first * (1 - share) + second * share
        return x

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        for mode in ("nearest", "bilinear"):
            yield Example([(1, 1, 1, 1)], {"size": (3, 1), "mode": mode})
            yield Example([(0, 3, 4, 4)], {"size": (2, 2), "mode": mode})
            yield Example([(2, 3, 37, 53)], {"size": (61, 19), "mode": mode})
            yield Example([(1, 1, 2, 100003)], {"size": (3, 20011), "mode": mode})
            yield Example(
                [(2, 13, 701, 3)], {"size": (7, 1009), "mode": mode, "channels_last": True}
            )
        yield Example([(1, 211, 5, 7)], {"size": (9, 4), "align_corners": True})


def _resample(
    x: tk.View,
    out: tk.View,
    down: _Taps,
    across: _Taps,
    *,
    tile: int,
    buffers: int,
    cores: int | None,
) -> None:
    """On planes × rows × columns. Rows are fetched one by one, and columns are picked in UB."""
    (planes, height, width), ub = out.dims, tk.UB(buffers)
    # Each run of `cols` results reads at most `span` columns, from its entry in `starts` on.
    cols = min(width, max(tile * width // max(x.dims[2], width) // 32 * 32, 1))
    edges = np.arange(0, width, cols)
    starts = np.minimum.reduceat(across.sources[0], edges)
    span = int((np.maximum.reduceat(across.sources[-1], edges) - starts).max()) + 1
    picks = [table(each - np.repeat(starts, cols)[:width], tk.i32) for each in across.sources]
    row_weights, column_weights = table(down.weight, tk.f32), table(across.weight, tk.f32)
    lines = max(tile // round_up(max(span, cols), 32), 1)
    depth, rows = min(planes, lines), min(height, max(lines // planes, 1))
    targets = out.tiles(depth, rows, cols)
    for p, i, j in tk.grid(*targets.counts, cores=cores):
        target, own_planes = targets[p, i, j], x.tiles(depth, *x.dims[1:])[p, 0, 0]
        strip = own_planes[..., tk.lookup(starts.tolist(), j) :][..., :span]
        positions = [tk.copy(each.tiles(cols)[j], ub) for each in picks]
        corners = []
        for sources in down.sources:
            fetched = tk.alloc(ub, (*target.shape[:2], strip.shape[2]), x.dtype)
            for r in tk.loop(target.shape[1]):
                tk.copy(strip[:, tk.lookup(sources.tolist(), i * rows + r)], fetched[:, r])
            corners.append([tk.take(fetched, each) for each in positions])
        result = corners[0][0]
        if len(corners) > 1:
            sideways = tk.copy(column_weights.tiles(cols)[j], ub)
            upper, lower = (_blend(left, right, sideways) for left, right in corners)
            downwards = tk.copy(row_weights.tiles(rows)[i][:, None], ub)
            result = to_pixels(_blend(upper, lower, downwards), out.dtype)
        tk.copy(tk.buffered(result, buffers), target)


def _blend(first: tk.View, second: tk.View, share: tk.View) -> tk.View:
    first = tk.cast(first, tk.f32)
    return first + (tk.cast(second, tk.f32) - first) * share


@register_kernel("crop")
class Crop(ImageOperator):
    """`height` rows from `top`, and `width` columns from `left`."""

    ulps = 0
    benchmark_attrs = {"top": 3, "left": 5, "height": 24, "width": 24}  # noqa: RUF012

    def init(
        self, *, top: int, left: int, height: int, width: int, channels_last: bool = False
    ) -> None:
        self.channels_last = channels_last
        top, left, height, width = (
            whole_number(n, "crop: an edge", least=0) for n in (top, left, height, width)
        )
        self.rows, self.cols = slice(top, top + height), slice(left, left + width)

    def infer(self, x: Layout) -> Layout:
        batch, channels, height, width = self.planar_shape(x)
        if self.rows.stop > height or self.cols.stop > width:
            raise invalid_tensor(
                f"crop reaches row {self.rows.stop} and column {self.cols.stop} of an image of "
                f"{height} by {width}"
            )
        kept = [part.stop - part.start for part in (self.rows, self.cols)]
        return self.result(x, (batch, channels, *kept))

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        kept = x[:, self.rows, self.cols] if self.is_packed(x) else x[..., self.rows, self.cols]
        move(kept, out, **tiling)

    def planar_reference(self, x: Array) -> Array:
        return x[..., self.rows, self.cols]

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        box = {"top": 1, "left": 2, "height": 11, "width": 13}
        yield Example([(2, 3, 17, 19)], box)
        yield Example([(2, 17, 19, 3)], {**box, "channels_last": True})
        yield Example([(1, 1, 3, 100003)], {**box, "height": 1, "width": 100001})
        yield Example([(1, 1, 3, 3)], {**box, "height": 0, "width": 1})
