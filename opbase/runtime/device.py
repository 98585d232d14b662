"""A simulated device, and which one each thread is using."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import TYPE_CHECKING, ClassVar, Protocol, Self
from weakref import WeakSet

from hwmodel.system.machine import Clock, Deadlock, Machine
from hwmodel.system.trace import Trace
from opbase.core.chips import ChipLike, load_chip
from opbase.core.errors import OpbaseError, Status
from opbase.core.garbage import collection_paused, full_collections
from opbase.core.log import log
from opbase.core.source import Source, caller_outside
from opbase.runtime.hazards import ordering
from opbase.runtime.hazards.ordering import HOST, Timeline, Touch
from opbase.runtime.memory.allocator import Allocator
from opbase.runtime.memory.buffer import Buffer
from opbase.runtime.memory.pool import Ticks
from opbase.runtime.memory.usage import MemoryStats, leak_report
from opbase.runtime.stream import Event, Stream

if TYPE_CHECKING:
    from opbase.runtime.distributed.cluster import Cluster
    from opbase.runtime.launch.compiler import Compiled
    from opbase.runtime.launch.launch import Launch
    from opbase.runtime.operators.checking import Mismatch

DEFAULT_CHIP = "ascend910b2"
_DEADLOCK_REMEDY = "Call the collectives on every rank, in one order, before waiting on any rank"


class Scheduler(Protocol):
    def schedule(self, device: Device, queue: deque[Launch], awaited: bool) -> None:
        """Submits and removes the launches. To others they act as if on the default stream."""


class InOrder:
    def schedule(self, device: Device, queue: deque[Launch], awaited: bool) -> None:
        while queue:
            queue.popleft().submit(device.default_stream)


class _Active(threading.local):
    def __init__(self) -> None:
        self.devices: list[Device] = []
        self.source: Source | None = None
        self.stream: Stream | None = None


active = _Active()


class Device:
    """`with Device("ascend910b2"):` makes it the calling thread's current device.

    `values=False` only times. `exact=True` turns the simulator's shortcuts off. `check=True`
    compares every result with its operator's reference, and collects `mismatches`.
    `warm=True` starts as a program is after its first iteration: kernels are loaded and the pool
    is grown, so neither takes time.
    """

    default_scheduler: ClassVar[Callable[[], Scheduler]] = InOrder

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
        self.scheduler = scheduler or type(self).default_scheduler()
        self.machine = Machine(self.chip, clock, name)
        self.lock = self.machine.clock.lock
        self.spend = self.machine.host.spend
        self.host = Timeline(HOST, "the host")
        self.memory = Allocator(self)
        self.streams: list[Stream] = []
        self.open_streams: set[Stream] = set()  # from create_stream
        self.retired_streams: list[Stream] = []  # destroyed, so that their numbers are free
        self.open_events: WeakSet[Event] = WeakSet()
        self.event_numbers = count(1)
        self.default_stream = self.new_stream("default")
        self.copy_stream = self.new_stream("blocking copies")
        self.queue: deque[Launch] = deque()
        self.pending_scratch: list[Buffer] = []  # from alloc_buffer, for the next launch
        self.cluster: Cluster | None = None
        self.rank = 0
        self.compiled: dict[Hashable, Compiled] = {}  # for the quick look-up of a repeated call
        self.loaded_kernels: set[str] = set()
        self.mismatches: list[Mismatch] = []
        # Waiting for a task that the scheduler moved (its stream and tick) also waits for those
        # that were launched before it, as it would on one stream.
        self.launched_before: dict[tuple[int, int], Ticks] = {}
        # While a graph is captured, it sees each task that goes to a stream, and may refuse it.
        self.guard: Callable[[Stream, Sequence[Touch], str, Source], None] | None = None

    def __enter__(self) -> Self:
        active.devices.append(self)
        if not self.values:
            # A trace only grows, so walking it for garbage would make long programs cost more.
            full_collections.make_rare()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        active.devices.pop()
        try:
            # A rank cannot finish before the others have made their calls; its cluster sees to it.
            if error is None and self.cluster is None and self not in active.devices:
                self.finish()
        finally:
            if not self.values:
                full_collections.restore()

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

    def new_stream(self, name: str | None = None) -> Stream:
        if self.retired_streams:
            retired = self.retired_streams.pop()
            number, tick = retired.number, retired.tick
        else:
            number, tick = len(self.streams), 0
        stream = Stream(self, number, name or f"stream {number - 1}", tick)
        self.streams[number : number + 1] = [stream]
        return stream

    def flush(self, awaited: bool = False) -> None:
        """Schedules the queued launches. Every call that could observe them starts with this.

        `awaited` says that the host will now wait for them all.
        """
        if self.queue:
            try:
                self.scheduler.schedule(self, self.queue, awaited)
            except OpbaseError:
                self._drop_orphans()
                raise

    def _drop_orphans(self) -> None:
        """After a launch has failed, the others still run, unless they need what it would make."""
        coming: set[Buffer] = set()
        for _ in range(len(self.queue)):
            launch = self.queue.popleft()
            needed = [tensor.buffer for tensor in launch.inputs]
            if all(buffer.block or not buffer.size or buffer in coming for buffer in needed):
                coming.update(tensor.buffer for tensor in launch.outputs)
                self.queue.append(launch)

    def check_access(
        self, timeline: Timeline, touches: Sequence[Touch], what: str, source: Source
    ) -> None:
        """Raises unless these accesses may come next on a stream, or on the host."""
        for buffer, _, _ in touches:
            if buffer.freed_at is not None or buffer.device is not self:
                ordering.check_usable(buffer, self, what, source)
        if self.sanitize:
            ordering.check(timeline, touches, what, source)

    def wait_until(self, position: Ticks) -> None:
        """Blocks the host until each stream has got that far, and orders it after them."""
        implied = [self.launched_before.pop(task, {}) for task in position.items()]
        for ticks in (position, *filter(None, implied)):
            self._block(ticks)
            self.host.follow(ticks)
        self.memory.collect(fully=len(position) == len(self.streams))

    def synchronize(self) -> None:
        # With values, garbage may hold large arrays.
        with self.lock, nullcontext() if self.values else collection_paused():
            self.flush(awaited=True)
            self.launched_before.clear()
            self.wait_until(self._everything())
            self.spend("synchronize", self.chip.host.synchronize)

    def finish(self) -> None:
        with self.lock:
            self.flush(awaited=True)
            self.drain()
        log.info("%s finished at %.6g us", self.machine.name, self.machine.host.now_us)
        if self.memory.unfreed:
            log.warning("%s leaks memory:\n%s", self.machine.name, self.leak_report())

    def drain(self) -> None:
        """Lets all work finish. The program did not ask for it, so it orders nothing."""
        self._block(self._everything())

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

    def _everything(self) -> Ticks:
        return {stream.number: stream.tick for stream in self.streams}

    def _block(self, position: Ticks) -> None:
        if self.cluster is not None:
            self.cluster.flush(besides=self)
        seen = self.host.seen
        try:
            for number, tick in position.items():
                if tick > seen.get(number, 0):
                    self.machine.host.wait(self.streams[number].queue, tick)
        except Deadlock as deadlock:
            raise OpbaseError(
                f"{deadlock}\n{_DEADLOCK_REMEDY}, as at {call_site()}", Status.DEADLOCK
            ) from None


def current_device() -> Device:
    if not active.devices:
        raise OpbaseError(
            'this thread has no device; make the call inside `with ob.Device("ascend910b2"):`'
        )
    return active.devices[-1]


def call_site() -> Source:
    """Where the user's program, or the file that stands for it, made the current call."""
    return active.source or caller_outside()


@contextmanager
def called_from(source: Source) -> Iterator[None]:
    """Blames the calls in the block on a line of a file, such as a workload's step."""
    before, active.source = active.source, source
    try:
        yield
    finally:
        active.source = before
