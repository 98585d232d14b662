"""Recording a device's launches instead of running them."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from opbase.core.errors import OpbaseError
from opbase.core.source import Source
from opbase.graph.capture.optimizer import Results
from opbase.graph.scheduling.liveness import find_dead, is_whole
from opbase.runtime.device import Device
from opbase.runtime.launch.launch import Launch
from opbase.runtime.memory.buffer import Buffer, Touch
from opbase.runtime.stream import Stream


class Recorder:
    """Stands in for the device's scheduler until `stop`."""

    def __init__(self, device: Device, source: Source) -> None:
        if device.streams.guard is not None:
            raise OpbaseError(f"the graph at {source} is inside another; graphs do not nest")
        device.flush()
        self.launches: list[Launch] = []
        self._device, self._source, self._scheduler = device, source, device.scheduler
        self._is_written: dict[Buffer, bool] = {}
        device.scheduler, device.streams.guard = self, self._guard

    def schedule(self, device: Device, queue: deque[Launch], awaited: bool) -> None:
        for launch in queue:
            for tensor in launch.inputs:
                self._is_written.setdefault(tensor.buffer, False)
            for tensor in launch.outputs:
                self._is_written[tensor.buffer] = True
        self.launches += queue
        queue.clear()

    def stop(self) -> None:
        self._device.flush()
        self._device.scheduler, self._device.streams.guard = self._scheduler, None
        self._is_written.clear()

    def results(self, kept: set[Buffer] | None) -> Results:
        """Without `kept`, all that the program still refers to is an output."""
        dead, made = find_dead(self.launches), set[Buffer]()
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
            made.update(t.buffer for t in launch.outputs if t.buffer.block is None and is_whole(t))
        held = {buffer for buffer in made - dead if buffer.freed_at is None}
        return Results(made, held, held if kept is None else held & kept, kept is not None)

    def _guard(self, stream: Stream, touches: Sequence[Touch], what: str, source: Source) -> None:
        """New constants may be uploaded. Other work on a stream would be missing from a replay."""
        if what == "free":
            return
        is_captured = any(
            buffer in self._is_written and (writes or self._is_written[buffer])
            for buffer, _, writes in touches
        )
        if is_captured or stream is not self._device.streams.blocking_copies:
            raise OpbaseError(
                f"{what} at {source} cannot be part of the graph at {self._source}, which takes "
                "only operators that name no stream; move it before or after the graph"
            )
