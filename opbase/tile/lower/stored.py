"""From a view's elements to the bytes of its operand, as the operand's format stores them."""

from collections.abc import Sequence

import numpy as np

from hwmodel.program.addresses import Ints
from opbase.core.dtypes import Format
from opbase.core.layout import BLOCK_BYTES, Layout, block_elements, dense_strides
from opbase.tile.ir.memory import Ref


class StoredLayout:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._bits = layout, layout.dtype.bits

    def bounds(self, low: Ints, high: Ints, view: Ref) -> tuple[Ints, Ints]:
        """The first byte and the end of a view that moves from one offset to the other."""
        layout = self._layout
        below = above = 0
        for size, step in zip(view.dims, view.strides, strict=True):
            reach = (size - 1) * step
            below, above = below + min(reach, 0), above + max(reach, 0)
        low = low + below if below else low
        if layout.format.is_blocked:
            return self._block_starts(low), np.full(len(low), layout.span_bytes)
        starts, end = self.in_bytes(low), self._bytes(high + (above + 8 // min(self._bits, 8)))
        return starts, np.minimum(np.maximum(end, starts + 1), layout.span_bytes)

    def boxes(
        self, offsets: Ints, sizes: list[Ints], strides: Sequence[int]
    ) -> tuple[Ints, Ints, tuple[int, ...]]:
        """Starts, shapes and strides in bytes. The view's axes stay in order, and one is added."""
        if self._layout.format.is_blocked:
            return self._blocked_boxes(offsets, sizes, strides)
        # Two packed elements side by side are one byte.
        pairs = [self._bits < 8 and stride == 1 for stride in strides]
        shape = [-(-size // 2) if pair else size for size, pair in zip(sizes, pairs, strict=True)]
        steps = [1 if p else s * self._bits // 8 for s, p in zip(strides, pairs, strict=True)]
        shape.append(np.full(len(offsets), max(self._bits // 8, 1)))
        return self.in_bytes(offsets), np.stack(shape, axis=1), (*steps, 1)

    def in_bytes(self, offsets: Ints) -> Ints:
        """Data may point outside the operand. The checks report that, and timing goes on."""
        return np.minimum(np.maximum(self._bytes(offsets), 0), self._layout.span_bytes - 1)

    def _bytes(self, elements: Ints) -> Ints:
        return elements * (self._bits // 8) if self._bits >= 8 else elements * self._bits // 8

    def _block_steps(self) -> tuple[int, list[int]]:
        """The axis that is cut into blocks, and the bytes of a step on each: there, of a block."""
        layout = self._layout
        c0 = block_elements(layout.dtype)
        steps = [step // c0 * BLOCK_BYTES for step in dense_strides(layout.storage_shape)]
        if layout.format is Format.NZ:  # (..., N1, M1, 16, C0)
            return layout.ndim - 1, [*steps[:-4], BLOCK_BYTES, steps[-4]]
        if layout.format is Format.NC1HWC0:
            return 1, steps[:4]
        _, _, height, width = layout.shape  # FRACTAL_Z is (C1 * H * W, N1, 16, C0)
        return 1, [BLOCK_BYTES, height * width * steps[0], width * steps[0], steps[0]]

    def _block_starts(self, offsets: Ints) -> Ints:
        layout, (blocked, steps) = self._layout, self._block_steps()
        index = list(np.unravel_index(offsets.clip(0, layout.size - 1), layout.shape))
        index[blocked] //= block_elements(layout.dtype)
        return np.asarray(np.dot(steps, index), np.int64)

    def _blocked_boxes(
        self, offsets: Ints, sizes: list[Ints], strides: Sequence[int]
    ) -> tuple[Ints, Ints, tuple[int, ...]]:
        layout, (blocked, steps) = self._layout, self._block_steps()
        dense, c0 = dense_strides(layout.shape), block_elements(layout.dtype)
        long_axes = [axis for axis, size in enumerate(layout.shape) if size > 1]
        shape, stored, starts = [], [], self._block_starts(offsets)
        for size, stride in zip(sizes, strides, strict=True):
            axis = next((a for a in long_axes if dense[a] <= stride), None)
            reach = int(size.max(initial=0)) * stride
            if axis is not None and axis >= blocked and reach > dense[blocked - (axis == blocked)]:
                # A reshape has joined the blocked axis with others, whose blocks follow each other.
                step = steps[-1] if axis > blocked else BLOCK_BYTES
                inside = offsets % dense[blocked - 1] if axis > blocked else offsets
                starts = self._block_starts(offsets - inside) + inside // c0 * step
                shape.append(-(-size * stride // c0))
                stored.append(step)
            elif axis == blocked:
                first = offsets // dense[axis] % layout.shape[axis] % c0
                shape.append((first + (size - 1) * (stride // dense[axis])) // c0 + 1)
                stored.append(steps[axis])
            else:
                shape.append(size)
                stored.append(0 if axis is None else stride // dense[axis] * steps[axis])
        shape.append(np.full(len(offsets), BLOCK_BYTES))
        return starts, np.stack(shape, axis=1), (*stored, 1)
