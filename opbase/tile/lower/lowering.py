"""Lowers a traced kernel to a hardware program, for time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hwmodel.program import instructions as hw
from hwmodel.program.addresses import Access
from opbase.core.layout import ceil_div
from opbase.tile.checks.capacity import check_capacity
from opbase.tile.evaluate.recording import resolve
from opbase.tile.ir import classes
from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import (
    Indexed,
    Instruction,
    Loop,
    ScalarInstruction,
    Statement,
    Sync,
    TracedKernel,
)
from opbase.tile.ir.plan import StagePlan
from opbase.tile.ir.scope import Data, Scope
from opbase.tile.ir.terms import outer_parts
from opbase.tile.ir.walker import Walker
from opbase.tile.lower.addresses import CopyAccess, Grid, IndexedAccess, copy_sites
from opbase.tile.lower.scalar_work import indexed_work, scalar_work
from opbase.tile.lower.work import WorkDescriber
from opbase.tile.passes.flag_inference import Flags

Values = tuple[Any, ...]


class Origin(NamedTuple):
    """What a hardware instruction came from."""

    instruction: Instruction
    flag: int = 0


def lower(kernel: TracedKernel, data: Data | None = None) -> hw.Program:
    """`data` has the contents of operands that steer the kernel; without it they are assumed."""
    plans = [StagePlan(stage, kernel.chip) for stage in kernel.stages]
    for plan in plans:
        check_capacity(plan)
    known = resolve(kernel, data or {}, with_rows=bool(data))
    stages = [_StageLowering(kernel, plan, known).stage() for plan in plans if plan.instructions]
    operands = [
        hw.Operand(layout.nbytes, n in kernel.bypass) for n, layout in enumerate(kernel.operands)
    ]
    return hw.Program(stages, operands, kernel.fetches_tiling)


class _LoopBodies:
    """A loop's bodies so far, by the values of its signature."""

    def __init__(self, loop: Loop, rotations: Sequence[hw.Rotation]) -> None:
        self.rotations = rotations
        self.fixed = [value for value in loop.signature if value.level < loop.level]
        self.varying = [value for value in loop.signature if value.level == loop.level]
        # All that outer loops add to `varying`, so equal values of these give equal runs.
        self.inputs = list(outer_parts(self.varying, loop.level - 1))
        self.runs: dict[tuple[int, Values], list[classes.Run]] = {}
        self.bodies: dict[tuple[Values, Values], hw.Body] = {}


