"""Checks indices against their bounds: ahead of time, unless they come from data."""

from typing import Any

import numpy as np

from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.footprints import all_runs, nested
from opbase.tile.ir.nodes import Guard, Loop
from opbase.tile.ir.scope import Scope
from opbase.tile.ir.terms import loads_in


def check_guard(guard: Guard, scope: Scope, applies: Any = True) -> None:
    index, size, applies = np.broadcast_arrays(scope(guard.index), scope(guard.size), applies)
    outside = applies & ((index < 0) | (index >= size))
    if outside.any():
        quoted, failing = np.broadcast_arrays(scope(guard.quoted), outside)
        raise KernelError(
            guard.message.replace("{}", str(quoted[failing][0]))
            or f"index {index[outside][0]} is out of range for {guard.tensor}, whose axis has "
            f"size {size[outside][0]}",
            source=guard.source,
        )


def check_guards(stage: Loop) -> None:
    for guard, loops, conditions in nested(stage.body):
        if not isinstance(guard, Guard):
            continue
        numbers = [guard.index, guard.size, guard.quoted, *conditions]
        numbers += [loop.count for loop in loops]
        if not loads_in(numbers):
            scope, _, runs = all_runs(loops, numbers)
            applies = np.ones(runs, bool)
            for condition in conditions:
                applies &= scope(condition) != 0
            check_guard(guard, scope, applies)
