"""One chip with its host, on a clock that it may share with others."""

from __future__ import annotations

import threading
from functools import cached_property, partial
from math import inf
from typing import TYPE_CHECKING, Protocol

import simpy
from simpy.core import EmptySchedule

from hwmodel.fast.l2 import L2
from hwmodel.program.addresses import Range
from hwmodel.spec.chip import Chip
from hwmodel.system.code_cache import CodeCache
from hwmodel.system.dispatch import Dispatcher
from hwmodel.system.links import Link, Network
from hwmodel.system.trace import Span, Trace, record

if TYPE_CHECKING:
    from hwmodel.event.memory import GlobalMemory


class TaskQueue(Protocol):
    """A stream, as the clock and the host see it."""

    name: str
    completed: int

    def waiting_for(self) -> str: ...


class Deadlock(Exception):
    """Nothing can happen any more, and the host still waits."""


class Clock:
    """A SimPy environment with what every machine on it shares."""

    def __init__(self) -> None:
        self.env = simpy.Environment()
        self.network = Network(self.env)
        self.lock = threading.RLock()
        self.busy_streams: dict[TaskQueue, Machine] = {}
        self.failures: list[Exception] = []
        self._awaited: tuple[TaskQueue | None, int] = (None, 0)

    def run_until(self, stream: TaskQueue, count: int) -> None:
        """Simulates until the stream has completed `count` tasks."""
        step, self._awaited = self.env.step, (stream, count)
        try:
            while stream.completed < count:
                step()
        except EmptySchedule:
            if not self.failures:
                raise Deadlock(self._who_waits(stream)) from None
        finally:
            self._awaited = (None, 0)
        if self.failures:
            first, self.failures = self.failures[0], []
            raise first

    def tasks_alone(self, stream: TaskQueue) -> int:
        """How many more tasks of the stream meet nothing, as the host waits and all else idles."""
        awaited, count = self._awaited
        is_alone = awaited is stream and len(self.busy_streams) == 1 and self.env.peek() == inf
        return count - stream.completed if is_alone else 0

    def is_quiet_for(self, duration_us: float) -> bool:
        """Whether no link is in use, and nothing can start for that long: the host waits too."""
        awaited, count = self._awaited
        if awaited is None or awaited.completed >= count or not self.network.is_idle:
            return False
        return self.env.peek() > self.env.now + duration_us

    def run_to(self, time_us: float) -> None:
        while self.env.peek() <= time_us:
            self.env.step()

    def _who_waits(self, awaited: TaskQueue) -> str:
        lines = [f"deadlock: the host waits for stream '{awaited.name}'"]
        for stream, machine in self.busy_streams.items():
            if lacking := stream.waiting_for():
                lines.append(f"stream '{stream.name}' of {machine.name} waits for {lacking}")
        return "\n  ".join(lines)


class Host:
    """The thread that makes the calls. It runs ahead of the device until it waits."""

    def __init__(self, machine: Machine) -> None:
        self.now_us = 0.0
        self._machine, self._spans = machine, machine.trace.spans

    def spend(self, name: str, duration_us: float) -> None:
        start = self.now_us
        self.now_us = start + duration_us
        fields = ("host", name, "host", "host", start, self.now_us, 0.0, 0, None, None)
        self._spans.append(record(Span, fields))

    def wait(self, stream: TaskQueue, count: int) -> None:
        """Blocks until the stream has completed `count` tasks."""
        try:
            self._machine.clock.run_until(stream, count)
        finally:
            self.idle_until(self._machine.env.now, stream.name)

    def idle_until(self, time_us: float, awaited: str) -> None:
        if time_us > self.now_us:
            self._machine.trace.spans.append(
                Span("wait", awaited, "host", "", self.now_us, time_us)
            )
            self.now_us = time_us


class Machine:
    def __init__(self, chip: Chip, clock: Clock | None = None, name: str = "the device") -> None:
        self.chip, self.name = chip, name
        self.clock = clock or Clock()
        self.env, self.network = self.clock.env, self.clock.network
        self.trace = Trace(chip)
        self.host, self.gap_us = Host(self), chip.launch.gap
        self.code = CodeCache(chip.scalar.cached_operators)
        self.dispatcher = Dispatcher(chip, self.env)
        self.l2 = L2(chip.sram.size)
        self.only_estimates = False  # every kernel then takes the fast engine, as in a dry run
        self.ddr = Link("ddr", chip.ddr.bandwidth)
        self.sram = Link("sram", chip.sram.bandwidth)
        link = chip.host_link
        self.host_links = {way: Link(way, link.bandwidth) for way in ("h2d", "d2h")}

    @cached_property
    def dma(self) -> dict[str, simpy.Resource]:
        link = self.chip.host_link
        upload = simpy.Resource(self.env, link.h2d_engines)
        download = upload if link.shared_engines else simpy.Resource(self.env, link.d2h_engines)
        return {"h2d": upload, "d2h": download, "d2d": simpy.Resource(self.env)}

    @cached_property
    def memory(self) -> GlobalMemory:
        """The event engine's L2 and DDR."""
        from hwmodel.event.memory import GlobalMemory

        return GlobalMemory(self.env, self.chip, partial(self.network.squeeze_in, self.ddr))

    def overwritten(self, written: Range) -> None:
        """A DMA engine has written these addresses in DDR, so L2 forgets them."""
        self.l2.invalidate(written.start, written.end)
        if "memory" in vars(self) and not written.pinned:
            sector, start = self.chip.sram.sector, written.physical_start
            end = start + written.end - written.start
            self.memory.l2.invalidate(start // sector, -(-end // sector))
