"""What a guard means."""

from typing import Any

import numpy as np

from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.nodes import Guard
from opbase.tile.ir.scope import Scope


def check_guard(guard: Guard, scope: Scope, fails: Any = False) -> None:
    """`fails` says where its tile is not true throughout."""
    index, size = np.broadcast_arrays(scope(guard.index), scope(guard.size))
    outside = (index < 0) | (index >= size) | fails
    if outside.any():
        quoted, failing = np.broadcast_arrays(scope(guard.quoted), outside)
        raise KernelError(
            guard.message.replace("{}", str(quoted[failing][0]))
            or f"index {index[outside][0]} is out of range for {guard.tensor}, whose axis has "
            f"size {size[outside][0]}",
            source=guard.source,
        )
