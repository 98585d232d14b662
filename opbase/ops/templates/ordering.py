"""Comparisons that stay on the vector unit where it cannot order integers."""

from collections.abc import Callable
from typing import Any

import opbase.tile as tk

# a < b where max(a, b) != a, and so on: the test, and which operand it compares the maximum with.
_BY_MAXIMUM: dict[Any, tuple[Callable[..., tk.View], int]] = {
    tk.less: (tk.not_equal, 0),
    tk.greater: (tk.not_equal, 1),
    tk.greater_equal: (tk.equal, 0),
    tk.less_equal: (tk.equal, 1),
}


def compare(instruction: Callable[..., tk.View], *operands: Any) -> tk.View:
    """As `instruction(a, b)`. Either operand may be a number."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, tk.View))
    is_direct = dtype.is_float or dtype is tk.i64 or "compare" not in tk.chip().vector.lacks
    if is_direct or instruction not in _BY_MAXIMUM:
        return instruction(*operands)
    test, side = _BY_MAXIMUM[instruction]
    return test(tk.maximum(*operands), operands[side])
