"""Recording a device's launches instead of running them."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Sequence
from weakref import WeakSet

from opbase.core.errors import OpbaseError
from opbase.core.source import Source
from opbase.graph.capture.carried import Rebinding
from opbase.graph.capture.optimizer import Results
from opbase.graph.capture.shapes import DynamicShapes
from opbase.graph.scheduling.dependencies import is_barrier
from opbase.graph.scheduling.liveness import buffers_of, find_dead, is_whole, moved
from opbase.runtime.device import Device
from opbase.runtime.launch.launch import Launch
from opbase.runtime.launch.planning import plan_launches
from opbase.runtime.memory.buffer import Buffer, Touch
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.operators.registry import make_operator
from opbase.runtime.stream import Stream


class Recorder:
    """Stands in for the device's scheduler until `stop`."""

    def __init__(self, device: Device, source: Source) -> None:
        if device.streams.guard is not None:
            raise OpbaseError(f"the graph at {source} is inside another; graphs do not nest")
        device.flush()
        self.launches: list[Launch] = []
        self.shapes = DynamicShapes()
        self._device, self._source, self._scheduler = device, source, device.scheduler
        self._used: WeakSet[Buffer] = WeakSet()
        self._new: WeakSet[Buffer] = WeakSet()
        self._constants: WeakSet[Buffer] = WeakSet()
        device.scheduler, device.streams.guard, device.memory.observer = self, self._guard, self

    def schedule(self, device: Device, queue: deque[Launch], awaited: bool) -> None:
        self._used.update(buffers_of(queue))
        self.launches += queue
        queue.clear()

    def on_allocation(self, buffer: Buffer) -> None:
        self._new.add(buffer)

    def on_dynamic_shape(self, tensor: object, binds: bool) -> None:
        self.shapes.note(tensor, binds)

    def stop(self) -> None:
        device = self._device
        device.flush()
        device.scheduler, device.streams.guard, device.memory.observer = self._scheduler, None, None
        self.shapes.rewind()

    def check(self) -> None:
        """Raises if a replay could not do what the block would."""
        made, read, constants = set[Buffer](), set[Buffer](), set(self._constants)
        for launch in self.launches:
            for tensor in (*launch.inputs, *launch.outputs):
                if tensor.device is not self._device:
                    raise OpbaseError(f"{launch.source} uses {tensor}, which is on another device")
            for tensor in launch.inputs:
                if tensor.buffer.freed_at is not None and tensor.buffer not in made:
                    raise OpbaseError(
                        f"the graph reads {tensor.buffer} at {launch.source}, but it is freed at "
                        f"{tensor.buffer.freed_at}; free it after the last replay"
                    )
            read.update(tensor.buffer for tensor in _read_by(launch))
            for tensor in launch.outputs:
                if tensor.buffer in constants and (tensor.buffer in read or not is_whole(tensor)):
                    raise OpbaseError(
                        f"{launch.source} overwrites {tensor.buffer}, which the graph at "
                        f"{self._source} uploads only once; upload it before the graph, or fill it "
                        "with an operator"
                    )
                constants.discard(tensor.buffer)
            made.update(_made_by(launch))

    def carry(self, rebindings: Sequence[Rebinding]) -> None:
        """Makes each replay start from the last one's result, where nothing else can feed it.

        An old tensor that the program can still reach stays an input.
        """
        numbers = {id(buffer): n for n, buffer in enumerate(buffers_of(self.launches))}
        inputs = {id(t.buffer) for x in self.launches for t in x.inputs if t.buffer.block}
        made = {id(buffer) for launch in self.launches for buffer in _made_by(launch)}
        passed_on = made | ({id(each.old()) for each in rebindings} & inputs)
        fed = [
            (numbers[id(old())], region, new)
            for old, region, new in rebindings
            if id(old()) in inputs and id(new.buffer) in passed_on
        ]
        if not fed:
            return
        gc.collect()
        dead, buffers = find_dead(self.launches), buffers_of(self.launches)
        for number, region, new in fed:
            if (buffer := buffers[number]) in dead:
                if id(new.buffer) not in made:
                    raise OpbaseError(
                        f"the graph at {self._source} passes {new} from one name to another, as "
                        "in `a, b = b, f(a, b)`, which a replay cannot repeat; write "
                        "ob.ops.copy(b) in place of the plain name"
                    )
                old = Tensor(buffer, region.layout, region.offset)
                if not self._carry_in_place(old, new):
                    self._device.launches.pending += self._copy(old, new)
                    self.launches[:0] = self._copy(new, old)
        self._device.flush()

    def results(self, kept: set[Buffer] | None) -> Results:
        """Without `kept`, all that the program can still reach is an output."""
        if kept is None:
            gc.collect(0)  # what only the block's cycles of garbage refer to is as good as gone
        dead = find_dead(self.launches)
        made = {buffer for launch in self.launches for buffer in _made_by(launch)}
        held = {buffer for buffer in made - dead if buffer.freed_at is None}
        return Results(made, held, held if kept is None else held & kept, kept is not None)

    def _carry_in_place(self, old: Tensor, new: Tensor) -> bool:
        """The result takes over the old tensor's memory, if nothing needs that once it is made."""
        first = next(n for n, x in enumerate(self.launches) if new.buffer in _made_by(x))
        maker, *later = self.launches[first:]
        reads = [tensor.region for tensor in maker.inputs if tensor.buffer is old.buffer]
        in_place = not is_barrier(maker) and maker.compiled.operator.in_place
        if (
            (old.region, old.buffer.size) != (new.region, new.buffer.size)
            or old.buffer.placement != new.buffer.placement
            or not old.buffer.pooled
            or old.buffer in buffers_of(later)
            or any(tensor.buffer is old.buffer for tensor in maker.outputs)
            or (reads and not (in_place and {*reads, maker.outputs[0].region} == {new.region}))
        ):
            return False
        new.buffer.take_over(old.buffer)

        def move(tensor: Tensor) -> Tensor:
            is_old = tensor.buffer is old.buffer
            return Tensor(new.buffer, tensor.layout, tensor.offset) if is_old else tensor

        self.launches[: first + 1] = [moved(x, move) for x in self.launches[: first + 1]]
        return True

    def _copy(self, source: Tensor, target: Tensor) -> list[Launch]:
        copy = make_operator("copy", {})
        return plan_launches(self._device, copy, [source], [target], (), self._source)[0]

    def _guard(
        self, stream: Stream | None, touches: Sequence[Touch], what: str, source: Source
    ) -> None:
        """New constants may be uploaded. Any other work would be missing from a replay."""
        if what == "free":
            return
        is_upload = stream is self._device.streams.blocking_copies and all(
            writes and buffer in self._new and buffer not in self._used
            for buffer, _, writes in touches
        )
        if not is_upload:
            raise OpbaseError(
                f"{what} at {source} cannot be part of the graph at {self._source}, which takes "
                "only operators that name no stream; move it before or after the graph"
            )
        self._constants.update(buffer for buffer, _, _ in touches)


def _made_by(launch: Launch) -> list[Buffer]:
    return [t.buffer for t in launch.outputs if t.buffer.block is None and is_whole(t)]


def _read_by(launch: Launch) -> Sequence[Tensor]:
    if is_barrier(launch):
        return launch.inputs
    tensors = (*launch.inputs, *launch.outputs)
    return [tensors[number] for number in launch.compiled.needed]
