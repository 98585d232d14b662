"""Collectives as tasks of streams: each rank's waits for the others', and all end together."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import simpy

from hwmodel.program.addresses import Range
from hwmodel.system.fabric import LinkTransfer
from hwmodel.system.machine import Machine
from hwmodel.system.stream import Steps, Stream, Task
from hwmodel.system.trace import Span


class GroupTransfer:
    """One collective of some ranks. `effect` changes the values of them all, when it ends.

    `transfer` is called when the last rank comes, since the sizes may depend on the data.
    """

    def __init__(
        self, env: simpy.Environment, ranks: Collection[int], transfer: Callable[[], LinkTransfer]
    ) -> None:
        self.absent, self.transfer = set(ranks), transfer
        self.effect: Callable[[], None] | None = None
        self.over = env.event()
        self.start_us = 0.0  # when the last rank came

    def run(self, machine: Machine) -> Steps:
        env, transfer = machine.env, self.transfer()
        self.start_us = env.now
        yield env.timeout(transfer.startup_us + transfer.handshakes_us)
        yield machine.network.start(transfer.duration_us, transfer.usage)
        self.over.succeed()
        if self.effect is not None:
            self.effect()


class CollectiveTask(Task):
    def __init__(
        self, name: str, joint: GroupTransfer, rank: int, size: int, written: Sequence[Range]
    ) -> None:
        self.name, self.joint, self.rank = name, joint, rank
        self.size, self.written = size, written

    def run(self, machine: Machine, stream: Stream) -> Steps:
        env, joint, spans = machine.env, self.joint, machine.trace.spans
        arrived = env.now
        joint.absent.remove(self.rank)
        if joint.absent:
            yield joint.over
        else:
            yield from joint.run(machine)
        for written in self.written:
            machine.overwritten(written)
        start, issued, detail = joint.start_us, self.issued_us, self.detail
        if start > arrived:
            spans.append(
                Span("wait", "other ranks", stream.name, "", arrived, start, issued, detail=detail)
            )
        span = Span("collective", self.name, stream.name, "link", start, env.now, issued, self.size)
        spans.append(span._replace(detail=detail))

    def waiting_for(self) -> str:
        absent = sorted(self.joint.absent)
        ranks = f"rank{'s' * (len(absent) > 1)} {', '.join(map(str, absent[:8]))}"
        more = f" and {len(absent) - 8} more" if len(absent) > 8 else ""
        return f"{ranks}{more} to reach the {self.name} at {self.detail}"
