"""Convolution on the cube unit, as a matmul whose image operand is unfolded on the fly.

Images are N × groups × channels × H × W here. In the forward pass M is pixels, N is output
channels, and K is input channels times taps.
"""

from collections.abc import Callable

import opbase.tile as tk
from opbase.core.dtypes import Format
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
from opbase.ops.nn.sliding import Axes, Box, Boxes, has_channels_last
from opbase.ops.templates.compose import inline

# Brings to L1 a group's weights for some input channels, output channels and taps, as K × N.
# It gets either all the taps or a single input channel.
WeightLoader = Callable[[tk.Int, Span, Span, Span, tk.Space], tk.View]

# With more, the weights of one input channel could fill L1.
_MOST_TAPS = 256


def with_channels_last(images: tk.View) -> tk.View:
    """im2col needs the channels innermost, so images that lie by planes are converted first."""
    if has_channels_last(images) or images.dims[1] == 1:
        return images
    return inline("format_cast", [images], format=Format.NC1HWC0)[0]


def as_filters(weight: tk.View) -> tk.View:
    """The weights with the channels innermost, in the order in which im2col gives the terms."""
    if has_channels_last(weight) or 1 in (weight.dims[1], weight.dims[2] * weight.dims[3]):
        return weight
    return inline("format_cast", [weight], format=Format.FRACTAL_Z)[0]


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
    boxes = Boxes(axes, policy.l1[0], _patch_room(policy), _MOST_TAPS)
    features, taps, width = out.dims[2], boxes.taps, policy.l1[1]
    output = output._replace(view=out.reshape(batch, groups, features, -1).T)
    depth = max(policy.l1[2] // taps, 1) if boxes.parts == 1 else 1
    # A patch takes the room of whole blocks of channels, so it may as well hold them.
    block = round_up(depth, BLOCK_BYTES // images.dtype.itemsize)
    grid = tk.grid(batch, groups, boxes.count, ceil_div(features, width), cores=policy.cores)
    for image, group, number, j in grid:
        box, cols = boxes.under(number), span(features, width, j)
        acc = new_accumulator(box.pixels, cols[1], images, policy)
        row = None
        if bias is not None:
            row = tk.copy(bias[group].window((*cols, 1)), tk.L1(policy.l0_slots))
        for step in steps(ceil_div(channels, block) * boxes.parts, 1):
            loaded, part = span(channels, block, step // boxes.parts), step % boxes.parts
            seen = boxes.under(number, part)
            patch = _load_patch(images[image, group], loaded, seen, policy)
            for inner in steps(loaded[1], depth):
                first, count = span(loaded[1], depth, inner)
                inputs = loaded[0] + first, count
                tile = weights(group, inputs, cols, (part * taps, taps), tk.L1(policy.buffers))
                loaders = _im2col_loader(patch, seen, first * taps, flip), copier(tile)
                is_first = (step == 0) & (inner == 0)
                multiply_tiles(acc, loaders, count * taps, policy, is_first, row, hf32)
        output.drain(acc, Place((image, group), box.first, cols[0], box.pixels, cols[1]), policy)


def weight_gradient(
    images: tk.View, grads: tk.View, out: tk.View, axes: Axes, policy: Policy, hf32: bool
) -> None:
    """The gradient of the weights: M is output channels, N is channels times taps, K is pixels."""
    batch, groups, features = grads.dims[:3]
    grads, out = grads.reshape(batch, groups, features, -1), out.reshape(groups, features, -1)
    boxes = Boxes(axes, policy.l1[2], _patch_room(policy), policy.l1[1])
    height, terms = policy.l1[0], out.dims[2]
    # A tile takes whole channels, or one part of the kernel of one channel.
    width = boxes.taps * (policy.l1[1] // boxes.taps if boxes.parts == 1 else 1)
    share = ceil_div(batch * boxes.count, policy.split_k)
    parts = ceil_div(batch * boxes.count, share)
    partial = tk.scratch((parts, *out.dims), tk.f32) if parts > 1 else out[None]
    counts = (parts, groups, ceil_div(features, height), ceil_div(terms, width))
    for part, group, i, j in tk.grid(*counts, cores=policy.cores):
        rows, cols = span(features, height, i), span(terms, width, j)
        acc = new_accumulator(rows[1], cols[1], images, policy)
        first, count = span(batch * boxes.count, share, part)
        channels = cols[0] // (boxes.taps * boxes.parts), cols[1] // boxes.taps
        for step in tk.loop(count):
            image, number = tk.unravel(first + step, (batch, boxes.count))
            box = boxes.under(number, j % boxes.parts)
            grad = grads[image, group].window((*rows, 1), (box.first, box.pixels, 1))
            loaders = (
                copier(tk.copy(grad, tk.L1(policy.buffers))),
                _im2col_loader(_load_patch(images[image, group], channels, box, policy), box, 0),
            )
            multiply_tiles(acc, loaders, box.pixels, policy, step == 0, None, hf32)
        tk.copy(acc, partial[part, group].window((*rows, 1), (*cols, 1)))
    if parts > 1:
        tk.barrier()
        add_parts(partial, Output(out), policy, None)


def _patch_room(policy: Policy) -> int:
    """The pixels with which patches of one block of channels take half of L1."""
    return tk.chip().buffers.l1 // (2 * policy.buffers * BLOCK_BYTES)


def _load_patch(image: tk.View, channels: Span, box: Box, policy: Policy) -> tk.View:
    """What lies under a box, with the channels innermost as the hardware has them."""
    part = box.patch(image, channels)
    return tk.copy(part.permute(*range(1, part.ndim), 0), tk.L1(policy.buffers))


def _im2col_loader(patch: tk.View, box: Box, skipped: tk.Int, flip: bool = False) -> Loader:
    def unfold(space: tk.Space, windows: Span, terms: Span) -> tk.View:
        terms = (skipped + terms[0], terms[1])
        return tk.im2col(patch, space, box.down, box.across, windows, terms, flip=flip)

    return unfold
