"""The values of im2col."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opbase.core.dtypes import Array
from opbase.core.layout import ceil_div


def im2col(patch: Array, *operands: Array, flip: bool) -> Array:
    """The operands are the two sweeps, then the first and count of the rows and of the columns."""
    *sweeps, first, count, term, width = [int(operand.flat[0]) for operand in operands]
    down, across = sweeps[: len(sweeps) // 2], sweeps[len(sweeps) // 2 :]
    return _unfolded(patch, down, across, first, count, flip)[..., term : term + width]


def _unfolded(
    values: Array, down: Sequence[int], across: Sequence[int], first: int, count: int, flip: bool
) -> Array:
    """Works channels first, so that NumPy copies whole rows of the image."""
    height, rows, kernel_h, stride_h, dilation_h, top, spacing_h = down
    width, cols, kernel_w, stride_w, dilation_w, left, spacing_w = across
    tasks, channels = len(values), values.shape[-1]
    image = np.moveaxis(values, -1, 1).reshape(tasks, channels, height, width)
    reach = (
        (rows - 1) * stride_h + (kernel_h - 1) * dilation_h + 1,
        (cols - 1) * stride_w + (kernel_w - 1) * dilation_w + 1,
    )
    padded = np.zeros((tasks, channels, *reach), values.dtype)
    inside = padded[:, :, top::spacing_h, left::spacing_w][:, :, :height, :width]
    if image.size:
        inside[...] = image[:, :, : inside.shape[2], : inside.shape[3]]
    first_row, end_row = first // cols, ceil_div(first + count, cols)
    *outer, row, col = padded.strides
    taps = as_strided(
        padded[:, :, first_row * stride_h :],
        (tasks, channels, kernel_h, kernel_w, end_row - first_row, cols),
        (*outer, row * dilation_h, col * dilation_w, row * stride_h, col * stride_w),
    )
    matrix = (taps[:, :, ::-1, ::-1] if flip else taps).reshape(tasks, -1, taps.shape[4] * cols)
    return matrix[:, :, first % cols :][:, :, :count].mT
