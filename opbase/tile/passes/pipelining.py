"""Software pipelining: rewrites each `tk.loop(n, stages=)` so that its iterations overlap."""

from __future__ import annotations

from typing import Any

from opbase.tile.ir import expr
from opbase.tile.ir.expr import Expr, Int
from opbase.tile.ir.live_ranges import overflowing
from opbase.tile.ir.memory import Ref, Storage
from opbase.tile.ir.nodes import Loop, Statement, Sync, TracedKernel, When, instructions, walk
from opbase.tile.ir.plan import StagePlan
from opbase.tile.ir.terms import substitute
from opbase.tile.passes.pipeline_phases import Unit, phases_of, units_of

_SHIFTED = (Expr, Ref, tuple)


def pipeline_loops(kernel: TracedKernel) -> None:
    """Flags by hand, and loops that end early, rely on the order that was written, so keep it."""
    for stage in () if kernel.manual_sync else kernel.stages:
        loops = [s for s in walk(stage.body) if isinstance(s, Loop) and s.stages > 1]
        for loop in reversed(loops):
            has_flags = any(isinstance(statement, Sync) for statement in walk(loop.body))
            if isinstance(loop.index, Expr) and loop.early_exit is None and not has_flags:
                _skew(loop, stage)
        if loops:
            _add_slots(loops, StagePlan(stage, kernel.chip))
        for loop in loops:
            loop.stages = 1


def _skew(loop: Loop, stage: Loop) -> None:
    """Each of a core's phases runs `stages - 1` iterations behind the one before."""
    inside = {*instructions(loop.body)}
    others = [each for each in instructions(stage.body) if each not in inside]
    used_outside = {ref.storage for each in others for ref in each.reads + each.writes}
    units = [*units_of(loop.body)]
    lags = [phase // 2 * (loop.stages - 1) for phase in phases_of(units, loop, used_outside)]
    if not any(lags):
        return
    index, count = loop.index, loop.count
    assert isinstance(index, Expr)
    loop.count = count + max(lags)
    loop.index, loop.body = expr.loop_index(loop.level, loop.count), []
    born: dict[Storage, int] = {}
    for lag in sorted({*lags}):
        own = [unit for unit, each in zip(units, lags, strict=True) if each == lag]
        iteration = loop.index - lag
        # Kept in range even where it does not run, since sizes are worked out for all iterations.
        in_range = expr.maximum(expr.minimum(iteration, count - 1), 0)
        shift = _Shift(index, in_range)
        for storage in loop.buffers:
            if any(storage in unit.reads or storage in unit.writes for unit in own):
                if storage not in born:
                    born[storage], storage.shape = lag, shift(storage.shape)
                shift.ages[storage] = lag - born[storage]
                storage.slots = max(storage.slots, shift.ages[storage] + 1)
        runs = When((iteration >= 0) & (iteration < count))
        for unit in own:
            _append(runs.body, unit, shift)
        loop.body.append(runs)
    for storage in {*loop.buffers} - {*born}:
        storage.shape = shift(storage.shape)


def _append(body: list[Statement], unit: Unit, shift: _Shift) -> None:
    """Adds a unit under its conditions, which it shares with the one before where it can."""
    for condition in map(shift, unit.conditions):
        if not (body and isinstance(last := body[-1], When) and last.condition is condition):
            body.append(last := When(condition))
        body = last.body
    for statement in walk([unit.statement]):
        for name, value in vars(statement).items():
            if name != "source" and isinstance(value, _SHIFTED):
                setattr(statement, name, shift(value))
        for storage in statement.buffers if isinstance(statement, Loop) else ():
            storage.shape = shift(storage.shape)
    body.append(unit.statement)


class _Shift:
    """Moves numbers and references to another iteration. What was one object stays one."""

    def __init__(self, index: Expr, replacement: Int) -> None:
        self.ages: dict[Storage, int] = {}
        self._index, self._replacement = index, replacement
        self._numbers: dict[Expr, Int] = {}
        self._refs: dict[Ref, Ref] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Expr):
            return substitute(value, self._index, self._replacement, self._numbers)
        if isinstance(value, tuple):
            items = [self(each) if isinstance(each, _SHIFTED) else each for each in value]
            return tuple.__new__(type(value), items)
        if not isinstance(value, Ref):
            return value
        if value not in self._refs:
            storage = value.storage
            self._refs[value] = type(value)(
                storage, self(value.shape), value.strides, self(value.offset), self(value.steps),
                value.age + self.ages.get(storage, 0),
            )  # fmt: skip
        return self._refs[value]


def _add_slots(loops: list[Loop], plan: StagePlan) -> None:
    """Buffers between two pipes get a slot for each stage, as far as there is room."""
    wanted = {
        storage: loop.stages
        for loop in loops
        for storage in loop.buffers
        if storage in plan.users and plan.users[storage].is_shared
    }
    for storage, stages in wanted.items():
        if storage.space == "workspace":
            storage.slots = max(storage.slots, stages + 1)
    for slots in range(2, max(wanted.values(), default=0) + 1):
        for storage, stages in wanted.items():
            if storage.slots == slots - 1 and slots <= stages:
                storage.slots = slots
                if overflowing(plan):
                    storage.slots = slots - 1
