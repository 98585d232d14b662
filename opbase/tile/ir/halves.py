"""Which tiles the vector cores beside a cube core can share out by rows.

Rows are dealt to the cores in turn, and neither core reaches the other's UB. So a tile whose rows
meet, as in a transposition or a sum down its columns, has to be whole in one UB, and so has all
that it is made from.
"""

from collections import defaultdict
from collections.abc import Sequence

from opbase.tile.ir import expr
from opbase.tile.ir.memory import Ref, Storage
from opbase.tile.ir.nodes import Compute, Instruction

_ALONG_AN_AXIS = frozenset({"cumsum"})
_ALONG_ROWS = frozenset({"take", "argsort"})


def whole_tiles(instructions: Sequence[Instruction], lanes: int) -> set[Storage]:
    sources: dict[Storage, list[Storage]] = defaultdict(list)
    waiting: list[Storage] = []
    for instruction in instructions:
        reads, writes = (
            [view for view in views if view.space == "UB"]
            for views in (instruction.reads, instruction.writes)
        )
        for written in writes:
            sources[written.storage] += [view.storage for view in reads]
        if _combines_rows(instruction):
            waiting += [view.storage for view in writes]
        if reads and writes:  # to or from elsewhere, each core copies whichever rows it has
            waiting += [view.storage for view in reads + writes if not _keeps_rows(view, lanes)]
    whole: set[Storage] = set()
    while waiting:
        if (storage := waiting.pop()) not in whole:
            whole.add(storage)
            waiting += sources[storage]
    return whole


def _combines_rows(instruction: Instruction) -> bool:
    if not isinstance(instruction, Compute) or not instruction.reads:
        return False
    if instruction.name == "transpose":
        return not _keeps_rows(instruction.reads[0], 1)
    if instruction.name in _ALONG_ROWS:
        return instruction.reads[0].ndim == 1
    return instruction.reduces == 0 or (
        instruction.name in _ALONG_AN_AXIS and instruction.attrs[0] == 0
    )


def _keeps_rows(view: Ref, lanes: int) -> bool:
    """Whether each of the view's rows lies in the core that it would be dealt to."""
    if not view.storage.shape or not view.ndim:
        return False
    rows = expr.high(view.storage.shape[0])
    for kind, numbers in view.steps:
        if kind == "permute":
            if numbers[0] != 0:
                return False
            continue
        if kind == "window" and (expr.step(numbers[0]) % lanes or numbers[2] != 1):
            return False
        now = expr.high(numbers[1] if kind == "window" else numbers[0]) if numbers else 1
        if now == 1 or rows == 1 or (kind == "reshape" and now % rows and rows % now):
            return False
        rows = now
    return rows > 1
