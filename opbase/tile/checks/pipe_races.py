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

from hwmodel.program.instructions import Pipe
from opbase.core.errors import Status
from opbase.core.layout import Layout
from opbase.core.region import Region
from opbase.tile.ir import classes
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.expr import Expr
from opbase.tile.ir.memory import Ref, Storage
from opbase.tile.ir.nodes import (
    Instruction,
    Loop,
    ScalarLoad,
    Sync,
    instructions,
)
from opbase.tile.ir.plan import StagePlan
from opbase.tile.ir.scope import Scope
from opbase.tile.ir.terms import outer_parts
from opbase.tile.ir.walker import Walker

Flag = tuple[Pipe, Pipe, int]  # setter, waiter and id
Key = tuple[int, ...]
# Uses of global memory never repeat, so only the latest are kept.
_MOST_USES = 256


class _Use(NamedTuple):
    instruction: Instruction
    storage: Storage
    age: int  # of its slot
    region: Region
    writes: bool


class _State(NamedTuple):
    """Each use has the pipes that come after it, and the raised flags that will add a pipe."""

    uses: tuple[tuple[_Use, frozenset[Pipe | Flag]], ...] = ()
    raised: frozenset[tuple[Flag, Sync]] = frozenset()


def check_pipes(plan: StagePlan, manual: bool) -> None:
    """Unless `manual`, inferred flags order the buffers, and explicit ones need only pair up."""
    if manual or any(isinstance(i, Sync) and i.kind != "barrier" for i in plan.instructions):
        _Walk(plan, manual).check()


class _Walk(Walker):
    def __init__(self, plan: StagePlan, manual: bool) -> None:
        super().__init__(Scope({}))
        self._plan, self._state = plan, _State()
        # A kernel cannot put flags around the buffers that a copy passes through on its way.
        self._users = {
            storage: frozenset(users.readers + users.writers) - {Pipe.SCALAR}
            for storage, users in plan.users.items()
            if manual and users.is_shared and users.writers and not storage.scratch_of
        }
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
                raise KernelError(
                    f"unmatched flag: {_name(flag)} is set at {sync.source} and never waited for, "
                    "so it would leak into the next kernel; add a wait_flag before the end",
                    Status.RACE,
                    sync.source,
                )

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
        if isinstance(instruction, Sync):
            self._state = self._synchronize(instruction, self._state)
        elif not isinstance(instruction, ScalarLoad):
            self._state = self._execute(instruction, self._state)

    def _execute(self, instruction: Instruction, state: _State) -> _State:
        uses, pipe = dict(state.uses), instruction.pipe
        for views, writes in ((instruction.reads, False), (instruction.writes, True)):
            for view in views:
                if view.storage not in self._users:
                    continue
                use = _Use(instruction, view.storage, view.age, self._region(view), writes)
                for earlier, followers in state.uses:
                    if pipe not in followers and _conflict(earlier, use):
                        raise _race(earlier, use)
                uses.pop(use, None)
                uses[use] = frozenset([pipe])
        return _State(tuple(uses.items())[-_MOST_USES:], state.raised)

    def _region(self, view: Ref) -> Region:
        layout = Layout(tuple(map(self.scope, view.shape)), view.dtype, view.strides)
        return Region(view.dtype.nbytes(self.scope(view.offset)), layout)

    def _synchronize(self, sync: Sync, state: _State) -> _State:
        flag, raised = (sync.setter, sync.waiter, self.scope(sync.flag)), dict(state.raised)
        if sync.kind == "barrier":
            uses = [(use, after | {sync.pipe}) for use, after in state.uses]
        elif sync.kind == "set":
            if flag in raised:
                raise _set_twice(flag, raised[flag], sync)
            raised[flag] = sync
            uses = [
                (u, after | {flag} if sync.setter in after else after) for u, after in state.uses
            ]
        else:
            if raised.pop(flag, None) is None:
                raise _never_set(flag, sync)
            uses = [
                (use, after - {flag} | {sync.waiter} if flag in after else after)
                for use, after in state.uses
            ]
        pending = [(use, after) for use, after in uses if not self._users[use.storage] <= after]
        return _State(tuple(pending), frozenset(raised.items()))


def _rotated(state: _State, buffers: Sequence[Storage]) -> _State:
    def aged(use: _Use) -> _Use:
        return use._replace(age=(use.age + 1) % use.storage.slots)

    uses = [(aged(use) if use.storage in buffers else use, after) for use, after in state.uses]
    return _State(tuple(uses), state.raised)


def _conflict(earlier: _Use, later: _Use) -> bool:
    return (
        earlier.storage is later.storage
        and earlier.age == later.age
        and (earlier.writes or later.writes)
        and earlier.region.overlaps(later.region)
    )


def _pipe_name(pipe: Pipe) -> str:
    return {Pipe.CUBE: "M", Pipe.VECTOR: "V", Pipe.VECTOR_MTE2: "MTE2"}.get(pipe, pipe.name)


def _name(flag: Flag) -> str:
    return f"flag {flag[2]} from {_pipe_name(flag[0])} to {_pipe_name(flag[1])}"


def _race(earlier: _Use, later: _Use) -> KernelError:
    setter, waiter = (_pipe_name(use.instruction.pipe) for use in (earlier, later))
    then, now = ("write" if use.writes else "read" for use in (earlier, later))
    storage = later.storage
    return KernelError(
        f"{now}-after-{then} race between pipes on '{storage.label}' in {storage.space}: {waiter} "
        f"{now}s it at {later.instruction.source} with no flag after {setter} {then}s it at "
        f'{earlier.instruction.source}; put tk.set_flag("{setter}", "{waiter}") and '
        f'tk.wait_flag("{setter}", "{waiter}") between them, on every branch',
        Status.RACE,
        later.instruction.source,
    )


def _set_twice(flag: Flag, first: Sync, second: Sync) -> KernelError:
    return KernelError(
        f"{_name(flag)} is set twice, at {first.source} and at {second.source}, with no wait "
        "between; wait for it first, or use another id",
        Status.RACE,
        second.source,
    )


def _never_set(flag: Flag, wait: Sync) -> KernelError:
    return KernelError(
        f"deadlock: {_pipe_name(flag[1])} waits at {wait.source} for {_name(flag)}, which is not "
        "set by then; each wait_flag needs a set_flag of its own before it, on every branch",
        Status.DEADLOCK,
        wait.source,
    )
