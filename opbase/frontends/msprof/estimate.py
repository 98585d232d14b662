"""The time of a row that has no kernel, from the bytes that it moves."""

from collections.abc import Sequence
from itertools import pairwise

import opbase.tile as tk
from hwmodel.spec.chip import Chip
from opbase.core.dtypes import DType
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.frontends.msprof.rows import Row, Slot
from opbase.runtime.operators.operator import Operator

_LEAST_TASK_BYTES = 8192
_MOST_STREAMS = 4
# Beside indices, a tensor this many times the size of the next is one that they pick from.
_BUFFER_RATIO = 8

Streams = tuple[Layout, ...]


def traffic(row: Row) -> tuple[Streams, Streams]:
    """What the row reads and writes, as flat tensors."""
    part = _addressed_part(row)
    inputs, outputs = (_streams(slots, part) for slots in (row.inputs, row.outputs))
    return inputs, outputs or inputs[:1] or (Slot().shaped(1),)


def ai_cpu_us(row: Row, chip: Chip) -> float:
    moved = sum(layout.nbytes for streams in traffic(row) for layout in streams)
    return chip.ai_cpu.launch + moved / chip.ai_cpu.bandwidth


def _addressed_part(row: Row) -> int:
    """The most elements that move of any tensor.

    Where indices have an entry for each row of a small tensor, and none for the rows of a far
    larger one, that is a cache or a table, of which only as much as the small one moves.
    """
    slots = sorted((x for x in row.inputs + row.outputs if x.shape), key=lambda x: -x.size)
    counts = {slot.shape[0] for slot in row.inputs if slot.is_index}
    for number, (larger, slot) in enumerate(pairwise(slots)):
        if larger.size >= _BUFFER_RATIO * slot.size:
            has_rows = any(len(x.shape) > 1 and x.shape[0] in counts for x in slots[number + 1 :])
            if has_rows and all(x.shape[0] not in counts for x in slots[: number + 1]):
                return slot.size
            break
    return slots[0].size if slots else 0


def _streams(slots: tuple[Slot, ...], most: int) -> Streams:
    """In a long list the smallest are joined."""
    flat = [slot.shaped(min(slot.size, most)) for slot in slots if slot.shape and slot.size]
    flat = [Layout.dense((x.nbytes,), DType.UINT8) if x.dtype.is_packed else x for x in flat]
    flat.sort(key=lambda layout: -layout.nbytes)
    rest = sum(layout.nbytes for layout in flat[_MOST_STREAMS:])
    return (*flat[:_MOST_STREAMS], *([Layout.dense((rest,), DType.UINT8)] if rest else []))


class Streaming(Operator):
    """Reads each input once and writes each output once, on the vector cores."""

    name = "estimate"

    def init(self, *, outputs: Sequence[Layout]) -> None:
        self.outputs = outputs

    def infer(self, *inputs: Layout) -> Sequence[Layout]:
        return self.outputs

    def compute(self, *operands: tk.View) -> None:
        chip, inputs = tk.chip(), len(operands) - len(self.outputs)
        total = sum(view.size * view.dtype.itemsize for view in operands)
        spread = min(chip.vector_cores, ceil_div(total, _LEAST_TASK_BYTES))
        tasks = max(spread, ceil_div(total, chip.buffers.ub // 3))
        for task in tk.grid(tasks):
            for number, view in enumerate(operands):
                tiles = view.tiles(round_up(ceil_div(view.size, tasks), 512 // view.dtype.itemsize))
                with tk.when(task < tiles.count):
                    part = tiles[tk.minimum(task, tiles.count - 1)]
                    if number < inputs:
                        tk.copy(part, tk.UB(2))
                    else:
                        tk.copy(tk.alloc(tk.UB(2), part.shape, part.dtype), part)
