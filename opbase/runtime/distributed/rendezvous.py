"""Matches the collectives of different ranks: each rank's nth call on a group meets the others'."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import simpy

from hwmodel.system.collective import Meeting
from hwmodel.system.fabric import Fabric, Group, Round
from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError, Status
from opbase.core.source import Source
from opbase.runtime.launch.execution import Bound


class Exchange(NamedTuple):
    """What the ranks of a group do together. `values` turns their flat inputs into outputs."""

    name: str
    rounds: tuple[Round, ...]
    values: Callable[[Sequence[Array]], Sequence[Array]]
    senders: tuple[int, ...] | None = None  # the positions whose inputs count, if not all


class Call(NamedTuple):
    rank: int
    text: str  # equal for calls that match
    source: Source


@dataclass
class Rendezvous:
    """A collective with its first call, and the input and output of each rank that has called."""

    meeting: Meeting
    first: Call
    operands: dict[int, tuple[Bound, Bound]] = field(default_factory=dict)


class Meetings:
    def __init__(self, env: simpy.Environment, fabric: Fabric, simulated: int) -> None:
        self._env, self._fabric, self._simulated = env, fabric, simulated
        self._calls: Counter[tuple[int, Group]] = Counter()
        self._open: dict[tuple[Group, int], Rendezvous] = {}

    def check(self, group: Group, call: Call) -> None:
        rendezvous = self._open.get(self._next(group, call.rank))
        if rendezvous is not None and rendezvous.first.text != call.text:
            first = rendezvous.first
            raise OpbaseError(
                f"mismatched collectives, which would hang: rank {call.rank} calls {call.text} at "
                f"{call.source}, where rank {first.rank} calls {first.text} at {first.source}; "
                "make the same calls in the same order on every rank",
                Status.DEADLOCK,
            )

    def join(
        self,
        group: Group,
        call: Call,
        exchange: Exchange,
        operands: tuple[Bound, Bound],
        values: bool,
        is_started: bool,
    ) -> Meeting:
        key = self._next(group, call.rank)
        self._calls[call.rank, key[0]] += 1
        if key not in self._open:
            ranks = group if self._simulated > 1 else [call.rank]
            transfer = self._fabric.transfer(group, exchange.rounds, is_started)
            self._open[key] = Rendezvous(Meeting(self._env, ranks, transfer), call)
        rendezvous = self._open[key]
        rendezvous.operands[call.rank] = operands
        if len(rendezvous.operands) == min(len(group), self._simulated):
            del self._open[key]
            if values:
                ordered = [rendezvous.operands[rank] for rank in group]
                rendezvous.meeting.effect = lambda: _move(exchange, ordered)
        return rendezvous.meeting

    def _next(self, group: Group, rank: int) -> tuple[Group, int]:
        """The same ranks in another order meet too, and so show up as a mismatch."""
        members = group if self._simulated == 1 else tuple(sorted(group))
        return members, self._calls[rank, members]


def _move(exchange: Exchange, operands: list[tuple[Bound, Bound]]) -> None:
    # The inputs are copied, since an output may be the same memory.
    inputs = [contents.flat(*region).copy() for (contents, region), _ in operands]
    for (_, (contents, region)), result in zip(operands, exchange.values(inputs), strict=True):
        contents.flat(*region)[:] = result
