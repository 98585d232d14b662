"""One launch of an operator, from the call to its place in a stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from hwmodel.program.addresses import Range
from hwmodel.system.kernel import TimedProgram
from hwmodel.system.tasks import KernelTask
from opbase.core.layout import Layout
from opbase.core.source import Source
from opbase.runtime.device import Device, device_of
from opbase.runtime.launch.compiler import Compiled, SteeringData, steering_data
from opbase.runtime.launch.execution import execute, explaining
from opbase.runtime.launch.steering import UNSTEERED, Forecast, Steering, assumptions
from opbase.runtime.memory.buffer import Buffer, Touch
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.memory.unwritten import check_operands, poison
from opbase.runtime.operators.instances import is_trusted
from opbase.runtime.stream import Stream

_NO_BYTES = Range(0, 0)
_MOST_REMEMBERED = 256


class KernelDetail(NamedTuple):
    """The `detail` of a kernel's span in the trace."""

    compiled: Compiled
    source: Source
    data: SteeringData = ()  # that it was timed with
    assumptions: tuple[str, ...] = ()  # for the data that was not known


@dataclass(eq=False, slots=True)
class Launch:
    compiled: Compiled
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    source: Source
    scratch: Sequence[Tensor] = ()  # from the pool, unless a graph has planned it

    def submit(
        self, stream: Stream, by_host: bool = True, steering: Steering | None = None
    ) -> None:
        """A caller that gives the `steering` follows the known values itself."""
        device, compiled, source = device_of(stream), self.compiled, self.source
        name, tensors = compiled.operator.name, [*self.inputs, *self.outputs]
        touches = touches_of(self.inputs, self.outputs)
        stream.prepare(touches, name, source)
        if device.values:
            check_operands(compiled.kernel, tensors, source)
            if device.check or not is_trusted(compiled.operator):
                poison(self.outputs)
        forecast = None
        if steering is None and self._involves_known_values(tensors):
            forecast = Forecast()
            steering = forecast.advance(self)
        if compiled.scratch:
            scratch = self.scratch or [unplaced(device, each, source) for each in compiled.scratch]
            touches += touches_of((), scratch)
            tensors += scratch
        task = self.task(device, tensors, stream)
        if compiled.steering:
            self.steer(task, device, steering or UNSTEERED)
        load_once(device, compiled)
        if by_host:
            device.host.spend(compiled.launch_name, device.host.launch_us)
        stream.submit(task, touches, source)
        if forecast is not None:
            forecast.commit()

    def task(self, device: Device, tensors: Sequence[Tensor], stream: Stream) -> KernelTask:
        """What a stream runs. `tensors` are the inputs, the outputs and the scratch."""
        compiled, source = self.compiled, self.source
        starts: list[object] = [source]
        for tensor in tensors:
            if (buffer := tensor.buffer).block is None:
                device.memory.place(buffer, stream)
            starts.append(buffer.block.address + tensor.offset if buffer.block else 0)
        known = compiled.launched.get(key := tuple(starts))
        if known is None:
            if len(compiled.launched) >= _MOST_REMEMBERED:
                compiled.launched.clear()
            ranges = tuple([placed_range(tensor, stream) for tensor in tensors])
            known = compiled.launched[key] = ranges, KernelDetail(compiled, source)
        task = KernelTask(compiled.operator.name, compiled.timed, known[0])
        task.detail = known[1]
        if device.values:
            bound = [(t.buffer.contents, t.region) for t in (*self.inputs, *self.outputs)]
            task.effect = partial(
                execute,
                compiled,
                bound,
                source,
                device.checks if device.check else None,
                device.sanitize and not is_trusted(compiled.operator),
            )
        return task

    def steer(self, task: KernelTask, device: Device, steering: Steering) -> None:
        """Gives a task whose work or addresses depend on data the program for that data."""
        compiled, source = self.compiled, self.source
        known = set(compiled.steering) if device.values else steering.operands
        assumed = assumptions(compiled, known, source, device.launches.may_guess)

        def program_for(data: SteeringData) -> TimedProgram:
            task.detail = KernelDetail(compiled, source, data, assumed)
            return compiled.timed_for(data)

        if device.values:
            tensors = (*self.inputs, *self.outputs)
            bound = [
                (n, tensors[n].buffer.contents, tensors[n].region)
                for n in compiled.steering
                if not _is_made_up_address(compiled, n, tensors[n].buffer)
            ]

            def late_program() -> TimedProgram:
                with explaining(compiled.operator, source):
                    return program_for(steering_data((n, c.flat(*at)) for n, c, at in bound))

            task.late_program = late_program
        else:
            data = steering.data()
            if device.sanitize and not is_trusted(compiled.operator):
                compiled.check_races(data)
            task.program = program_for(data)

    def _involves_known_values(self, tensors: Sequence[Tensor]) -> bool:
        """A quick test. Most launches read something unknown, and are steered by nothing."""
        for number in self.compiled.needed:
            if (buffer := tensors[number].buffer).known is None and buffer.size:
                return bool(self.compiled.steering)
        return True


def _is_made_up_address(compiled: Compiled, operand: int, buffer: Buffer) -> bool:
    """Default indices are a few small numbers. Timed as they are, they would all hit in L2."""
    return (
        buffer.made_up
        and not buffer.history.last_writes
        and not any(operand in load.operands for load in compiled.steering_loads)
    )


def touches_of(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Touch]:
    touches = []
    for tensor in inputs:
        touches.append((tensor.buffer, tensor.region, False))
    for tensor in outputs:
        touches.append((tensor.buffer, tensor.region, True))
    return touches


def load_once(device: Device, compiled: Compiled) -> None:
    if not device.warm and (binary := compiled.binary) not in device.launches.loaded_kernels:
        device.launches.loaded_kernels.add(binary)
        device.host.spend(f"load {binary}", device.chip.host.kernel_load)


def placed_range(tensor: Tensor, stream: Stream) -> Range:
    """The tensor's addresses. If it has none yet, it gets memory that the stream may use."""
    buffer = tensor.buffer
    if buffer.block is None:
        stream.device.memory.place(buffer, stream)
        if buffer.block is None:
            return _NO_BYTES
    start = buffer.block.address + tensor.offset
    return Range(start, start + tensor.layout.span_bytes, buffer.placement == "sram")


def unplaced(device: Device, layout: Layout, source: Source) -> Tensor:
    """A tensor that gets its memory when the first launch that uses it is scheduled."""
    return Tensor(Buffer(device, layout.nbytes, "ddr", source), layout)
