"""Runs steps on several ranks in lockstep.

One thread drives all ranks, so each must reach a collective before any waits for it.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from opbase.frontends.workload.scope import Scope
from opbase.frontends.workload.steps.base import CompoundStep, Step
from opbase.runtime.device import Device

_OVER = object()


def run_in_lockstep(ranks: Mapping[Scope, Device], steps: Sequence[Step], *keys: str | int) -> None:
    for number, step in enumerate(steps):
        here = (*keys, number)
        rounds = {}
        for scope, device in ranks.items():
            with _turn(scope, device, *here):
                if not scope.admits(step):
                    continue
                if isinstance(step, CompoundStep):
                    rounds[scope] = step.rounds(scope)
                else:
                    step.run(scope)
        while isinstance(step, CompoundStep) and rounds:
            for scope in list(rounds):
                with _turn(scope, ranks[scope], *here):
                    if next(rounds[scope], _OVER) is _OVER:
                        del rounds[scope]
            run_in_lockstep({scope: ranks[scope] for scope in rounds}, step.steps, *here, "steps")


@contextmanager
def _turn(scope: Scope, device: Device, *keys: str | int) -> Iterator[None]:
    with device.current(), scope.inside(*keys):
        yield
