"""Resizing and cropping."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, round_up
from opbase.ops.boxes import move
from opbase.ops.cv.images import ImageOperator, to_pixels
from opbase.runtime.arguments import as_shape, whole_number
from opbase.runtime.examples import Example
from opbase.runtime.registry import register_kernel


class _Taps(NamedTuple):
    """Along one axis: the source positions of each result, and the weight of the second."""

    sources: list[Array]
    weight: Array


@register_kernel("resize")
class Resize(ImageOperator):
    """To `size` (height, width), as PyTorch's `interpolate`; `mode` is nearest or bilinear."""

    temporaries = 8
    benchmark_attrs = {"size": (224, 300)}  # noqa: RUF012

    def init(
        self,
        *,
        size: Sequence[int],
        mode: str = "bilinear",
        align_corners: bool = False,
        channels_last: bool = False,
    ) -> None:
        self.size, self.channels_last = as_shape(size), channels_last
        self.mode, self.align_corners = (
            self.choice("mode", mode, ("nearest", "bilinear")),
            align_corners,
        )
        if len(self.size) != 2:
            raise OpbaseError(f"resize: size is [height, width], not {list(self.size)}")

    def infer(self, x: Layout) -> Layout:
        batch, channels, *plane = self.planar_shape(x)
        if not all(plane):
            raise invalid_tensor(f"resize needs pixels to start from, and {list(x.shape)} has none")
        return self.result(x, (batch, channels, *self.size))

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
        """Rows are fetched one by one, and columns picked in UB from the span that a tile needs."""
        axis, channels = (1, x.dims[3]) if self.is_packed(x) else (2, 1)
        down, across = (self._taps(x.dims[axis + n], self.size[n]) for n in range(2))
        x, out = (v.reshape(-1, v.dims[axis], v.dims[axis + 1] * channels) for v in (x, out))
        sources = [
            (each[:, None] * channels + np.arange(channels)).ravel() for each in across.sources
        ]
        planes, height, width = out.dims
        cols = min(width, max(tiling["tile"] * width // max(x.dims[2], width) // 32 * 32, 1))
        edges = np.arange(0, width, cols)
        starts = np.minimum.reduceat(sources[0], edges)
        span = int((np.maximum.reduceat(sources[-1], edges) - starts).max()) + 1
        lines = max(tiling["tile"] // round_up(max(span, cols), 32), 1)
        box = (min(planes, lines), min(height, max(lines // planes, 1)), cols)
        picks = [_table(each - np.repeat(starts, cols)[:width], tk.i32) for each in sources]
        weights = _table(down.weight, tk.f32), _table(np.repeat(across.weight, channels), tk.f32)
        targets, ub = out.tiles(*box), tk.UB(tiling["buffers"])
        for p, i, j in tk.grid(*targets.counts, cores=tiling["cores"]):
            target = targets[p, i, j]
            strip = x.tiles(box[0], *x.dims[1:])[p, 0, 0][:, :, tk.lookup(starts.tolist(), j) :][
                :, :, :span
            ]
            positions = [tk.copy(table.tiles(cols)[j], ub) for table in picks]
            values = []
            for rows in down.sources:
                tile = tk.alloc(ub, (*target.shape[:2], strip.shape[2]), x.dtype)
                for r in tk.loop(target.shape[1]):
                    tk.copy(strip[:, tk.lookup(rows.tolist(), i * box[1] + r)], tile[:, r])
                values.append([tk.take(tile, each) for each in positions])
            if self.mode == "nearest":
                result = values[0][0]
            else:
                sideways = tk.copy(weights[1].tiles(cols)[j], ub)
                upper, lower = (_blend(left, right, sideways) for left, right in values)
                downwards = tk.copy(weights[0].tiles(box[1])[i][:, None], ub)
                result = to_pixels(_blend(upper, lower, downwards), out.dtype)
            tk.copy(tk.buffered(result, ub.slots), target)

    def planar_reference(self, x: Array) -> Array:
        for axis, after in zip((2, 3), self.size, strict=True):
            before = x.shape[axis]
            if self.mode == "nearest":
                x = x.take(np.floor(np.arange(after) * before / after).astype(int), axis)
                continue
            centres = np.clip(
                (np.arange(after) + 0.5) * before / max(after, 1) - 0.5, 0, before - 1
            )
            at = np.linspace(0, before - 1, after) if self.align_corners else centres
            share = np.expand_dims(at % 1, 1) if axis == 2 else at % 1
            x = (
                x.take(np.floor(at).astype(int), axis) * (1 - share)
                + x.take(np.ceil(at).astype(int), axis) * share
            )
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


def _table(values: Array, dtype: DType) -> tk.View:
    return tk.constant(values.shape, dtype, lambda: values)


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
        return self.result(
            x, (batch, channels, *[part.stop - part.start for part in (self.rows, self.cols)])
        )

    def compute(self, x: tk.View, out: tk.View, **tiling: Any) -> None:
        move(
            x[:, self.rows, self.cols] if self.is_packed(x) else x[..., self.rows, self.cols],
            out,
            **tiling,
        )

    def planar_reference(self, x: Array) -> Array:
        return x[..., self.rows, self.cols]

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        box = {"top": 1, "left": 2, "height": 11, "width": 13}
        yield Example([(2, 3, 17, 19)], box)
        yield Example([(2, 17, 19, 3)], {**box, "channels_last": True})
        yield Example([(1, 1, 3, 100003)], {**box, "height": 1, "width": 100001})
        yield Example([(1, 1, 3, 3)], {**box, "height": 0, "width": 1})
