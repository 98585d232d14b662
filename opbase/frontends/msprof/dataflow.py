"""Guesses which tensors a profile's rows share, since it records no addresses."""

from collections import defaultdict, deque
from dataclasses import dataclass

from hwmodel.program.addresses import Range
from opbase.core.layout import Layout
from opbase.runtime.launch.compiler import Compiled

# A result is mostly read soon, or else so much later that the cache has lost it.
_REACH_ROWS = 24
_REREAD_ROWS = 1
_CANDIDATES = 8
# Inputs made long before: weights, optimiser state, and what the forward pass saved.
_LONG_LIVED = {
    "accumulate_grad": (0,), "adamw": (0, 2, 3), "fused_sgd": (0, 2), "conv2d_grad_weight": (0,),
    "bn_conv2d_grad_weight": (0,), "flash_attention_grad": (0, 1, 2, 4, 5),
    "mla_prolog": (1, 3, 4, 5), "mla_attention": (2, 3), "paged_attention": (1, 2),
    # The kernel before each of these has just had the same tensors.
    "bn_training_reduce_grad": (), "layer_norm_grad for the parameters": (),
}  # fmt: skip
# Any other operator with one of these in its name has a weight or a saved tensor as second input.
_WITH_OLD_SECOND_INPUT = ("matmul", "conv2d", "_grad")
_CONVERSIONS = ("cast", "transpose", "format_cast")


@dataclass
class _Result:
    start: int
    row: int  # of its last use
    is_converted: bool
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
        name = compiled.operator.name
        old = _LONG_LIVED.get(name, (1,) * any(word in name for word in _WITH_OLD_SECOND_INPUT))
        for number, layout in enumerate(compiled.inputs):
            is_old = number in old and (not name.startswith("matmul") or layout.ndim == 2)
            ranges.append(self._source(layout, is_old, {taken.start for taken in ranges}))
        for number, layout in enumerate(compiled.outputs):
            overwrites = in_place and compiled.inputs[number : number + 1] == (layout,)
            ranges.append(ranges[number] if overwrites else self.fresh(layout))
            self._results[layout.size, layout.dtype].appendleft(
                _Result(ranges[-1].start, self._row, name in _CONVERSIONS)
            )
        return ranges + [self.fresh(layout) for layout in compiled.scratch]

    def _source(self, layout: Layout, is_old: bool, taken: set[int]) -> Range:
        whole = layout.size if layout.is_contiguous else _size_of_parent(layout)
        recent = [
            result
            for result in self._results[whole, layout.dtype]
            if self._row - result.row <= (_REREAD_ROWS if result.reads else _REACH_ROWS)
            and result.start not in taken
            and (not is_old or (result.is_converted and not result.reads))
        ]
        if not recent:
            return self.fresh(layout)
        found = min(recent, key=lambda result: result.reads > 0)
        found.reads, found.row = found.reads + 1, self._row
        return Range(found.start, found.start + layout.span_bytes)


def _size_of_parent(view: Layout) -> int:
    return view.shape[0] * view.strides[0]
