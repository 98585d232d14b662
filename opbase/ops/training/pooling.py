"""The gradients of pooling, and the indices of its maxima."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.errors import invalid_tensor
from opbase.core.layout import Layout, Shape
from opbase.ops.nn.planes import PlaneBlock, blocks, tap, taps_in
from opbase.ops.nn.pooling import AvgPool2d, Pooling, as_one_image, counts_in
from opbase.ops.nn.sliding import Axis, Box, Padding, Sizes, padded, pair, unpadded, windows_of
from opbase.ops.templates.compose import inline
from opbase.runtime.operators.examples import Example
from opbase.runtime.operators.registry import register_kernel

_EXACT_IN_FLOAT32 = 1 << 24


@register_kernel("max_pool2d_with_indices")
class MaxPool2dWithIndices(Pooling):
    """`max_pool2d`, and where in its plane each value lies, as int64.

    Of equal values the first counts, and of several NaNs the last.
    """

    def infer(self, x: Layout) -> Sequence[Layout]:
        result = self.pooled(x)
        if x.shape[2] * x.shape[3] > _EXACT_IN_FLOAT32:
            raise invalid_tensor(f"{self.name} takes planes of at most 2²⁴ elements")
        return result, Layout.dense(result.shape, tk.i64)

    def compute(
        self,
        x: tk.View,
        out: tk.View,
        places: tk.View,
        *,
        tile: int = 8192,
        cores: int | None = None,
    ) -> None:
        x, out, places = as_one_image(x, out, places)
        for block in blocks(x, self.axes(x.dims), tile, cores):
            largest, winner = block.full(-np.inf), block.full(0)
            for (first, _), box in block.parts():
                patch = block.load(x, box, -np.inf)
                for row, col in taps_in(box):
                    seen = tap(patch, box, row, col)
                    wins = (seen > largest) | tk.not_equal(seen, seen)
                    tk.where(wins, first + row * box.across.kernel + col, winner, out=winner)
                    tk.maximum(largest, seen, out=largest)
            block.store(largest, out)
            block.store(self.saved(block, winner), places)

    def saved(self, block: PlaneBlock, taps: tk.View) -> tk.View:
        """The places, from the number of a tap in each window."""
        (down, across), box = block.boxes.axes, block.box
        rows = tk.floor((taps + 0.5) * (1 / across.kernel))
        cols = taps - rows * float(across.kernel)
        top, left = tk.unravel(box.first, (down.windows, across.windows))
        ys = _coordinates(down, top, box.down.windows, rows, 2)
        xs = _coordinates(across, left, box.across.windows, cols, 1)
        return tk.cast(ys * float(across.size) + xs, tk.i32)

    def reference(self, x: Array) -> tuple[Array, Array]:
        axes, plane = self.axes(x.shape), x.shape[2:]
        places = np.arange(plane[0] * plane[1], dtype=float).reshape(1, 1, *plane)
        seen = windows_of(padded(x.astype(float), axes, -np.inf), axes)
        at = windows_of(padded(places, axes, -1), axes)
        largest, found = np.full(seen.shape[:4], -np.inf), np.full(seen.shape[:4], -1)
        for row, col in np.ndindex(self.kernel):
            value, place = seen[..., row, col], at[..., row, col]
            wins = ((value > largest) | np.isnan(value) | (found < 0)) & (place >= 0)
            largest, found = np.where(wins, value, largest), np.where(wins, place, found)
        return largest, found.astype(np.int64)


def _coordinates(axis: Axis, first: tk.Int, count: tk.Int, taps: tk.View, inner: int) -> tk.View:
    """Where those taps of some windows lie. Only tap 0 can win in the padding, and it moves in."""
    starts = tk.arange(count, tk.f32, first) * float(axis.stride) - float(axis.before)
    inside = starts + tk.relu(-tk.floor(starts / float(axis.dilation))) * float(axis.dilation)
    column = (..., *[None] * inner)
    result: tk.View = tk.maximum(taps * float(axis.dilation) + starts[column], inside[column])
    return result


@register_kernel("max_pool2d_grad")
class MaxPool2dGrad(Pooling):
    """The gradient of `max_pool2d` for `x`. It goes to the first largest in each window."""

    def infer(self, x: Layout, grad_out: Layout) -> Layout:
        self.check_same_dtype(x, grad_out)
        if grad_out.shape != (shape := self.pooled(x).shape):
            raise invalid_tensor(
                f"max_pool2d_grad needs grad_out of shape {list(shape)}, not {list(grad_out.shape)}"
            )
        return Layout.dense(x.shape, x.dtype)

    def compute(
        self,
        x: tk.View,
        grad_out: tk.View,
        out: tk.View,
        *,
        tile: int = 6144,
        cores: int | None = None,
    ) -> None:
        inline("fill", [], [out], shape=out.dims, dtype=out.dtype, value=0)
        x, grad_out, out = as_one_image(x, grad_out, out)
        for block in blocks(x, self.axes(x.dims), tile, cores):
            largest = block.full(-np.inf)
            for _, box in block.parts():
                patch = block.load(x, box, -np.inf)
                for row, col in taps_in(box):
                    tk.maximum(largest, tap(patch, box, row, col), out=largest)
            pending = block.load_outputs(grad_out)
            for _, box in block.parts():
                if block.boxes.parts > 1:
                    patch = block.load(x, box, -np.inf)
                block.add_patch(_route_to_maxima(patch, block, box, largest, pending), box, out)

    def reference(self, x: Array, grad_out: Array) -> Array:
        axes = self.axes(x.shape)
        images = padded(x, axes, -np.inf)
        taps = self.kernel[0] * self.kernel[1]
        winners = windows_of(images, axes).reshape(*grad_out.shape, taps).argmax(-1)
        grads = np.zeros_like(images)
        for number, (row, col) in enumerate(np.ndindex(self.kernel)):
            windows_of(grads, axes)[..., row, col] += np.where(winners == number, grad_out, 0)
        return unpadded(grads, axes)

    @classmethod
    def example(cls, shape: Shape, attrs: Mapping[str, Any]) -> Example:
        return Example([shape, cls(**attrs).pooled(Layout.dense(shape, tk.f32)).shape], attrs)


def _route_to_maxima(
    patch: tk.View, block: PlaneBlock, box: Box, largest: tk.View, pending: tk.View
) -> tk.View:
    """A patch of gradients: each goes from `pending` to the first tap that is largest or NaN."""
    grads = block.filled_patch(box, 0)
    for row, col in taps_in(box):
        seen, sums = tap(patch, box, row, col), tap(grads, box, row, col)
        wins = tk.bitwise_or(tk.equal(seen, largest), tk.not_equal(seen, seen))
        tk.add(sums, tk.where(wins, pending, 0), out=sums)
        tk.where(wins, 0, pending, out=pending)
    return grads


@register_kernel("avg_pool2d_grad")
class AvgPool2dGrad(AvgPool2d):
    """The gradient of `avg_pool2d` for an input whose height and width are `input_size`."""

    def init(  # type: ignore[override]
        self,
        *,
        input_size: Sizes,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().init(
            kernel_size=kernel_size, stride=stride, padding=padding, ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
        )  # fmt: skip
        self.size = pair(self.name, "input_size", input_size)

    def infer(self, grad_out: Layout) -> Layout:
        x = Layout.dense((*grad_out.shape[:2], *self.size), grad_out.dtype)
        if grad_out.shape != (shape := super().infer(x).shape):
            raise invalid_tensor(
                f"{self.name} needs grad_out of shape {list(shape)}, not {list(grad_out.shape)}"
            )
        return x

    def compute(
        self, grad_out: tk.View, out: tk.View, *, tile: int = 6144, cores: int | None = None
    ) -> None:
        inline("fill", [], [out], shape=out.dims, dtype=out.dtype)
        (grad_out, out), axes = as_one_image(grad_out, out), self.axes(out.dims)
        for block in blocks(out, axes, tile, cores):
            counts = counts_in(block._replace(boxes=block.boxes.over(self.counted(axes))))
            shares = block.load_outputs(grad_out) / counts
            for _, box in block.parts():
                grads = block.filled_patch(box, 0)
                for row, col in taps_in(box):
                    tk.add(sums := tap(grads, box, row, col), shares, out=sums)
                block.add_patch(grads, box, out)

    def reference(self, grad_out: Array) -> Array:
        axes = self.axes((*grad_out.shape[:2], *self.size))
        counted = self.counted(axes)
        ones = padded(np.ones((1, 1, counted[0].size, counted[1].size)), counted)
        shares = grad_out / windows_of(ones, counted).sum((4, 5))
        grads = padded(np.zeros((*grad_out.shape[:2], *self.size)), axes)
        for row, col in np.ndindex(self.kernel):
            windows_of(grads, axes)[..., row, col] += shares
        return unpadded(grads, axes)

    @classmethod
    def example(cls, shape: Shape, attrs: Mapping[str, Any]) -> Example:
        attrs = {key: value for key, value in attrs.items() if key != "dilation"}
        pooled = AvgPool2d(**attrs).pooled(Layout.dense(shape, tk.f32))
        return Example([pooled.shape], {**attrs, "input_size": shape[2:]})

    @classmethod
    def examples(cls, rng: np.random.Generator, dtype: DType) -> Iterable[Example]:
        yield from super(AvgPool2d, cls).examples(rng, dtype)
        attrs = {"kernel_size": 3, "stride": 2, "padding": 1, "count_include_pad": False}
        yield cls.example((2, 5, 11, 13), attrs)
