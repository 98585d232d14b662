"""Finds strided operands that a kernel would move a few bytes at a time."""

from collections.abc import Sequence
from math import prod

from opbase.core.dtypes import DType
from opbase.core.layout import BLOCK_BYTES, SHORT_ROW_BYTES, Layout
from opbase.tile.ir.nodes import TracedKernel, instructions

# Fewer runs than this cost less than the launch of a copy.
_MANY_RUNS = 256


def scattered_operands(kernel: TracedKernel, layouts: Sequence[Layout]) -> list[int]:
    """Those that lie in many short runs, and that the kernel copies run by run.

    An output also counts if the kernel follows its order, and so copies a like input in that way.
    """
    suspects = [number for number, layout in enumerate(layouts) if _has_short_runs(layout)]
    found = _copied_in_short_runs(kernel) if suspects else set()
    shapes = {layouts[number].shape for number in found if 0 <= number < kernel.inputs}
    return [
        n for n in suspects if n in found or (n >= kernel.inputs and layouts[n].shape in shapes)
    ]


def _copied_in_short_runs(kernel: TracedKernel) -> set[int]:
    found = set()
    for instruction in (each for stage in kernel.stages for each in instructions(stage.body)):
        for_cube = any(ref.space == "L1" for ref in instruction.writes)
        for ref in (*instruction.reads, *instruction.writes):
            axes = _moving_axes(ref.dims, ref.strides)
            if for_cube:  # which takes rows and columns alike, and pads them for nothing
                is_short = all(stride > 1 for _, stride in axes)
            else:
                is_short = _is_short(_run(axes[-1:]), ref.dtype)
            if is_short and ref.space == "GM":
                found.add(ref.storage.operand)
    return found


def _has_short_runs(layout: Layout) -> bool:
    if layout.is_contiguous or not layout.is_plain:
        return False
    axes = _moving_axes(layout.shape, layout.strides)
    run = _run(axes)
    return _is_short(run, layout.dtype) and prod(size for size, _ in axes) >= _MANY_RUNS * run


def _moving_axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    return [(size, step) for size, step in zip(shape, strides, strict=True) if size != 1 and step]


def _run(axes: Sequence[tuple[int, int]]) -> int:
    """How many elements follow each other in memory as they do by their indices."""
    run = 1
    for size, stride in reversed(axes):
        if stride != run:
            break
        run *= size
    return run


def _is_short(run: int, dtype: DType) -> bool:
    size = dtype.nbytes(run)
    return size < SHORT_ROW_BYTES and size % BLOCK_BYTES > 0
