"""How vector kernels cut tensors into boxes, and move a box between global memory and UB."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import opbase.tile as tk
from opbase.core.dtypes import DType
from opbase.core.layout import SHORT_ROW_BYTES, Shape, block_elements, ceil_div, round_up
from opbase.ops.templates.transfers import (
    is_transposed,
    memory_order,
    read,
    room_for,
    spread_of,
    write,
    write_between,
)

# Timing looks at every point of a grid but skips through loops, so larger grids become loops.
_MOST_POINTS = 8192
VECTOR_LANES = 64  # of float32
_NARROW = VECTOR_LANES // 2
# Wider gaps in one input would shrink the tiles of all the others too far.
_MOST_SHARED_ROOM = 4


def axis_runs(views: Sequence[tk.View], apart: Sequence[int] = ()) -> list[list[int]]:
    """The runs of neighbouring axes that can be joined in all the views, which have one shape.

    Axes in `apart` join only each other. Those of size 1 are left out.
    """
    runs: list[list[int]] = []
    strides = [steps for view in views for steps in (view.strides, tk.stored_strides(view))]
    for axis, size in enumerate(views[0].dims):
        if size == 1:
            continue
        last = runs[-1][-1] if runs else None
        if (
            last is not None
            and (last in apart) == (axis in apart)
            and all(steps[last] == steps[axis] * size for steps in strides)
        ):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def joined(views: Sequence[tk.View], runs: Sequence[Sequence[int]]) -> list[tk.View]:
    dims = views[0].dims
    shape = [prod(dims[axis] for axis in run) for run in runs] or [1]
    return [view.reshape(*shape) for view in views]


def block_of(views: Iterable[tk.View]) -> int:
    """The number of elements to which a tile's rows pad, in the narrowest dtype."""
    return max(block_elements(view.dtype) for view in views)


def grown(box: Shape, shape: Shape, axes: Iterable[int], elements: int, block: int) -> Shape:
    """The box, extended along each of the axes in turn until it has about that many elements."""
    sizes, last = list(box), len(box) - 1
    for axis in axes:
        others = prod(sizes[:last]) * (1 if axis == last else round_up(sizes[last], block))
        room = elements // (others if axis == last else others // sizes[axis])
        sizes[axis] = max(sizes[axis], even_part(shape[axis], room, block if axis == last else 1))
    return tuple(sizes)


