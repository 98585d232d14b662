"""What follows from a stage's text alone: its cores, and who uses each buffer."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from math import prod

from hwmodel.program.instructions import CoreKind, Pipe
from hwmodel.spec.chip import Chip
from opbase.core.layout import BLOCK_BYTES, ceil_div, round_up
from opbase.tile.ir.errors import KernelError
from opbase.tile.ir.halves import whole_tiles
from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import Instruction, Loop, Sync, instructions


@dataclass
class Users:
    readers: list[Pipe] = field(default_factory=list)
    writers: list[Pipe] = field(default_factory=list)
    vector_cores: set[int] = field(default_factory=set)  # that are named

    @property
    def is_shared(self) -> bool:
        return len({*self.readers, *self.writers}) > 1


class StagePlan:
    def __init__(self, stage: Loop, chip: Chip) -> None:
        self.stage, self.chip = stage, chip
        self.instructions: list[Instruction] = instructions(stage.body)
        self.users: dict[Storage, Users] = defaultdict(Users)
        for instruction in self.instructions:
            for view in instruction.reads:
                self.users[view.storage].readers.append(instruction.pipe)
            for view in instruction.writes:
                self.users[view.storage].writers.append(instruction.pipe)
            if instruction.vector_core is not None:
                for view in instruction.reads + instruction.writes:
                    self.users[view.storage].vector_cores.add(instruction.vector_core)
        self.pipes = {i.pipe for i in self.instructions if not isinstance(i, Sync)}
        self.kind = self._kind()
        # The vector cores beside a cube core each take a share of every tile's rows.
        self.lanes = max(chip.vector_cores_per_core, 1) if self.kind == "mixed" else 1
        self.whole = whole_tiles(self.instructions, self.lanes) if self.lanes > 1 else set()
        self.grids = [s for s in stage.body if isinstance(s, Loop) and s.is_grid]
        self.cores = self._cores()

    def lanes_of(self, instruction: Instruction) -> int:
        """How many vector cores share the instruction's rows."""
        if self.lanes == 1:
            return 1
        tiles = [v for v in instruction.writes + instruction.reads if v.space == "UB"]
        is_shared = tiles and instruction.vector_core is None and tiles[0].storage not in self.whole
        return self.lanes if is_shared else 1

    def slot_bytes(self, storage: Storage) -> int:
        """What one slot takes of one core's buffer."""
        is_shared = storage.space == "UB" and storage.vector_core is None
        if not is_shared or self.lanes == 1 or len(storage.shape) < 2 or storage in self.whole:
            return storage.slot_bytes
        rows, *rest = storage.capacity
        return round_up(storage.dtype.nbytes(ceil_div(rows, self.lanes) * prod(rest)), BLOCK_BYTES)

    def _kind(self) -> CoreKind:
        uses_cube = any(storage.space in ("L1", "L0A", "L0B", "L0C") for storage in self.users)
        uses_vector = any(storage.space == "UB" for storage in self.users)
        if any(instruction.vector_core is not None for instruction in self.instructions):
            return "mixed"
        if not uses_cube:
            return "vector"
        if self.stage.holds_vector_cores:
            return "mixed"
        only_drains = all(
            i.name.startswith("L0C") for i in self.instructions if i.pipe is Pipe.VECTOR
        )
        return "mixed" if uses_vector and (self.chip.is_split or not only_drains) else "cube"

    def _cores(self) -> int:
        chip = self.chip
        available = chip.vector_cores if self.kind == "vector" else chip.cores
        for grid in self.grids:
            if grid.cores is not None and grid.cores > available:
                unit = "vector" if self.kind == "vector" else "cube"
                message = (
                    f"cores: {grid.cores} is more than the {available} {unit} cores of {chip.name}"
                )
                raise KernelError(message, source=grid.source)
        allowed = min([grid.cores or available for grid in self.grids], default=1)
        return min(allowed, max([int(grid.count) for grid in self.grids], default=1))
