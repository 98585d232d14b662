"""A graph's program on the device: its memory placed, its kernels loaded, its tasks made once."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import partial

from hwmodel.system.tasks import KernelTask
from opbase.core.region import Region
from opbase.core.source import Source
from opbase.graph.capture.optimizer import OptimizedGraph
from opbase.graph.scheduling.dependencies import is_barrier
from opbase.runtime.device import Device
from opbase.runtime.hazards import races
from opbase.runtime.launch.compiler import compile_kernel
from opbase.runtime.launch.launch import Launch, load_once, touches_of
from opbase.runtime.launch.steering import Forecast, Steering
from opbase.runtime.memory.buffer import Buffer, Touch
from opbase.runtime.memory.unwritten import check_operands, note_writes
from opbase.runtime.stream import Stream


class Player:
    def __init__(self, device: Device, program: OptimizedGraph) -> None:
        self.program, self._device = program, device
        self._prepared_from: list[dict[int, int]] | None = None
        self._touches = _touches(program)
        for buffer, _, writes in self._touches:
            if writes and buffer.block is None:
                device.memory.place(buffer)
        for launch in program.preparation:
            self._task(launch)
        self._tasks = [None if is_barrier(each) else self._task(each) for each in program.launches]
        self._random = [
            number
            for number, launch in enumerate(program.launches)
            if not is_barrier(launch) and launch.compiled.operator.needs_seed
        ]

    def writes(self, buffer: Buffer) -> bool:
        return any(writes and touched is buffer for touched, _, writes in self._touches)

    def play(self, stream: Stream, source: Source) -> None:
        """To other work, the replay is one task of `stream`."""
        device = self._device
        device.flush()
        stream.prepare(self._touches, "replay", source)
        if device.values:
            self._check_written()
        device.host.spend("launch graph", device.chip.host.launch)
        with device.host.at_no_cost():
            self._prepare(stream)
            drawn = {n: self._seeded(self.program.launches[n]) for n in self._random}
            unplanned = [*self.program.unplanned]
            for number, launch in drawn.items():
                unplanned[number] = replace(unplanned[number], compiled=launch.compiled)
            forecast = Forecast()
            submit = partial(self._submit, drawn, forecast.through(unplanned))
            self.program.schedule.issue(stream, submit, source)
        forecast.commit()
        races.record(stream, self._touches, "replay", source)

    def _check_written(self) -> None:
        """Every launch reads only what an earlier one, or the program, has written."""
        for launch in (*self.program.preparation, *self.program.launches):
            if not is_barrier(launch):
                check_operands(
                    launch.compiled.kernel, [*launch.inputs, *launch.outputs], launch.source
                )
            note_writes(touches_of((), launch.outputs))

    def _submit(
        self, drawn: dict[int, Launch], steering: list[Steering], number: int, stream: Stream
    ) -> None:
        """A device that checks values also has the sanitiser check the schedule and the arena."""
        task, launch = self._tasks[number], self.program.launches[number]
        if number in drawn:
            launch = drawn[number]
            task = self._task(launch)
        if task is None:
            launch.submit(stream)
        elif self._device.check:
            launch.submit(stream, steering=steering[number])
        else:
            task = copy.copy(task)
            if launch.compiled.steering:
                launch.steer(task, self._device, steering[number])
            stream.submit(task, (), launch.source)

    def _seeded(self, launch: Launch) -> Launch:
        device, old = self._device, launch.compiled
        operator = device.generator.seeded(old.operator)
        compiled = compile_kernel(
            operator, device.chip, old.inputs, old.outputs, old.given_tiling, device.exact
        )
        return replace(launch, compiled=compiled)

    def _task(self, launch: Launch) -> KernelTask:
        device = self._device
        load_once(device, launch.compiled)
        tensors = (*launch.inputs, *launch.outputs, *launch.scratch)
        return launch.task(device, tensors, device.default_stream)

    def _prepare(self, stream: Stream) -> None:
        last_writes = self._last_writes()
        if last_writes != self._prepared_from:
            for launch in self.program.preparation:
                launch.submit(stream)
            self._prepared_from = last_writes

    def preload(self) -> None:
        """Weights that are still being written are left to the first replay."""
        self._device.flush()
        if not all(map(self._device.host.is_after, self._last_writes())):
            return
        forecast = Forecast()
        forecast.through(self.program.preparation)
        forecast.commit()
        for launch in self.program.preparation:
            if effect := self._task(launch).effect:
                effect()
        self._prepared_from = self._last_writes()

    def _last_writes(self) -> list[dict[int, int]]:
        return [{**each.inputs[0].buffer.history.last_writes} for each in self.program.preparation]


def _touches(program: OptimizedGraph) -> list[Touch]:
    arena = program.arena
    touches = {(arena, Region(0, arena.layout), True): None}
    for launch in (*program.preparation, *program.launches):
        own = touches_of(launch.inputs, launch.outputs)
        touches |= {touch: None for touch in own if touch[0] is not arena}
    return list(touches)
