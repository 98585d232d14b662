"""Hands cores to kernels, first come first served."""

from collections.abc import Callable
from math import ceil

import simpy

from hwmodel.spec.chip import Chip


class Claim:
    """One kernel's cores. With fewer than it wants, it runs its blocks in turns."""

    __slots__ = ("granted", "on_speed_up", "ready", "speed", "wanted")

    def __init__(self, wanted: tuple[int, int]) -> None:
        self.wanted, self.granted = wanted, (0, 0)
        self.speed = 0.0
        self.ready: simpy.Event | None = None  # set only if the kernel has to wait
        self.on_speed_up: Callable[[float], None] | None = None


class Dispatcher:
    def __init__(self, chip: Chip, env: simpy.Environment) -> None:
        self._env, self._is_split = env, chip.is_split
        self._free = (chip.cores, chip.vector_cores if chip.is_split else 0)
        self._short: list[Claim] = []

    def claim(self, cube_cores: int, vector_cores: int) -> Claim:
        coupled = (max(cube_cores, vector_cores), 0)
        claim = Claim((cube_cores, vector_cores) if self._is_split else coupled)
        self._top_up(claim)
        if claim.speed < 1:
            self._short.append(claim)
        if not claim.speed:
            claim.ready = self._env.event()
        return claim

    def release(self, claim: Claim) -> None:
        self._free = (self._free[0] + claim.granted[0], self._free[1] + claim.granted[1])
        if not self._short:
            return
        for other in self._short:
            if other is not claim and any(self._free):
                self._speed_up(other)
        self._short = [other for other in self._short if other is not claim and other.speed < 1]

    def _speed_up(self, claim: Claim) -> None:
        before = claim.speed
        self._top_up(claim)
        if claim.speed > before:
            if not before and claim.ready is not None:
                claim.ready.succeed()
            if claim.on_speed_up is not None:
                claim.on_speed_up(claim.speed)

    def _top_up(self, claim: Claim) -> None:
        cube, vector = self._free[0] + claim.granted[0], self._free[1] + claim.granted[1]
        want_cube, want_vector = claim.wanted
        if want_cube <= cube and want_vector <= vector:
            claim.granted, claim.speed = claim.wanted, 1.0
        elif (want_cube and not cube) or (want_vector and not vector):
            return
        else:
            turns = max(ceil(want_cube / max(cube, 1)), ceil(want_vector / max(vector, 1)))
            claim.granted = (min(want_cube, cube), min(want_vector, vector))
            claim.speed = 1 / turns
        self._free = (cube - claim.granted[0], vector - claim.granted[1])
