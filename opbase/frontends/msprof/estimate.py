"""The stand-in for an operator that the library lacks."""

from collections.abc import Sequence

import opbase.tile as tk
from opbase.core.layout import Layout, ceil_div, round_up
from opbase.runtime.operators.operator import Operator

_LEAST_TASK_BYTES = 8192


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
                        tk.copy(tk.full(tk.UB(2), part.shape, 0, part.dtype), part)
