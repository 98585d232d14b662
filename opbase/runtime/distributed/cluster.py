"""Several devices on one clock, all driven by one Python thread."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self, cast

from hwmodel.system.fabric import Fabric, Group
from hwmodel.system.machine import Clock
from opbase.core.chips import ChipLike, load_chip
from opbase.core.errors import OpbaseError
from opbase.runtime.arguments import describe, whole_number
from opbase.runtime.device import DEFAULT_CHIP, Device
from opbase.runtime.distributed.rendezvous import RendezvousTable

MAX_RANKS = 1 << 16
MAX_SIMULATED_RANKS = 512


class Cluster:
    """`for rank in cluster:` runs its body once for each rank, with that rank's device current.

    `identical=True` promises that all ranks make the same calls on the same shapes. When timing
    only, rank `representative` then stands for them all. Other options are those of Device.
    """

    def __init__(
        self,
        chip: ChipLike = DEFAULT_CHIP,
        ranks: int = 8,
        values: bool = True,
        exact: bool = False,
        *,
        identical: bool = False,
        representative: int = 0,
        **options: Any,
    ) -> None:
        self.chip, self.size = load_chip(chip), whole_number(ranks, "the number of ranks", 1)
        if self.chip.cluster is None:
            raise OpbaseError(
                f"{self.chip.name} has no links to other chips; add a `cluster` section to its file"
            )
        simulated = 1 if identical and not (values or exact) else self.size
        if self.size > MAX_RANKS or simulated > MAX_SIMULATED_RANKS:
            raise OpbaseError(
                f"{self.size:,} ranks are over the limit of {MAX_SIMULATED_RANKS:,}, or of "
                f"{MAX_RANKS:,} with identical=True and values=False"
            )
        self.clock = Clock()
        numbers = range(self.size) if simulated > 1 else [self._checked(representative)]
        self.devices = [
            Device(self.chip, values, exact, clock=self.clock, name=f"rank {rank}", **options)
            for rank in numbers
        ]
        for rank, device in zip(numbers, self.devices, strict=True):
            device.cluster, device.rank = self, rank
            device.streams.before_wait = partial(self.flush, besides=device)
        machines = {device.rank: device.machine for device in self.devices}
        self.rendezvous = RendezvousTable(
            self.clock.env, Fabric(self.chip.cluster, machines), simulated
        )
        self._everyone = tuple(range(self.size))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            for device in self.devices:
                device.finish()

    def __iter__(self) -> Iterator[int]:
        for device in self.devices:
            with device.current():
                yield device.rank

    def rank(self, number: int) -> AbstractContextManager[Device]:
        """`with cluster.rank(1):` makes that rank's device the current one."""
        first = self.devices[0].rank
        if self._checked(number) - first not in range(len(self.devices)):
            raise OpbaseError(f"rank {first} stands for rank {number}; leave out identical=True")
        return self.devices[number - first].current()

    def _checked(self, rank: int) -> int:
        if rank not in range(self.size):
            raise OpbaseError(f"there is no rank {describe(rank)} among {self.size} ranks")
        return rank

    @property
    def now_us(self) -> float:
        """The time of the host that has got furthest."""
        return max(device.now_us for device in self.devices)

    def flush(self, besides: Device) -> None:
        """Before one rank waits and time moves on, the others' queued launches have to start.

        They are scheduled as if each rank waited, so that ranks with one program keep in step.
        """
        for device in self.devices:
            if device.launches.pending and device is not besides:
                device.flush(awaited=True)

    def synchronize(self) -> None:
        """Waits for all work on all ranks, whose hosts then go on from the same time."""
        with self.clock.lock:
            for device in self.devices:
                device.flush(awaited=True)
                device.drain()
            end_us = self.now_us
            for device in self.devices:
                device.machine.host.idle_until(end_us, "the other ranks")
                device.synchronize()

    def group(self, members: Sequence[int] | None, rank: int) -> Group:
        """The ranks of a collective that `rank` takes part in; by default all."""
        if members is None:
            return self._everyone
        if max(members, default=0) >= self.size or rank not in members:
            raise OpbaseError(
                f"group {list(members)} must have the calling rank, {rank}, and only ranks below "
                f"{self.size}"
            )
        return tuple(members)


def cluster_of(device: Device) -> Cluster | None:
    return cast("Cluster | None", device.cluster)
