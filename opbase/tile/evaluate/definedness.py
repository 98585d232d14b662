"""Follows undefined values element by element, as MemorySanitizer does.

They come from tiles and scratch that nothing wrote, and from integer division by zero. Computing on
the padding of a tile is harmless, so only what reaches a result is a fault. Each element has a
mark: 0 if it is sound, and else its cause and the instruction that first met it.
"""

import warnings
from dataclasses import replace
from functools import reduce

import numpy as np

from opbase.core.dtypes import Array, DType
from opbase.core.layout import Shape
from opbase.core.source import Source
from opbase.tile.evaluate import opcodes
from opbase.tile.evaluate.executor import Executor
from opbase.tile.evaluate.slots import Slots, as_array
from opbase.tile.evaluate.windows import Window
from opbase.tile.ir.errors import KernelError, StaleDataWarning, unwritten_read
from opbase.tile.ir.memory import Ref, Storage
from opbase.tile.ir.nodes import (
    Compute,
    Copy,
    Gather,
    Indexed,
    Instruction,
    Mmad,
    ScalarLoad,
    Scatter,
    TracedKernel,
    is_atomic,
)

# Marks that no instruction has read yet. The nth reader adds n, and the larger mark wins.
_STALE, _BY_ZERO, _UNWRITTEN = 1 << 8, 1 << 16, 1 << 24
_SOUND = np.zeros((), np.int32)
_DIVISIONS = ("floor_div", "remainder", "trunc_div", "trunc_rem")
_KEEP_PLACES = ("cast", "transpose", "gather", "scatter", "fill", "arange")


class GlobalMarks:
    """What all cores and stages share: the marks of scratch, and the readers that marks name."""

    def __init__(self, kernel: TracedKernel) -> None:
        # Each has read a storage, or else has the message for its undefined scalar.
        self.readers: dict[tuple[Source, Storage | str], int] = {}
        self.scratch = {
            operand: np.full(kernel.operands[operand].size, _UNWRITTEN, np.int32)
            for operand in kernel.scratch
        }


