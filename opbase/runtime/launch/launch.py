"""One launch of an operator, from the call to its place in a stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from hwmodel.fast.l2 import Range
from hwmodel.system.kernel import TimedProgram
from hwmodel.system.tasks import KernelTask
from opbase.core.layout import Layout
from opbase.core.source import Source
from opbase.runtime.device import Device, device_of
from opbase.runtime.launch.compiler import Compiled
from opbase.runtime.launch.execution import Bound, execute
from opbase.runtime.memory.buffer import Buffer, Placement
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.memory.unwritten import check_operands, spoil
from opbase.runtime.operators.registry import is_built_in
from opbase.runtime.stream import Stream

_NO_BYTES = Range(0, 0)


class KernelDetail(NamedTuple):
    """The `detail` of a kernel's span in the trace."""

    compiled: Compiled
    source: Source


@dataclass(eq=False, slots=True)
class Launch:
    compiled: Compiled
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    source: Source
    scratch: Sequence[Tensor] = ()  # from the pool, unless a graph has planned it

    def submit(self, stream: Stream, by_host: bool = True) -> None:
        device, compiled, source = device_of(stream), self.compiled, self.source
        name, reads = compiled.operator.name, len(self.inputs)
        tensors = [*self.inputs, *self.outputs]
        touches = [(t.buffer, t.region, n >= reads) for n, t in enumerate(tensors)]
        stream.prepare(touches, name, source)
        if device.values:
            check_operands(compiled.kernel, tensors, source)
            if device.check or not is_built_in(compiled.operator):
                spoil(self.outputs)
        if compiled.scratch:
            scratch = self.scratch or [unplaced(device, each, source) for each in compiled.scratch]
            touches += [(t.buffer, t.region, True) for t in scratch]
            tensors += scratch
        ranges = [placed_range(tensor, stream) for tensor in tensors]
        load_once(device, compiled.operator.binary)
        if by_host:
            device.host.spend(f"launch {name}", device.chip.host.launch)
        stream.submit(self.task(device, ranges), touches, source)

    def task(self, device: Device, ranges: Sequence[Range]) -> KernelTask:
        """What a stream runs. `ranges` are those of the inputs, the outputs and the scratch."""
        compiled, source = self.compiled, self.source
        task = KernelTask(compiled.operator.name, compiled.timed, ranges)
        task.detail = KernelDetail(compiled, source)
        if device.values:
            bound = [(t.buffer.contents, t.region) for t in (*self.inputs, *self.outputs)]
            task.effect = partial(
                execute, compiled, bound, source, device.mismatches if device.check else None
            )
            if compiled.steering:
                task.late_program = partial(_steered, compiled, bound)
        return task


def load_once(device: Device, binary: str) -> None:
    if not device.warm and binary not in device.launches.loaded_kernels:
        device.launches.loaded_kernels.add(binary)
        device.host.spend(f"load {binary}", device.chip.host.kernel_load)


def placed_range(tensor: Tensor, stream: Stream) -> Range:
    """The tensor's addresses. If it has none yet, it gets memory that the stream may use."""
    buffer = tensor.buffer
    if buffer.block is None:
        stream.device.memory.place(buffer, stream)
    if buffer.block is None:
        return _NO_BYTES
    return _range(buffer.block.address + tensor.offset, tensor.layout, buffer.placement)


@lru_cache(maxsize=4096)
def _range(start: int, layout: Layout, placement: Placement) -> Range:
    return Range(start, start + layout.span_bytes, placement == "sram")


def _steered(compiled: Compiled, bound: list[Bound]) -> TimedProgram:
    return compiled.timed_for({n: bound[n][0].flat(*bound[n][1]) for n in compiled.steering})


def unplaced(device: Device, layout: Layout, source: Source) -> Tensor:
    """A tensor that gets its memory when the first launch that uses it is scheduled."""
    return Tensor(Buffer(device, layout.nbytes, "ddr", source), layout)
