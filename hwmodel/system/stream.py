"""Streams: queues of tasks that run one after another."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator

import simpy

from hwmodel.system.machine import Machine

Steps = Generator[simpy.Event, object, None]


class Task:
    """Something that a stream does. `effect` changes values, and takes no simulated time."""

    name: str
    issued_us = 0.0
    effect: Callable[[], None] | None = None
    detail: object = None

    def run(self, machine: Machine, stream: Stream) -> Steps:
        raise NotImplementedError

    def run_alone(self, machine: Machine, stream: Stream, now_us: float) -> float | None:
        """As `run` from `now_us` on an idle chip, with no events. Its end, or None if it cannot."""
        return None

    def waiting_for(self) -> str:
        """What the task lacks if it never ends, for a deadlock report."""
        return self.name


class Stream:
    def __init__(self, machine: Machine, name: str) -> None:
        self.name = name
        self.submitted = self.completed = 0
        self.current: Task | None = None
        self._machine = machine
        self._queue: deque[Task] = deque()

    def submit(self, task: Task) -> None:
        task.issued_us = self._machine.host.now_us
        self._queue.append(task)
        if self.submitted == self.completed:
            self._machine.clock.busy_streams[self] = self._machine
            self._machine.env.process(self._serve())
        self.submitted += 1

    def waiting_for(self) -> str:
        return "" if self.current is None else self.current.waiting_for()

    def _serve(self) -> Steps:
        machine, env = self._machine, self._machine.env
        while self._queue:
            done, end_us = self._run_alone(machine.clock.tasks_alone(self))
            if done:
                while env.now < end_us:  # the first wait may round down
                    yield env.timeout(end_us - env.now)
                self.completed += done
                continue
            task = self.current = self._queue.popleft()
            if task.issued_us > env.now:
                yield env.timeout(task.issued_us - env.now)
            try:
                yield from task.run(machine, self)
                if task.effect is not None:
                    task.effect()
            except Exception as error:
                # As on hardware, later tasks still run, and the host hears of it when it waits.
                machine.clock.failures.append(error)
            self.completed += 1
        self.current = None
        del machine.clock.busy_streams[self]

    def _run_alone(self, most: int) -> tuple[int, float]:
        """Tasks that nothing can disturb need no events. Gives how many ran, and their end."""
        machine, queue = self._machine, self._queue
        done, now_us = 0, machine.env.now
        while done < most and queue:
            task = queue[0]
            start_us = now_us if now_us > task.issued_us else task.issued_us
            try:
                end_us = task.run_alone(machine, self, start_us)
                if end_us is None:
                    break
                now_us = end_us
                if task.effect is not None:
                    task.effect()
            except Exception as error:
                machine.clock.failures.append(error)
            queue.popleft()
            done += 1
        return done, now_us
