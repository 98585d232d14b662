"""The links between chips, and what a collective asks of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from hwmodel.spec.chip import ClusterSpec, Enclosure, Mover, Port
from hwmodel.system.links import Link, Usage
from hwmodel.system.machine import Machine

Group = tuple[int, ...]
Load = dict[Link, float]  # bytes on each link
Sizes = Sequence[Sequence[float]]  # the bytes that each rank of a group sends to each


class Round(NamedTuple):
    """Each rank of a group sends `block` bytes to each other one."""

    block: float
    reduces: bool = False
    # No two blocks have anything in common, so rings cannot pass them on or combine them.
    personal: bool = False


class LinkTransfer(NamedTuple):
    """A collective as the links see it. `duration_us` holds if nothing else uses them."""

    startup_us: float
    handshakes_us: float
    duration_us: float
    usage: Usage


def _total_us(transfer: LinkTransfer) -> float:
    return transfer.startup_us + transfer.handshakes_us + transfer.duration_us


class Fabric:
    """Ranks fill modules, then servers. Each rank has one full-duplex port for each distance.

    `machines` has the ranks that are simulated; any others are taken to behave like them.
    """

    def __init__(self, spec: ClusterSpec, machines: Mapping[int, Machine]) -> None:
        self._spec, self._machines = spec, machines
        self._link = cache(self._new_link)
        self.transfer = cache(self._quickest)

    def uneven_transfer(self, group: Group, sizes: Sizes, agreed: bool) -> LinkTransfer:
        """Blocks of any size go straight to their peers, so the busiest port decides, in or out.

        Unless the ranks have `agreed` on the sizes, they first shake hands to tell each other.
        """
        load: Counter[Link] = Counter()
        largest = 0.0
        ranks = [rank for rank in group if rank in self._machines]
        position = {rank: n for n, rank in enumerate(group)}
        for rank in ranks:
            for peer, port in self._peers(rank, group):
                sent = sizes[position[rank]][position[peer]]
                received = sizes[position[peer]][position[rank]]
                load.update({self._route(rank, peer, port): sent})
                load.update({self._route(rank, peer, port, inward=True): received})
                load.update({self._machines[rank].ddr: sent + received})
                largest = max(largest, sent, received)
        busy_us = max(size / link.bandwidth for link, size in load.items())
        handshake_rounds = 1 if agreed else 2
        handshakes_us = handshake_rounds * max(
            self._handshakes_us(rank, group, False) for rank in ranks
        )

        def by(mover: Mover) -> LinkTransfer:
            duration_us = max(busy_us, largest / mover.peer_bandwidth)
            usage = [(link, n / link.bandwidth / duration_us) for link, n in load.items() if n]
            startups = 1 if mover is self._spec.engines else handshake_rounds
            return LinkTransfer(startups * mover.startup, handshakes_us, duration_us, usage)

        return min(map(by, (self._spec.direct, self._spec.engines)), key=_total_us)

    def _quickest(self, group: Group, rounds: tuple[Round, ...], is_started: bool) -> LinkTransfer:
        """`is_started` says that an earlier part of the same operator has paid the start-up."""
        return min(
            (
                self._by(mover, group, rounds, is_started)
                for mover in (self._spec.direct, self._spec.engines)
            ),
            key=_total_us,
        )

    def _by(
        self, mover: Mover, group: Group, rounds: Sequence[Round], started: bool
    ) -> LinkTransfer:
        by_engines = mover is self._spec.engines
        personal = any(each.personal for each in rounds)
        in_rings = by_engines and not personal
        ranks = [rank for rank in group if rank in self._machines]
        duration_us = 0.0
        total: Load = {}
        for block, reduces, _ in rounds:
            load: Load = {}
            for rank in ranks:
                shares = self._in_rings(rank, group) if in_rings else self._to_each(rank, group)
                load |= {link: blocks * block for link, blocks in shares.items()}
                load[self._machines[rank].ddr] = 2 * (len(group) - 1) * block
            busy_us = max(size / link.bandwidth for link, size in load.items())
            if not in_rings:
                busy_us = max(busy_us, block / mover.peer_bandwidth)
            duration_us += busy_us / (self._spec.reduce_efficiency if reduces and by_engines else 1)
            total |= {link: total.get(link, 0.0) + size for link, size in load.items()}
        usage = [
            (link, size / link.bandwidth / duration_us) for link, size in total.items() if size
        ]
        # For personal blocks the ranks shake hands twice: first to agree on where each one goes.
        handshake_rounds = 1 + personal
        handshakes_us = handshake_rounds * max(
            self._handshakes_us(r, group, in_rings) for r in ranks
        )
        startups = 0 if started else 1 if by_engines else handshake_rounds
        return LinkTransfer(startups * mover.startup, handshakes_us, duration_us, usage)

    def _to_each(self, rank: int, group: Group) -> Mapping[Link, float]:
        """How many blocks each link carries if each goes straight to its peer."""
        return Counter(self._route(rank, peer, port) for peer, port in self._peers(rank, group))

    def _in_rings(self, rank: int, group: Group) -> Mapping[Link, float]:
        """A server's ranks share the blocks that cross the network, and pass them all on."""
        peers = [*self._peers(rank, group)]
        near = [self._route(rank, *peer) for peer in peers if peer[1] is not self._spec.network]
        crossing = (len(peers) - len(near)) / (len(near) + 1)
        links = dict.fromkeys(near)
        bandwidth = sum(link.bandwidth for link in links)
        shares = {link: (len(peers) - crossing) * link.bandwidth / bandwidth for link in links}
        return shares | {self._link(rank, self._spec.network, None, False): crossing}

    def _handshakes_us(self, rank: int, group: Group, in_rings: bool) -> float:
        """One with each peer; rings need only one with each other server. Their flights overlap."""
        network, server = self._spec.network, self._spec.server
        peers = [*self._peers(rank, group)]
        far = [peer for peer, port in peers if port is network]
        crossings = len({peer // server.chips for peer in far}) if in_rings else len(far)
        near_us = sum(port.latency for _, port in peers if port is not network)
        flight_us = max((port.flight for _, port in peers), default=0.0)
        return near_us + crossings * network.latency + flight_us

    def _peers(self, rank: int, group: Group) -> Iterator[tuple[int, Port]]:
        spec = self._spec
        enclosures = [each for each in (spec.module, spec.server) if each is not None]
        for peer in group:
            if peer != rank:
                shared = (each for each in enclosures if rank // each.chips == peer // each.chips)
                yield peer, next(shared, spec.network)

    def _route(self, rank: int, peer: int, port: Port, inward: bool = False) -> Link:
        is_mesh = isinstance(port, Enclosure) and port.mesh
        return self._link(rank, port, peer if is_mesh else None, inward)

    def _new_link(self, rank: int, port: Port, peer: int | None, inward: bool) -> Link:
        parts = port.chips - 1 if isinstance(port, Enclosure) and peer is not None else 1
        return Link(f"rank {rank}", port.bandwidth * port.efficiency / parts)
