"""Sliding windows on the vector unit.

A patch of several planes is turned so that the planes are innermost. Every tap of the window is
then an aligned slice of it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.layout import block_elements, ceil_div
from opbase.ops.blas.gemm import Span, span, steps
from opbase.ops.nn.sliding import Axes, Box, Boxes, has_channels_last

_LEAST_PLANES, _MOST_PLANES = 8, 256


class PlaneBlock(NamedTuple):
    """One point of the grid: a box of outputs in some planes of one image."""

    image: tk.Int
    planes: Span
    boxes: Boxes
    number: tk.Int

    @property
    def box(self) -> Box:
        return self.boxes.under(self.number)

    def full(self, value: float) -> tk.View:
        box = self.box
        return tk.full(
            tk.UB(), (box.down.windows, box.across.windows, self.planes[1]), value, tk.f32
        )

    def parts(self) -> Iterator[tuple[Span, Box]]:
        """A loop over the parts of the kernel: the taps of each, and the box as it sees it."""
        for part in steps(self.boxes.parts, 1):
            yield (part * self.boxes.taps, self.boxes.taps), self.boxes.under(self.number, part)

    def taps(self, images: tk.View, padding: float) -> Iterator[tk.View]:
        """A loop over the window, with what each tap sees for every output."""
        for _, box in self.parts():
            patch = self.load(images, box, padding)
            for row, col in taps_in(box):
                yield tap(patch, box, row, col)

    def filled_patch(self, box: Box, value: float) -> tk.View:
        """A padded patch with one value throughout."""
        width = box.across.reach
        if isinstance(box.across.size, int) and isinstance(box.across.before, int):
            width = tk.maximum(width, box.across.before + box.across.size)
        shape = (box.down.reach, width, self.planes[1])
        return tk.fill(tk.alloc(tk.UB(), shape, tk.f32), value)

    def load(self, images: tk.View, box: Box, padding: float) -> tk.View:
        tile = _planes_last(box.patch(images[self.image], self.planes), images)
        tile = tile.reshape(box.down.size, box.across.size, self.planes[1])
        # A single plane is packed into rows, so that its taps would not be aligned.
        if tile.dims[2] > 1 and not any(axis.is_padded for axis in self.boxes.axes):
            return tile
        patch = self.filled_patch(box, padding)
        tk.copy(tile, inside(patch, box))
        return patch

    def load_outputs(self, images: tk.View) -> tk.View:
        box = self.box
        tile = _planes_last(self._outputs(images), images)
        return tile.reshape(box.down.windows, box.across.windows, self.planes[1])

    def store(self, result: tk.View, out: tk.View) -> None:
        _store(result.reshape(self.box.pixels, self.planes[1]), self._outputs(out), out)

    def add_patch(self, patch: tk.View, box: Box, images: tk.View) -> None:
        """Adds a padded patch to the images, where neighbouring blocks may overlap it."""
        target = box.patch(images[self.image], self.planes)
        tile = tk.copy(inside(patch, box), tk.UB()).reshape(*target.shape[1:], self.planes[1])
        _store(tile, target, images, atomic=True)

    def _outputs(self, images: tk.View) -> tk.View:
        flat = images[self.image].reshape(images.dims[1], -1)
        return flat.window((*self.planes, 1), (self.box.first, self.box.pixels, 1))


def blocks(images: tk.View, axes: Axes, tile: int, cores: int | None) -> Iterator[PlaneBlock]:
    """The grid. A padded patch has about `tile` elements."""
    batch, count = images.dims[:2]
    least = block_elements(images.dtype) if has_channels_last(images) else _LEAST_PLANES
    planes, pixels = _block_size(tk.chip(), batch, count, axes, tile, least)
    boxes = Boxes(axes, pixels, room=max(tile // planes, 1))
    for image, group, number in tk.grid(batch, ceil_div(count, planes), boxes.count, cores=cores):
        yield PlaneBlock(image, span(count, planes, group), boxes, number)


def taps_in(box: Box) -> Iterator[tuple[tk.Int, tk.Int]]:
    for row in tk.loop(box.down.kernel):
        for col in tk.loop(box.across.kernel):
            yield row, col


def tap(patch: tk.View, box: Box, row: tk.Int, col: tk.Int) -> tk.View:
    down, across = box.down, box.across
    return patch.window(
        (row * down.dilation, down.windows, down.stride),
        (col * across.dilation, across.windows, across.stride),
        (0, patch.shape[2], 1),
    )


def inside(patch: tk.View, box: Box) -> tk.View:
    """The part of a padded patch that lies in the image."""
    rows, cols = ((sweep.before, sweep.size, 1) for sweep in (box.down, box.across))
    return patch.window(rows, cols, (0, patch.shape[2], 1))


def _planes_last(part: tk.View, images: tk.View) -> tk.View:
    order = (*range(1, part.ndim), 0)
    if has_channels_last(images):
        return tk.cast(tk.copy(part.permute(*order), tk.UB(2)), tk.f32)
    return tk.transpose(tk.cast(tk.copy(part, tk.UB(2)), tk.f32), *order)


def _store(tile: tk.View, part: tk.View, images: tk.View, atomic: bool = False) -> None:
    """The reverse of `_planes_last`."""
    if has_channels_last(images):
        part = part.permute(*range(1, part.ndim), 0)
    else:
        tile = tk.transpose(tile, tile.ndim - 1, *range(tile.ndim - 1))
    tk.copy(tk.buffered(tk.cast(tile, images.dtype), 2), part, atomic=atomic)


def _block_size(
    chip: Chip, batch: int, count: int, axes: Axes, tile: int, least: int
) -> tuple[int, int]:
    """The planes and the most output pixels of a block.

    More planes fill the vector unit better, and more rows load less of the image twice.
    """
    down, across = axes
    width = max(across.reach(across.windows), across.before + across.size)
    planes = _MOST_PLANES
    while planes > least and (
        planes * down.reach(min(down.windows, 4)) * width > tile
        or batch * ceil_div(count, planes) * ceil_div(down.windows, 4) < chip.vector_cores
    ):
        planes //= 2
    rows = (tile // planes // width - down.reach(1)) // down.stride + 1
    return planes, max(rows, 1) * across.windows
