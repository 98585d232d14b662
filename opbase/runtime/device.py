"""A simulated device, and which one each thread is using."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pkgutil import resolve_name
from typing import Any, Protocol, Self

import numpy as np

from hwmodel.system.machine import Clock, Machine
from hwmodel.system.trace import Trace
from opbase.core.chips import ChipLike, load_chip
from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError
from opbase.core.garbage import collection_paused, collection_rare
from opbase.core.log import log
from opbase.core.region import Region
from opbase.runtime.caller import call_site
from opbase.runtime.generator import Generator
from opbase.runtime.host import Host
from opbase.runtime.memory.allocator import Allocator
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.known import WHAT_IS_KNOWN, UnknownValue, assumptions_in
from opbase.runtime.memory.tensor import Tensor
from opbase.runtime.memory.usage import MemoryStats, leak_report
from opbase.runtime.operators.checking import Checks, Mismatch
from opbase.runtime.queue import LaunchQueue
from opbase.runtime.stream import Event, Stream, StreamTable
from opbase.runtime.transfer import pageable_like, transfer

DEFAULT_CHIP = "ascend910b2"
# It plugs in by name, as the operator library does, since it is built on the runtime.
_DEFAULT_SCHEDULER = "opbase.graph.scheduler:Automatic"


class Scheduler(Protocol):
    def schedule(self, device: Device, queue: deque[Any], awaited: bool) -> None:
        """Submits and removes the launches. To others they act as if on the default stream."""


class InOrder:
    def schedule(self, device: Device, queue: deque[Any], awaited: bool) -> None:
        stream = device.default_stream
        while queue:
            queue.popleft().submit(stream)


class Peers(Protocol):
    """A cluster, as each of its devices sees it."""

    size: int

    @property
    def devices(self) -> Sequence[Device]: ...


class _Active(threading.local):
    def __init__(self) -> None:
        self.devices: list[Device] = []
        self.stream: Stream | None = None


active = _Active()


class Device:
    """`with Device("ascend910b2"):` makes it the calling thread's current device.

    `values=False` only times. `exact=True` simulates every core and every copy. `check=True`
    compares every result with its operator's reference, and collects `mismatches`.
    `warm=True` starts as a program is after its first iteration: kernels are loaded and the pool
    is grown, so neither takes time.

    Its state is in four parts: `host`, `memory`, `streams` and `launches`.
    """

    def __init__(
        self,
        chip: ChipLike = DEFAULT_CHIP,
        values: bool = True,
        exact: bool = False,
        *,
        sanitize: bool = True,
        check: bool = False,
        warm: bool = False,
        scheduler: Scheduler | None = None,
        clock: Clock | None = None,
        name: str = "the device",
    ) -> None:
        self.chip = load_chip(chip)
        self.values, self.exact, self.sanitize, self.check = values, exact, sanitize, check
        self.warm = warm
        self.scheduler: Scheduler = scheduler or resolve_name(_DEFAULT_SCHEDULER)()
        self.machine = Machine(self.chip, clock, name)
        self.lock = self.machine.clock.lock
        self.host = Host(self.machine)
        self.memory = Allocator(self.machine, self.host, warm, self.drain)
        self.streams = StreamTable(self, self.machine, self.host, self.memory)
        self.launches = LaunchQueue()
        self.generator = Generator()
        self.checks = Checks()
        self.cluster: Peers | None = None
        self.rank = 0

    def __enter__(self) -> Self:
        active.devices.append(self)
        if not self.values:
            # A trace only grows, so walking it for garbage would make long programs cost more.
            collection_rare.__enter__()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        active.devices.pop()
        try:
            # A rank cannot finish before the others have made their calls; its cluster sees to it.
            if error is None and self.cluster is None and self not in active.devices:
                self.finish()
        finally:
            if not self.values:
                collection_rare.__exit__()

    @contextmanager
    def current(self) -> Iterator[Self]:
        """Makes it the current device for a block, whose end does not wait for its work."""
        devices = active.devices
        devices.append(self)
        try:
            yield self
        finally:
            # A loop over a cluster that ends early gets here only when its iterator is dropped.
            del devices[len(devices) - 1 - devices[::-1].index(self)]

    @property
    def now_us(self) -> float:
        """The host's time. Work that the host has not waited for may still be running."""
        with self.lock:
            self.flush()
            return self.machine.host.now_us

    @property
    def trace(self) -> Trace:
        """All that has finished by the host's time."""
        with self.lock:
            self.machine.clock.run_to(self.now_us)
            return self.machine.trace

    @property
    def mismatches(self) -> list[Mismatch]:
        return self.checks.mismatches

    @property
    def verified(self) -> bool | None:
        """Whether all results so far match their references; None if any was not checked."""
        return self.checks.verified if self.values and self.check else None

    @property
    def assumptions(self) -> list[str]:
        """What stood in for unknown data that steers work, in all that has finished."""
        return assumptions_in(self.trace.spans)

    def memory_stats(self) -> MemoryStats:
        with self.lock:
            self.flush()
            return self.memory.stats()

    @property
    def leaks(self) -> list[Buffer]:
        """What malloc, malloc_host and alloc_aligned gave, and `free` has not taken back."""
        return [*self.memory.unfreed]

    def leak_report(self) -> str:
        return leak_report(self.leaks)

    @property
    def default_stream(self) -> Stream:
        return self.streams.default

    def flush(self, awaited: bool = False) -> None:
        """Schedules the queued launches. Every call that could observe them starts with this.

        `awaited` says that the host will now wait for them all.
        """
        if queue := self.launches.pending:
            try:
                self.scheduler.schedule(self, queue, awaited)
            except OpbaseError:
                self.launches.drop_orphans()
                raise

    def download(self, buffer: Buffer, region: Region) -> Array:
        """Waits for the work that writes these bytes, and copies them to a new array."""
        tensor, source = Tensor(buffer, region.layout, region.offset), call_site()
        with self.lock:
            queue, streams = self.launches.pending, self.streams
            self.flush(awaited=bool(queue) and any(map(tensor.overlaps, queue[-1].outputs)))
            buffer.check_usable(self, "numpy()", source)
            known = None if self.values or not tensor.size else buffer.known_values(region)
            if not tensor.is_known:
                raise UnknownValue(
                    f"{source} reads {tensor}, but this device only times, and does not know its "
                    f"values; make it with values=True. {WHAT_IS_KNOWN}"
                )
            if buffer.placement == "pinned":
                streams.check_access(self.host, [(buffer, region, False)], "numpy()", source)
            else:
                for producer, _ in [*buffer.history.conflicts(self.host, region, False)]:
                    streams.wait_until(producer.position())
                array = pageable_like(tensor)
                transfer("d2h", array, tensor, None, streams.blocking_copies, True, moves=False)
                self.memory.bound_garbage()
            if not tensor.size:
                return np.empty(tensor.shape, tensor.dtype.numpy)
            return (known.get() if known else buffer.contents.read(*region)).copy()

    def synchronize(self) -> None:
        # With values, garbage may hold large arrays.
        with self.lock, nullcontext() if self.values else collection_paused():
            self.flush(awaited=True)
            self.streams.wait_for_all()
            self.memory.bound_garbage()
            self.host.spend("synchronize", self.chip.host.synchronize)

    def finish(self) -> None:
        with self.lock:
            self.flush(awaited=True)
            self.drain()
        log.info("%s finished at %.6g us", self.machine.name, self.machine.host.now_us)
        if self.memory.unfreed:
            log.warning("%s leaks memory:\n%s", self.machine.name, self.leak_report())

    def drain(self) -> None:
        self.streams.drain()

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Calls in the block take no time and leave no trace: they prepare time zero."""
        host, spans = self.machine.host, self.machine.trace.spans
        start, recorded = host.now_us, len(spans)
        samples = self.machine.trace.memory
        sampled = len(samples)
        yield
        host.now_us = start
        del spans[recorded:]
        samples[sampled:] = [sample._replace(time_us=start) for sample in samples[sampled:][-1:]]


def current_device() -> Device:
    if not active.devices:
        raise OpbaseError(
            'this thread has no device; make the call inside `with ob.Device("ascend910b2"):`'
        )
    return active.devices[-1]


def device_of(owned: Tensor | Buffer | Stream | Event) -> Device:
    return owned.device  # type: ignore[return-value]
