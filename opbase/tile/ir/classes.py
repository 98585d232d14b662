"""Sorts the iterations of a loop into classes that run alike."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opbase.tile.ir.expr import Expr
from opbase.tile.ir.nodes import Loop
from opbase.tile.ir.scope import Scope

Indices = NDArray[np.intp]
# So many iterations are quicker to work out one by one than as an array.
_FEW = 4


class Run(NamedTuple):
    """Successive iterations that are alike."""

    first: int
    length: int
    values: tuple[Any, ...]  # of the scalars that tell iterations apart


def columns(loop: Loop, count: int, signature: Sequence[Expr], scope: Scope) -> list[Any]:
    """The values, for every iteration, of those parts of the signature that the loop changes."""
    scope.enter(loop.level, loop.index, np.arange(count))
    return _arrays(scope.each([value for value in signature if value.level == loop.level]))


def runs(loop: Loop, count: int, varying: Sequence[Expr], scope: Scope) -> list[Run]:
    """Cuts a loop wherever one of the `varying` scalars changes. A short one is cut everywhere."""
    if not varying:
        return [Run(0, count, ())]
    if count <= _FEW:
        found = []
        for first in range(count):
            scope.enter(loop.level, loop.index, first)
            found.append(Run(first, 1, scope.each(varying)))
        return found
    scope.enter(loop.level, loop.index, np.arange(count))
    values, changes = scope.each(varying), np.zeros(count - 1, bool)
    for column in _arrays(values):
        changes |= column[1:] != column[:-1]
    starts = [0, *[before + 1 for before in changes.nonzero()[0].tolist()], count]
    return [Run(first, end - first, at(values, first)) for first, end in pairwise(starts)]


def at(values: Sequence[Any], iteration: int) -> tuple[Any, ...]:
    """One iteration's share of scalars that were worked out for all."""
    return tuple([x.item(iteration) if isinstance(x, np.ndarray) else x for x in values])


def classify(loop: Loop, signature: Sequence[Expr], scope: Scope) -> tuple[list[int], Indices]:
    """One point of each class in a grid, and the class of every point.

    The scope is left in the grid, at all its points.
    """
    count = int(loop.count)
    classes = np.zeros(count, np.intp)
    if not (keys := columns(loop, count, signature, scope)):
        return [0], classes
    order, is_first = np.lexsort(keys[::-1]), np.zeros(count, bool)
    for key in keys:
        ordered = key[order]
        is_first[1:] |= ordered[1:] != ordered[:-1]
    classes[order] = is_first.cumsum()
    return [order.item(0), *order[is_first].tolist()], classes


def _arrays(values: Sequence[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, np.ndarray)]