def even_part(size: int, most: int, multiple: int = 1) -> int:
    most = max(most // multiple, 1) * multiple
    return size if size <= most else round_up(ceil_div(size, ceil_div(size, most)), multiple)


class Run(NamedTuple):
    """A grid point takes `length` boxes along `axis`, and has come to the one at `step`."""

    axis: int = -1
    length: int = 1
    step: tk.Int = 0


class Box(NamedTuple):
    """One tile's place in a family of views that have the same shape."""

    sizes: Shape
    at: tuple[tk.Int, ...]
    buffers: int
    is_transposed: bool = False  # whether some input is transposed on its way
    run: Run = Run()  # along its axis, `at` counts runs
    by_rows: bool = False  # whether even short rows are copied one by one

    def start(self, axis: int) -> tk.Int:
        run, index = self.run, self.at[axis]
        is_run = axis % len(self.at) == run.axis
        return (index * run.length + run.step if is_run else index) * self.sizes[axis]

    def of(self, view: tk.View) -> tk.View:
        axis, length, step = self.run
        if length == 1:
            return view.tiles(*self.sizes)[self.at]
        # Cut in two steps, all runs but the last look alike.
        whole_run = view.tiles(*replaced(self.sizes, axis, length * self.sizes[axis]))[self.at]
        return along(whole_run, axis, step * self.sizes[axis], self.sizes[axis])

    def load(self, view: tk.View) -> tk.View:
        """An axis that repeats is loaded once, and a transposed tile in the order of its memory."""
        part, transposed = without_repeats(self.of(view)), is_transposed(view)
        if view.ndim > 2 and not view.strides[-1] and is_transposed(view[..., 0]):
            return read(part[..., 0], self.buffers, transposed=True)[..., None]
        # One element of each run looks like a view with gaps, which the next box would load again.
        is_across = transposed and view.strides[-1] > 1 == part.dims[memory_order(view)[-1]]
        if is_across or (self.by_rows and not transposed):
            return tk.copy(part, tk.UB(self.buffers))
        return read(part, self.buffers, transposed)

    def store(self, tile: tk.View, view: tk.View) -> None:
        target = without_repeats(self.of(view))
        tile = spread(tk.cast(tile, view.dtype), target)
        if self.by_rows and not self.is_transposed:
            tk.copy(tk.buffered(tile, self.buffers), target)
        else:
            write(tile, target, self.buffers, self.is_transposed)


def offsets(box: Box, like: tk.View, strides: Sequence[int], dtype: DType = tk.i32) -> tk.View:
    """For each element of the box, the sum of its indices in `like` times the strides.

    The tile has size 1 along an axis whose stride is 0.
    """
    shape, total = box.of(like).shape, None
    for axis, stride in enumerate(strides):
        if stride and like.dims[axis] > 1:
            steps = tk.arange(shape[axis], dtype, box.start(axis))
            steps = (steps * stride if stride > 1 else steps)[(None,) * axis]
            steps = steps[(..., *[None] * (len(shape) - axis - 1))]
            total = steps if total is None else total + steps
    return tk.full(tk.UB(), (1,) * len(shape), 0, dtype) if total is None else total


def index_dtype(count: int) -> DType:
    """int64 is slow, so it counts only what int32 cannot."""
    return tk.i32 if count < 2**31 else tk.i64


def plain_boxes(
    like: tk.View,
    *,
    tile: int,
    buffers: int,
    cores: int | None,
    block: int = 32,
    in_order: int | None = None,
) -> Iterator[Box]:
    """A grid over a view whose axes stay as they are.

    Boxes of one size take effect in row-major order. Along the axis `in_order` a smaller last one
    does too, since it waits for the others.
    """
    sizes = grown((1,) * like.ndim, like.dims, reversed(range(like.ndim)), tile, block)
    ranges = [range(ceil_div(size, part)) for size, part in zip(like.dims, sizes, strict=True)]
    grids = [ranges]
    if in_order is not None and like.dims[in_order] % sizes[in_order]:
        whole = ranges[in_order]
        grids = [[*ranges[:in_order], r, *ranges[in_order + 1 :]] for r in (whole[:-1], whole[-1:])]
    for number, ranges in enumerate(grids):
        if number:
            tk.barrier()
        counts = [*map(len, ranges)]
        for point in tk.grid(prod(counts), cores=cores):
            at = zip(ranges, tk.unravel(point, counts), strict=True)
            yield Box(sizes, tuple(each.start + index for each, index in at), buffers)


def without_repeats(view: tk.View) -> tk.View:
    if all(stride or size == 1 for stride, size in zip(view.strides, view.dims, strict=True)):
        return view
    return view.window(
        *[
            (0, size if stride else 1, 1)
            for size, stride in zip(view.shape, view.strides, strict=True)
        ]
    )


def spread(tile: tk.View, like: tk.View) -> tk.View:
    """The tile, repeated until it has the shape of `like`."""
    if tile.dims == like.dims:
        return tile
    repeated = tile.broadcast_to(*like.shape)
    if repeated.strides[-1]:
        return tk.copy(repeated, tk.UB())
    # A copy would move each element of a row by itself; the vector unit fills whole blocks.
    return tk.transpose(repeated, *range(repeated.ndim))


def is_narrow(views: Sequence[tk.View], other: int = -2) -> bool:
    """Whether the last axis would leave most of the vector unit idle, and the `other` not."""
    dims, is_plain = views[0].dims, not any(view.format.is_blocked for view in views)
    return is_plain and len(dims) > 1 and dims[-1] < _NARROW and dims[other] >= VECTOR_LANES


def boxes(
    views: Sequence[tk.View],
    *,
    tile: int,
    buffers: int,
    cores: int | None,
    packed_under: int = SHORT_ROW_BYTES,
    is_heavy: bool = False,
) -> Iterator[tuple[Box, list[tk.View]]]:
    """A grid over the last view, to which the others broadcast. It gives them with joined axes.

    Rows of `packed_under` bytes or more are copied one by one. With 0, so are strided elements.
    A narrow last axis gives way to the longest, if inputs are combined or the work `is_heavy`.
    """
    if not views[-1].size:
        return
    order = memory_order(views[-1])
    views = [view.broadcast_to(*views[-1].dims).permute(*order) for view in views]
    views = joined(views, axis_runs(views))
    out, transposed = views[-1], any(map(is_transposed, views))
    has_rows = out.ndim > 1 and all(view.strides[-1] <= 1 for view in views)
    by_rows = not packed_under or (has_rows and out.dtype.nbytes(out.dims[-1]) >= packed_under)
    longest = max(range(out.ndim), key=out.dims.__getitem__)
    fastest = {memory_order(view)[-1] for view in views if all(view.strides)} - {longest}
    is_small = prod(out.dims[axis] for axis in fastest) < VECTOR_LANES
    if (is_heavy or len(views) > 2) and not by_rows and is_small and is_narrow(views, longest):
        order = [*[axis for axis in range(out.ndim) if axis != longest], longest]
        views, transposed, has_rows = [view.permute(*order) for view in views], True, False
    elif len(views) > 2 and not has_rows and max(map(room_for, views)) > _MOST_SHARED_ROOM:
        by_rows = True  # so that the runtime makes the view contiguous first
    room = 1 if by_rows or (transposed and not has_rows) else max(map(room_for, views))
    sizes = _box_sizes(views, max(tile // room, 1))
    first = Box(sizes, (0,) * len(sizes), buffers, transposed, by_rows=by_rows)
    for box, _ in box_grid(first, views[-1].dims, range(len(sizes)), cores):
        yield box, list(views)


def box_grid(
    first: Box, shape: Shape, axes: Sequence[int], cores: int | None, copies: int = 1
) -> Iterator[tuple[Box, tk.Int]]:
    """Moves a box over `axes`, the last fastest. Each comes `copies` times, with a number."""
    counts = {axis: ceil_div(shape[axis], first.sizes[axis]) for axis in axes}
    longest = max(counts, key=counts.__getitem__, default=-1)
    length = min(ceil_div(prod(counts.values()), _MOST_POINTS), counts.get(longest, 1))
    if length > 1:
        counts[longest] = ceil_div(counts[longest], length)
    for point in tk.grid(copies * prod(counts.values()), cores=cores):
        copy, *indices = tk.unravel(point, [copies, *counts.values()])
        at = dict(zip(axes, indices, strict=True))
        box = first._replace(at=tuple(at.get(axis, 0) for axis in range(len(shape))))
        if length == 1:
            yield box, copy
            continue
        left = ceil_div(shape[longest], first.sizes[longest]) - at[longest] * length
        for step in tk.loop(tk.minimum(left, length)):
            yield box._replace(run=Run(longest, length, step)), copy


def _box_sizes(views: Sequence[tk.View], tile: int) -> Shape:
    shape, block = views[0].dims, block_of(views)
    if len(shape) == 1:
        return (min(tile, shape[0]),)
    box = (1,) * len(shape)
    # The last transposed view and the others each get rows of about the same length.
    if transposed := next(filter(is_transposed, reversed(views)), None):
        side = 1 << tile.bit_length() // 2
        box = grown(box, shape, reversed(memory_order(transposed)), side * block, block)
    return grown(box, shape, reversed(range(len(shape))), tile, block)


def map_tiles(
    function: Callable[..., tk.View | Sequence[tk.View]],
    inputs: Sequence[tk.View],
    outputs: Sequence[tk.View],
    **tiling: Any,
) -> None:
    """Streams the inputs through UB. `function` gives a tile for each output, in any dtype."""
    for box, views in boxes([*inputs, *outputs], **tiling):
        results = function(*map(box.load, views[: len(inputs)]))
        tiles = [results] if isinstance(results, tk.View) else results
        for result, out in zip(tiles, views[len(inputs) :], strict=True):
            box.store(result, out)


def move(source: tk.View, target: tk.View, **tiling: Any) -> None:
    map_tiles(lambda tile: tile, [source], [target], **tiling)


def has_small_gaps(view: tk.View) -> bool:
    return _gap_room(view) > 0


def move_between(source: tk.View, target: tk.View, *, tile: int, **tiling: Any) -> None:
    """As `move`, to a target that `has_small_gaps`. Those move too, so that runs are long."""
    tile = max(tile // (1 + _gap_room(target)), 1)
    for box, (x, out) in boxes([source, target], tile=tile, **tiling):
        part = box.of(out)
        write_between(spread(box.load(x), part), part, box.buffers)


def _gap_room(view: tk.View) -> int:
    stored = [view.permute(*memory_order(view))]
    return view.size and spread_of(joined(stored, axis_runs(stored))[0])


def fill(target: tk.View, value: float, **tiling: Any) -> None:
    for box, (view,) in boxes([target], **tiling):
        box.store(tk.full(tk.UB(), box.of(view).shape, value, view.dtype), view)


def along(view: tk.View, axis: int, start: tk.Int, size: int) -> tk.View:
    return view[(*[slice(None)] * axis, slice(start, start + size))]


def replaced(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