class _StageLowering(Walker):
    def __init__(self, kernel: TracedKernel, plan: StagePlan, data: Data) -> None:
        super().__init__(Scope(data))
        self._plan, self._data, self._operands = plan, data, kernel.operands
        self._items: list[hw.Item] = []  # of the body that is being lowered
        self._flags = Flags(plan, kernel.manual_sync)
        self._describer = WorkDescriber(plan, kernel)
        self._accesses: list[Access] = []
        self._access_numbers: dict[Instruction, int] = {}
        self._loops: dict[Loop, _LoopBodies] = {}
        self._fields: dict[Instruction, Values] = {}  # those that all its sizes share
        self._lowered: dict[tuple[Instruction, tuple[int, ...]], list[hw.Instruction]] = {}
        self._task_bodies: dict[hw.Body, int] = {hw.Body(): 0}

    def stage(self) -> hw.Stage:
        cores = self._plan.cores
        rows: list[classes.Indices] = []
        for loop in self._grids():
            points, grid = int(loop.count), Grid(loop, sum(map(len, rows)), self._data)
            self._note_accesses(grid)
            known = self._known(loop)
            firsts, point_classes = classes.classify(loop, known.varying, grid.scope)
            fixed, values = self.scope.each(known.fixed), grid.scope.each(known.varying)
            bodies = [self._body(loop, first, fixed, classes.at(values, first)) for first in firsts]
            numbers = [
                self._task_bodies.setdefault(body, len(self._task_bodies)) for body in bodies
            ]
            tasks = np.zeros(ceil_div(points, cores) * cores, np.intp)
            tasks[:points] = np.array(numbers)[point_classes]
            rows.append(tasks)
        schedule = np.concatenate(rows).reshape(-1, cores)
        return hw.Stage(
            self._plan.kind,
            list(self._task_bodies),
            schedule,
            self._accesses,
            self._flags.count,
            frozenset(self._flags.shared),
        )

    def _grids(self) -> Iterator[Loop]:
        """The stage's grids. Statements between them become a grid with one point for each core."""
        between: list[Statement] = []
        for statement in [*self._plan.stage.body, None]:
            if statement is not None and statement not in self._plan.grids:
                between.append(statement)
                continue
            if between:
                yield Loop(self._plan.stage.source, 0, count=self._plan.cores, body=between)
                between = []
            if isinstance(statement, Loop):
                yield statement

    def _known(self, loop: Loop) -> _LoopBodies:
        if loop not in self._loops:
            self._loops[loop] = _LoopBodies(loop, self._flags.rotations(loop.buffers))
        return self._loops[loop]

    def _body(self, loop: Loop, iteration: int, fixed: Values, varying: Values) -> hw.Body:
        known = self._loops[loop]
        body = known.bodies.get((fixed, varying))
        if body is None:
            values = dict(zip(known.varying, varying, strict=True))
            self.scope.enter(loop.level, loop.index, iteration, values)
            outer, self._items = self._items, [*known.rotations]
            self.run(loop.body)
            body = known.bodies[fixed, varying] = hw.Body(tuple(self._items))
            self._items = outer
        return body

    def on_instruction(self, instruction: Instruction, sizes: tuple[int, ...]) -> None:
        lowered = self._lowered.get((instruction, sizes))
        if lowered is not None:
            self._items += lowered
        elif isinstance(instruction, Sync):
            self._lower_sync(instruction)
        else:
            own = self._lower_one(instruction, sizes)
            lowered = self._as_call(instruction, own) if instruction.setup else [own]
            self._lowered[instruction, sizes] = lowered
            self._items += lowered

    def _as_call(self, instruction: Instruction, own: hw.Instruction) -> list[hw.Instruction]:
        """A routine of a compiler's library, which takes turns with other cores in program order.

        It is the scalar unit that waits for them, so none of its setup overlaps that wait.
        """
        chip, side = self._plan.chip, own.pipe.on_vector_side
        setup = own._replace(
            pipe=hw.issuing_pipe(chip, own.pipe),
            work=hw.ScalarWork(operations=instruction.setup),
            waits=tuple(w for w in own.waits if chip.is_split and w[1].on_vector_side != side),
            signals=(),
            name=f"prepare {own.name}",
        )
        if not any(ref.space == "workspace" for ref in instruction.reads) or len(own.signals) < 2:
            return [setup, own]
        released, filled = own.signals
        release = own._replace(
            work=hw.CrossCoreFlag(),
            waits=((filled, own.pipe),),
            signals=(released,),
            name="release",
        )
        return [setup, own._replace(signals=(filled,)), release]

    def on_next_slots(self, buffers: Sequence[Storage]) -> None:
        self._items += self._flags.rotations(buffers)

    def on_loop(self, loop: Loop, count: int) -> None:
        items, scope, known = self._items, self.scope, self._known(loop)
        key, fixed = (count, scope.each(known.inputs)), scope.each(known.fixed)
        if key not in known.runs:
            known.runs[key] = classes.runs(loop, count, known.varying, scope)
        for first, length, varying in known.runs[key]:
            inner = self._body(loop, first, fixed, varying)
            if items and isinstance(last := items[-1], hw.Repeat) and last.body is inner:
                items[-1] = hw.Repeat(inner, last.times + length)
            else:
                items.append(hw.Repeat(inner, length))

    def _lower_sync(self, sync: Sync) -> None:
        if sync.kind != "barrier" or sync.pipe in self._plan.pipes:
            flag = self.scope(sync.flag)
            waits, signals = self._flags.explicit(sync, flag)
            self._items.append(
                hw.Instruction(
                    sync.pipe,
                    hw.CrossCoreFlag() if sync.cores and sync.kind == "set" else None,
                    waits,
                    signals,
                    sync.name,
                    Origin(sync, flag),
                    sync.vector_core,
                    source=sync.source,
                )
            )

    def _lower_one(self, instruction: Instruction, sizes: tuple[int, ...]) -> hw.Instruction:
        access = self._access_numbers.get(instruction)
        work: hw.Work
        if isinstance(instruction, ScalarInstruction):
            work = scalar_work(instruction)
        elif isinstance(instruction, Indexed):
            work = indexed_work(instruction, sizes, self._plan.lanes_of(instruction), access)
        else:
            work = self._describer.describe(instruction, sizes, access)
        if instruction not in self._fields:
            self._fields[instruction] = (
                *self._flags.of(instruction),
                instruction.name,
                Origin(instruction),
                instruction.vector_core,
                instruction.source,
            )
        return tuple.__new__(hw.Instruction, (instruction.pipe, work, *self._fields[instruction]))

    def _note_accesses(self, grid: Grid) -> None:
        for site in copy_sites(grid.loop.body):
            kind = IndexedAccess if isinstance(site.instruction, Indexed) else CopyAccess
            self._access_numbers[site.instruction] = len(self._accesses)
            self._accesses.append(kind(site, grid, self._operands[site.view.storage.operand]))
