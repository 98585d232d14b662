"""Matches the collectives of different ranks: each rank's nth call on a group meets the others'."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import simpy

from hwmodel.system.collective import GroupTransfer
from hwmodel.system.fabric import Fabric, Group, LinkTransfer, Round
from opbase.core.dtypes import Array
from opbase.core.errors import OpbaseError, Status, invalid_tensor
from opbase.core.source import Source
from opbase.runtime.launch.execution import Bound


class Exchange(NamedTuple):
    """What the ranks of a group do together.

    For each input, `values` gets a list of every rank's, flat. It returns every rank's first
    output, and then every rank's second if there is one.
    """

    name: str
    rounds: tuple[Round, ...]
    values: Callable[..., Sequence[Array]]
    senders: tuple[int, ...] | None = None  # the positions whose inputs count, if not all
    # In place of rounds: the bytes that this rank sends to each, from its inputs if it has values.
    sizes: Callable[..., Sequence[float]] | None = None


class Share(NamedTuple):
    """One rank's side of a collective."""

    exchange: Exchange
    inputs: Sequence[Bound]
    outputs: Sequence[Bound]


class Call(NamedTuple):
    rank: int
    text: str  # equal for calls that match
    source: Source


@dataclass
class Rendezvous:
    """A collective with its first call, and the share of each rank that has called."""

    joint: GroupTransfer
    first: Call
    shares: dict[int, Share]


class RendezvousTable:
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
        self, group: Group, call: Call, share: Share, values: bool, is_started: bool
    ) -> GroupTransfer:
        key = self._next(group, call.rank)
        self._calls[call.rank, key[0]] += 1
        if key not in self._open:
            ranks = group if self._simulated > 1 else [call.rank]
            shares: dict[int, Share] = {}
            transfer = (
                partial(self._uneven, group, shares, values)
                if share.exchange.sizes
                else partial(self._fabric.transfer, group, share.exchange.rounds, is_started)
            )
            self._open[key] = Rendezvous(GroupTransfer(self._env, ranks, transfer), call, shares)
        rendezvous = self._open[key]
        rendezvous.shares[call.rank] = share
        if len(rendezvous.shares) == min(len(group), self._simulated):
            del self._open[key]
            if values:
                rendezvous.joint.effect = partial(_move, [rendezvous.shares[r] for r in group])
        return rendezvous.joint

    def _uneven(self, group: Group, shares: dict[int, Share], values: bool) -> LinkTransfer:
        """A rank that is not simulated sends what the one that stands for it does."""
        rows = {}
        for rank, (exchange, inputs, _) in shares.items():
            assert exchange.sizes is not None
            rows[rank] = exchange.sizes(*map(_flat, inputs if values else ()))
        senders, like = exchange.senders or range(len(group)), rows[rank]
        sizes = [
            rows.get(each, like) if position in senders else [0] * len(group)
            for position, each in enumerate(group)
        ]
        return self._fabric.uneven_transfer(group, sizes, agreed=len(inputs) == 1)

    def _next(self, group: Group, rank: int) -> tuple[Group, int]:
        """The same ranks in another order meet too, and so show up as a mismatch."""
        members = group if self._simulated == 1 else tuple(sorted(group))
        return members, self._calls[rank, members]


def _flat(operand: Bound) -> Array:
    contents, region = operand
    return contents.flat(*region)


def _move(shares: list[Share]) -> None:
    # The inputs are copied, since an output may be the same memory.
    by_operand = zip(*(share.inputs for share in shares), strict=True)
    inputs = [[_flat(each).copy() for each in operand] for operand in by_operand]
    outputs = [
        each for operand in zip(*(s.outputs for s in shares), strict=True) for each in operand
    ]
    for output, result in zip(outputs, shares[0].exchange.values(*inputs), strict=True):
        if result.size > (target := _flat(output)).size:
            raise invalid_tensor(
                f"{shares[0].exchange.name} brings a rank {result.size:,} elements, and its output "
                f"holds {target.size:,}; raise the capacity"
            )
        target[: result.size] = result
        contents, region = output
        if not region.layout.is_plain:
            contents.write(*region, target.reshape(region.layout.shape))
