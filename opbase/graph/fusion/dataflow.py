"""A graph's launches with who writes and reads each buffer, for passes to match and rewrite."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from opbase.core.errors import OpbaseError
from opbase.graph.fusion.renaming import renamed
from opbase.graph.report import Decision
from opbase.graph.scheduling.dependencies import depends, is_barrier
from opbase.graph.scheduling.estimates import sequence_us
from opbase.graph.scheduling.liveness import buffers_of
from opbase.runtime.device import Device
from opbase.runtime.launch.launch import Launch
from opbase.runtime.launch.planning import plan_launches
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.instances import is_built_in
from opbase.runtime.operators.operator import Operator
from opbase.runtime.operators.registry import Frozen

# Launches that replace one take its position with one more number, and so sort where it stood.
Position = tuple[int, ...]


def name_of(launch: Launch) -> str:
    """Empty for a user's operator, whose name says nothing about what it computes."""
    operator = launch.compiled.operator
    return operator.name if is_built_in(operator) else ""


def same_elements(first: Tensor, second: Tensor) -> bool:
    """Whether one is the other, perhaps reshaped."""
    if first.buffer is not second.buffer or first.offset != second.offset:
        return False
    one, other = first.layout, second.layout
    is_blocked = one.format.is_blocked or other.format.is_blocked
    is_reshape = (one.size, one.dtype) == (other.size, other.dtype) and not is_blocked
    return one == other or (is_reshape and one.is_contiguous and other.is_contiguous)