class Definedness:
    def __init__(self, executor: Executor, marks: GlobalMarks) -> None:
        self._executor, self._readers, self._scratch = executor, marks.readers, marks.scratch
        self.slots = Slots(executor.scope, lambda shape, _: np.full(shape, _UNWRITTEN, np.int32))
        self._last_load: dict[Storage, tuple[Instruction, Shape]] = {}

    def follow(self, instruction: Instruction) -> None:
        """Comes before the instruction is carried out."""
        if not instruction.writes:
            if isinstance(instruction, ScalarLoad):
                self._report(instruction, self._read(instruction, instruction.reads[0]))
            return
        if isinstance(instruction, Indexed):
            self._indexed(instruction)
            return
        marks = [self._read(instruction, ref) for ref in instruction.reads]
        if isinstance(instruction, Compute):
            marks = self._with_scalars(instruction, marks)
        if isinstance(instruction, Mmad):
            result = self._mmad(instruction, marks)
        elif isinstance(instruction, Compute) and instruction.name in _DIVISIONS:
            result = _worst([*marks, self._zero_divisors(instruction)])
        elif all(mark is _SOUND for mark in marks):
            result = _SOUND
        elif isinstance(instruction, Compute):
            result = self._compute(instruction, marks)
        elif isinstance(instruction, Copy) and instruction.mask is not None:
            result = _worst([marks[0] * self._executor.values(instruction.mask), marks[1]])
        else:
            result = marks[0]
        target = instruction.writes[0]
        if target.space != "GM":
            self._write(instruction, target, result)
        elif target.storage.operand in self._scratch:
            self._write_scratch(instruction, target, self._executor.window(target), result)
        else:
            self._report(instruction, result)

    def _read(self, instruction: Instruction, ref: Ref) -> Array:
        if ref.space != "GM":
            marks = as_array(self.slots.read(ref, self._executor.shape(ref)))
        elif ref.storage.operand in self._scratch:
            marks = self._in_scratch(ref, self._executor.window(ref)).read()
        else:
            return _SOUND
        return self._as_read(instruction, ref, marks)

    def _as_read(self, instruction: Instruction, ref: Ref, marks: Array) -> Array:
        if marks.base is _SOUND or not marks.any():
            return _SOUND
        is_new = (marks == _STALE) | (marks == _UNWRITTEN)
        return np.where(is_new, marks + self._number(instruction.source, ref.storage), marks)

    def _number(self, reader: Source, subject: Storage | str) -> int:
        return self._readers.setdefault((reader, subject), len(self._readers) + 1)

    def _with_scalars(self, op: Compute, tiles: list[Array]) -> list[Array]:
        """The marks of each operand, from those of the tiles among them."""
        scope, each = self._executor.scope, iter(tiles)
        marks = [next(each) if isinstance(x, Ref) else _SOUND for x in op.operands]
        for operand, condition, source, message, quoted in op.undefined:
            fails, shown = np.broadcast_arrays(scope(condition) != 0, scope(quoted))
            if fails.any():
                number = self._number(source, message.replace("{}", str(shown[fails][0])))
                by_task = fails.reshape(-1, *[1] * op.writes[0].ndim) * np.int32(_BY_ZERO + number)
                marks[operand] = _worst([marks[operand], by_task])
        return marks

    def _zero_divisors(self, division: Compute) -> Array:
        is_zero = self._executor.operands(division)[1] == 0
        if not is_zero.any():
            return _SOUND
        number = self._number(division.source, division.writes[0].storage)
        return np.where(is_zero, np.int32(_BY_ZERO + number), 0)

    def _in_scratch(self, ref: Ref, window: Window) -> Window:
        return replace(window, flat=self._scratch[ref.storage.operand])

    def _write_scratch(self, store: Instruction, ref: Ref, window: Window, marks: Array) -> None:
        window = self._in_scratch(ref, window)
        if is_atomic(store):
            marks = _worst([marks, self._as_read(store, ref, window.read())])
        window.write(marks, add=False)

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

    def _indexed(self, move: Indexed) -> None:
        executor, table = self._executor, move.table
        live = True if move.mask is None else executor.values(move.mask)
        conditions = [move.mask, move.expected if isinstance(move, Scatter) else None]
        self._report(move, _worst([self._read(move, ref) for ref in conditions if ref is not None]))
        self._report(move, self._read(move, move.indices) * live)
        moved = _SOUND if isinstance(move, Gather) else self._read(move, move.tile)
        if table.storage.operand in self._scratch:
            moved = self._move_scratch_rows(move, moved)
        elif moved is not _SOUND:
            self._report(move, moved * np.reshape(live, np.shape(live) + (1,) * (table.ndim - 1)))
        if isinstance(move, Gather):
            self._write(move, move.tile, moved)

    def _move_scratch_rows(self, move: Indexed, scattered: Array) -> Array:
        """Gives the marks of what a gather brings."""
        live, rows = self._executor.rows(move)
        marks = np.broadcast_to(scattered, (*live.shape, *rows.shape)).copy()
        if len(rows.offsets) and isinstance(move, Gather):
            marks[live] = self._in_scratch(move.table, rows).read()
        elif len(rows.offsets):
            self._write_scratch(move, move.table, rows, marks[live])
        return self._as_read(move, move.table, marks)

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
            mask, *values = marks
            return _worst([mask, np.where(executor.values(op.reads[0]), *values)])
        dtype, is_or = op.writes[0].dtype, op.name == "or"
        if dtype is DType.BOOL if is_or else op.name in ("and", "mul") and not dtype.is_float:
            # A sound zero decides `and` and a product of integers, and a sound true `or`.
            decides = [
                (values == is_or) & (mark == 0)
                for values, mark in zip(executor.operands(op), marks, strict=True)
            ]
            return np.where(decides[0] | decides[1], 0, _worst(marks))
        if op.name in opcodes.ELEMENTWISE or op.name in _KEEP_PLACES:
            return _worst(marks)
        if op.name == "bitcast":
            old, new = op.reads[0].dtype.bits, op.writes[0].dtype.bits
            if new <= old:
                return first.repeat(old // new, -1)
            return _worst([first[..., part :: new // old] for part in range(new // old)])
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
        cause = max(each for each in (_STALE, _BY_ZERO, _UNWRITTEN) if each < mark)
        reader, subject = [*self._readers][mark - cause - 1]
        if isinstance(subject, str):
            raise KernelError(subject, source=reader)
        if cause == _UNWRITTEN:
            raise unwritten_read(subject.label, subject.space, reader, user.source)
        if cause == _BY_ZERO:
            raise KernelError(
                f"an integer is divided by zero, and the result at {user.source} depends on it; "
                "replace those divisors first, or select something else for those elements",
                source=reader,
            )
        warnings.warn_explicit(
            f"the last copy to '{subject.label}' clipped at an edge, so this reads what an earlier "
            f"iteration left in the rest of it, and that reaches the result at {user.source}; work "
            "on the tile that tk.copy gives for a space such as tk.UB(), which clips with it",
            StaleDataWarning,
            *reader,
        )


def _worst(marks: list[Array]) -> Array:
    unsound = [mark for mark in marks if mark is not _SOUND]
    return reduce(np.maximum, unsound) if unsound else _SOUND
