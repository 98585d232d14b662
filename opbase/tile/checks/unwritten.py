"""Finds tiles and scratch that are read before anything writes them, from the kernel's text alone.

It reports only what is certain, and so also when timing only. Evaluation finds the rest.
"""

from collections.abc import Sequence

from opbase.tile.ir import expr
from opbase.tile.ir.errors import unwritten_read
from opbase.tile.ir.memory import Ref, Storage
from opbase.tile.ir.nodes import (
    Copy,
    Indexed,
    Instruction,
    Loop,
    Mmad,
    Statement,
    TracedKernel,
    When,
    instructions,
)

Origin = tuple[Storage, Instruction]  # an unwritten buffer, and its first reader


def check_unwritten(kernel: TracedKernel) -> None:
    walk = _Walk(kernel)
    for stage in kernel.stages:
        walk.run(stage.body)


class _Walk:
    def __init__(self, kernel: TracedKernel) -> None:
        self._results = kernel.arguments
        # Scratch that some core writes may be written by now, wherever that stands in the text.
        self._never_written = {n for n in kernel.scratch if n not in kernel.written}
        self._written: set[Storage] = set()
        self._spoiled: dict[Storage, Origin] = {}  # in all its elements

    def run(self, body: Sequence[Statement]) -> None:
        for statement in body:
            if isinstance(statement, Instruction):
                self._follow(statement)
            elif isinstance(statement, Loop) and expr.low(statement.count) > 0:
                self.run(statement.body)
                # What the first iteration spoils, the second may replace.
                if self._spoiled and expr.high(statement.count) > 1:
                    self.run(statement.body)
            elif isinstance(statement, Loop | When):
                for instruction in instructions(statement.body):
                    self._trust(instruction.writes)

    def _trust(self, refs: Sequence[Ref]) -> None:
        for ref in refs:
            self._written.add(ref.storage)
            self._spoiled.pop(ref.storage, None)

    def _follow(self, instruction: Instruction) -> None:
        reads, origin = instruction.reads, None
        if isinstance(instruction, Mmad) and expr.is_constant(instruction.init, 0):
            reads += instruction.writes
        if instruction.name == "where":
            reads = reads[:1]
        is_certain = not isinstance(instruction, Indexed) and instruction.name not in ("and", "or")
        origins = [found for ref in reads if (found := self._origin(instruction, ref))]
        if origins and is_certain and min(map(expr.low, instruction.sizes), default=1) > 0:
            origin = origins[0]
        self._trust(instruction.writes)
        if origin is None:
            return
        for target in instruction.writes:
            if isinstance(instruction, Copy) and 0 <= target.storage.operand < self._results:
                raise unwritten_read(
                    origin[0].label, origin[0].space, origin[1].source, instruction.source
                )
            if target.space != "GM" and not target.steps:
                self._spoiled[target.storage] = origin

    def _origin(self, reader: Instruction, ref: Ref) -> Origin | None:
        if ref.storage.operand in self._never_written:
            return ref.storage, reader
        if ref.space == "GM" or ref.age:
            return None
        return (
            self._spoiled.get(ref.storage)
            if ref.storage in self._written
            else (ref.storage, reader)
        )
