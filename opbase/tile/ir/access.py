"""How the vector unit reaches the elements of a view of UB.

One instruction streams whole 32-byte blocks, at any stride between blocks. Any other pattern has
to be rearranged first.
"""

from typing import Literal

from opbase.core.layout import block_elements, reshaped_strides
from opbase.tile.ir import expr
from opbase.tile.ir.memory import Ref

Rearrangement = Literal["transpose", "gather"]


def rearrangement(view: Ref) -> Rearrangement | None:
    """The instruction that puts the elements of each row side by side, unless they lie so."""
    strides = _moving_strides(view)
    if not strides or strides[-1] == 1:
        return None
    # A column may have a block for each value, as the statistics of rows often do.
    if view.dims[-1] == 1 and strides[-1] == block_elements(view.dtype):
        return None
    return "transpose" if 1 in strides else "gather"


def has_rows_off_blocks(view: Ref) -> bool:
    """Whether a reshape has cut rows that start inside blocks, or has joined padded ones."""
    if not any(step.kind == "reshape" for step in view.steps):
        return False
    *outer, _ = _moving_strides(view) or [1]
    return any(stride % block_elements(view.dtype) for stride in outer) or _joins_padding(view)


def _moving_strides(view: Ref) -> list[int]:
    return [step for size, step in zip(view.dims, view.strides, strict=True) if size > 1 and step]


def _joins_padding(view: Ref) -> bool:
    shape, strides = tuple(map(expr.high, view.storage.shape)), view.storage.strides
    for kind, symbols in view.steps:
        numbers = tuple(map(expr.high, symbols))
        if kind == "window":
            shape, strides = numbers[1::3], tuple(map(int.__mul__, strides, numbers[2::3]))
        elif kind == "permute":
            shape, strides = (tuple(each[axis] for axis in numbers) for each in (shape, strides))
        elif kind == "reshape":
            viewed = reshaped_strides(shape, strides, numbers)
            if viewed is None:
                return True
            shape, strides = numbers, viewed
        else:
            return False
    return False
