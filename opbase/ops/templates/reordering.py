"""Transposes operands in stages of their own, so that a kernel works on long rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import opbase.tile as tk
from opbase.ops.templates.compose import inline

# Fewer elements than this cost less to copy one by one than a stage does.
LEAST_REORDERED = 256


def axis_last(rank: int, axis: int) -> list[int]:
    return [*[n for n in range(rank) if n != axis % rank], axis % rank]


@contextmanager
def reordered(
    inputs: Sequence[tk.View],
    outputs: Sequence[tk.View],
    order: Sequence[int],
    cores: int | None,
    dense: bool = False,
) -> Iterator[list[tk.View]]:
    """Gives the operands with their axes in `order`, and each row in one run of memory.

    Where a view is not that, a scratch tensor stands in; with `dense`, one always does. An output
    that is also among the inputs is updated.
    """
    views = {id(view): view.permute(*order) for view in (*inputs, *outputs)}
    stand_ins = {
        key: tk.scratch(view.dims, view.dtype)
        for key, view in views.items()
        if dense or _is_strided(view)
    }
    for key in map(id, inputs):
        if key in stand_ins:
            inline("copy", [views[key]], [stand_ins[key]], {"cores": cores})
    yield [stand_ins.get(key, views[key]) for key in map(id, (*inputs, *outputs))]
    for key in map(id, outputs):
        if key in stand_ins:
            inline("copy", [stand_ins[key]], [views[key]], {"cores": cores})


def without_steps(view: tk.View, cores: int | None) -> tk.View:
    """The view, or a copy that all cores make if no two of its elements are neighbours."""
    if not _is_strided(view) or 1 in _steps(view):
        return view
    return inline("copy", [view], [], {"cores": cores})[0]


def _steps(view: tk.View) -> list[int]:
    return [step for size, step in zip(view.dims, view.strides, strict=True) if size > 1]


def _is_strided(view: tk.View) -> bool:
    return view.size >= LEAST_REORDERED and _steps(view)[-1] > 1
