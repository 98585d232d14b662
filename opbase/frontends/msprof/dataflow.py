"""Guesses which tensors a profile's rows share, since it records no addresses."""

from collections import defaultdict, deque
from dataclasses import dataclass

from hwmodel.l2 import Range
from opbase.core.layout import Layout
from opbase.runtime.compiler import Compiled

# A result is mostly read soon, or else so much later that the cache has lost it.
_REACH_ROWS = 24
_CANDIDATES = 8


@dataclass
class _Result:
    start: int
    row: int
    reads: int = 0


class Dataflow:
    """An input is a recent result of its size and dtype, the unread ones first. If there is none
    it is a tensor that the cache has not seen, such as a weight.
    """

    def __init__(self) -> None:
        self._next_address = self._row = 0
        self._results: defaultdict[tuple[int, int], deque[_Result]] = defaultdict(
            lambda: deque(maxlen=_CANDIDATES)
        )

    def fresh(self, layout: Layout) -> Range:
        start = self._next_address
        self._next_address += layout.span_bytes + 1
        return Range(start, start + layout.span_bytes)

    def ranges(self, compiled: Compiled, in_place: bool) -> list[Range]:
        """Addresses for the inputs, outputs and scratch tensors of the next row."""
        self._row += 1
        ranges: list[Range] = []
        for layout in compiled.inputs:
            ranges.append(self._source(layout, {taken.start for taken in ranges}))
        for number, layout in enumerate(compiled.outputs):
            overwrites = in_place and compiled.inputs[number : number + 1] == (layout,)
            ranges.append(ranges[number] if overwrites else self.fresh(layout))
            self._results[layout.size, layout.dtype].appendleft(
                _Result(ranges[-1].start, self._row)
            )
        return ranges + [self.fresh(layout) for layout in compiled.scratch]

    def _source(self, layout: Layout, taken: set[int]) -> Range:
        whole = layout.size if layout.is_contiguous else _size_of_parent(layout)
        recent = [
            result
            for result in self._results[whole, layout.dtype]
            if self._row - result.row <= _REACH_ROWS and result.start not in taken
        ]
        if not recent:
            return self.fresh(layout)
        found = min(recent, key=lambda result: result.reads > 0)
        found.reads += 1
        return Range(found.start, found.start + layout.span_bytes)


def _size_of_parent(view: Layout) -> int:
    return view.shape[0] * view.strides[0]
