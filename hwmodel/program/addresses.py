"""Where in global memory a program's copies go. All counts are of bytes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


class Range(NamedTuple):
    """An operand's addresses. Pinned ranges were placed in the SRAM and never leave it."""

    start: int
    end: int
    pinned: bool = False

    @property
    def physical_start(self) -> int:
        """Within its memory: the bits above these only say which memory that is."""
        return self.start & ((1 << 48) - 1)


class Boxes(NamedTuple):
    """Every copy of one access, ordered by task and then as the task makes them.

    Copy n covers starts[n] + Σ index[a] * strides[a], for every index below shapes[n]. A gather or
    a scatter covers that box once for each of its `rows`.
    """

    tasks: Ints  # places in the flattened schedule
    starts: Ints  # from the operand's start
    shapes: Ints
    strides: tuple[int, ...]
    rows: Sequence[Ints] | None = None


class Regions(NamedTuple):
    """The same copies in fewer pieces: a loop that walks alike in every task is one region.

    Two regions with one start have the same addresses, as far as the smaller goes.
    """

    tasks: Ints
    starts: Ints
    ends: Ints  # no byte lies at or beyond it
    shares: Floats | float = 1.0  # of the bytes that the access moves in that task
    phases: Floats | float = 0.0  # the part of the task that comes before it
    passes: Floats | float = 1.0  # how often its copies cover the same addresses
    pass_share: float = 1.0  # the part of a task that lies between two such passes
    # If the regions are spread over a range, its bounds. `starts` then only tell them apart.
    spread: tuple[int, int] | None = None


class Access(ABC):
    """One copy statement that touches an operand. Its addresses are worked out when asked for."""

    def __init__(self, operand: int, is_write: bool, sparsity: float) -> None:
        self.operand, self.is_write = operand, is_write
        self.sparsity = sparsity  # the bytes that a whole copy spans, for each that it moves

    @abstractmethod
    def boxes(self) -> Boxes: ...

    @abstractmethod
    def regions(self, each_copy: bool = False) -> Regions:
        """With `each_copy`, no loop is taken as a whole."""
