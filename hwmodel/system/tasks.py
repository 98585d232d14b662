"""What streams run: kernels, copies, and the two halves of an event."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal

import simpy

from hwmodel.program.addresses import Range
from hwmodel.program.timing import KernelTiming
from hwmodel.system.kernel import TimedProgram
from hwmodel.system.machine import Machine
from hwmodel.system.stream import Steps, Stream, Task
from hwmodel.system.trace import Span, record

Direction = Literal["h2d", "d2h", "d2d"]


class KernelTask(Task):
    """Takes cores, then draws on DDR and the SRAM; it stretches when others want them too."""

    # Replaces `program` where the work depends on data, which exists only once the kernel starts.
    late_program: Callable[[], TimedProgram] | None = None

    def __init__(self, name: str, program: TimedProgram, ranges: tuple[Range, ...]) -> None:
        self.name, self.program, self.ranges = name, program, ranges

    def run(self, machine: Machine, stream: Stream) -> Steps:
        env = machine.env
        program = self.program if self.late_program is None else self.late_program()
        claim = machine.dispatcher.claim(program.cube_cores, program.vector_cores)
        if claim.ready is not None:
            yield claim.ready
        try:
            state = machine.l2.pass_through(program.operands_at(self.ranges))
            state = machine.code.launch(self.name, state)
            gap = machine.gap_us
            start = env.now + gap
            timing: KernelTiming
            if program.exact and not machine.only_estimates:
                from hwmodel.event.kernel import EventTiming

                timing = EventTiming(program, state, claim.speed)
                claim.on_speed_up = timing.speed_up
                yield env.timeout(gap)
                yield from timing.run(machine.memory, self.ranges)
            else:
                timing = program.estimate(state)
                # A kernel that meets nothing needs one event, and no share of any link.
                is_alone = claim.speed == 1 and machine.clock.is_quiet_for(gap + timing.duration_us)
                yield env.timeout(gap + (timing.duration_us if is_alone else timing.launch_us))
                for duration, ddr, sram in () if is_alone else timing.segments:
                    usage = ((machine.ddr, ddr), (machine.sram, sram))
                    flow = machine.network.start(duration, usage, claim.speed)
                    if claim.speed < 1:
                        claim.on_speed_up = partial(machine.network.set_limit, flow)
                    yield flow
        finally:
            machine.dispatcher.release(claim)
        self._record(machine, stream, start, env.now, timing)

    def run_alone(self, machine: Machine, stream: Stream, now_us: float) -> float | None:
        if self.program.exact and not machine.only_estimates:
            return None
        program = self.program if self.late_program is None else self.late_program()
        state = machine.l2.pass_through(program.operands_at(self.ranges))
        timing = program.estimate(machine.code.launch(self.name, state))
        gap = machine.gap_us
        end_us = now_us + (gap + timing.launch_us)
        for segment in timing.segments:
            end_us += segment.duration_us
        self._record(machine, stream, now_us + gap, end_us, timing)
        return end_us

    def _record(
        self, machine: Machine, stream: Stream, start: float, end: float, timing: KernelTiming
    ) -> None:
        name, engine, issued = self.name, self.program.program.kind, self.issued_us
        fields = ("kernel", name, stream.name, engine, start, end, issued, 0, timing, self.detail)
        machine.trace.spans.append(record(Span, fields))


class CopyTask(Task):
    """A DMA transfer. `written` is the device range that it overwrites, if any."""

    def __init__(self, name: str, direction: Direction, size: int, written: Range | None) -> None:
        self.name, self.direction, self.size, self.written = name, direction, size, written

    def run(self, machine: Machine, stream: Stream) -> Steps:
        env, chip = machine.env, machine.chip
        with machine.dma[self.direction].request() as engine:
            yield engine
            start = env.now
            if self.direction == "d2d":
                yield env.timeout(chip.launch.vector)
                # The engine moves long runs each way, so the bus seldom turns around.
                busy_bytes = chip.ddr.busy_bytes(self.size, 0) + chip.ddr.busy_bytes(0, self.size)
                yield machine.network.transfer(busy_bytes, [machine.ddr])
            else:
                yield env.timeout(chip.host_link.latency)
                links = [machine.host_links[self.direction], machine.ddr]
                yield machine.network.transfer(self.size, links)
        if self.written is not None:
            machine.overwritten(self.written)
        machine.trace.spans.append(
            Span(
                "copy",
                self.name,
                stream.name,
                self.direction,
                start,
                env.now,
                self.issued_us,
                self.size,
                None,
                self.detail,
            )
        )


class RecordTask(Task):
    """Triggers `reached`, with the time as its value, when the stream gets this far."""

    def __init__(self, name: str, reached: simpy.Event) -> None:
        self.name, self.reached = name, reached

    def run(self, machine: Machine, stream: Stream) -> Steps:
        self.reached.succeed(machine.env.now)
        yield from ()


class WaitTask(Task):
    def __init__(self, name: str, reached: simpy.Event) -> None:
        self.name, self.reached = name, reached

    def run(self, machine: Machine, stream: Stream) -> Steps:
        if not self.reached.triggered:
            start = machine.env.now
            yield self.reached
            machine.trace.spans.append(
                Span(
                    "wait",
                    self.name,
                    stream.name,
                    "",
                    start,
                    machine.env.now,
                    self.issued_us,
                    detail=self.detail,
                )
            )
