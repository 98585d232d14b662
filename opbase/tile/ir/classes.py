"""Sorts the iterations of a loop into classes that run alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opbase.tile.ir.expr import Expr
from opbase.tile.ir.nodes import Loop
from opbase.tile.ir.scope import Scope

Indices = NDArray[np.intp]


def columns(loop: Loop, count: int, signature: Sequence[Expr], scope: Scope) -> list[Any]:
    """The values, for every iteration, of those parts of the signature that the loop changes."""
    varying = [value for value in signature if value.level == loop.level]
    scope.enter(loop.level, loop.index, np.arange(count))
    return [column for column in map(scope, varying) if isinstance(column, np.ndarray)]


def runs(loop: Loop, count: int, scope: Scope) -> list[tuple[int, int]]:
    """The first iteration and the length of each run of iterations that are alike."""
    if not any(value.level == loop.level for value in loop.signature):
        return [(0, count)]
    if count <= 4:
        return [(first, 1) for first in range(count)]
    changes = np.zeros(count - 1, bool)
    for column in columns(loop, count, loop.signature, scope):
        changes |= column[1:] != column[:-1]
    starts = [0, *(np.flatnonzero(changes) + 1).tolist()]
    return [(first, end - first) for first, end in zip(starts, [*starts[1:], count], strict=True)]


def classify(loop: Loop, signature: Sequence[Expr], scope: Scope) -> tuple[list[int], Indices]:
    """One point of each class in a grid, and the class of every point."""
    count = int(loop.count)
    codes, radix = np.zeros(count, np.int64), 1
    for column in columns(loop, count, signature, scope):
        least = column.min()
        spread = int(column.max() - least) + 1
        if radix * spread >= 2**62:
            codes, radix = np.unique(codes, return_inverse=True)[1], count
        codes, radix = codes * spread + (column - least), radix * spread
    if radix == 1:
        return [0], codes
    _, firsts, classes = np.unique(codes, return_index=True, return_inverse=True)
    return firsts.tolist(), classes
