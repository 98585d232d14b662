"""Follows on-chip memory that nothing wrote, element by element, as MemorySanitizer does.

Computing on the padding of a tile is harmless, so only what reaches a result is a fault. Each
element has a mark: 0 if it is sound, and else the instruction that first read it.
"""

import warnings
from functools import reduce

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.core.layout import Shape
from opbase.tile.evaluate import opcodes
from opbase.tile.evaluate.executor import Executor
from opbase.tile.evaluate.slots import Slots, as_array
from opbase.tile.ir.errors import StaleDataWarning, unwritten_read
from opbase.tile.ir.memory import Ref, Storage
from opbase.tile.ir.nodes import Compute, Copy, Gather, Indexed, Instruction, Mmad, ScalarLoad

# Marks that no instruction has read yet. The nth reader adds n, and the larger mark wins.
_STALE, _UNWRITTEN = 1 << 8, 1 << 24
_SOUND = np.zeros((), np.int32)


class Definedness:
    def __init__(self, executor: Executor, results: int) -> None:
        self._executor, self._results = executor, results
        self.slots = Slots(executor.scope, lambda shape, _: np.full(shape, _UNWRITTEN, np.int32))
        self._readers: dict[tuple[Instruction, Storage], int] = {}
        self._last_load: dict[Storage, tuple[Instruction, Shape]] = {}

    def follow(self, instruction: Instruction) -> None:
        """Comes before the instruction is carried out."""
        if not instruction.writes:
            if isinstance(instruction, ScalarLoad):
                self._report(instruction, self._read(instruction, instruction.reads[0]))
            return
        marks = [self._read(instruction, ref) for ref in instruction.reads]
        if isinstance(instruction, Indexed):
            result = self._indexed(instruction, marks)
        elif isinstance(instruction, Mmad):
            result = self._mmad(instruction, marks)
        elif all(mark is _SOUND for mark in marks):
            result = _SOUND
        else:
            result = (
                self._compute(instruction, marks) if isinstance(instruction, Compute) else marks[0]
            )
        target = instruction.writes[0]
        if target.space != "GM":
            self._write(instruction, target, result)
        elif target.storage.operand < self._results:
            self._report(instruction, result)

    def _read(self, instruction: Instruction, ref: Ref) -> Array:
        if ref.space == "GM":
            return _SOUND
        marks = as_array(self.slots.read(ref, self._executor.shape(ref)))
        if marks.base is _SOUND or not marks.any():
            return _SOUND
        reader = self._readers.setdefault((instruction, ref.storage), len(self._readers) + 1)
        return np.where((marks == _STALE) | (marks == _UNWRITTEN), marks + reader, marks)

    def _write(self, instruction: Instruction, target: Ref, marks: Array) -> None:
        shape, storage = self._executor.shape(target), target.storage
        loader, loaded = self._last_load.pop(storage, (None, ()))
        if (
            isinstance(instruction, Copy)
            and instruction.reads[0].space == "GM"
            and not target.steps
        ):
            self._last_load[storage] = instruction, shape
            if loader is instruction and loaded != shape and self.slots.holds(target):
                self.slots.write(target, loaded, np.full((1, *loaded), _STALE, np.int32))
        self.slots.write(
            target, shape, np.broadcast_to(marks, (len(marks) if marks.ndim else 1, *shape))
        )

    def _indexed(self, move: Indexed, marks: list[Array]) -> Array:
        moved, at, *others = marks
        self._report(move, _worst(others))
        live = True if move.mask is None else self._executor.values(move.mask)
        self._report(move, at * live)
        if isinstance(move, Gather) or moved is _SOUND:
            return _SOUND
        scattered: Array = moved * np.reshape(live, np.shape(live) + (1,) * (move.table.ndim - 1))
        return scattered

    def _mmad(self, mmad: Mmad, marks: list[Array]) -> Array:
        a, b, *bias = marks
        factors = zip(marks if mmad.scale_block else (a, b), (2, 1, 2, 1), strict=False)
        parts = [m.max(axis, keepdims=True) for m, axis in factors if m is not _SOUND]
        if not self._executor.scope(mmad.init):
            parts.append(self._read(mmad, mmad.writes[0]))
        elif mmad.reads[2:] and mmad.reads[2].ndim == 1 and bias[0] is not _SOUND:
            parts.append(bias[0][:, None])
        return _worst(parts)

    def _compute(self, op: Compute, marks: list[Array]) -> Array:
        executor, first = self._executor, marks[0]
        if op.name == "where":
            each = iter(marks)
            mask, *values = (next(each) if isinstance(x, Ref) else _SOUND for x in op.operands)
            return _worst([mask, np.where(executor.values(op.reads[0]), *values)])
        if op.name in ("and", "or") and op.writes[0].dtype is DType.BOOL and len(marks) == 2:
            # A sound false decides `and`, and a sound true `or`.
            decides = [
                (executor.values(ref) == (op.name == "or")) & (mark == 0)
                for ref, mark in zip(op.reads, marks, strict=True)
            ]
            return np.where(decides[0] | decides[1], 0, _worst(marks))
        if op.name in opcodes.ELEMENTWISE or op.name in ("cast", "transpose"):
            return _worst(marks)
        if op.name == "cumsum":
            return np.maximum.accumulate(first, op.attrs[0] + 1)
        if op.reduces is not None or op.name == "argsort":
            return _worst(
                [np.max(first, -1 if op.reduces is None else op.reduces + 1, keepdims=True)]
            )
        if op.name in ("take", "im2col") and first is not _SOUND:
            moved = opcodes.compute(op, [first, *executor.operands(op)[1:]])
            return _worst([moved, *marks[1:]])
        return _worst(marks[1:]) if op.name == "take" else _SOUND

    def _report(self, user: Instruction, marks: Array) -> None:
        if not (mark := int(marks.max(initial=0))):
            return
        is_stale = mark < _UNWRITTEN
        reader, storage = [*self._readers][mark - (_STALE if is_stale else _UNWRITTEN) - 1]
        if not is_stale:
            raise unwritten_read(storage.label, reader.source, user.source)
        warnings.warn_explicit(
            f"the last copy to '{storage.label}' clipped at an edge, so this reads what an earlier "
            f"iteration left in the rest of it, and that reaches the result at {user.source}; work "
            "on the tile that tk.copy gives for a space such as tk.UB(), which clips with it",
            StaleDataWarning,
            *reader.source,
        )


def _worst(marks: list[Array]) -> Array:
    unsound = [mark for mark in marks if mark is not _SOUND]
    return reduce(np.maximum, unsound) if unsound else _SOUND
