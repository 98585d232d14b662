"""Infers the flags between pipes from the buffers that they share.

Each slot has two flags: `filled`, which writers raise and readers wait for, and `released`, which
readers raise and writers wait for.
"""

from collections.abc import Hashable, Sequence

from hwmodel.program.instructions import FIRST_FLAG, SLOT_FLAGS, Pipe, Rotation
from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import Instruction, Sync, instructions
from opbase.tile.ir.plan import StagePlan

Waits = tuple[tuple[int, Pipe], ...]
_FILLED, _RELEASED = 0, 1


class Flags:
    def __init__(self, plan: StagePlan, manual: bool) -> None:
        self._plan, self._manual = plan, manual
        self.count = FIRST_FLAG
        self._first: dict[Storage, int] = {}
        self._explicit: dict[Hashable, int] = {}
        self.shared: set[int] = set()  # between two vector cores, which otherwise have a copy each
        for storage, users in plan.users.items():
            # A kernel cannot put flags around the buffers that a copy passes through on its way.
            if users.is_shared and (not manual or storage.scratch_of):
                self._first[storage] = self._reserve(SLOT_FLAGS * storage.slots)
                if len(users.vector_cores) > 1:
                    self.shared.update(range(self._first[storage], self.count))
        self._read_back = self._reads_of_own_writes()

    def rotations(self, buffers: Sequence[Storage]) -> tuple[Rotation, ...]:
        rotating = [s for s in buffers if s.slots > 1 and s in self._first]
        return tuple(Rotation(self._first[storage], storage.slots) for storage in rotating)

    def of(self, instruction: Instruction) -> tuple[Waits, tuple[int, ...]]:
        """The flags that an instruction waits for, and those that it raises."""
        waits: dict[int, Pipe] = {}
        signals: dict[int, None] = {}
        pipe = instruction.pipe
        for views, writing in ((instruction.reads, False), (instruction.writes, True)):
            for view in views:
                if view.storage not in self._first:
                    continue
                slot = self._first[view.storage] + SLOT_FLAGS * view.age
                users = self._plan.users[view.storage]
                writer = next((other for other in users.writers if other is not pipe), None)
                reader = next((other for other in users.readers if other is not pipe), None)
                if view.space == "GM":
                    if writing and self._read_back:
                        signals[slot + _FILLED] = None
                    elif not writing and writer is not None and instruction in self._read_back:
                        waits[slot + _FILLED] = writer
                    continue
                if writer is not None:
                    waits[slot + _FILLED] = writer
                if writing and reader is not None:
                    waits[slot + _RELEASED] = reader
                signals[slot + (_FILLED if writing else _RELEASED)] = None
        return tuple(waits.items()), tuple(signals)

    def explicit(self, sync: Sync, flag: int) -> tuple[Waits, tuple[int, ...]]:
        if sync.kind == "barrier":
            return tuple((int(pipe), pipe) for pipe in sync.drains if pipe in self._plan.pipes), ()
        pair, limits = (sync.setter, sync.waiter, sync.cores), self._plan.chip.limits
        if pair not in self._explicit:
            self._explicit[pair] = self._reserve(
                limits.core_flag_ids if sync.cores else limits.flag_ids
            )
        number = self._explicit[pair] + flag
        if sync.cores and None not in sync.cores:
            self.shared.add(number)
        return ((), (number,)) if sync.kind == "set" else (((number, sync.setter),), ())

    def _reserve(self, count: int) -> int:
        self.count += count
        return self.count - count

    def _reads_of_own_writes(self) -> set[Instruction]:
        """Reads of a tensor that follow a write to it in the same grid point."""
        found: set[Instruction] = set()
        if not any(storage.space == "GM" for storage in self._first):
            return found
        for statement in self._plan.stage.body:
            written: set[Storage] = set()
            for instruction in instructions([statement]):
                if any(view.storage in written for view in instruction.reads):
                    found.add(instruction)
                written.update(view.storage for view in instruction.writes if view.space == "GM")
        return found
