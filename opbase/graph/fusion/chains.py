"""Chains of elementwise operators: finding them, tracing them, and what they should give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import opbase.tile as tk
from opbase.core.dtypes import Array, DType
from opbase.core.layout import Shape
from opbase.graph.fusion.dataflow import Dataflow
from opbase.graph.fusion.expectation import trusted_result
from opbase.graph.fusion.views import reshaped_with
from opbase.graph.scheduling.dependencies import is_barrier
from opbase.ops.elementwise import Elementwise
from opbase.runtime.launch.compiler import Compiled
from opbase.runtime.launch.launch import Launch
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.operator import Operator

# A longer chain leaves too little of UB for each of its tiles.
_MOST_LINKS = 16
_MOST_INPUTS = 8


class Link(NamedTuple):
    part: Compiled
    arguments: tuple[int, ...]  # counting the chain's inputs, and then the results of its links


class Chain(NamedTuple):
    """Each link rounds to its own dtype, so a chain gives what its parts give when run apart."""

    dtypes: tuple[DType, ...]  # of the inputs
    links: tuple[Link, ...]

    @property
    def dtype(self) -> DType:
        return self.links[-1].part.outputs[0].dtype

    @property
    def name(self) -> str:
        names = [operator.name for operator in self.operators]
        return "_".join(names if len(names) <= 4 else [*names[:2], f"{len(names) - 2}more"])

    @property
    def operators(self) -> list[Operator]:
        return [link.part.operator for link in self.links]

    def apply(self, tiles: Sequence[tk.View]) -> tk.View:
        values = [*tiles]
        for part, arguments in self.links:
            operator = part.operator
            assert isinstance(operator, Elementwise)
            result = operator.apply(*[operator.widen(values[number]) for number in arguments])
            values.append(tk.cast(result, part.outputs[0].dtype))
        return values[-1]

    def expected(self, inputs: Sequence[Array]) -> Array:
        values = [array.astype(d.numpy) for array, d in zip(inputs, self.dtypes, strict=True)]
        for part, arguments in self.links:
            values.append(trusted_result(part, [values[number] for number in arguments]))
        return values[-1]


def is_elementwise(launch: Launch) -> bool:
    """Whether it can be a link. One with a stated tiling, or with inputs to check, runs apart."""
    if is_barrier(launch) or not isinstance(operator := launch.compiled.operator, Elementwise):
        return False
    if launch.compiled.given_tiling or operator.checks_values:
        return False
    tensors = (*launch.inputs, *launch.outputs)
    is_plain = type(operator).compute is Elementwise.compute and len(launch.outputs) == 1
    return is_plain and all(tensor.size and not tensor.format.is_blocked for tensor in tensors)


class ElementwiseGroup:
    """A group of elementwise launches that grows towards its inputs, from the tensor it makes."""

    def __init__(self, flow: Dataflow, last: Launch) -> None:
        self._flow, self._last = flow, last
        # Each member's inputs, seen in the shape in which the group uses its output.
        self.operands: dict[Launch, Sequence[Tensor]] = {last: last.inputs}

    def grow(self) -> ElementwiseGroup:
        """Takes in each producer whose result only the group needs."""
        waiting = [*self.operands]
        while waiting and len(self.operands) < _MOST_LINKS:
            member = waiting.pop()
            for tensor in member.inputs:
                producer = self._flow.producer(member, tensor)
                if producer is not None and producer not in self.operands and self._take(producer):
                    waiting.append(producer)
        return self

    def shape_used(self, producer: Launch) -> Shape | None:
        """The one shape in which members read the result, or None if anything else needs it."""
        flow, result = self._flow, producer.outputs[0]
        readers, shapes = flow.readers(result), set()
        if not flow.is_intermediate(result) or len(readers) > len(self.operands):
            return None
        for reader in readers:
            if reader not in self.operands:
                return None
            for tensor, seen in zip(reader.inputs, self.operands[reader], strict=True):
                if tensor.buffer is result.buffer:
                    if flow.producer(reader, tensor) is not producer or not _is_dense(seen, result):
                        return None
                    shapes.add(seen.shape)
        return shapes.pop() if len(shapes) == 1 else None

    def chain(
        self, members: Sequence[Launch], first: Tensor | None = None
    ) -> tuple[Chain, list[Tensor]]:
        """The members, in order, as a chain and its inputs. Those start with `first`, if given."""
        made = {m.outputs[0].buffer: n for n, m in enumerate(members) if m is not self._last}
        used = [
            *([] if first is None else [first]),
            *[t for m in members for t in self.operands[m]],
        ]
        inputs = {(t.buffer, t.region): t for t in used if t.buffer not in made}
        numbers = {key: number for number, key in enumerate(inputs)}

        def argument(tensor: Tensor) -> int:
            if tensor.buffer in made:
                return len(inputs) + made[tensor.buffer]
            return numbers[tensor.buffer, tensor.region]

        links = [Link(m.compiled, tuple(map(argument, self.operands[m]))) for m in members]
        return Chain(tuple(t.dtype for t in inputs.values()), tuple(links)), [*inputs.values()]

    def _take(self, producer: Launch) -> bool:
        if not is_elementwise(producer) or (shape := self.shape_used(producer)) is None:
            return False
        views = reshaped_with(producer.inputs, producer.outputs[0].shape, shape)
        loads = sum(len(operands) - 1 for operands in self.operands.values()) + len(producer.inputs)
        if views is None or (len(views) > 1 and loads > _MOST_INPUTS):
            return False
        if not self._flow.can_move(producer, self._last, self.operands):
            return False
        self.operands[producer] = views
        return True


def _is_dense(seen: Tensor, result: Tensor) -> bool:
    return seen.region == result.region or (seen.size == result.size and seen.layout.is_contiguous)
