"""Checks indices against their bounds ahead of time, as far as the data is known."""

from opbase.tile.ir.footprints import all_runs
from opbase.tile.ir.guards import check_guard
from opbase.tile.ir.nodes import Guard, Loop, nested
from opbase.tile.ir.scope import Data, Scope


def check_guards(stage: Loop, data: Data) -> None:
    for guard, loops, conditions in nested(stage.body):
        if not isinstance(guard, Guard) or guard.tile is not None:
            continue
        numbers = [guard.index, guard.size, guard.quoted]
        if Scope(data).decides([*numbers, *conditions, *[loop.count for loop in loops]]):
            for runs in all_runs(loops, conditions, numbers, data):
                check_guard(guard, runs.scope)
