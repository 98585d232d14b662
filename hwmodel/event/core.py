"""One core, as a SimPy process: a cube core with its vector cores, or a core of one kind alone.

An operation starts when it has been issued, its pipe is free and its flags are raised:

    start = max(issued, pipe free, flags raised)
    end = start + occupancy + latency

On a pipe that only this core uses, nothing can change those times once their inputs are known, so
the core works them out at once, ahead of the simulation's clock. Only a copy to or from global
memory waits for the clock, because it meets the copies of other cores there.
"""

from array import array
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import cycle

import simpy

from hwmodel.event.decoder import InstructionStream
from hwmodel.event.memory import GlobalMemory, Traffic
from hwmodel.event.sectors import Addresses, Sectors
from hwmodel.program.instructions import Transfer

Process = Generator[simpy.Event, object, None]
_UNKNOWN = -1.0
_Time = tuple[Sequence[float], int]  # an array of times, and a place in it
_NEVER: _Time = ((_UNKNOWN,), 0)


class _Queue:
    """The operations that one pipe executes, or that one scalar unit issues, by their places."""

    __slots__ = ("done", "drained_us", "free_us", "places", "waits_for")

    def __init__(self, places: Sequence[int]) -> None:
        self.places, self.done = places, 0
        self.free_us = 0.0  # when it can start the next
        self.drained_us = 0.0  # when all that it has started has landed
        self.waits_for: _Time = ((0.0,), 0)  # an unknown time that stops it


class Core:
    """Its arrays have an entry for each operation. Times count from when the core starts."""

    def __init__(self, number: int, stream: InstructionStream, addresses: Addresses) -> None:
        self.stream, self._number, self._addresses = stream, number, addresses
        count = len(stream.operations)
        self._issued, self.starts, self.ends = (array("d", [_UNKNOWN]) * count for _ in range(3))
        self.causes = bytearray(stream.issuers)  # what each waited for last, as a tally's column
        # Of each global copy: its place, how long it queued, where, and how long its misses took.
        self.memory_waits = array("d")
        self.started_us = self.ended_us = 0.0  # on the simulation's clock
        self._pipes = {pipe: _Queue(places) for pipe, places in stream.executed_by.items()}
        self._queues: list[tuple[_Queue, Callable[[_Queue], None]]]
        self._queues = [(pipe, self._execute) for pipe in self._pipes.values()]
        self._queues += [(_Queue(places), self._issue) for places in stream.issued_by.values()]
        self._ready: dict[_Queue, float] = {}  # pipes whose next is a global copy, with its start
        self._copies: dict[tuple[int, int], Iterator[Sectors | None]] = {}

    def run(self, memory: GlobalMemory, traffic: Traffic) -> Process:
        env, ready = memory.env, self._ready
        self.started_us = env.now
        self._advance()
        while ready:
            pipe = min(ready, key=ready.__getitem__)
            delay = self.started_us + ready.pop(pipe) - env.now
            yield simpy.Timeout(env, delay if delay > 0 else 0.0)
            self._copy(pipe, memory, traffic)
            self._advance()
        self.ended_us = self.started_us + max(self.ends, default=0.0)
        yield env.timeout(max(self.ended_us - env.now, 0.0))

    def _advance(self) -> None:
        """Works out every time that does not depend on a global copy that is still to come."""
        stuck, count = 0, len(self._queues)
        for queue, run in cycle(self._queues):
            times, place = queue.waits_for
            if times[place] >= 0:
                run(queue)
                stuck = 0
            stuck += 1
            if stuck >= count:
                return

    def _issue(self, scalar: _Queue) -> None:
        """A scalar unit stalls while a pipe's queue is full, and while it does work of its own."""
        operations, issued, starts = self.stream.operations, self._issued, self.starts
        places, now = scalar.places, scalar.free_us
        scalar.waits_for = _NEVER
        for done in range(scalar.done, len(places)):
            place = places[done]
            placed, _, makes_room = operations[place]
            if placed.pipe == placed.scalar:
                issued[place] = now
                if starts[place] < 0:
                    scalar.done, scalar.waits_for = done, (starts, place)
                    break
                now = starts[place] + placed.occupancy
                continue
            if makes_room:
                has_room = starts[place - makes_room]
                if has_room < 0:
                    scalar.done, scalar.waits_for = done, (starts, place - makes_room)
                    break
                if has_room > now:
                    now = has_room
            issued[place] = now = now + placed.issue
        scalar.free_us = now

    def _execute(self, pipe: _Queue) -> None:
        """Runs a pipe until an operation's inputs are unknown, or it is a global copy."""
        operations, issued, ends = self.stream.operations, self._issued, self.ends
        places, free, drained = pipe.places, pipe.free_us, pipe.drained_us
        waits_for: _Time = _NEVER
        for done in range(pipe.done, len(places)):
            place = places[done]
            start = issued[place]
            if start < 0:
                waits_for = (issued, place)
                break
            placed, needs, _ = operations[place]
            if free > start:
                start = free
            for back, early, column in needs:
                end = ends[place - back]
                if end < 0:
                    waits_for = (ends, place - back)
                    break
                if end - early > start:
                    start, self.causes[place] = end - early, column
            if waits_for is not _NEVER:
                break
            self.starts[place] = start
            if placed.request is not None:
                self._ready[pipe], waits_for = start, (ends, place)
                break
            free = start + placed.occupancy
            if (end := free + placed.latency) > drained:
                drained = end
            ends[place] = drained
        else:
            done = len(places)
        pipe.done, pipe.free_us, pipe.drained_us, pipe.waits_for = done, free, drained, waits_for

    def _copy(self, pipe: _Queue, memory: GlobalMemory, traffic: Traffic) -> None:
        place = pipe.places[pipe.done]
        placed, start = self.stream.operations[place].placed, self.starts[place]
        request, work, sectors = placed.request, placed.instruction.work, None
        assert request is not None and isinstance(work, Transfer)
        if work.access is not None:
            key = (work.access, placed.lane)
            if key not in self._copies:
                share = placed.lane % placed.lanes, placed.lanes
                self._copies[key] = self._addresses.copies(work.access, self._number, *share)
            sectors = next(self._copies[key])
        held, landed, queued, queue = memory.copy(request, sectors, traffic)
        missed = landed - queued - placed.occupancy - placed.latency
        self.memory_waits.fromlist([place, queued, queue, missed])
        pipe.free_us = start + held
        self.ends[place] = pipe.drained_us = max(start + landed, pipe.drained_us)
        pipe.done += 1
