"""The one interpreter of the IR's control flow. Values, time and checks each fill in its hooks."""

from collections.abc import Mapping, Sequence
from typing import Any

from opbase.tile.ir.expr import Expr
from opbase.tile.ir.memory import Storage
from opbase.tile.ir.nodes import Guard, Instruction, Loop, NextSlot, Read, Statement, When
from opbase.tile.ir.scope import Scope


class Walker:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def run(self, body: Sequence[Statement]) -> None:
        scope = self.scope
        for statement in body:
            if isinstance(statement, Instruction):
                sizes = scope.each(statement.sizes)
                if not sizes or min(sizes) > 0:
                    self.on_instruction(statement, sizes)
            elif isinstance(statement, When):
                if scope(statement.condition):
                    self.run(statement.body)
            elif isinstance(statement, Loop):
                if (count := self.count_of(statement)) > 0:
                    self.on_loop(statement, count)
            elif isinstance(statement, NextSlot):
                self.on_next_slots([statement.storage])
            elif isinstance(statement, Read):
                self.on_read(statement)
            else:
                self.on_guard(statement)

    def iterate(self, loop: Loop, index: Any, known: Mapping[Expr, Any] | None = None) -> None:
        """Runs one iteration, or a batch of them that agree on all of `known`."""
        self.scope.enter(loop.level, loop.index, index, known)
        self.on_next_slots(loop.buffers)
        self.run(loop.body)

    def count_of(self, loop: Loop) -> int:
        count: int = self.scope(loop.count)
        return count

    def on_loop(self, loop: Loop, count: int) -> None:
        for index in range(count):
            self.iterate(loop, index)

    def on_instruction(self, instruction: Instruction, sizes: tuple[int, ...]) -> None:
        """An instruction that runs, with its sizes in this iteration."""

    def on_next_slots(self, buffers: Sequence[Storage]) -> None:
        """These buffers move on to their next slots."""

    def on_read(self, read: Read) -> None:
        """A variable is read. Only evaluation follows variables; others look up what it saw."""

    def on_guard(self, guard: Guard) -> None:
        """An index that has to be in range."""
