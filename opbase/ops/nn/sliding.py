"""The geometry of a window that slides over NCHW images, for convolution and pooling."""

from collections.abc import Sequence
from copy import copy
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import opbase.tile as tk
from opbase.core.dtypes import Array, Format
from opbase.core.errors import OpbaseError, invalid_tensor
from opbase.core.layout import Layout, ceil_div
from opbase.ops.templates.boxes import even_part
from opbase.tile.ir.expr import high

Sizes = int | Sequence[int]
Padding = Sizes | str

# A larger box shrinks before the kernel is cut, since each part loads much of the image again.
_AMPLE_PIXELS = 64


class Axis(NamedTuple):
    size: int
    windows: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    spacing: int = 1  # between the image's elements, with zeros in the gaps

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.reach(self.windows) > self.size

    def reach(self, windows: Any) -> Any:
        """How many padded elements that many neighbouring windows cover."""
        return (windows - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    def part(self, first: tk.Int, windows: tk.Int, tap: tk.Int = 0) -> tuple[tk.Int, tk.Sweep]:
        """Where the elements under some windows start, and how the windows move over them."""
        edge = first * self.stride + tap * self.dilation - self.before
        start = tk.minimum(tk.maximum(tk.ceil_div(edge, self.spacing), 0), self.size)
        end = tk.minimum(tk.ceil_div(edge + self.reach(windows), self.spacing), self.size)
        most = ceil_div(self.reach(high(windows)), self.spacing)
        size = tk.bounded(tk.maximum(end - start, 0), 0, most)
        before = tk.maximum(start * self.spacing - edge, 0)
        return start, tk.Sweep(
            size, windows, self.kernel, self.stride, self.dilation, before, self.spacing
        )

    def reversed(self) -> "Axis":
        """The axis of the convolution that carries gradients from the output back to the input."""
        before = self.reach(1) - 1 - self.before
        return Axis(self.windows, self.size, self.kernel, 1, self.dilation, before, 0, self.stride)


Axes = tuple[Axis, Axis]


class Box(NamedTuple):
    """Outputs that follow each other in memory: whole rows, or a part of one row."""

    first: tk.Int
    pixels: tk.Int
    starts: tuple[tk.Int, tk.Int]
    down: tk.Sweep
    across: tk.Sweep

    def patch(self, planes: tk.View, some: tuple[tk.Int, tk.Int]) -> tk.View:
        """What its windows cover of some planes: one run if that is whole rows, else a block."""
        (top, left), (count, height, width) = self.starts, planes.dims
        if isinstance(self.across.size, int) and self.across.size == width:
            run = (top * width, self.down.size * width, 1)
            return planes.reshape(count, height * width).window((*some, 1), run)
        rows, cols = (top, self.down.size, 1), (left, self.across.size, 1)
        return planes.window((*some, 1), rows, cols)


class Boxes:
    """An output image cut into boxes of at most that many pixels, as even as can be.

    The patch under a box has at most `room` elements in each plane. To that end boxes shrink, and a
    large kernel is cut into equal parts of at most `most_taps`: whole rows, or a part of one row.
    """

    def __init__(self, axes: Axes, pixels: int, room: int, most_taps: float = inf) -> None:
        self.axes = down, across = axes
        parts = [part for part in _kernel_parts(axes) if prod(part) <= most_taps]
        while _patch_size(axes, pixels, parts[0]) > room:
            with_fewer_taps = _patch_size(axes, pixels, parts[1]) if parts[1:] else inf
            with_fewer_pixels = _patch_size(axes, pixels // 2, parts[0])
            if pixels > _AMPLE_PIXELS or (pixels > 1 and with_fewer_pixels <= with_fewer_taps):
                pixels //= 2
            else:
                del parts[0]
        self._box, self._part = _box_shape(axes, pixels), parts[0]
        self._counts = ceil_div(down.windows, self._box[0]), ceil_div(across.windows, self._box[1])
        self._part_counts = down.kernel // self._part[0], across.kernel // self._part[1]
        self.count, self.parts = prod(self._counts), prod(self._part_counts)
        self.taps = prod(self._part)  # of one part

    def over(self, axes: Axes) -> "Boxes":
        """The same boxes and parts, for another image."""
        other = copy(self)
        other.axes = axes
        return other

    def under(self, number: tk.Int, part: tk.Int = 0) -> Box:
        """A box, as one part of the kernel sees it."""
        (height, width), (i, j) = self._box, tk.unravel(number, self._counts)
        down, across = (a._replace(kernel=n) for a, n in zip(self.axes, self._part, strict=True))
        row, col = i * height, j * width
        rows, cols = tk.minimum(down.windows - row, height), tk.minimum(across.windows - col, width)
        above, beside = tk.unravel(part, self._part_counts)
        top, vertical = down.part(row, rows, above * down.kernel)
        left, horizontal = across.part(col, cols, beside * across.kernel)
        # A few columns that no window reaches cost less to load than to leave out.
        is_whole_row = self._counts[1] == self._part_counts[1] == 1 and across.before >= 0
        if is_whole_row and across.size <= 2 * across.reach(across.windows):
            horizontal = horizontal._replace(size=across.size)
        return Box(row * across.windows + col, rows * cols, (top, left), vertical, horizontal)


def _kernel_parts(axes: Axes) -> list[tuple[int, int]]:
    """The rows and columns that a part may have, from the whole kernel down to one tap."""
    rows, cols = ([n for n in range(a.kernel, 0, -1) if a.kernel % n == 0] for a in axes)
    return [(n, cols[0]) for n in rows] + [(1, n) for n in cols[1:]]


def _box_shape(axes: Axes, pixels: int) -> tuple[int, int]:
    down, across = axes
    return even_part(down.windows, pixels // across.windows), even_part(across.windows, pixels)


def _patch_size(axes: Axes, pixels: int, part: tuple[int, int]) -> int:
    return prod(
        ceil_div(axis._replace(kernel=taps).reach(windows), axis.spacing)
        for axis, windows, taps in zip(axes, _box_shape(axes, pixels), part, strict=True)
    )


class Sliding:
    """The attributes that convolution and pooling share."""

    def __init__(
        self, name: str, stride: Sizes, padding: Padding, dilation: Sizes, ceil_mode: bool = False
    ) -> None:
        self._name, self._ceil_mode = name, ceil_mode
        self._strides = pair(name, "stride", stride)
        self._dilations = pair(name, "dilation", dilation)
        self._pads: tuple[int, ...] | None = None
        if isinstance(padding, tuple | list) and len(padding) == 4:
            before, after = (pair(name, "padding", half, 0) for half in (padding[:2], padding[2:]))
            self._pads = before + after
        elif padding != "same":
            self._pads = pair(name, "padding", 0 if padding == "valid" else padding, 0) * 2

    def axes(self, image: Sequence[int], kernel: Sequence[int]) -> Axes:
        down, across = (self._axis(n, image[n - 2], kernel[n - 2]) for n in range(2))
        if min(*image[-2:], *kernel[-2:], down.windows, across.windows) < 1:
            raise invalid_tensor(
                f"{self._name}: a window of {[down.reach(1), across.reach(1)]} does not fit an "
                f"image of {list(image[-2:])} with its padding; use a smaller kernel or more "
                f"padding"
            )
        return down, across

    def _axis(self, n: int, size: int, kernel: int) -> Axis:
        stride = self._strides[n]
        axis = Axis(size, ceil_div(size, stride), kernel, stride, self._dilations[n], 0, 0)
        if self._pads is None:
            missing = max(axis.reach(axis.windows) - size, 0)
            return axis._replace(before=missing // 2, after=missing - missing // 2)
        before, after = self._pads[n::2]
        room = size + before + after - axis.reach(1)
        windows = room // axis.stride + 1
        # A window that hangs over the end counts only if it starts before the padding does.
        if self._ceil_mode and room % axis.stride and windows * axis.stride < size + before:
            windows += 1
        return axis._replace(windows=windows, before=before, after=after)


def pair(operator: str, key: str, value: Any, least: int = 1) -> tuple[int, int]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, 2) or not all(type(v) is int and v >= least for v in values):
        others = "; or [top, left, bottom, right], 'same' or 'valid'" if key == "padding" else ""
        raise OpbaseError(
            f"{operator}: {key} must be one or two whole numbers of at least {least}{others}, "
            f"not {value!r}"
        )
    return values[0], values[-1]


def check_images(operator: str, **tensors: Layout) -> None:
    for name, layout in tensors.items():
        if layout.ndim != 4 or layout.format is Format.NZ:
            raise invalid_tensor(
                f"{operator} needs {name} with the 4 axes of an image, not {list(layout.shape)} in "
                f"{layout.format}; use reshape or format_cast"
            )


def has_channels_last(images: tk.View) -> bool:
    return images.dims[1] > 1 and tk.stored_strides(images)[1] == 1


def padded(images: Array, axes: Axes, value: float = 0) -> Array:
    """For references: with enough padding for every window."""
    pads = [(a.before, max(a.reach(a.windows) - a.before - a.size, 0)) for a in axes]
    return np.pad(images, [(0, 0), (0, 0), *pads], constant_values=value)


def windows_of(images: Array, axes: Axes) -> Array:
    """For references: padded images as N, C, output row and column, tap row and column."""
    down, across = axes
    every = sliding_window_view(images, (down.reach(1), across.reach(1)), (2, 3), writeable=True)
    spaced = every[:, :, :: down.stride, :: across.stride, :: down.dilation, :: across.dilation]
    return np.asarray(spaced[:, :, : down.windows, : across.windows])


def unpadded(images: Array, axes: Axes) -> Array:
    down, across = axes
    return images[:, :, down.before :, across.before :][:, :, : down.size, : across.size]
