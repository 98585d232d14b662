"""Collects the launches that an entry of the table makes."""

from __future__ import annotations

from collections import deque

from opbase import ops
from opbase.core.layout import Layout
from opbase.core.source import Source
from opbase.frontends.torch.eager.memory_formats import Order, inverse
from opbase.runtime.caller import called_from
from opbase.runtime.calls.operators import call_operator
from opbase.runtime.device import Device, active
from opbase.runtime.launch.launch import Launch, unplaced
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.stream import Stream


class Translation:
    """Stands in for the scheduler while an entry of the table makes its calls.

    The launches wait in the queue, so that the last can still be pointed at the caller's tensor,
    and so that an error leaves nothing half done.
    """

    def __init__(self, device: Device, stream: Stream, source: Source) -> None:
        self._device, self._stream, self._source = device, stream, source
        self._blame = called_from(source)
        self.launches: list[Launch] = []  # those still to submit when the block ends

    def __enter__(self) -> Translation:
        device = self._device
        self._outer = device.scheduler, active.stream
        device.scheduler, active.stream = self, None
        active.devices.append(device)
        self._blame.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.launches += self._device.launches.pending
        self._device.launches.pending.clear()
        active.devices.pop()
        self._device.scheduler, active.stream = self._outer
        self._blame.__exit__(None, None, None)

    def schedule(self, device: Device, queue: deque[Launch], awaited: bool) -> None:
        """For an entry that reads or uploads values part way."""
        if device.streams.guard is not None:
            self._outer[0].schedule(device, queue, awaited)
        while queue:
            queue.popleft().submit(self._stream)

    def stored(self, result: Tensor, order: Order, is_temporary: bool) -> Tensor:
        """The result, dense with its axes in that order."""
        layout = Layout.dense([result.shape[axis] for axis in order], result.dtype)
        target = unplaced(self._device, layout, self._source).permute(*inverse(order))
        if is_temporary and result.permute(*order).layout.is_contiguous:
            return result.strided(target.shape, target.strides)
        self.store(result, target, is_temporary)
        return target

    def store(self, result: Tensor, target: Tensor, is_temporary: bool) -> None:
        """Puts a result in `target`: straight from the last kernel if it can, else by a copy."""
        if result.buffer is target.buffer and result.region == target.region:
            return
        if is_temporary and self._redirect(result, target):
            return
        if result.dtype is target.dtype:
            ops.copy(result, out=target)
        else:
            ops.cast(result, dtype=target.dtype, out=target)

    def _redirect(self, result: Tensor, target: Tensor) -> bool:
        queue, buffer = self._device.launches.pending, result.buffer
        uses = [t for each in queue for t in (*each.inputs, *each.outputs) if t.buffer is buffer]
        if (
            len(uses) != 1
            or id(uses[0]) not in map(id, queue[-1].outputs)
            or uses[0].size != result.size
        ):
            return False
        made, last = uses[0], queue[-1]
        is_whole = made.layout.is_contiguous and result.layout.is_contiguous
        if not (is_whole and made.dtype is result.dtype is target.dtype):
            return False
        if (reshaped := target.view(made.shape)) is None:
            return False
        queue.pop()
        outputs = [reshaped if output is made else output for output in last.outputs]
        tiling = dict(last.compiled.given_tiling)
        call_operator(last.compiled.operator, last.inputs, outputs, tiling)
        return True
