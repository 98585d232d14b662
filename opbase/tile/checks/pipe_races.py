"""Checks explicit flags, and that they order the pipes of a core wherever those share a buffer.

It follows each core's instructions in order. What it must remember is small and soon repeats, so
an iteration that it has seen before, from the same state, costs one look-up.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import repeat
from typing import NamedTuple

import numpy as np

from hwmodel.program.instructions import Pipe, issuing_pipe
from opbase.core.layout import Layout
from opbase.core.region import Region
from opbase.tile.checks import pipe_faults as faults
from opbase.tile.checks.pipe_faults import Flag, Use
from opbase.tile.ir import classes
from opbase.tile.ir.expr import Expr
from opbase.tile.ir.memory import Ref, Storage
from opbase.tile.ir.nodes import (
    Copy,
    Indexed,
    Instruction,
    Loop,
    ScalarLoad,
    Sync,
    instructions,
    is_atomic,
)
from opbase.tile.ir.plan import StagePlan
from opbase.tile.ir.scope import Data, Scope
from opbase.tile.ir.terms import outer_parts
from opbase.tile.ir.walker import Walker

Unit = tuple[Pipe, int]  # a pipe of one vector core; the cube core's count as those of core 0
Key = tuple[int, ...]
# Uses of global memory never repeat, so only the latest are kept.
_MOST_USES = 256
# Two copies on one of these may overlap in time, so even they need a barrier or a flag.
_OVERLAPPING = (Pipe.MTE2, Pipe.VECTOR_MTE2, Pipe.MTE3, Pipe.FIX, Pipe.MTE1)


class _State(NamedTuple):
    """Each use has the units that come after it, and the raised flags that will add more."""

    uses: tuple[tuple[Use, frozenset[Unit | Flag]], ...] = ()
    raised: frozenset[tuple[Flag, Sync]] = frozenset()


def check_pipes(plan: StagePlan, manual: bool, data: Data) -> None:
    """Unless `manual`, inferred flags order the buffers, and explicit ones need only pair up."""
    if manual or any(isinstance(i, Sync) and i.kind != "barrier" for i in plan.instructions):
        _Walk(plan, manual, data).check()


class _Walk(Walker):
    def __init__(self, plan: StagePlan, manual: bool, data: Data) -> None:
        super().__init__(Scope(data))
        self._plan, self._state = plan, _State()
        is_named = any(each.vector_core is not None for each in plan.instructions)
        self._lanes = range(plan.lanes if is_named else 1)
        # The flags around the buffers that a copy passes through are always inferred.
        self._users: dict[Storage, set[Unit]] = {
            storage: set()
            for storage, users in plan.users.items()
            if manual and users.writers and not storage.scratch_of
        }
        for instruction in plan.instructions:
            for ref in instruction.reads + instruction.writes:
                self._users.get(ref.storage, set()).update(self._units(instruction))
        self._is_decided = cache(lambda ref: self.scope.decides([ref.offset, *ref.shape]))
        self._signature = cache(self._numbers_of)
        self._states = [_State()]
        self._numbers = {_State(): 0}
        self._known: dict[tuple[Loop, Key, int], int] = {}

    def check(self) -> None:
        plan = self._plan
        keys = {grid: list(self._keys(grid, int(grid.count))) for grid in plan.grids}
        for core in range(plan.cores):
            self._state = _State()
            for statement in plan.stage.body:
                if isinstance(statement, Loop) and statement.is_grid:
                    points = range(core, int(statement.count), plan.cores)
                    self._repeat(statement, ((p, keys[statement][p]) for p in points))
                else:
                    self.run([statement])
            for flag, sync in self._state.raised:
                raise faults.never_awaited(flag, sync)

    def _numbers_of(self, loop: Loop) -> list[Expr]:
        """Iterations that agree on these do the same to the state."""
        views = [view for i in instructions(loop.body) for view in i.reads + i.writes]
        places = [n for v in views if v.storage in self._users for n in (v.offset, *v.shape)]
        return list(outer_parts([*loop.control, *places], loop.level))

    def _keys(self, loop: Loop, count: int) -> Iterator[Key]:
        signature = self._signature(loop)
        columns = classes.columns(loop, count, signature, self.scope)
        values = map(self.scope, signature)
        fixed = tuple(value for value in values if not isinstance(value, np.ndarray))
        rows = zip(*[column.tolist() for column in columns], strict=True)
        return (fixed + row for row in rows) if columns else repeat(fixed, count)

    def _repeat(self, loop: Loop, iterations: Iterable[tuple[int, Key]]) -> None:
        number = self._number(self._state)
        for iteration, key in iterations:
            after = self._known.get((loop, key, number))
            if after is None:
                self._state = self._states[number]
                self.iterate(loop, iteration)
                after = self._known[loop, key, number] = self._number(self._state)
            number = after
        self._state = self._states[number]

    def _number(self, state: _State) -> int:
        number = self._numbers.setdefault(state, len(self._states))
        if number == len(self._states):
            self._states.append(state)
        return number

    def on_loop(self, loop: Loop, count: int) -> None:
        self._repeat(loop, enumerate(self._keys(loop, count)))

    def on_next_slots(self, buffers: Sequence[Storage]) -> None:
        self._state = _rotated(self._state, buffers)

    def on_instruction(self, instruction: Instruction, sizes: tuple[int, ...]) -> None:
        for unit in self._units(instruction):
            if isinstance(instruction, Sync):
                self._synchronize(instruction, unit)
            else:
                self._execute(instruction, unit)

    def _units(self, instruction: Instruction) -> list[Unit]:
        pipe, named = instruction.pipe, instruction.vector_core
        lanes = [named] if named is not None else self._lanes if pipe.on_vector_side else [0]
        return [(pipe, lane) for lane in lanes]

    def _held_up_by(self, unit: Unit) -> set[Unit]:
        """A scalar unit issues for its whole core, so whatever it waits for, all pipes do."""
        chip, (own, lane) = self._plan.chip, unit
        return {unit, *[(pipe, lane) for pipe in Pipe if issuing_pipe(chip, pipe) is own]}

    def _execute(self, instruction: Instruction, unit: Unit) -> None:
        uses = dict(self._state.uses)
        is_copy = isinstance(instruction, Copy | Indexed) and unit[0] in _OVERLAPPING
        followers = set() if is_copy else {unit}
        if isinstance(instruction, ScalarLoad):  # it has its value before anything else is issued
            followers = self._held_up_by(unit)
        for refs, writes in ((instruction.reads, False), (instruction.writes, True)):
            for ref in refs:
                if ref.storage not in self._users or not self._has_known_place(instruction, ref):
                    continue
                use = Use(instruction, unit[1], ref.storage, ref.age, self._region(ref), writes)
                for earlier, after in reversed(self._state.uses):
                    if unit not in after and _conflict(earlier, use):
                        raise faults.race(earlier, use, self._plan.chip)
                uses.pop(use, None)
                uses[use] = frozenset(followers)
        if len(uses) > _MOST_USES:
            for old in [use for use in uses if use.storage.space == "GM"][:-_MOST_USES]:
                del uses[old]
        self._keep([*uses.items()], dict(self._state.raised))

    def _has_known_place(self, instruction: Instruction, ref: Ref) -> bool:
        is_table = isinstance(instruction, Indexed) and ref is instruction.table
        return ref.space != "GM" or (not is_table and self._is_decided(ref))

    def _region(self, ref: Ref) -> Region:
        layout = Layout(tuple(map(self.scope, ref.shape)), ref.dtype, ref.strides)
        return Region(ref.dtype.nbytes(self.scope(ref.offset)), layout)

    def _synchronize(self, sync: Sync, unit: Unit) -> None:
        uses, raised = [*self._state.uses], dict(self._state.raised)
        if sync.kind == "barrier":
            drained = {(pipe, lane) for pipe in sync.drains for lane in self._lanes}
            if sync.vector_core is not None or len(sync.drains) < len(Pipe):
                drained = {each for each in drained if each[1] == unit[1]}
            uses = [
                (u, after | {unit} if _precedes(u, after, drained) else after) for u, after in uses
            ]
        for flag in self._flags(sync, unit):
            if sync.kind == "set":
                if flag in raised:
                    raise faults.set_twice(flag, raised[flag], sync)
                raised[flag] = sync
                uses = [
                    (u, after | {flag} if _precedes(u, after, {unit}) else after)
                    for u, after in uses
                ]
            elif raised.pop(flag, None) is None:
                raise faults.never_set(flag, sync)
            else:
                held = self._held_up_by(unit)
                uses = [(u, after - {flag} | held if flag in after else after) for u, after in uses]
        self._keep(uses, raised)

    def _flags(self, sync: Sync, unit: Unit) -> list[Flag]:
        """A cube core signals each vector core, and waits for each, unless one is named."""
        if sync.kind == "barrier":
            return []
        lane, others = unit[1], [unit[1]]
        if sync.cores is not None:
            named, pipe = (
                (sync.cores[1], sync.waiter) if sync.kind == "set" else (sync.cores[0], sync.setter)
            )
            others = (
                [named] if named is not None else [*self._lanes] if pipe.on_vector_side else [0]
            )
        ends = [(lane, other) if sync.kind == "set" else (other, lane) for other in others]
        return [Flag(sync.setter, sync.waiter, self.scope(sync.flag), *each) for each in ends]

    def _keep(
        self, uses: list[tuple[Use, frozenset[Unit | Flag]]], raised: dict[Flag, Sync]
    ) -> None:
        pending = [(use, after) for use, after in uses if not self._users[use.storage] <= after]
        self._state = _State(tuple(pending), frozenset(raised.items()))


def _precedes(use: Use, after: frozenset[Unit | Flag], units: set[Unit]) -> bool:
    """Whether the use is over once those units have finished all that they were given."""
    return (use.instruction.pipe, use.lane) in units or not units.isdisjoint(after)


def _rotated(state: _State, buffers: Sequence[Storage]) -> _State:
    def aged(use: Use) -> Use:
        return use._replace(age=(use.age + 1) % use.storage.slots)

    uses = [(aged(use) if use.storage in buffers else use, after) for use, after in state.uses]
    return _State(tuple(uses), state.raised)


def _conflict(earlier: Use, later: Use) -> bool:
    first, second = earlier.instruction, later.instruction
    # Vector cores that share an instruction each have their own rows.
    are_shares = all(i.pipe.on_vector_side and i.vector_core is None for i in (first, second))
    return (
        earlier.storage is later.storage
        and earlier.age == later.age
        and (earlier.writes or later.writes)
        and not (are_shares and earlier.lane != later.lane)
        and not (earlier.writes and later.writes and is_atomic(first) and is_atomic(second))
        and earlier.region.overlaps(later.region)
    )
