"""Launches as eager PyTorch makes them: at once, in order, on the current stream."""

from __future__ import annotations

from collections import deque

from opbase import ops
from opbase.core.source import Source
from opbase.frontends.torch.context import stream_of
from opbase.runtime.caller import called_from
from opbase.runtime.calls.operators import call_operator
from opbase.runtime.device import Device, active
from opbase.runtime.launch.launch import Launch
from opbase.runtime.memory.tensor import Tensor


class EagerCall:
    """Stands in for the scheduler during one of PyTorch's operators.

    The launches wait in the queue until the block ends, so that the last can still be pointed at
    the caller's tensor, and so that an error leaves nothing half done.
    """

    def __init__(self, device: Device, source: Source) -> None:
        self.device, self._blame = device, called_from(source)

    def __enter__(self) -> EagerCall:
        device = self.device
        device.flush()
        self._stream = stream_of(device)
        self._outer = device.scheduler, active.stream
        device.scheduler, active.stream = self, None
        self._blame.__enter__()
        active.devices.append(device)
        return self

    def __exit__(self, *_: object) -> None:
        self.device.launches.pending.clear()
        active.devices.pop()
        self.device.scheduler, active.stream = self._outer
        self._blame.__exit__(None, None, None)

    def schedule(self, device: Device, queue: deque[Launch], awaited: bool) -> None:
        if device.streams.guard is not None:  # a graph is being captured
            self._outer[0].schedule(device, queue, awaited)
        while queue:
            queue.popleft().submit(self._stream)

    def store(self, result: Tensor, target: Tensor, is_only_use: bool) -> None:
        """Puts a result in `target`: straight from the last kernel if it can, else by a copy."""
        if result.buffer is target.buffer and result.region == target.region:
            return
        if is_only_use and self._redirect(result, target):
            return
        if result.dtype is target.dtype:
            ops.copy(result, out=target)
        else:
            ops.cast(result, dtype=target.dtype, out=target)

    def _redirect(self, result: Tensor, target: Tensor) -> bool:
        queue, buffer = self.device.launches.pending, result.buffer
        if not queue or buffer.block is not None or result.dtype is not target.dtype:
            return False
        last = queue[-1]
        uses = [
            t for launch in queue for t in (*launch.inputs, *launch.outputs) if t.buffer is buffer
        ]
        if len(uses) != 1 or uses[0] not in last.outputs or uses[0].size != result.size:
            return False
        in_order = uses[0].layout.is_contiguous and result.layout.is_contiguous
        reshaped = target.view(uses[0].shape) if in_order else None
        if reshaped is None or uses[0].dtype is not target.dtype:
            return False
        queue.pop()
        outputs = [reshaped if output is uses[0] else output for output in last.outputs]
        call_operator(
            last.compiled.operator, last.inputs, outputs, dict(last.compiled.given_tiling)
        )
        return True