class Dataflow:
    def __init__(
        self, device: Device, launches: Sequence[Launch], made: set[Buffer], outputs: set[Buffer]
    ) -> None:
        self.device = device
        self.decisions: list[Decision] = []
        self.preparation: list[Launch] = []
        launches, versions = renamed(launches, made)
        self.temporaries = (made - outputs) | versions
        self._position: dict[Launch, Position] = {}
        self._readers: dict[Buffer, list[Launch]] = defaultdict(list)
        self._writers: dict[Buffer, list[Launch]] = defaultdict(list)
        self._barriers: list[Position] = [(n,) for n, x in enumerate(launches) if is_barrier(x)]
        for number, launch in enumerate(launches):
            self._add(launch, (number,))

    def launches(self) -> list[Launch]:
        return self.in_order(self._position)

    def in_order(self, launches: Collection[Launch]) -> list[Launch]:
        return sorted(launches, key=self.position)

    def position(self, launch: Launch) -> Position:
        return self._position[launch]

    def each(self, backwards: bool = False) -> Iterator[Launch]:
        """The plain launches, without those that are replaced on the way."""
        for launch in self.launches()[:: -1 if backwards else 1]:
            if launch in self._position and not is_barrier(launch):
                yield launch

    def readers(self, tensor: Tensor) -> Sequence[Launch]:
        return self._readers[tensor.buffer]

    def is_constant(self, tensor: Tensor) -> bool:
        return not self._writers[tensor.buffer]

    def writes_before(self, launch: Launch, tensor: Tensor) -> int:
        return bisect_left(self._writers[tensor.buffer], self.position(launch), key=self.position)

    def producer(self, reader: Launch, tensor: Tensor) -> Launch | None:
        """The launch whose only output is what `reader` finds in `tensor`."""
        before = self.writes_before(reader, tensor)
        if not before or is_barrier(last := self._writers[tensor.buffer][before - 1]):
            return None
        return last if len(last.outputs) == 1 and same_elements(last.outputs[0], tensor) else None

    def is_intermediate(self, tensor: Tensor) -> bool:
        """It is written once and does not outlive the graph, so fusion may do without it."""
        return tensor.buffer in self.temporaries and len(self._writers[tensor.buffer]) == 1

    def consumer(self, launch: Launch) -> Launch | None:
        """The one launch that reads this one's output, if nothing else needs that."""
        output, readers = launch.outputs[0], self.readers(launch.outputs[0])
        if len(launch.outputs) > 1 or len(readers) != 1 or not self.is_intermediate(output):
            return None
        (reader,) = readers
        reads = [tensor for tensor in reader.inputs if tensor.buffer is output.buffer]
        is_whole = all(self.producer(reader, tensor) is launch for tensor in reads)
        return reader if is_whole and not is_barrier(reader) else None

    def decline(self, kind: str, parts: Collection[Launch], reason: str) -> bool:
        self._note(kind, parts, None, reason)
        return False

    def replace(
        self,
        kind: str,
        parts: Collection[Launch],
        operator: Operator,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        reason: str,
        tiling: Frozen = (),
        compare_times: bool = True,
    ) -> bool:
        """Puts one operator in the place of the parts, or notes why it cannot. Says which."""
        if any(part.compiled.given_tiling not in ((), tiling) for part in parts):
            return self.decline(kind, parts, "the fused kernel could not keep the stated tiling")
        if any(part.compiled.operator.needs_seed for part in parts):
            return self.decline(kind, parts, "a random operator draws afresh in each replay")
        if any(part.compiled.operator.checks_values for part in parts):
            return self.decline(kind, parts, "the inputs of one have to be checked")
        if any(part.compiled.is_outdated for part in parts):
            return self.decline(kind, parts, "Python state that a kernel reads has changed since")
        position = self._common_position(parts)
        if position is None:
            return self.decline(kind, parts, "another operator must run between them")
        source = self.in_order(parts)[0].source
        try:
            launches, _ = plan_launches(self.device, operator, inputs, outputs, tiling, source)
        except OpbaseError as error:
            return self.decline(kind, parts, str(error).splitlines()[0])
        if compare_times:
            fused, apart = sequence_us(launches), sequence_us(self.in_order(parts))
            if fused > apart:
                return self.decline(kind, parts, f"{fused:.1f} µs fused, but {apart:.1f} µs apart")
        self._note(kind, parts, operator.name, reason)
        for part in parts:
            self._remove(part)
        for number, launch in enumerate(launches):
            self._add(launch, (*position, number))
        if len(launches) > 1:
            operands = {tensor.buffer for tensor in (*inputs, *outputs)}
            self.temporaries.update(set(buffers_of(launches)) - operands)
        return True

    def _note(self, kind: str, parts: Collection[Launch], result: str | None, reason: str) -> None:
        ordered = self.in_order(parts)
        names = tuple(launch.compiled.operator.name for launch in ordered)
        self.decisions.append(Decision(kind, names, result, reason, ordered[0].source))

    def _common_position(self, parts: Collection[Launch]) -> Position | None:
        """The position of the last part that all the others can move to."""
        for target in reversed(self.in_order(parts)):
            if all(self.can_move(part, target, parts) for part in parts):
                return self.position(target)
        return None

    def can_move(self, launch: Launch, to: Launch, companions: Collection[Launch]) -> bool:
        """Whether it depends in no way on the launches between, other than its companions."""
        low, high = sorted((self.position(launch), self.position(to)))
        if low == high:
            return True
        if bisect_left(self._barriers, low) != bisect_left(self._barriers, high):
            return False

        def passed(launches: list[Launch]) -> list[Launch]:
            start = bisect_right(launches, low, key=self.position)
            between = launches[start : bisect_left(launches, high, key=self.position)]
            return [other for other in between if other not in companions]

        rivals = [self._writers[tensor.buffer] for tensor in (*launch.inputs, *launch.outputs)]
        rivals += [self._readers[tensor.buffer] for tensor in launch.outputs]
        return not any(depends(launch, other) for each in rivals for other in passed(each))

    def _lists_with(self, launch: Launch) -> list[list[Launch]]:
        readers = [self._readers[b] for b in {tensor.buffer for tensor in launch.inputs}]
        return readers + [self._writers[b] for b in {tensor.buffer for tensor in launch.outputs}]

    def _add(self, launch: Launch, position: Position) -> None:
        self._position[launch] = position
        for launches in self._lists_with(launch):
            insort(launches, launch, key=self._position.__getitem__)

    def _remove(self, launch: Launch) -> None:
        for launches in self._lists_with(launch):
            del launches[bisect_left(launches, self.position(launch), key=self.position)]
        del self._position[launch]
