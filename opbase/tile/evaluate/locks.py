"""Finds races between programs that wait for each other through atomics, as at a lock.

They run one after another, so it follows happens-before order as they go, with vector clocks. An
atomic operation on a tensor of locks comes after all that preceded the last one on that element.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opbase.core.dtypes import Array
from opbase.core.errors import Status
from opbase.tile.evaluate.executor import Executor
from opbase.tile.evaluate.shared_writes import differ
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.nodes import (
    Instruction,
    TracedKernel,
    gives_old_values,
    instructions,
    is_atomic,
)

# For each lock, the clock of the last to pass it: the programs that it knew of, and their epochs.
_Released = dict[int, tuple[Array, Array]]


class _Access(NamedTuple):
    program: int
    epoch: int  # how many times the program had passed a lock, from 1
    verb: str
    instruction: Instruction
    earlier: _Access | None = None  # of the same kind, to the same element


class _History(NamedTuple):
    """What has happened to an element since it was last written."""

    writes: _Access | None = None  # several, if programs wrote the same value
    reads: _Access | None = None
    updates: _Access | None = None


class LockOrder:
    def __init__(self, kernel: TracedKernel, memory: dict[int, Array]) -> None:
        inside = [each for stage in kernel.stages for each in instructions(stage.body)]
        self._locks = {each.writes[0].storage.operand for each in inside if gives_old_values(each)}
        self._memory, self._histories = memory, [_History()]
        self._history_of = {n: np.zeros(len(memory[n]), np.int32) for n in kernel.written}
        self._released: dict[int, _Released] = defaultdict(dict)  # by operand
        self._program, self._clock = 0, np.ones(1, np.int32)

    def start(self, program: int, programs: int) -> None:
        """`clock[p]` is the latest epoch of program p that is known to be over."""
        self._program, self._clock = program, np.zeros(programs, np.int32)
        self._clock[program] = 1

    def execute(self, instruction: Instruction, executor: Executor) -> None:
        refs = [*instruction.writes, *instruction.reads]
        ref = next((each for each in refs if each.storage.operand in self._history_of), None)
        if ref is None:
            executor.execute(instruction)
            return
        operand, positions = ref.storage.operand, executor.positions(instruction, ref)
        verb = "writes" if ref in {*instruction.writes} else "reads"
        verb = "updates" if is_atomic(instruction) else verb
        before = self._memory[operand][positions]
        executor.execute(instruction)
        is_changed = differ(before, self._memory[operand][positions])
        if operand in self._locks:
            released = self._released[operand]
            is_lock = np.fromiter(map(released.__contains__, positions.tolist()), bool)
            is_lock |= verb == "updates"
            self._pass_locks(released, positions[is_lock].tolist(), verb)
            positions, is_changed = positions[~is_lock], is_changed[~is_lock]
        access = _Access(self._program, int(self._clock[self._program]), verb, instruction)
        numbers = self._history_of[operand][positions]
        for number in set(numbers.tolist()):
            own = numbers == number
            history = self._after(self._histories[number], access, is_changed[own].any())
            self._history_of[operand][positions[own]] = len(self._histories)
            self._histories.append(history)

    def _pass_locks(self, released: _Released, locks: list[int], verb: str) -> None:
        """A plain store only releases a lock, and a plain load only acquires it."""
        if verb != "writes":
            clocks = {id(released[n]): released[n] for n in locks if n in released}
            for programs, epochs in clocks.values():
                self._clock[programs] = np.maximum(self._clock[programs], epochs)
        if verb != "reads" and locks:
            known = np.flatnonzero(self._clock)
            released |= dict.fromkeys(locks, (known, self._clock[known]))
            self._clock[self._program] += 1

    def _after(self, history: _History, access: _Access, is_changed: bool) -> _History:
        """Raises if the access conflicts with one that it does not come after."""
        for verb, latest in zip(_History._fields, history, strict=True):
            if verb != access.verb or (verb == "writes" and is_changed):
                for other in _chain(latest):
                    if not self._comes_after(other):
                        raise _race(other, access)
        latest = getattr(history, access.verb)
        if latest is not None and self._comes_after(latest):
            latest = latest.earlier
        kept = _History() if access.verb == "writes" else history
        return kept._replace(**{access.verb: access._replace(earlier=latest)})

    def _comes_after(self, other: _Access) -> bool:
        return bool(self._clock[other.program] >= other.epoch)


def _chain(access: _Access | None) -> Iterator[_Access]:
    while access is not None:
        yield access
        access = access.earlier


def _race(first: _Access, second: _Access) -> KernelError:
    refs = second.instruction.reads + second.instruction.writes
    name = next(ref.storage.name for ref in refs if ref.space == "GM")
    one, other = (
        f"program {a.program} {a.verb} at {a.instruction.source}" for a in (first, second)
    )
    return KernelError(
        f"race between cores on '{name}': {one} what {other}, and no atomic orders them; hold one "
        "lock for both, or finish the first before the atomic that the second waits for",
        Status.RACE,
        second.instruction.source,
    )
