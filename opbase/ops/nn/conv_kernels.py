"""Convolution on the cube unit, as a matrix product whose image operand is unfolded on the fly.

Images are N × groups × channels × H × W here. In the forward product M is pixels, N is output
channels, and K is input channels times taps.
"""

from collections.abc import Callable

import opbase.tile as tk
from opbase.core.layout import BLOCK_BYTES, ceil_div, round_up
from opbase.ops.blas.epilogue import Output, Place
from opbase.ops.blas.gemm import (
    Loader,
    Span,
    add_parts,
    copier,
    multiply_tiles,
    new_accumulator,
    span,
    steps,
)
from opbase.ops.blas.policy import Policy
from opbase.ops.nn.sliding import Axes, Box, Boxes

# Brings to L1 a group's weights for some input and some output channels, as K × N.
WeightLoader = Callable[[tk.Int, Span, Span, tk.Space], tk.View]


def convolve(
    images: tk.View,
    weights: WeightLoader,
    out: tk.View,
    output: Output,
    axes: Axes,
    policy: Policy,
    *,
    bias: tk.View | None = None,
    flip: bool = False,
    hf32: bool = False,
) -> None:
    """`bias` has a row for each group. `output` says what to do on the way to `out`."""
    batch, groups, channels = images.dims[:3]
    features, taps = out.dims[2], axes[0].kernel * axes[1].kernel
    output = output._replace(view=out.reshape(batch, groups, features, -1).T)
    boxes, width, depth = Boxes(axes, policy.l1[0]), policy.l1[1], max(policy.l1[2] // taps, 1)
    # A patch takes the room of whole blocks of channels, so it may as well hold them.
    block = round_up(depth, BLOCK_BYTES // images.dtype.itemsize)
    grid = tk.grid(batch, groups, boxes.count, ceil_div(features, width), cores=policy.cores)
    for image, group, number, j in grid:
        box, cols = boxes[number], span(features, width, j)
        sums = new_accumulator(box.pixels, cols[1], images, policy)
        row = None
        if bias is not None:
            row = tk.copy(bias[group].window((*cols, 1)), tk.L1(policy.l0_slots))
        for outer in steps(channels, block):
            loaded = span(channels, block, outer)
            patch = _load_patch(images[image, group], loaded, box, policy)
            for inner in steps(loaded[1], depth):
                first, count = span(loaded[1], depth, inner)
                tile = weights(group, (loaded[0] + first, count), cols, tk.L1(policy.buffers))
                loaders = _unfolder(patch, box, first * taps, flip), copier(tile)
                is_first = (outer == 0) & (inner == 0)
                multiply_tiles(sums, loaders, count * taps, policy, is_first, row, hf32)
        output.drain(sums, Place((image, group), box.first, cols[0], box.pixels, cols[1]), policy)


def correlate(
    images: tk.View, grads: tk.View, out: tk.View, axes: Axes, policy: Policy, hf32: bool
) -> None:
    """The gradient of the weights: M is output channels, N is channels times taps, K is pixels."""
    batch, groups, features = grads.dims[:3]
    grads, out = grads.reshape(batch, groups, features, -1), out.reshape(groups, features, -1)
    taps, terms = axes[0].kernel * axes[1].kernel, out.dims[2]
    height, width = policy.l1[0], policy.l1[1] // taps * taps or policy.l1[1]
    boxes = Boxes(axes, policy.l1[2])
    share = ceil_div(batch * boxes.count, policy.split_k)
    parts = ceil_div(batch * boxes.count, share)
    partial = tk.scratch((parts, *out.dims), tk.f32) if parts > 1 else out[None]
    counts = (parts, groups, ceil_div(features, height), ceil_div(terms, width))
    for part, group, i, j in tk.grid(*counts, cores=policy.cores):
        rows, cols = span(features, height, i), span(terms, width, j)
        sums = new_accumulator(rows[1], cols[1], images, policy)
        first, count = span(batch * boxes.count, share, part)
        skipped = cols[0] % taps
        some = cols[0] // taps, tk.ceil_div(skipped + cols[1], taps)
        for step in tk.loop(count):
            image, number = tk.unravel(first + step, (batch, boxes.count))
            box = boxes[number]
            grad = grads[image, group].window((*rows, 1), (box.first, box.pixels, 1))
            loaders = (
                copier(tk.copy(grad, tk.L1(policy.buffers))),
                _unfolder(_load_patch(images[image, group], some, box, policy), box, skipped),
            )
            multiply_tiles(sums, loaders, box.pixels, policy, step == 0, None, hf32)
        tk.copy(sums, partial[part, group].window((*rows, 1), (*cols, 1)))
    if parts > 1:
        tk.barrier()
        add_parts(partial, Output(out), policy, None)


def _load_patch(image: tk.View, channels: Span, box: Box, policy: Policy) -> tk.View:
    """What lies under a box, with the channels innermost as the hardware has them."""
    part = box.patch(image, channels)
    return tk.copy(part.permute(*range(1, part.ndim), 0), tk.L1(policy.buffers))


def _unfolder(patch: tk.View, box: Box, skipped: tk.Int, flip: bool = False) -> Loader:
    def unfold(space: tk.Space, windows: Span, terms: Span) -> tk.View:
        terms = (skipped + terms[0], terms[1])
        return tk.im2col(patch, space, box.down, box.across, windows, terms, flip=flip)

    return unfold
