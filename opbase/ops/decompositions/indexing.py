"""Indexing with several tensors, as in NumPy, and other ways to pick elements."""

from collections.abc import Sequence
from math import prod

import numpy as np

from opbase.core.dtypes import DType
from opbase.core.errors import invalid_tensor
from opbase.ops.decompositions.calls import (
    along,
    broadcast_shape,
    cast,
    expanded,
    launch,
    launch_all,
    moved,
    reshaped,
)
from opbase.ops.decompositions.resampling import flipped
from opbase.runtime.memory.tensor import Tensor

Widths = Sequence[tuple[int, int]]  # before and after, for each axis
# `top_k` keeps the best half of each tile. For more than this, sorting is the way.
MOST_TOP_K = 1024


class _Indexing:
    """`indices` has an integer tensor or None for each of the first axes."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self.axes = [axis for axis, each in enumerate(indices) if each is not None]
        tensors = [each for each in indices if each is not None]
        if len(indices) > x.ndim or not tensors:
            raise invalid_tensor(f"{len(indices)} indices do not suit {list(x.shape)}")
        # The picks stand where the indexed axes did, or first if those were apart.
        self.axis = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0
        self.gathered = moved(x, self.axes, self.axis)
        sizes, shape = [x.shape[axis] for axis in self.axes], self.gathered.shape
        before, after = shape[: self.axis], shape[self.axis + len(sizes) :]
        self.joined = (*before, prod(sizes), *after)
        self.picked = (*before, *broadcast_shape(*[each.shape for each in tensors]), *after)
        self.flat = launch("flat_index", *tensors, sizes=sizes) if tensors[1:] else tensors[0]


def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """`x[indices]`."""
    at = _Indexing(x, indices)
    return launch("gather", reshaped(at.gathered, at.joined), at.flat, axis=at.axis)


def index_put(
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    add: bool = False,
    inplace: bool = False,
) -> Tensor:
    """`x` after `x[indices] = values`, or `+=` for each index. With `inplace`, it may be `x`."""
    at = _Indexing(x, indices)
    while values.ndim > len(at.picked) and values.shape[0] == 1:
        values = values[0]
    values = expanded(values, at.picked)
    updates = reshaped(values, (*at.joined[: at.axis], at.flat.size, *at.joined[at.axis + 1 :]))
    is_in_order = at.gathered.strides == x.strides and at.gathered.shape == x.shape
    target, flat = reshaped(at.gathered, at.joined), reshaped(at.flat, [at.flat.size])
    result = scatter(target, flat, updates, at.axis, add, inplace=inplace and is_in_order)
    order = [axis for axis in range(x.ndim) if axis not in at.axes]
    order[at.axis : at.axis] = at.axes
    return reshaped(result, at.gathered.shape).permute(*map(order.index, range(x.ndim)))


def scatter(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, add: bool = False, **attrs: bool
) -> Tensor:
    """The operator `scatter`, or `scatter_add` in any dtype."""
    if not add or x.dtype.is_float or x.dtype is DType.INT32:
        return launch("scatter_add" if add else "scatter", x, indices, updates, axis=axis, **attrs)
    # Atomic copies have no int64, so a few of its bits are added up at a time.
    attrs["inplace"], total = False, cast(x, DType.INT64)
    zeros = launch("fill", shape=x.shape, dtype=DType.INT32)
    wide = cast(updates, DType.INT64)
    step = max(31 - indices.size.bit_length(), 1)
    for shift in range(0, x.dtype.bits, step):
        part = launch("bitwise_and", launch("shift_right", wide, scalar=shift), scalar=2**step - 1)
        sums = launch("scatter_add", zeros, indices, cast(part, DType.INT32), axis=axis, **attrs)
        total = launch("add", total, launch("shift_left", cast(sums, DType.INT64), scalar=shift))
    return cast(total, x.dtype)


def histogram(bins: Tensor, count: int, weights: Tensor) -> Tensor:
    """The sum of the weights in each of `count` bins."""
    zeros = launch("fill", shape=(count,), dtype=weights.dtype)
    flat = [reshaped(each, [bins.size]) for each in (bins, expanded(weights, bins.shape))]
    return scatter(zeros, flat[0], flat[1], 0, add=True, negative=False, inplace=True)


def top_k(x: Tensor, k: int, axis: int, largest: bool) -> list[Tensor]:
    if not MOST_TOP_K < k <= x.shape[axis]:
        return launch_all("top_k", x, k=k, axis=axis, largest=largest)
    return [along(y, axis, slice(k)) for y in launch_all("sort", x, axis=axis, descending=largest)]


def cumsum(x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """An exclusive sum is shifted, since taking `x` off again would lose what a huge one hides."""
    x = flipped(x, [axis]) if reverse else x
    if exclusive and x.shape[axis]:
        widths = [(int(each == axis), 0) for each in range(x.ndim)]
        x = padded(along(x, axis, slice(-1)), widths)
    sums = launch("cumsum", x, axis=axis)
    return flipped(sums, [axis]) if reverse else sums


def padded(x: Tensor, widths: Widths, value: float = 0) -> Tensor:
    """With a border of one value. A negative width takes elements away."""
    if any(max(pair) > 0 for pair in widths):
        x = launch("pad", x, pad_width=np.maximum(widths, 0).tolist(), value=value)
    return cropped(x, widths)


def cropped(x: Tensor, widths: Widths) -> Tensor:
    return x[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in widths)]


def repeated(x: Tensor, counts: Sequence[int]) -> Tensor:
    """Whole copies of `x` along each axis, as `numpy.tile` makes them."""
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    if len(sizes) != len(counts) or min(counts, default=0) < 0:
        raise invalid_tensor(f"cannot repeat {list(x.shape)} by {list(counts)}")
    pairs = list(zip(counts, sizes, strict=True))
    spaced = reshaped(x, [each for size in sizes for each in (1, size)])
    copies = launch("broadcast_to", spaced, shape=[each for pair in pairs for each in pair])
    return reshaped(copies, [count * size for count, size in pairs])
